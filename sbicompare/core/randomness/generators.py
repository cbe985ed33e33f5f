"""One interface to the random generators of torch, NumPy and Python."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

Generator = torch.Generator | np.random.RandomState | np.random.BitGenerator | random.Random
"""A `numpy.random.Generator` keeps its state in a bit generator."""

GLOBAL_GENERATORS: tuple[Generator, ...] = (
    torch.default_generator,
    np.random.normal.__self__,  # type: ignore[attr-defined]
    random.random.__self__,  # type: ignore[attr-defined]
)


def get_global_generator(index: int) -> Generator:
    """What a pickled reference to one of `GLOBAL_GENERATORS` resolves to."""
    return GLOBAL_GENERATORS[index]


def get_state(generator: Generator) -> Any:
    """A copy of the generator's state, for `set_state`."""
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Generator, state: Any) -> None:
    """Restore a result of `get_state`."""
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def set_seed(generator: Generator, seed: int) -> None:
    """Seed the generator in place. `seed` is not negative and has at most 63 bits."""
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed if isinstance(generator, random.Random) else seed % 2**32)


@contextmanager
def preserve_states(generators: Sequence[Generator]) -> Iterator[None]:
    """Restore the generators' states after the block."""
    states = [get_state(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states):
            set_state(generator, state)


def peek_words(generator: Generator, count: int) -> np.ndarray:
    """The next `count` raw outputs of a generator, which is left unchanged."""
    with preserve_states([generator]):
        if isinstance(generator, np.random.BitGenerator):
            return np.asarray(generator.random_raw(count))
        if isinstance(generator, np.random.RandomState):
            return generator.randint(2**32, size=count, dtype=np.uint32)
        if isinstance(generator, random.Random):
            return np.frombuffer(generator.randbytes(4 * count), np.uint32)
        return torch.empty(count, dtype=torch.int32, device=generator.device).random_(generator=generator).cpu().numpy()
