"""A table of text cells: the one form that every file and frame is read into."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

lazy from openpyxl.utils import get_column_letter

from sbicompare.core.errors import InputError

MAX_ROWS = 100_000
"""The maximum number of times in an observation."""
MISSING_VALUES = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "-", "."})

type Rows = dict[int, list[str]]
"""Cells by line number."""


def normalise_name(name: str) -> str:
    """A name without its case, padding, Unicode form, or the apostrophe that keeps it text in a spreadsheet."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").split()).casefold().removeprefix("'")


def is_missing(text: str) -> bool:
    """Whether a cell stands for a missing value."""
    return text.casefold() in MISSING_VALUES


def format_names(names: Iterable[str], limit: int = 12) -> str:
    """The first `limit` names, quoted, for an error message."""
    quoted = [repr(name[:40]) for name in names]
    return ", ".join(quoted if len(quoted) <= limit else [*quoted[:limit], "..."])


@dataclass(frozen=True)
class Column:
    """One column's cells, by line number."""

    name: str
    index: int
    cells: dict[int, str]
    table: Table

    def locate_cell(self, line: int) -> str:
        """The position of a cell, for an error message."""
        return f"{self.table.locate_cell(line, self.index)}, column {self.name!r}"


@dataclass(frozen=True)
class Table:
    """A header and the rows below it."""

    header: list[str]
    rows: Rows
    """Rows with at least one cell that is not empty. A row may be shorter than the header."""
    delimiter: str = ""
    """The delimiter of a text file."""
    sheet_name: str | None = None
    """The sheet of a workbook."""
    has_header: bool = True
    units: list[str] = field(default_factory=list)
    """The row of units below the header."""
    empty_lines: list[int] = field(default_factory=list)
    """Lines that could be either blank rows or missing values."""
    invalid_cells: Mapping[tuple[int, int], str] = frozendict()
    """For (line, column index), why the cell has no usable value. It is an error only in a column that is read."""

    @cached_property
    def _indices(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, name in enumerate(self.header):
            indices[normalise_name(name)].append(index)
        return dict(indices)

    def find_column(self, name: str) -> int | None:
        """The index of the column with this name, in any case and padding, or None."""
        indices = self._indices.get(normalise_name(name), [])
        if len(indices) > 1:  # parameters such as K and k differ by case alone
            indices = [index for index in indices if self.header[index] == name]
            if len(indices) != 1:
                raise InputError(f"more than one column is named {name!r}")
        return indices[0] if indices else None

    def get_column(self, name: str) -> Column:
        """The column with this name. Raises InputError if it is absent or has an invalid cell."""
        index = self.find_column(name)
        if index is None:
            raise InputError(f"it has no column {name!r}. Its columns are {format_names(filter(None, self.header))}")
        column = self.get_column_at(index)
        if self.invalid_cells:
            for line in column.cells:
                if reason := self.invalid_cells.get((line, index)):
                    raise InputError(f"{column.locate_cell(line)} {reason}")
        return column

    def get_column_at(self, index: int) -> Column:
        """The column at this index, without a check for invalid cells."""
        cells = {line: row[index] if index < len(row) else "" for line, row in self.rows.items()}
        return Column(self.header[index], index, cells, self)

    def select_rows(self, lines: Iterable[int]) -> Table:
        """The table with only these lines, in this order."""
        return replace(self, rows={line: self.rows[line] for line in lines})

    @property
    def starts_with_dashes(self) -> bool:
        """Whether the first of several rows has only "-", which can stand for missing values or for no unit."""
        return len(self.rows) > 1 and set(next(iter(self.rows.values()))) <= {"", "-"}

    def locate_cell(self, line: int, index: int) -> str:
        """The position of a cell, as its source's user sees it: "line 3", or "cell B3" in a workbook."""
        if self.sheet_name is None:
            return f"line {line}"
        return f"cell {get_column_letter(index + 1)}{line}"


_NUMBER_OR_DATE = re.compile(r"[-+\u2212]?[.,]?\d[\d.,:/\s'eET+-]*|(?i:true|false)")


def looks_numeric(text: str) -> bool:
    """Whether a cell looks like a number, a Boolean or a date in figures, so that it is not a heading."""
    return _NUMBER_OR_DATE.fullmatch(text) is not None
