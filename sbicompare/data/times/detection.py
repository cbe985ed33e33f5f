"""Finds the time column, and refuses a table whose rows only seem to be one consecutive series."""

from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import groupby

import numpy as np

from sbicompare.core.errors import InputError
from sbicompare.data.dates import looks_like_date
from sbicompare.data.numerals import is_number, parse_number
from sbicompare.data.tables import Column, Table, format_names, is_missing, normalise_name
from sbicompare.data.units import is_time_name

STANDARD_TIME_COLUMNS = ("time", "day", "date")
_UNIT_COLUMNS = ("week", "weeks", "epiweek", "days", "year")
_REMEDY = 'Give time_column (--time-column) the name of the time column, or "" if the rows are consecutive'


def find_time_column(table: Table, data_names: Collection[str], has_time_unit: bool) -> str | None:
    """The name of the column that gives the times, or None.

    The first that exists is used: numeric `time`, numeric `day`, `date`, the only column of dates and, if the model
    declares its unit, a column such as `week`.

    Arguments:
        table: The table.
        data_names: The columns that hold data, which cannot hold times.
        has_time_unit: Whether the model declares its unit of time.
    """
    columns = get_other_columns(table, data_names)
    by_name = {normalise_name(column.name): column for column in columns}
    standard = [by_name[name] for name in STANDARD_TIME_COLUMNS if name in by_name]
    for column in standard:
        if normalise_name(column.name) == "date" or any(map(is_number, column.cells.values())):
            return column.name
    dated = [column.name for column in columns if column.name and has_dates(column)]
    if len(dated) > 1:
        raise InputError(f"columns {format_names(dated)} all hold dates. {_REMEDY}")
    candidates = dated
    if has_time_unit:
        candidates += [by_name[name].name for name in _UNIT_COLUMNS if name in by_name]
    return next(iter(candidates + [column.name for column in standard]), None)


def get_other_columns(table: Table, names: Collection[str]) -> list[Column]:
    """The columns that are not among `names`."""
    excluded = set(map(normalise_name, names))
    return [table.get_column_at(i) for i, name in enumerate(table.header) if normalise_name(name) not in excluded]


def has_dates(column: Column) -> bool:
    """Whether most of a column's first cells are dates."""
    cells = list(column.cells.values())[:20]
    return 2 * sum(map(looks_like_date, cells)) > len(cells)


def check_consecutive_rows(table: Table, data_names: Collection[str], is_series: bool) -> None:
    """For a table with no time column, raise InputError if another column contradicts the order of its rows.

    Arguments:
        table: The table.
        data_names: The columns that hold data.
        is_series: Whether the data are known to be a series, and not merely a vector.
    """
    columns = get_other_columns(table, data_names)
    times = [column for column in columns if is_time_name(column.name) or has_dates(column)]
    groups = []
    if is_series:
        times += [column for column in columns if column not in times and _is_irregular_counter(column)]
        groups = [column.name for column in columns if _is_group_label(column)]
    problems = []
    if times:
        names = format_names(column.name or "the row labels" for column in times)
        problems.append(f"column {names} seems to hold times")
    if groups:
        problems.append(f"column {format_names(groups)} seems to label several series: choose one with where (--where)")
    if problems:
        raise InputError(
            f"{'; '.join(problems)}. {_REMEDY}. Its columns are {format_names(filter(None, table.header))}"
        )
    if table.starts_with_dashes and table.has_header:
        raise InputError(
            f"line {min(table.rows)} has only dashes, which could be units or missing values. Delete it, or write NA"
        )
    for line in table.empty_lines[:1]:
        raise InputError(
            f"line {line} is empty, and could be a blank row or a missing value. "
            "Delete it, write NA in it, or add a date, day or time column"
        )


def find_distinguishing_columns(table: Table, lines: tuple[int, int], excluded: Collection[str]) -> list[str]:
    """The columns, outside `excluded`, in which two lines differ."""
    columns = get_other_columns(table.select_rows(lines), ["", *excluded])
    return [column.name for column in columns if len(set(column.cells.values())) > 1]


def _is_irregular_counter(column: Column) -> bool:
    """Whether a column counts in mostly equal steps, but skips some, restarts or is out of order."""
    values = np.array([parse_number(text) for text in column.cells.values()], dtype=np.float64)
    if len(values) < 2 or np.isnan(values).any():
        return False
    steps = np.diff(values)
    if steps[0] > 0 and np.allclose(steps, steps[0]):
        return False
    if not column.name:  # row labels, after sorting or filtering
        return True
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 3:
        return False
    if counts.min() > 1 and np.array_equal(values, np.resize(distinct, len(values))):
        return True
    step_counts = Counter(np.diff(distinct).round(9))
    return column.index == 0 and counts.max() == 1 and 2 * max(step_counts.values()) > len(distinct) - 1


def _is_group_label(column: Column) -> bool:
    """Whether a column of text splits the rows into groups of two or more, in blocks or in turn."""
    cells = list(column.cells.values())
    positions = defaultdict(list)
    for index, text in enumerate(cells):
        positions[text].append(index)
    if len(positions) < 2 or any(is_missing(text) or is_number(text) or len(at) < 2 for text, at in positions.items()):
        return False
    in_blocks = len(list(groupby(cells))) == len(positions)
    in_turn = all((np.diff(indices) == len(positions)).all() for indices in positions.values())
    return in_blocks or (in_turn and len(positions) != 7)  # seven labels in turn are the days of the week
