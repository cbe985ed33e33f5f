"""Which rows are read: the `where` option, and a final row of totals."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping
from datetime import date
from typing import Any

import numpy as np

from sbicompare.core.errors import InputError
from sbicompare.data.dates import looks_like_date, parse_dates
from sbicompare.data.numerals import is_number, parse_number, parse_numbers
from sbicompare.data.tables import Column, Table, format_names, is_missing, normalise_name

_TOTAL_LABEL = re.compile(r"\b(totals?|sum):?$")
_RANGE = re.compile(r"([-\d.]*?)\s*\.\.\s*([-\d.]*)")


def filter_rows(table: Table, where: Mapping[str, Any]) -> Table:
    """The rows that meet every condition.

    Arguments:
        table: The rows to filter.
        where: A condition for each column's name: a value; a list or `range` of values; or inclusive bounds, as
            {"min": 1, "max": 42}, "1..42" or slice(1, 42). Text matches in any case; numbers and dates by value.
    """
    # Equality comes first, so that a range need not parse the cells of rows that are left out anyway.
    for name, condition in sorted(where.items(), key=lambda item: get_bounds(item[1]) is not None):
        column = table.get_column(name)
        lines = _match_condition(column, condition)
        if not lines:
            values = format_names(dict.fromkeys(column.cells.values()))
            raise InputError(f"no row has {name} = {condition!r}. That column has {values}")
        table = table.select_rows(lines)
    return table


def get_bounds(condition: Any) -> tuple[Any, Any] | None:
    """The minimum and maximum of a range condition, with None for an open end. None for other conditions."""
    if isinstance(condition, Mapping):
        if not condition or condition.keys() - {"min", "max"}:
            raise InputError(f"a range in where has the keys min and max, not {dict(condition)!r}")
        return condition.get("min"), condition.get("max")
    if isinstance(condition, slice) and condition.step is None:
        return condition.start, condition.stop
    if isinstance(condition, str) and (match := _RANGE.fullmatch(condition)) and any(match.groups()):
        return match.group(1) or None, match.group(2) or None
    return None


def _parse_operand(value: Any) -> float | date | str:
    """A value of a condition as a number or a date if it is one, and otherwise as normalised text."""
    if isinstance(value, numbers.Real):
        return float(value)
    text = str(value).strip()
    if re.match(r"\d{4}-\d\d-\d\d([ T]|$)", text):
        try:
            return date.fromisoformat(text[:10])
        except ValueError as error:
            raise InputError(f"{text!r} in where is not a date") from error
    number = parse_number(text)
    return normalise_name(text) if number is None or math.isnan(number) else number


def _parse_cells(column: Column, operand: float | date | str) -> dict[int, Any]:
    """The cells that are not missing, as values of the operand's type."""
    present = column.table.select_rows(line for line, text in column.cells.items() if not is_missing(text))
    column = present.get_column_at(column.index)
    return dict(zip(column.cells, parse_dates(column) if isinstance(operand, date) else parse_numbers(column)))


def _match_condition(column: Column, condition: Any) -> list[int]:
    if bounds := get_bounds(condition):
        return _match_bounds(column, *bounds)
    if isinstance(condition, list | tuple) and any(map(get_bounds, condition)):
        lines = {line for alternative in condition for line in _match_condition(column, alternative)}
        return [line for line in column.cells if line in lines]
    return _match_values(column, condition)


def _match_bounds(column: Column, minimum: Any, maximum: Any) -> list[int]:
    low, high = (None if bound is None else _parse_operand(bound) for bound in (minimum, maximum))
    bounds = [bound for bound in (low, high) if bound is not None]
    if {type(bound) for bound in bounds} not in ({float}, {date}):
        raise InputError(f"the range for {column.name!r} needs numbers or ISO dates, not {minimum!r} to {maximum!r}")
    values = _parse_cells(column, bounds[0])
    for line in column.cells.keys() - values.keys():
        raise InputError(f"{column.locate_cell(line)} is missing, so it may or may not be in the range of where")
    return [line for line, value in values.items() if (low is None or low <= value) and (high is None or value <= high)]


def _match_values(column: Column, condition: Any) -> list[int]:
    if isinstance(condition, range):
        return [line for line, value in _parse_cells(column, 0.0).items() if value % 1 == 0 and int(value) in condition]
    is_list = isinstance(condition, Iterable) and not isinstance(condition, str)
    operands = {_parse_operand(value): value for value in (condition if is_list else [condition])}
    if operands and all(isinstance(operand, date) for operand in operands):
        values = _parse_cells(column, next(iter(operands)))
    else:
        parsed = {text: _parse_operand(text) for text in set(column.cells.values())}
        values = {line: parsed[text] for line, text in column.cells.items()}
    present = set(values.values())
    for operand, value in operands.items():
        if isinstance(operand, str) and operand not in present:  # probably misspelt
            cells = format_names(dict.fromkeys(column.cells.values()))
            raise InputError(f"no row has {column.name} = {value!r}. That column has {cells}")
    return [line for line, value in values.items() if value in operands]


def remove_missing_rows(table: Table) -> Table:
    """The table without rows whose cells are all missing. With a time column, such a row carries no information."""
    lines = [line for line, row in table.rows.items() if not all(map(is_missing, row))]
    return table.select_rows(lines or table.rows)


def remove_totals_row(table: Table, time_column: str | None = None) -> Table:
    """The table without a last row that is labelled as its total.

    That row must have no time. Without a time column, one of its values must equal the sum of those above it.
    """
    *lines, last_line = table.rows
    row = table.rows[last_line]
    label_index, label = next((index, normalise_name(cell)) for index, cell in enumerate(row) if cell)
    if not lines or not _TOTAL_LABEL.search(label):
        return table
    body = table.select_rows(lines)
    if time_column is not None:
        time = table.get_column(time_column).cells[last_line]
        return table if is_number(time) or looks_like_date(time) else body
    if label in map(normalise_name, body.get_column_at(label_index).cells.values()):
        return table  # a category, such as sex = Total
    for index, cell in enumerate(row):
        cells = body.get_column_at(index).cells.values() if is_number(cell) else ()
        for mark in ".," if cells else "":
            total, values = parse_number(cell, mark), [parse_number(text, mark) or 0.0 for text in cells]
            if total is not None and math.isclose(total, np.nansum(values), rel_tol=1e-3):
                return body
    raise InputError(f"line {last_line} is labelled {row[label_index]!r}, but is not the sum of the rows above it")
