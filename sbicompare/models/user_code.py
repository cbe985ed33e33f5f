"""Seeding for users' own functions, whichever generators they draw from."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
lazy import numba

from sbicompare.core.inspection.snapshot import Snapshot
from sbicompare.core.numerics.default_dtype import use_caller_dtype
from sbicompare.core.randomness.seeding import resolve_seed, use_seed

SEEDING_ADVICE = (
    "Draw from the global generators of torch, NumPy or random. Where a function makes a generator of its own, as "
    "scipy.stats.Normal().sample() does, pass it rng=np.random.default_rng(np.random.randint(2**31)), and give an "
    "external program such a seed too."
)


@functools.cache
def _compile_numba_seeder() -> Callable[[int], None]:
    """Compiled code has a generator of its own, which only compiled code can seed."""
    return numba.njit(lambda seed: np.random.seed(seed))


class UserCode:
    """Functions, with the random generators that they can reach. Each process finds its own copies of those."""

    def __init__(self, *functions: Any) -> None:
        self.functions = functions

    def __reduce__(self) -> tuple[Any, ...]:
        return UserCode, self.functions

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        return Snapshot(self.functions, hash_contents=False)

    @contextmanager
    def use_seed(self, seed: int | None, *labels: str | int) -> Iterator[None]:
        """As `seeding.use_seed`, for these generators and numba's too, and with the caller's default dtype."""
        seed_numba = _compile_numba_seeder() if self.snapshot.numba_names else None
        with use_seed(seed, *labels, generators=self.snapshot.generators), use_caller_dtype():
            if seed_numba:
                seed_numba(resolve_seed(None) % 2**32)
            yield
