"""Grouped series in long form: `cases` beside a column `age`, for the columns `cases[child]` and `cases[adult]`."""

import re
from collections.abc import Sequence
from dataclasses import replace

from sbicompare.core.errors import InputError
from sbicompare.data.numerals import parse_numbers
from sbicompare.data.tables import Column, Table, format_names, is_missing, normalise_name
from sbicompare.data.times.detection import get_other_columns

_GROUPED_NAME = re.compile(r"(.+)\[(.+)\]")


def split_grouped_name(name: str) -> tuple[str, tuple[str, ...]]:
    """("cases", ("child", "north")) for "cases[child, north]". A name without brackets has no labels."""
    match = _GROUPED_NAME.fullmatch(name)
    return (match[1], tuple(map(normalise_name, match[2].split(",")))) if match else (name, ())


def pivot_groups(table: Table, names: Sequence[str], time_column: str | None) -> Table:
    """The table with one row for each time, and a column for each of `names`. A table that has them is unchanged.

    A group with no row at a time is missing there. Each row keeps the line number of its time's first row.
    """
    absent = [name for name in names if split_grouped_name(name)[1] and table.find_column(name) is None]
    if not absent:
        return table
    series: dict[str, dict[tuple[str, ...], str]] = {}
    for name in absent:
        base_name, labels = split_grouped_name(name)
        series.setdefault(base_name, {})[labels] = name
    value_columns = {base_name: table.get_column(base_name) for base_name in series}
    if time_column is None:
        raise InputError("it has a row for each group, so it needs a time column")
    times = table.get_column(time_column)
    lines_by_time: dict[str, list[int]] = {}
    for line, time in times.cells.items():
        lines_by_time.setdefault(time, []).append(line)
    columns: dict[str, dict[str, str]] = {name: {} for name in absent}
    for base_name, names_by_labels in series.items():
        parse_numbers(value_columns[base_name], are_counts=True)  # so that an error names the cell's own line
        label_columns = _find_label_columns(table, list(names_by_labels), [time_column, *series, *names])
        first_lines: dict[tuple[str, str], int] = {}
        for line, time in times.cells.items():
            labels = tuple(normalise_name(column.cells[line]) for column in label_columns)
            if labels not in names_by_labels:
                raise InputError(f"line {line} is for {format_names(labels)}, which is not a group of the model")
            name = names_by_labels[labels]
            if (first_line := first_lines.setdefault((name, time), line)) != line:
                raise InputError(f"lines {first_line} and {line} both give {name} at {time_column} {time}")
            columns[name][time] = value_columns[base_name].cells[line]
    needed_names = set(map(normalise_name, names))
    for index, name in enumerate(table.header):
        is_needed = normalise_name(name) in needed_names
        cells = (table.get_column(name) if is_needed else table.get_column_at(index)).cells
        values = {time: {cells[n] for n in lines if not is_missing(cells[n])} for time, lines in lines_by_time.items()}
        if all(len(distinct) <= 1 for distinct in values.values()):
            columns[name] = {time: next(iter(distinct), "") for time, distinct in values.items()}
        elif is_needed:
            raise InputError(f"column {name!r} has no groups in the model, but differs between rows at one time")
    rows = {lines[0]: [cells.get(time, "") for cells in columns.values()] for time, lines in lines_by_time.items()}
    units = dict(zip(table.header, table.units))
    units_row = [units.get(name, "") for name in columns]
    return replace(table, header=list(columns), rows=rows, units=units_row, sheet_name=None, invalid_cells={})


def _find_label_columns(table: Table, groups: list[tuple[str, ...]], excluded: list[str]) -> list[Column]:
    """For each index of a grouped name, the one column that has all of its labels."""
    columns = get_other_columns(table, ["", *excluded])
    label_columns = []
    for labels in map(set, zip(*groups)):
        matches = [column for column in columns if labels <= set(map(normalise_name, column.cells.values()))]
        if len(matches) != 1:
            raise InputError(
                f"exactly one column must have the labels {format_names(sorted(labels))}, not {len(matches)}"
            )
        label_columns += matches
    return label_columns
