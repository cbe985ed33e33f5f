"""The limits on the size of an expanded model."""

import math
from typing import Any

from sbicompare.core.errors import InputError
from sbicompare.models.compartments.expansion.groups import Levels, get_axes
from sbicompare.models.compartments.parser import ModelFile, prefix_errors

MAX_ENTRIES = frozendict(
    priors=2_000,
    constants=500_000,
    covariates=2_000,
    diffusions=2_000,
    derived=20_000,
    initial=10_000,
    transitions=20_000,
    observe=5_000,
)
"""The maximum number of entries in each section, after expansion."""
MAX_TERMS = 2_000_000
"""The maximum count of numbers, names and operators in all expressions together, after expansion."""


def check_limits(file: ModelFile, levels: Levels) -> None:
    """Refuse a model that is too large before any of it is expanded."""
    term_count = 0
    for section, entries in file.sections.items():
        entry_count = 0
        for entry in entries:
            with prefix_errors(f"[{section}] {entry.key}"):
                axes = get_axes(entry, levels)
                instance_count = math.prod(len(levels[axis[1]]) for axis in axes if isinstance(axis, tuple))
                entry_count += instance_count
                term_count += _count_nested_terms(entry.value, instance_count, levels)
                if entry_count > MAX_ENTRIES[section]:
                    raise InputError(
                        f"the section expands to {entry_count:,}+ entries; the limit is {MAX_ENTRIES[section]:,}"
                    )
                if term_count > MAX_TERMS:
                    raise InputError(f"the model expands to at least {term_count:,} terms; the limit is {MAX_TERMS:,}")


def _count_terms(value: Any, levels: Levels) -> int:
    if not isinstance(value, tuple) or value[:1] == ("index",):
        return 1
    if value[:1] == ("sum",) and len(value) == 4:
        repeat_count = math.prod(len(levels.get(group, ())) for _, group in value[2])
        return repeat_count * (1 + sum(_count_terms(part, levels) for part in (value[1], *value[3])))
    return sum(_count_terms(part, levels) for part in value)


def _count_nested_terms(value: Any, instance_count: int, levels: Levels) -> int:
    if isinstance(value, list):
        return sum(_count_nested_terms(item, 1, levels) for item in value)
    return instance_count * _count_terms(value, levels)
