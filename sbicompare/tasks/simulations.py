"""The one source of prior simulations."""

import time

import psutil
import torch

from sbicompare.core.errors import InputError
from sbicompare.core.randomness.seeding import derive_seed
from sbicompare.core.simulator import Simulations
from sbicompare.tasks.task import Task

_PRIOR_BLOCK_SIZE = 1000
_BYTES_PER_VALUE = 3 * 8
"""A float64, and the two copies that training makes of it."""


def check_memory_limit(task: Task, row_count: int) -> None:
    """Raise InputError if that many simulations would take more than half of this machine's memory."""
    row_bytes = _BYTES_PER_VALUE * (task.layout.observed.numel() + 2 * len(task.prior.names))
    if row_count > (max_rows := psutil.virtual_memory().total // (2 * row_bytes)):
        raise InputError(
            f"A budget of {row_count:,} would not fit in memory. For these data the limit is {max_rows:,}."
        )


def simulate_prior(task: Task, row_count: int, seed: int, first: int = 0) -> Simulations:
    """The rows from `first`, a multiple of 1,000, up to `row_count` of the stream of simulations that `seed` names."""
    check_memory_limit(task, row_count - first)
    task.model.warm_up()
    started, starts = time.perf_counter(), range(first, row_count, _PRIOR_BLOCK_SIZE)
    blocks = [task.prior.sample(_PRIOR_BLOCK_SIZE, derive_seed(seed, "theta", start)) for start in starts]
    theta = torch.cat(blocks)[: row_count - first]
    x = task.simulate_with_gaps(theta, derive_seed(seed, "x"), first)
    return Simulations(theta, x, time.perf_counter() - started)
