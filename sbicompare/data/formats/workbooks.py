"""Spreadsheets: xlsx through openpyxl, whose cost follows the cells in use, and xls and ods through calamine."""

import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from zipfile import ZipFile

import openpyxl
import python_calamine
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from sbicompare.core.errors import InputError
from sbicompare.data.formats.headers import find_table, make_missing_header_error
from sbicompare.data.numerals import is_number
from sbicompare.data.tables import Rows, Table, format_names

MAX_CELLS = 20_000_000
MAX_UNCOMPRESSED_BYTES = 500_000_000


@dataclass
class _Sheet:
    name: str
    is_visible: bool
    rows: Rows = field(default_factory=dict)
    invalid_cells: dict[tuple[int, int], str] = field(default_factory=dict)
    merged_ranges: list[tuple[int, int, int, int]] = field(default_factory=list)
    """First line, last line, first column index and last column index."""


def read_workbook(path: Path, expected_names: Sequence[str]) -> Table:
    """The table in the one sheet that has it. A hidden sheet is used only if no visible sheet has it."""
    read_sheets = _read_xlsx_sheets if path.suffix.lower() in (".xlsx", ".xlsm") else _read_calamine_sheets
    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles and extensions
            sheets = list(read_sheets(path))
    except InputError, OSError:
        raise
    except Exception as error:  # a damaged archive raises errors of many types
        raise InputError(f"it is not a readable workbook ({type(error).__name__}: {error})") from error
    for is_visible in (True, False):
        candidates = (_find_sheet_table(sheet, expected_names) for sheet in sheets if sheet.is_visible == is_visible)
        tables = [table for table in candidates if table is not None]
        tables = [table for table in tables if table.rows] or tables
        if len(tables) > 1:
            names = format_names(str(table.sheet_name) for table in tables)
            raise InputError(f"more than one of its sheets could be the data ({names}). Hide or delete the others")
        if tables:
            return tables[0]
    raise make_missing_header_error(max((sheet.rows for sheet in sheets), key=len, default={}), expected_names)


def _find_sheet_table(sheet: _Sheet, expected_names: Sequence[str]) -> Table | None:
    _resolve_merged_cells(sheet)
    table = find_table(sheet.rows, expected_names)
    if table is None:
        return None
    first_line, last_line = min(table.rows, default=0), max(table.rows, default=0)
    header_line = max((line for line in sheet.rows if line < first_line), default=first_line)
    empty_lines = [line for line in range(header_line + 1, last_line) if line not in sheet.rows]
    # Unlike in a text file, a cell to the right of the header cannot have shifted the others.
    rows = {line: row[: len(table.header)] for line, row in table.rows.items() if any(row[: len(table.header)])}
    if not expected_names:
        rows = table.rows
    return replace(table, rows=rows, sheet_name=sheet.name, empty_lines=empty_lines, invalid_cells=sheet.invalid_cells)


def _resolve_merged_cells(sheet: _Sheet) -> None:
    """A merged label applies to each of its rows. A merged number belongs to no one row or column."""
    lines = list(sheet.rows)
    for first_line, last_line, first_index, last_index in sheet.merged_ranges:
        first_row = sheet.rows.get(first_line, [])
        text = first_row[first_index] if first_index < len(first_row) else ""
        for line in lines[bisect_left(lines, first_line) : bisect_right(lines, last_line)]:
            row = sheet.rows[line]
            if is_number(text):
                for index in range(first_index, last_index + 1):
                    sheet.invalid_cells[line, index] = "is merged with other cells. Give each cell its own value"
            elif text:
                row += [""] * (first_index + 1 - len(row))
                row[first_index] = text


class _FormulaAwareParser(WorkSheetParser):
    """openpyxl's streaming parser. Its public readers give either merged ranges or bounded memory, but not both."""

    def parse_cell(self, element: Any) -> dict[str, Any]:
        cell = super().parse_cell(element)
        has_formula = element.find(FORMULA_TAG) is not None
        # A formula whose cached value is "" has the type "str".
        return cell | {"is_uncached": has_formula and cell["value"] is None and element.get("t") != "str"}


