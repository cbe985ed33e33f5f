"""Finds the data that give a particle filter its variance."""

import bisect
import functools

import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError
from sbicompare.methods.exact.particle_count import estimate_variance
from sbicompare.tasks.task import Task

_MAX_LOG_LIKELIHOOD_SD = 50
_REPEAT_COUNT, _PARTICLE_COUNT = 32, 64


def check_filter_variance(task: Task, theta: Tensor, warning: str) -> None:
    """Refuse outlying data, which `warning` describes, if no filter follows them at prior samples theta [n, D]."""
    best = theta[task.log_likelihood(theta, particles=32, seed=0).argmax()]
    sd = task.log_likelihood(best.expand(16, -1), particles=512, seed=0).std()
    if sd > _MAX_LOG_LIKELIHOOD_SD:
        raise InferenceError(
            f"{warning} No particle filter can follow it: the log-likelihood's sd is {sd:.0f}. "
            + explain_filter_variance(task, best)
        )


def explain_filter_variance(task: Task, theta: Tensor) -> str:
    """Say whether the variance at theta [parameters] comes from one row of the data, by bisection on their length."""
    data, times = task.observation, task.times
    assert times is not None

    @functools.cache
    def measure_variance(row_count: int) -> float:
        masked = data.index_fill(0, torch.arange(row_count, len(data)), torch.nan)
        if masked.isnan().all():
            return 0.0
        estimates = task.observe(masked).log_likelihood(theta.expand(_REPEAT_COUNT, -1), _PARTICLE_COUNT, seed=0)
        return estimate_variance(estimates[None])

    threshold = measure_variance(len(data)) / 4
    row_count = bisect.bisect_left(range(len(data)), threshold, key=measure_variance)
    if row_count and measure_variance(row_count) > 4 * measure_variance(row_count - 1) + 1:
        values = ", ".join(f"{value:g}" for value in data[row_count - 1].flatten()[:8].tolist())
        return (
            f"The variance arises at time {times[row_count - 1]:g}, where the model's simulations do not reach the "
            f"observed {values}. Check that row, mark it as missing, or give the observations heavier tails."
        )
    return (
        f"The variance accumulates over the {len(data):,} rows: the model fits them poorly, or its observations are "
        "too precise for a filter. `sbicompare check` plots both. Use fewer rows, or allow more noise."
    )
