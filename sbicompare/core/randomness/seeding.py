"""The caller owns the seed: one scope saves, seeds and restores the random generators."""

import hashlib
import numbers
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise

import torch

from sbicompare.core.errors import InputError
from sbicompare.core.numerics.default_dtype import use_default_dtype
from sbicompare.core.randomness.generators import GLOBAL_GENERATORS, Generator, preserve_states, set_seed

_inside_scope = ContextVar("inside_scope", default=False)


def derive_seed(seed: int, *labels: str | int) -> int:
    """An independent 63-bit seed for the computation that `labels` name."""
    digest = hashlib.blake2b(repr((seed, *labels)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def resolve_seed(seed: int | None) -> int:
    """`seed`, or a new one. Inside `use_seed` it comes from that scope, so nested calls are reproducible too."""
    if seed is None:
        return int(torch.randint(2**62, ())) if _inside_scope.get() else secrets.randbits(62)
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise InputError(f"seed must be an integer, not {seed!r}.")
    return int(seed)


@contextmanager
def use_seed(seed: int | None, *labels: str | int, generators: Sequence[Generator] = ()) -> Iterator[None]:
    """Seed torch, NumPy, `random` and `generators` from `seed` and `labels`, and restore their states afterwards.

    Random streams depend on the dtype, so torch's default dtype is float32 within the block.
    """
    seed = derive_seed(resolve_seed(seed), *labels)
    gpu_generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    # Torch and NumPy share an algorithm, so one seed would give both the same stream.
    seeds = [seed, derive_seed(seed, "numpy"), derive_seed(seed, "python"), *[seed] * len(gpu_generators)]
    seeds += [derive_seed(seed, "generator", index) for index in range(len(generators))]
    generators = [*GLOBAL_GENERATORS, *gpu_generators, *generators]
    with preserve_states(generators), _inside_scope.set(True), use_default_dtype(torch.float32):
        for generator, generator_seed in zip(generators, seeds):
            set_seed(generator, generator_seed)
        yield


def split_seed_blocks(row_count: int, first: int = 0) -> list[slice]:
    """The independently seeded blocks of a batch that starts at row `first`, a multiple of 1,000, of its stream.

    The edges are fixed, so a round budget's simulations are a prefix of any larger budget's.
    """
    early_edges = () if first else (100, 200, 500)
    edges = [edge for edge in (0, *early_edges, *range(1000, row_count, 1000)) if edge < row_count]
    return [slice(start, stop) for start, stop in pairwise([*edges, row_count])]
