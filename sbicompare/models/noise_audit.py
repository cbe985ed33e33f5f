"""Signs that a simulator's noise repeats. They are read from a call that is made anyway, so they cost no budget."""

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import numpy as np
import torch

from sbicompare.core.randomness.generators import GLOBAL_GENERATORS, Generator, peek_words

_MONITORING_TOOL = 4
"""An identifier that Python reserves for no debugger, profiler or coverage tool."""
_CONSTRUCTORS = (
    *(np.random.default_rng, np.random.RandomState, np.random.SeedSequence, random.Random),
    *(np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64),
)
_GLOBAL_SEEDERS = (torch.manual_seed, np.random.seed, random.seed)
"""In the order of `GLOBAL_GENERATORS`."""


@dataclass
class NoiseAudit:
    """Suspicions about one call, which only further simulations can confirm."""

    may_fix_seed: bool = False
    """It seeded a generator, and drew from none of those that were seeded for it."""
    may_share_noise: bool = False
    """It drew some random numbers, but fewer than one for each row."""


@contextlib.contextmanager
def _record_seeding_calls() -> Iterator[list[Any]]:
    """The functions that are called with a seed within the block."""
    calls, monitoring = list[Any](), sys.monitoring

    def record_call(code: CodeType, offset: int, function: Any, argument: Any) -> Any:
        name = getattr(function, "__name__", None)
        known = any(function is each for each in (*_CONSTRUCTORS, *_GLOBAL_SEEDERS))
        if not (known or name in ("seed", "manual_seed", "PRNGKey")):
            return monitoring.DISABLE
        if argument is not None and argument is not monitoring.MISSING:
            calls.append(function)
        return None

    if monitoring.get_tool(_MONITORING_TOOL):  # another thread or tool is using it
        yield calls
        return
    monitoring.use_tool_id(_MONITORING_TOOL, "sbicompare")
    monitoring.register_callback(_MONITORING_TOOL, monitoring.events.CALL, record_call)
    monitoring.set_events(_MONITORING_TOOL, monitoring.events.CALL)
    try:
        yield calls
    finally:
        monitoring.free_tool_id(_MONITORING_TOOL)


@contextlib.contextmanager
def audit_noise(own_generators: Sequence[Generator], batch_size: int) -> Iterator[NoiseAudit]:
    """Watch a simulator's call on `batch_size` rows. The result is set after the block."""
    generators, audit = [*GLOBAL_GENERATORS, *own_generators], NoiseAudit()
    upcoming = [peek_words(generator, batch_size) for generator in generators]
    with _record_seeding_calls() as calls:
        yield audit
    # The position of a generator's next word among those that were upcoming is the number that it has used.
    used = [
        min([batch_size, *np.flatnonzero(words == peek_words(generator, 1))])
        for generator, words in zip(generators, upcoming)
    ]
    reseeded = [any(call is seeder for call in calls) for seeder in _GLOBAL_SEEDERS]
    reseeded += [bool(calls)] * len(own_generators)
    audit.may_fix_seed = bool(calls) and not any(count and not flag for count, flag in zip(used, reseeded))
    audit.may_share_noise = not calls and 0 < sum(used) < batch_size