def _read_xlsx_sheets(path: Path) -> Iterator[_Sheet]:
    with ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
            raise InputError(f"uncompressed, it is larger than the limit of {MAX_UNCOMPRESSED_BYTES // 10**6} MB")
    cell_count = 0
    with closing(openpyxl.load_workbook(path, read_only=True, keep_links=False)) as book:
        for worksheet in book.worksheets:
            sheet = _Sheet(worksheet.title, worksheet.sheet_state == "visible")
            with worksheet._get_source() as source:
                parser = _FormulaAwareParser(
                    source, worksheet._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats
                )
                for line, cells in parser.parse():
                    cell_count += _add_xlsx_row(sheet, line, cells)
                    if cell_count > MAX_CELLS:
                        raise InputError(f"its rows span more than the limit of {MAX_CELLS:,} cells")
            for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
                sheet.merged_ranges.append((merged.min_row, merged.max_row, merged.min_col - 1, merged.max_col - 1))
            yield sheet


def _add_xlsx_row(sheet: _Sheet, line: int, cells: list[dict[str, Any]]) -> int:
    """Adds a row unless it is empty, and returns its width."""
    texts = {}
    for cell in cells:
        index = cell["column"] - 1
        if cell["is_uncached"]:
            texts[index] = "="  # not a missing value, so that the row is kept
            reason = "is a formula with no cached value. Open the workbook in a spreadsheet program and save it"
            sheet.invalid_cells[line, index] = reason
        elif cell["value"] is not None and (text := str(cell["value"]).strip()):
            texts[index] = text
    width = max(texts, default=-1) + 1
    if width:
        sheet.rows[line] = [texts.get(index, "") for index in range(width)]
    return width


def _check_ods_cells(path: Path) -> None:
    """calamine reads an ods file's merged and uncached cells as empty, which would make them missing values."""
    with ZipFile(path) as archive, archive.open("content.xml") as content:
        for _, element in ElementTree.iterparse(content):
            attributes = {name.rpartition("}")[2]: value for name, value in element.items()}
            spans = (attributes.get(f"number-{axis}-spanned", "1") for axis in ("rows", "columns"))
            if "value" in attributes and any(span != "1" for span in spans):
                raise InputError(f"a cell with the number {attributes['value']} is merged with others. Unmerge it")
            if "formula" in attributes and "value-type" not in attributes:
                raise InputError(f"the formula {attributes['formula']!r} has no cached value. Open and save the file")
            element.clear()


def _read_calamine_sheets(path: Path) -> Iterator[_Sheet]:
    has_merged_ranges = path.suffix.lower() != ".ods"
    if not has_merged_ranges:
        _check_ods_cells(path)
    with python_calamine.CalamineWorkbook.from_path(path) as book:
        for metadata in book.sheets_metadata:
            worksheet = book.get_sheet_by_name(metadata.name, load_merged_cells=has_merged_ranges)
            if worksheet.total_height * worksheet.total_width > MAX_CELLS:
                raise InputError(f"sheet {metadata.name!r} spans more than the limit of {MAX_CELLS:,} cells")
            sheet = _Sheet(metadata.name, metadata.visible == python_calamine.SheetVisibleEnum.Visible)
            grid: list[list[Any]] = worksheet.to_python(skip_empty_area=False, preserve_errors=True)
            for line, cells in enumerate(grid, 1):
                row = [
                    cell.value if isinstance(cell, python_calamine.CellError) else str(cell).strip() for cell in cells
                ]
                if any(row):
                    sheet.rows[line] = row
            merged_ranges = worksheet.merged_cell_ranges if has_merged_ranges else []
            for (top, left), (bottom, right) in merged_ranges:
                sheet.merged_ranges.append((top + 1, bottom + 1, left, right))
            yield sheet
