"""A time column's cells as model times."""

import math
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np

from sbicompare.core.errors import InputError
from sbicompare.data.dates import parse_dates
from sbicompare.data.numerals import is_number, parse_numbers
from sbicompare.data.tables import Column, Table, is_missing, normalise_name
from sbicompare.data.times.detection import has_dates
from sbicompare.data.units import DAYS_PER_UNIT, find_time_unit

_CALENDAR_PARTS = ("year", "month", "day")
_FIRST_CALENDAR_YEAR = 1000
_MAX_TIME = 1e12


@dataclass(frozen=True)
class TimeAxis:
    """The times of a table's rows. Model time is (tick + offset) * tick_length / unit_length."""

    name: str
    ticks: np.ndarray
    """[rows], in the column's own unit: days for dates, weeks for `week`."""
    tick_unit: str | None = None
    """None for a column such as `time`, which is in the model's unit."""
    model_unit: str | None = None
    offset: float = 0.0
    start_date: date | None = None
    """The date of model time 1."""
    is_dated: bool = False

    @property
    def ticks_per_unit(self) -> float:
        """The length of the model's unit of time, in ticks."""
        if self.tick_unit is None or self.model_unit is None:
            return 1.0
        return DAYS_PER_UNIT[self.model_unit] / DAYS_PER_UNIT[self.tick_unit]

    def convert_ticks(self, ticks: np.ndarray) -> np.ndarray:
        """Ticks as model times."""
        if self.tick_unit is None or self.model_unit is None:
            return ticks + self.offset
        return (ticks + self.offset) * DAYS_PER_UNIT[self.tick_unit] / DAYS_PER_UNIT[self.model_unit]


def read_time_axis(
    table: Table, name: str, time_unit: str | None, start_date: date | None, *, are_totals: bool = False
) -> TimeAxis:
    """Read a column of numbers or dates.

    Arguments:
        table: The table.
        name: The time column.
        time_unit: The model's unit. Without one, dates are in days and numbers are as written.
        start_date: The date of model time 1, if the model declares it.
        are_totals: Whether each row covers the interval since the previous one, so that the first needs one too.
    """
    column = _get_complete_column(table, name)
    if (dates := _read_dates(table, column)) is not None:
        return _make_date_axis(column.name, dates, time_unit, start_date, are_totals)
    ticks = parse_numbers(column)
    if not np.abs(ticks).max() < _MAX_TIME:
        raise InputError(f"its {name} column has a value too large to be a model time")
    unit_cells = table.units[column.index : column.index + 1]
    tick_unit = next(filter(None, map(find_time_unit, [*unit_cells, column.name])), None)
    if tick_unit == "year" and time_unit and ticks.min() >= _FIRST_CALENDAR_YEAR:
        first_year = start_date.year if start_date else math.floor(ticks.min())
        return TimeAxis(column.name, ticks, tick_unit, time_unit, 1.0 - first_year, start_date)
    return TimeAxis(column.name, ticks, tick_unit, time_unit, start_date=start_date)


def reconcile_with_calendar(table: Table, axis: TimeAxis, excluded: list[str]) -> date | None:
    """Check an automatically chosen numeric column against the calendar columns beside it.

    Returns the date of time 1, if that is declared or if the columns imply it. Raises InputError if they disagree.
    """
    if axis.is_dated:
        return axis.start_date
    names = [name for name in ("date", "year", "month") if name not in map(normalise_name, [axis.name, *excluded])]
    names = [name for name in names if table.find_column(name) is not None]
    remedy = "Choose one with time_column (--time-column)"
    if "date" not in names:
        for name in names if axis.tick_unit else ():
            cells = list(table.get_column(name).cells.values())
            if len(set(cells)) > 1 and (np.diff(axis.ticks) < 0).any() and (np.diff(axis.ticks) > 0).any():
                raise InputError(f"its {axis.name} column seems to start again in each {name}. Give it a date column")
        return axis.start_date
    days = np.array([day.toordinal() for day in parse_dates(_get_complete_column(table, "date"))])
    times, unit_days = axis.convert_ticks(axis.ticks), DAYS_PER_UNIT[axis.model_unit or "day"]
    origins = set((days - np.ceil(times * unit_days - 1e-9) + round(unit_days)).tolist())
    # A column named time beside dates is often the hour of the report.
    spacing = np.diff(np.unique(times)).min(initial=np.inf)
    could_be_hours = axis.tick_unit is None and spacing < times.min() and times.max() <= 24
    if len(origins) == 1 and 0 < (origin := int(origins.pop())) <= date.max.toordinal():
        implied = date.fromordinal(origin)
        if axis.start_date == implied or (axis.start_date is None and not could_be_hours):
            return implied
        if axis.start_date:
            raise InputError(
                f"its {axis.name} and date columns put time 1 on {implied}, not on the model's start, "
                f"{axis.start_date}. {remedy}"
            )
    elif axis.tick_unit is None and axis.start_date is None and not could_be_hours and _is_linear(days, times):
        return None  # time in a unit that the model does not declare
    raise InputError(f"its {axis.name} and date columns disagree about the times of its rows. {remedy}")


def _is_linear(days: np.ndarray, times: np.ndarray) -> bool:
    return bool(np.ptp(days) and np.ptp(times) and np.corrcoef(days, times)[0, 1] > 0.9999)


def _get_complete_column(table: Table, name: str) -> Column:
    column = table.get_column(name)
    for line, text in column.cells.items():
        if is_missing(text):
            raise InputError(f"line {line} has no {column.name}")
    return column


def _read_dates(table: Table, column: Column) -> list[date] | None:
    """The dates in a column, or in the columns year, month and day. None if it holds numbers."""
    name = normalise_name(column.name)
    if name == "day" and all(table.find_column(part) is not None for part in _CALENDAR_PARTS):
        parts = [_get_complete_column(table, part).cells.values() for part in _CALENDAR_PARTS]
        if all(text.isdecimal() and int(text) <= 31 for text in column.cells.values()):
            cells = {
                line: f"{year}-{month}-{day}" if month.isdecimal() else f"{day} {month} {year}"
                for line, year, month, day in zip(column.cells, *parts)
            }
            return parse_dates(Column("year, month, day", column.index, cells, table))
    if name == "date" or has_dates(column) or not any(map(is_number, column.cells.values())):
        return parse_dates(column)
    return None


def _make_date_axis(
    name: str, dates: list[date], time_unit: str | None, start_date: date | None, are_totals: bool
) -> TimeAxis:
    unit_days, days = DAYS_PER_UNIT[time_unit or "day"], np.array([day.toordinal() for day in dates], np.float64)
    if start_date is None:
        # The earliest date is time 1, unless the first row would then cover another interval than the second.
        steps = np.diff(np.unique(days))
        first_interval = unit_days
        if len(steps):
            first_interval = max(steps[0], unit_days) if are_totals else unit_days
            first_interval = steps.min() if steps.min() < math.floor(unit_days) else first_interval
        try:
            start_date = min(dates) + timedelta(int(unit_days - first_interval))
        except OverflowError as error:
            raise InputError(f"its first date, {min(dates)}, is out of range") from error
    return TimeAxis(name, days - start_date.toordinal(), "day", time_unit or "day", unit_days, start_date, True)
