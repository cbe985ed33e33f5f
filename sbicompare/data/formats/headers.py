"""Separates a table from what surrounds it: titles, units, repeated headers and footnotes."""

import re
from collections.abc import Sequence
from itertools import islice

from sbicompare.core.errors import InputError
from sbicompare.data.dates import looks_like_date
from sbicompare.data.groups import split_grouped_name
from sbicompare.data.tables import Rows, Table, format_names, is_missing, looks_numeric, normalise_name
from sbicompare.data.units import is_time_name

HEADER_SEARCH_ROWS = 100
_UNIT = re.compile(
    r"[(\[].*[)\]]|[%#]|.*yy.*|\S+/\S+|(.* )?per .*|[kcmnuμ]?(m|g|l|s|v|a|hz|pa|mol)|°[cf]|k|d|h|n|min|sec"
    r"|(second|minute|hour|day|week|month|year|date|count|case|death|number|person|individual|unit|thousand)s?|people"
)
_FOOTNOTE = re.compile(r"(data )?(sources?|notes?) ?:", re.IGNORECASE)


def count_filled_cells(row: list[str]) -> int:
    """The number of cells that are not empty."""
    return sum(map(bool, row))


def has_numbers(row: list[str]) -> bool:
    """Whether any cell looks like a number or a date."""
    return any(map(looks_numeric, row))


def has_names(row: list[str], names: Sequence[str]) -> bool:
    """Whether the row has a cell for each name. `cases` stands for a grouped name such as `cases[child]`."""
    cells = set(map(normalise_name, row))
    return all(normalise_name(name) in cells or normalise_name(split_grouped_name(name)[0]) in cells for name in names)


def find_table(rows: Rows, expected_names: Sequence[str]) -> Table | None:
    """The table whose header has all of `expected_names` or, without any, the one that starts above the numbers.

    Arguments:
        rows: A file's rows, without those that are empty.
        expected_names: The columns that the caller needs.
    """
    opening = dict(islice(rows.items(), HEADER_SEARCH_ROWS))
    header_line = _find_named_header(opening, expected_names) if expected_names else _find_any_header(opening)
    if header_line is not None:
        return make_table(rows[header_line], {line: row for line, row in rows.items() if line > header_line})
    first_line = next((line for line, row in opening.items() if has_numbers(row)), None)
    if expected_names or first_line is None:
        return None
    header = [f"column {number}" for number in range(1, len(rows[first_line]) + 1)]
    return Table(header, {line: row for line, row in rows.items() if line >= first_line}, has_header=False)


def make_table(header: list[str], body: Rows) -> Table:
    """The table with this header, without a row of units, repeats of the header or footnotes."""
    rows = {line: row for line, row in body.items() if row != header}
    first_line = next(iter(rows), 0)
    units = rows.pop(first_line) if _starts_with_units(list(islice(rows.values(), HEADER_SEARCH_ROWS))) else []
    if units:
        rows = {line: row for line, row in rows.items() if row != units}
    footer_start = None
    for line in reversed(rows):
        is_footnote = _FOOTNOTE.match(rows[line][0]) is not None
        if not is_footnote and not _is_sentence(rows[line]):
            break
        if is_footnote or line - 1 not in body or rows[line][0].startswith("*"):
            footer_start = line
    if footer_start is not None:
        rows = {line: row for line, row in rows.items() if line < footer_start}
    return Table(header, rows, units=units)


def make_missing_header_error(rows: Rows, expected_names: Sequence[str]) -> InputError:
    """The error for rows in which `find_table` found nothing."""
    if not expected_names:
        return InputError("it has no rows of numbers")
    message = f"no header row has the column(s) {format_names(expected_names)}"
    if (table := find_table(rows, ())) and table.has_header:
        present = set(map(normalise_name, table.header))
        absent = [name for name in expected_names if normalise_name(name) not in present] or expected_names
        message = f"no header row has the column(s) {format_names(absent)}"
        message += f". Its columns are {format_names(filter(None, table.header))}"
    if not "".join(expected_names).isascii():
        message += ". If it is not in UTF-8, UTF-16 or cp1252, give encoding (--encoding)"
    return InputError(message)


def _find_named_header(rows: Rows, names: Sequence[str]) -> int | None:
    """A title may repeat a column's name, so the header is the last of the fullest candidates above the numbers."""
    candidates = {line: count_filled_cells(row) for line, row in rows.items() if has_names(row, names)}
    header_line, maximum_width = None, max(candidates.values(), default=0)
    for line, row in rows.items():
        if candidates.get(line) == maximum_width:
            if not _is_units_below(rows, header_line, row):
                header_line = line
        elif header_line is not None and has_numbers(row):
            break
    return header_line


def _find_any_header(rows: Rows) -> int | None:
    header_line = None
    for line, row in rows.items():
        if has_numbers(row):
            break
        if not all(map(is_missing, row)) and not _is_units_below(rows, header_line, row):
            header_line = line
    return header_line


def _is_units_below(rows: Rows, header_line: int | None, row: list[str]) -> bool:
    """Tells a header above units from a title above a header such as "day, count"."""
    if header_line is None or not _is_units_row(row):
        return False
    header = rows[header_line]
    if count_filled_cells(header) < count_filled_cells(row):
        return False
    return any(map(is_time_name, header)) or not any(map(is_time_name, row))


def _starts_with_units(rows: list[list[str]]) -> bool:
    """A label such as "M" beside missing values is no unit, so one unit must stand above numbers."""
    if len(rows) < 2 or not _is_units_row(rows[0]):
        return False
    return any(not is_missing(unit) and looks_numeric(cell) for row in rows[1:] for unit, cell in zip(rows[0], row))


def _is_units_row(row: list[str]) -> bool:
    cells = [normalise_name(cell) for cell in row if not is_missing(cell)]
    if has_numbers(row) or any(map(looks_like_date, cells)):
        return False
    unit_count = sum(_UNIT.fullmatch(cell) is not None for cell in cells)
    return unit_count > 0 and 2 * unit_count >= len(cells)


def _is_sentence(row: list[str]) -> bool:
    """Whether a row has no value, and starts with several words."""
    words = re.findall(r"[^\W\d]{2,}", row[0])
    return len(words) > 1 and not re.search(r"\d", "".join(row[1:])) and not looks_like_date(row[0])
