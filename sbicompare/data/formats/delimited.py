"""Delimited text: CSV, TSV and columns separated by spaces."""

import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path

import charset_normalizer

from sbicompare.core.errors import InputError
from sbicompare.data.dates import looks_like_date
from sbicompare.data.formats.headers import (
    HEADER_SEARCH_ROWS,
    find_table,
    has_names,
    has_numbers,
    make_missing_header_error,
    make_table,
)
from sbicompare.data.numerals import is_number
from sbicompare.data.tables import Rows, Table, is_missing, looks_numeric
from sbicompare.data.units import is_time_name

_DELIMITERS = (",", ";", "\t", "|", " ")
_DETECTED_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""In order of precedence: valid UTF-8 is almost never meant as cp1252."""
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z]+(/0)?[!?]|##+\s*($|[,;\t]))", re.IGNORECASE)
"""Spreadsheet errors such as #REF! and ##### are values, not comments."""
_END_MARKER = "\0"


def read_delimited_file(path: Path, expected_names: Sequence[str], encoding: str | None) -> Table:
    """The table in a text file, under the delimiter that fits its opening lines best."""
    lines = list(io.StringIO(_decode_file(path, encoding).replace("\r\r\n", "\n"), newline=None))
    content_lines = (index for index, line in enumerate(lines, 1) if line.strip() and not _COMMENT.match(line))
    opening = lines[: max(islice(content_lines, 2 * HEADER_SEARCH_ROWS), default=0)]
    scores = {delimiter: _score_delimiter(opening, delimiter, expected_names) for delimiter in _DELIMITERS}
    delimiter = max(scores, key=scores.__getitem__)
    table = _parse_table(lines, delimiter, expected_names, check_quotes=True)
    if table is None:
        delimiter = max(_DELIMITERS, key=lambda delimiter: _score_delimiter(opening, delimiter, ()))
        raise make_missing_header_error(_split_lines(opening, delimiter)[0], expected_names)
    if delimiter == " ":
        for line, row in table.rows.items():
            if len(row) < len(table.header):
                raise InputError(f"line {line} has fewer cells than the header's {len(table.header)}. Write NA in gaps")
    return table


