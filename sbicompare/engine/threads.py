"""The cores and threads of this process."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
lazy import loky

from sbicompare.core.errors import validate_integer


def count_available_cores() -> int:
    """Within the limits of CPU affinity and of a container."""
    return int(loky.cpu_count())


def resolve_worker_count(workers: int | None) -> int:
    """`workers`, or one for each core."""
    return count_available_cores() if workers is None else validate_integer("workers", workers, 0, 1024)


@contextmanager
def use_threads(thread_count: int) -> Iterator[None]:
    """Set the number of threads of torch, and so of a model file's kernels, within the block."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


use_single_thread = functools.partial(use_threads, 1)
"""Torch's results depend on its thread count, so each job runs on one."""
