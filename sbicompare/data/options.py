"""The options that say how a table becomes an observation."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from sbicompare.core.errors import InputError, make_unknown_name_error


@dataclass(frozen=True)
class DataOptions:
    """The keywords of `Task.observe`. docs/data-files.md describes them."""

    time_column: str | None = None
    """None finds the column by its name or its dates. "" declares that the rows are consecutive."""
    where: Mapping[str, Any] = frozendict()
    """For each column, the values of the rows to keep: a value, a list, or {"min": ..., "max": ...}."""
    columns: Mapping[str, str] = frozendict()
    """The table's heading for each of the task's columns."""
    cumulative: bool | Sequence[str] = False
    """Whether all of the task's columns, or which of them, are running totals."""
    totals: bool = False
    """Whether each count is the total since the previous row, at any spacing."""
    encoding: str | None = None
    round: bool = False


DATA_OPTION_NAMES = tuple(field.name for field in fields(DataOptions))


def parse_data_options(options: Mapping[str, Any]) -> DataOptions:
    """Validate options from Python, TOML or the command line. None stands for an option's default."""
    for name in options.keys() - set(DATA_OPTION_NAMES):
        raise make_unknown_name_error("data option", name, DATA_OPTION_NAMES)
    parsed = DataOptions(**{name: value for name, value in options.items() if value is not None})
    for name, is_valid, expected in (
        ("time_column", isinstance(parsed.time_column, str | None), "a column's name"),
        ("where", _has_string_keys(parsed.where), 'a mapping such as {"country": "Liberia"}'),
        (
            "columns",
            _has_string_keys(parsed.columns) and _are_strings(list(parsed.columns.values())),
            'a mapping from the task\'s names to headings, such as {"cases": "Cases_Liberia"}',
        ),
        (
            "cumulative",
            isinstance(parsed.cumulative, bool) or _are_strings(parsed.cumulative),
            "true, false or a list of the task's columns",
        ),
        ("totals", isinstance(parsed.totals, bool), "true or false"),
        ("encoding", parsed.encoding is None or _is_encoding(parsed.encoding), 'an encoding, such as "shift_jis"'),
        ("round", isinstance(parsed.round, bool), "true or false"),
    ):
        if not is_valid:
            raise InputError(f"{name} must be {expected}, not {options[name]!r}.")
    return parsed


def _are_strings(values: object) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, str) for value in values)


def _has_string_keys(mapping: object) -> bool:
    return isinstance(mapping, Mapping) and _are_strings(list(mapping))


def _is_encoding(name: str) -> bool:
    try:
        "".encode(codecs.lookup(name).name)  # fails for codecs that are not text encodings
    except LookupError, TypeError, ValueError:
        return False
    return True
