"""Covariates: named columns against model times."""

import os
from collections.abc import Sequence
from datetime import date

import numpy as np

from sbicompare.core.errors import InputError
from sbicompare.data.formats.sources import open_table
from sbicompare.data.numerals import parse_finite_columns
from sbicompare.data.observations import check_distinct_times
from sbicompare.data.times.axis import read_time_axis, reconcile_with_calendar
from sbicompare.data.times.detection import find_time_column


def read_covariates(
    path: str | os.PathLike[str],
    names: Sequence[str],
    *,
    time_unit: str | None = None,
    start_date: date | None = None,
    time_column: str | None = None,
    encoding: str | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Read a covariates file. Times may be negative or fractional, and no row is added between them.

    Arguments:
        path: A file in any format that observations may have.
        names: The columns to read. Each needs a finite value in every row.
        time_unit: The model's unit, to which dates and columns such as `week` are converted.
        start_date: The date of model time 1. A file with dates needs it.
        time_column: The time column, if it cannot be found by its name or its dates.
        encoding: That of a text file, unless it is UTF-8, UTF-16 or cp1252.

    Returns:
        Increasing model times [rows] and values [rows, len(names)], both float64.
    """
    with open_table(path, names, encoding) as table:
        name = time_column or find_time_column(table, names, time_unit is not None)
        if name is None:
            raise InputError("it has no time, day or date column")
        axis = read_time_axis(table, name, time_unit, start_date)
        if start_date is None and axis.offset:
            raise InputError(f"column {name!r} follows the calendar, so the model needs a start in [data]")
        if time_column is None:
            reconcile_with_calendar(table, axis, list(names))
        check_distinct_times(table, axis, names)
        order = axis.ticks.argsort()
        return axis.convert_ticks(axis.ticks)[order], parse_finite_columns(table, names)[order]
