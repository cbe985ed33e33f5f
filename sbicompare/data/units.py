"""Units of time, and calendar dates as model times."""

import calendar
import math
import re
from collections.abc import Sequence
from datetime import MAXYEAR, date, timedelta

from sbicompare.data.tables import normalise_name

DAYS_PER_UNIT = frozendict(hour=1 / 24, day=1.0, week=7.0, month=365.25 / 12, year=365.25)
_UNIT = re.compile(r"\b(?:epi|iso)?(hour|day|week|month|year)s?\b")
_TIME_NAME = re.compile(rf"{_UNIT.pattern}|(?<!up)date|datum|\b(t|times?|timestamp|onset|fecha|biweek)\b")


def is_time_name(name: str) -> bool:
    """Whether a column's name suggests that it holds times."""
    return _TIME_NAME.search(normalise_name(name)) is not None


def find_time_unit(text: str) -> str | None:
    """The first unit named in a heading such as "week" or "Time (days)", or None."""
    units = _UNIT.findall(normalise_name(text))
    return units[0] if units else None


def convert_date_to_time(day: date, start_date: date, time_unit: str | None = None) -> float:
    """The model time of a date: 1 + (day - start_date) / time_unit.

    Arguments:
        day: The date to convert. A time of day is ignored.
        start_date: The date of model time 1.
        time_unit: "day", "week" or "year" (365.25 days). None stands for "day".
    """
    unit_days = DAYS_PER_UNIT[time_unit or "day"]
    return (day.toordinal() - start_date.toordinal() + unit_days) / unit_days


def convert_time_to_date(time: float, start_date: date, time_unit: str | None = None) -> date:
    """The inverse of `convert_date_to_time`. A time between two dates belongs to the later one, as its counts do."""
    return start_date + timedelta(math.ceil((time - 1) * DAYS_PER_UNIT[time_unit or "day"] - 1e-6))


def extend_times(
    times: Sequence[float], count: int, start_date: date | None, time_unit: str | None
) -> tuple[float, ...]:
    """The next `count` times, at the last spacing of `times`, or in calendar months if their dates are monthly."""
    steps = range(1, count + 1)
    dates = [convert_time_to_date(time, start_date, time_unit) for time in times] if start_date else []
    are_month_ends = all((day + timedelta(1)).day == 1 for day in dates)
    if (
        start_date is None
        or len(dates) < 3
        or dates[-1] == dates[-2]
        or not (are_month_ends or len({day.day for day in dates}) == 1)
    ):
        spacing = times[-1] - (times[-2] if len(times) > 1 else 0.0) or 1.0  # a single row's interval starts at 0
        return tuple(times[-1] + spacing * step for step in steps)
    previous, last = (12 * day.year + day.month - 1 for day in dates[-2:])
    future_times = []
    for year, month_index in (divmod(last + (last - previous) * step, 12) for step in steps):
        if year > MAXYEAR:
            raise OverflowError(f"year {year} is out of range")
        length = calendar.monthrange(year, month_index + 1)[1]
        day = date(year, month_index + 1, length if are_month_ends else min(dates[-1].day, length))
        future_times.append(convert_date_to_time(day, start_date, time_unit))
    return tuple(future_times)
