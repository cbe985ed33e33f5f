"""The entry point for every format."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sbicompare.core.errors import InputError
from sbicompare.data.formats.delimited import read_delimited_file
from sbicompare.data.formats.frames import is_frame, read_frame
from sbicompare.data.tables import Table
lazy from sbicompare.data.formats.workbooks import read_workbook  # openpyxl is slow to import

MAX_FILE_BYTES = 50_000_000
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


def is_path(source: Any) -> bool:
    """Whether `source` names a file."""
    return isinstance(source, str | os.PathLike)


def is_table(source: Any) -> bool:
    """Whether `source` is a file or a frame, as opposed to an array."""
    return is_path(source) or is_frame(source)


@contextmanager
def open_table(source: Any, expected_names: Sequence[str], encoding: str | None = None) -> Iterator[Table]:
    """Read a file or a frame. An InputError raised inside the block is prefixed with the source's name.

    Arguments:
        source: A path, a DataFrame, a Series, a dictionary of columns or a structured array.
        expected_names: Columns by which to recognise the header, among titles and other sheets.
        encoding: That of a text file, unless it is UTF-8, UTF-16 or cp1252.
    """
    try:
        if is_path(source):
            table = _read_file(Path(source), expected_names, encoding)
        else:
            table = read_frame(source, expected_names)
        if not table.rows:
            raise InputError("it has no rows below its header")
        for line, row in table.rows.items():
            if any(row[len(table.header) :]):
                raise InputError(f"line {line} has more cells than the header's {len(table.header)}")
        yield table
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror or error}.") from error
    except InputError as error:
        raise InputError(f"Cannot use {Path(source).name if is_path(source) else 'the table'}: {error}.") from error


def _read_file(path: Path, expected_names: Sequence[str], encoding: str | None) -> Table:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_FILE_BYTES // 10**6} MB")
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        return read_workbook(path, expected_names)
    return read_delimited_file(path, expected_names, encoding)
