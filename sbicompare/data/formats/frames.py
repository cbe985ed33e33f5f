"""DataFrames, Series, dictionaries of columns and structured arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas

from sbicompare.core.errors import InputError
from sbicompare.data.tables import Table, normalise_name

_DATE_TYPES = ("date", "datetime", "datetime64", "period")


def is_frame(source: Any) -> bool:
    """Whether `source` has named columns or an informative index, and so is read by name and not as an array."""
    if isinstance(source, pandas.DataFrame):
        has_default_index = source.index.names == [None] and source.index.equals(pandas.RangeIndex(len(source)))
        return not has_default_index or any(isinstance(name, str) for name in source.columns)
    if isinstance(source, np.ndarray):
        return source.dtype.names is not None
    return isinstance(source, pandas.Series | Mapping) or hasattr(source, "columns")


def get_named_columns(source: Any) -> dict[str, Any]:
    """The columns of a mapping, a structured array, or a DataFrame of any library, by name."""
    names: Any = source.dtype.names if isinstance(source, np.ndarray) else getattr(source, "columns", source)
    return {str(name): source[name] for name in names}


def read_frame(source: Any, expected_names: Sequence[str]) -> Table:
    """A frame as a table whose first row is line 1. The levels of its index are columns too."""
    frame, has_header = _convert_to_dataframe(source, expected_names)
    header, columns = [], []
    column_names = [str(name) for name in frame.columns]
    for level, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        if name is None and values.inferred_type in _DATE_TYPES:
            name = "date"
        if name is not None or not (isinstance(values, pandas.RangeIndex) and values.step > 0):
            heading = "" if name is None else str(name)
            if heading not in column_names:
                header.append(heading)
                columns.append(values.astype(object).where(values.notna(), "NA").tolist())
    cells = frame.astype(object).where(frame.notna(), "NA").to_numpy().T.tolist()
    rows = {line: [str(cell).strip() or "NA" for cell in row] for line, row in enumerate(zip(*columns, *cells), 1)}
    return Table([*header, *column_names], rows, has_header=has_header)


def _convert_to_dataframe(source: Any, expected_names: Sequence[str]) -> tuple[pandas.DataFrame, bool]:
    """The DataFrame, and whether its columns have names of their own."""
    if isinstance(source, pandas.Series):
        labels = {normalise_name(label) for label in source.index if isinstance(label, str)}
        if labels & set(map(normalise_name, expected_names)):  # one row, such as frame.iloc[0]
            return source.to_frame().T.reset_index(drop=True), True
        return source.to_frame(expected_names[0] if len(expected_names) == 1 else "value"), False
    if isinstance(source, pandas.DataFrame):
        has_header = any(isinstance(name, str) for name in source.columns)
        if not has_header and len(source.columns) == len(expected_names):
            source = source.set_axis(list(expected_names), axis=1)
        return source, has_header
    try:
        columns = get_named_columns(source)
        # A Series keeps its index.
        return pandas.DataFrame(
            {name: each if isinstance(each, pandas.Series) else np.atleast_1d(each) for name, each in columns.items()}
        ), True
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"its columns must be one-dimensional and of equal length ({error})") from error
