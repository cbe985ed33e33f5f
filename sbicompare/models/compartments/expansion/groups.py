"""The levels of groups, and the instances of an entry whose key has indices."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sbicompare.core.errors import InputError, make_unknown_name_error
from sbicompare.models.compartments.expansion.arrays import read_array
from sbicompare.models.compartments.parser import Entry

type Levels = Mapping[str, Mapping[str, str]]
"""For each group, the spelling of each normalised level."""
type Bindings = Mapping[str, tuple[str, str] | None]
"""The group and the level of each index variable, or None if the key repeats that group."""


class Instance(NamedTuple):
    """An entry at one level of each of its groups."""

    entry: Entry
    name: str
    """Such as "S[child]", spelled as in the file."""
    bindings: Bindings
    value: Any


def format_name(name: str, levels: tuple[str, ...] | list[str]) -> str:
    """The expanded name, such as "contacts[child, adult]"."""
    return f"{name}[{', '.join(levels)}]" if levels else name


def get_axes(entry: Entry, groups: Levels) -> list[tuple[str, str] | str]:
    """For each index of a key, either a variable and its group, or a fixed level."""
    axes: list[tuple[str, str] | str] = []
    for index in entry.indices:
        variable, _, group = index.rpartition(" in ")
        spellings = [levels[index] for levels in groups.values() if index in levels]
        if spellings:
            axes.append(spellings[0])
        elif group in groups:
            axes.append((variable or group, group))
        else:
            raise make_unknown_name_error("group", group, groups)
    return axes


def instantiate_entry(entry: Entry, levels_by_group: Levels) -> Iterator[Instance]:
    """Yield the entry at every combination of the levels of its groups."""
    axes, value = get_axes(entry, levels_by_group), entry.value
    loops = [axis for axis in axes if isinstance(axis, tuple)]
    groups = [tuple(levels_by_group[group].values()) for _, group in loops]
    if isinstance(value, Path):
        value = read_array(value, groups)
    if isinstance(value, list):
        shape, expected_shape = _get_shape(value), tuple(map(len, groups))
        if shape != expected_shape:
            expected = f"lists of shape {list(expected_shape)}" if loops else "one value, as the key has no group"
            raise InputError(f"expected {expected}, not lists of shape {list(shape)}")
    repeated = {variable for variable, count in Counter(variable for variable, _ in loops).items() if count > 1}
    for choice in itertools.product(*map(enumerate, groups)):
        item, levels = value, iter(level for _, level in choice)
        for position, _ in choice if isinstance(value, list) else ():
            item = item[position]
        bindings = {
            variable: None if variable in repeated else (group, level)
            for (variable, group), (_, level) in zip(loops, choice)
        }
        name = format_name(entry.name, [axis if isinstance(axis, str) else next(levels) for axis in axes])
        yield Instance(entry, name, bindings, item)


def _get_shape(value: Any) -> tuple[int, ...]:
    if not isinstance(value, list):
        return ()
    shapes = set(map(_get_shape, value))
    if len(shapes) > 1:
        raise InputError("its rows have different lengths")
    return len(value), *next(iter(shapes), ())