def _decode_file(path: Path, encoding: str | None) -> str:
    if encoding:
        try:
            return path.read_bytes().decode(encoding).removeprefix("\ufeff")
        except UnicodeError as error:
            raise InputError(f"it is not in the encoding {encoding!r} ({error})") from error
    # The library ranks matches by how much they resemble prose, which says nothing about a table of numbers.
    matches = charset_normalizer.from_path(path, cp_isolation=_DETECTED_ENCODINGS, threshold=math.inf)
    match = min(matches, key=lambda match: _DETECTED_ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in str(match):
        raise InputError("it is not a text file in UTF-8, cp1252 or UTF-16 with a BOM. Give encoding (--encoding)")
    return str(match)


def _score_delimiter(lines: list[str], delimiter: str, expected_names: Sequence[str]) -> tuple[float, ...]:
    """In order of importance: a header is found, there are numbers, the rows fit the header, and its width."""
    try:
        table = _parse_table(lines, delimiter, expected_names, check_quotes=False)
    except InputError:
        return (0.5,)
    if table is None:
        return (0,)
    width, rows = len(table.header), table.rows.values()
    is_split = width > 1 or not any(mark in table.header[0] for mark in _DELIMITERS[:-1])
    fits = is_split and not any(any(row[width:]) for row in rows)
    if delimiter == " ":
        fits = fits and all(len(row) >= width for row in rows)
    has_values = any(is_number(cell) for row in rows for cell in row)
    indices = [table.find_column(name) for name in expected_names[:1]]
    cells = [cell for index in indices if index is not None for cell in table.get_column_at(index).cells.values()]
    is_numeric = all(is_number(cell) or is_missing(cell) for cell in cells)
    # Headings and notes contain spaces, so any other delimiter that gives two columns takes precedence.
    return 1, has_values and is_split, fits, is_numeric, min(width, 1.5) if delimiter == " " else width


def _parse_table(lines: list[str], delimiter: str, expected_names: Sequence[str], check_quotes: bool) -> Table | None:
    rows, comments, empty_rows = _split_lines(lines, delimiter, check_quotes)
    table = find_table(rows, expected_names)
    if table is None or not table.has_header:
        table = _find_commented_header(rows, comments, delimiter, expected_names) or table
    if table is None:
        return None
    table = _remove_row_names(_restore_numbered_rows(table, comments, delimiter), lines, delimiter)
    # Any row above the first one is the header, its units or a title.
    first_line = next(iter(table.rows), 0)
    header_line = max((line for line in (*rows, *comments) if line < first_line), default=0)
    width, last_line = len(table.header), max(table.rows, default=0)
    empty_rows = {line: row for line, row in empty_rows.items() if line > header_line}
    # pandas writes a missing value in a single column as "".
    quoted = {line: ["NA"] for line in empty_rows if width == 1 and lines[line - 1].strip() == '""'}
    empty_lines = [
        line for line, row in empty_rows.items() if line < last_line and line not in quoted and (width == 1 or row[1:])
    ]
    return replace(
        table, rows=dict(sorted((table.rows | quoted).items())), delimiter=delimiter, empty_lines=empty_lines
    )


def _split_lines(lines: list[str], delimiter: str, check_quotes: bool = False) -> tuple[Rows, dict[int, str], Rows]:
    """The rows with content, the comments and the empty rows, each by the line on which it starts."""
    comments = {line: text.strip() for line, text in enumerate(lines, 1) if _COMMENT.match(text)}
    lines = ["\n" if line in comments else text for line, text in enumerate(lines, 1)]
    if delimiter == " ":
        lines = [text.replace("\t", " ").strip() + "\n" for text in lines]
    reader = csv.reader([*lines, _END_MARKER], delimiter=delimiter, skipinitialspace=True)
    rows: Rows = {}
    empty_rows: Rows = {}
    line = 1
    try:
        for record in reader:
            if check_quotes and reader.line_num > line:
                _check_multiline_record(record, line, delimiter)
            if line <= len(lines) and line not in comments:
                cells = [cell.strip() for cell in record]
                (rows if any(cells) else empty_rows)[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line} is not readable as CSV, and may have an unclosed quote ({error})") from error
    return rows, comments, empty_rows


def _check_multiline_record(record: list[str], line: int, delimiter: str) -> None:
    """Refuses a quoted cell that runs to the end of the file, or that contains what look like further rows."""
    for cell in record:
        continuations = [text.split(delimiter) for text in cell.split("\n")[1:]]
        contains_rows = delimiter != " " and any(
            len(cells) >= max(2, len(record)) and has_numbers([cell.strip() for cell in cells])
            for cells in continuations
        )
        if cell.endswith(_END_MARKER) or contains_rows:
            raise InputError(f"line {line} has an unclosed quote, which would hide the lines after it")


def _split_comment(comment: str, delimiter: str) -> list[str]:
    (cells,) = csv.reader([comment], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in cells]


def _find_commented_header(
    rows: Rows, comments: dict[int, str], delimiter: str, expected_names: Sequence[str]
) -> Table | None:
    """A header that starts with #, as `numpy.savetxt` writes it. Its delimiter may differ from that of the rows."""
    first_line = next((line for line, row in rows.items() if has_numbers(row)), None)
    if first_line is None:
        return None
    for line in [line for line in reversed(comments) if line < first_line][:HEADER_SEARCH_ROWS]:
        for header_delimiter in (delimiter, *_DELIMITERS):
            header = _split_comment(comments[line].lstrip("# "), header_delimiter)
            if len(header) == len(rows[first_line]) and has_names(header, expected_names) and not has_numbers(header):
                return make_table(header, {number: row for number, row in rows.items() if number > line})
    return None


def _restore_numbered_rows(table: Table, comments: dict[int, str], delimiter: str) -> Table:
    """A full row whose label starts with #, such as "#3", is data unless the first column holds numbers or dates."""
    if len(table.header) == 1 or any(looks_numeric(row[0]) or looks_like_date(row[0]) for row in table.rows.values()):
        return table
    candidates = {line: _split_comment(text, delimiter) for line, text in comments.items() if re.match(r"#\w", text)}
    rows = {line: row for line, row in candidates.items() if len(row) == len(table.header) and has_numbers(row)}
    return replace(table, rows=dict(sorted((table.rows | rows).items())))


def _remove_row_names(table: Table, lines: list[str], delimiter: str) -> Table:
    """R's `write.table` starts each row with a name that has no heading: in quotes, or else 1, 2, 3 and so on."""
    width, rows = len(table.header), table.rows
    if not rows or any(len(row) != width + 1 for row in rows.values()) or not any(row[-1] for row in rows.values()):
        return table
    if not all(lines[line - 1].lstrip().startswith('"') for line in rows):
        names = ["0", *(row[0] for row in rows.values())]
        are_row_numbers = all(name.isdecimal() for name in names) and all(
            int(later) in (1, int(earlier) + 1) for earlier, later in pairwise(names)
        )
        # Otherwise 1, 2, 3 could be the days, or the integer parts of numbers with decimal commas.
        starts_with_time = is_time_name(table.header[0]) and not all(
            row[1] == row[0] or looks_like_date(row[1]) for row in rows.values()
        )
        if not are_row_numbers or starts_with_time or (width == 1 and delimiter == ","):
            return table
    return replace(table, header=["", *table.header], units=["", *table.units])
