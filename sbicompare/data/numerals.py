"""Text cells as numbers. An ambiguous decimal mark is an error."""

import contextlib
import math
import re
from collections.abc import Sequence

import numpy as np

from sbicompare.core.errors import InputError
from sbicompare.data.tables import Column, Table, is_missing

_PATTERNS = {
    mark: re.compile(rf"[-+]?([1-9]\d{{0,2}}([{separator} ']\d{{3}})+|\d*)([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, separator in (".,", ",.")
}
_ASCII_PUNCTUATION = str.maketrans("\u2212\u00a0\u202f\u2009\u2019", "-   '")
_BOOLEANS = frozendict(true=1.0, false=0.0)


def parse_number(text: str, decimal_mark: str = ".") -> float | None:
    """The value of a cell: NaN if it is missing, and None if it is not a number with this decimal mark."""
    if is_missing(text):
        return math.nan
    if text.casefold() in _BOOLEANS:
        return _BOOLEANS[text.casefold()]
    text = text.translate(_ASCII_PUNCTUATION)
    if _PATTERNS[decimal_mark].fullmatch(text):
        with contextlib.suppress(ValueError):
            return float(re.sub(rf"[^-+\deE{decimal_mark}]", "", text).replace(",", "."))
    return None


def is_number(text: str) -> bool:
    """Whether a cell is a number with either decimal mark. A missing value is not."""
    return not is_missing(text) and any(parse_number(text, mark) is not None for mark in _PATTERNS)


def parse_numbers(column: Column, are_counts: bool = False) -> np.ndarray:
    """A column's values as float64 [rows], with NaN for missing values. One decimal mark must fit every cell.

    Arguments:
        column: The cells.
        are_counts: Whether the values are expected to be integers, which makes "1,200" and "1.200" likely thousands.
    """
    cells, delimiter = column.cells, column.table.delimiter
    text = "".join(cells.values())
    has_commas = "," in text
    # A point can separate thousands only where a comma could be the decimal mark.
    marks = ".," if has_commas or delimiter == ";" or (delimiter == "\t" and are_counts) else "."
    if marks == "." and not re.search(r"[^-+.\deE]", text):
        with contextlib.suppress(ValueError):
            return np.array(list(cells.values()), dtype=np.float64)
    readings = {}
    for mark in marks:
        values = [parse_number(cell, mark) for cell in cells.values()]
        if None not in values:
            readings[mark] = np.array(values, dtype=np.float64)
    if not readings:
        for line, cell in cells.items():
            if not is_missing(cell) and not is_number(cell):
                raise InputError(f"{column.locate_cell(line)}: {cell[:40]!r} is not a number")
        line = next(line for line, cell in cells.items() if parse_number(cell) is None)
        raise InputError(f"column {column.name!r} mixes decimal points and commas, as on line {line}")
    first, *others = readings.values()
    differences = np.flatnonzero((first != others[0]) & ~np.isnan(first)) if others else np.empty(0, int)
    if not len(differences):
        return first
    if has_commas and delimiter == ";" and not are_counts:
        return readings[","]
    if has_commas and delimiter == "," and are_counts:
        return readings["."]
    line = list(cells)[differences[0]]
    raise InputError(
        f"{column.locate_cell(line)}: the mark in {cells[line]!r} could be a decimal mark or a thousands "
        "separator. Save the numbers without thousands separators, as comma-separated text or xlsx"
    )


def parse_finite_columns(table: Table, names: Sequence[str]) -> np.ndarray:
    """The named columns as float64 [rows, len(names)]. A missing or infinite value is an error."""
    values = np.stack([parse_numbers(table.get_column(name)) for name in names], 1)
    for row, index in np.argwhere(~np.isfinite(values))[:1]:
        raise InputError(f"line {list(table.rows)[row]} has no finite value for {names[index]!r}")
    return values
