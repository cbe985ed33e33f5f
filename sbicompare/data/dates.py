"""Text cells as dates. An ambiguous order of day, month and year is an error."""

import contextlib
import re
from datetime import date, timedelta

import pandas

from sbicompare.core.errors import InputError
from sbicompare.data.tables import Column

_DAY_OR_MONTH_FIRST = re.compile(r"(\d\d?)([-./ ]+)(\d\d?)[-./ ]+(\d{4}|\d\d)\.?(?:[ T,].*)?")
_YEAR_FIRST = re.compile(r"\d{4}([-./])\d\d?\1\d\d?(?:[ T].*)?")
_MONTH_NAME = re.compile(r"(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*", re.IGNORECASE)
_WEEKDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?", re.IGNORECASE)
_SPREADSHEET_EPOCH = date(1899, 12, 30)
_YEAR_MONTH_DAY, _DAY_MONTH_YEAR, _MONTH_DAY_YEAR = (1, 3, 4), (4, 3, 1), (4, 1, 3)
"""The groups of _DAY_OR_MONTH_FIRST that hold the year, the month and the day."""


def looks_like_date(text: str) -> bool:
    """Whether a cell has the form of a full date. A bare number does not."""
    text = _remove_weekday(text)
    if _MONTH_NAME.search(text):
        return re.fullmatch(r"\W*\d\d?(st|nd|rd|th)?\W+\d{2,4}([ T,].*)?", _MONTH_NAME.sub(" ", text)) is not None
    return bool(_YEAR_FIRST.fullmatch(text) or _DAY_OR_MONTH_FIRST.fullmatch(text))


def parse_dates(column: Column) -> list[date]:
    """A column's dates, without their times of day. Exactly one order of day, month and year must fit all cells."""
    cells = {line: _remove_weekday(text) for line, text in column.cells.items()}
    matches = {line: match for line, text in cells.items() if (match := _DAY_OR_MONTH_FIRST.fullmatch(text))}
    readings = _read_in_each_order(matches)
    if not readings:
        raise InputError(f"the dates in column {column.name!r} follow no one order of day, month and year")
    for line in matches:
        if len(candidates := sorted({reading[line] for reading in readings})) > 1:
            raise InputError(
                f"{column.locate_cell(line)}: {cells[line]!r} is ambiguous, as it could be day/month or month/day, or "
                f"start with its year ({' or '.join(map(str, candidates))}). Write dates in full as year-month-day"
            )
    return [readings[0].get(line) or _parse_unambiguous_date(text, column, line) for line, text in cells.items()]


def _remove_weekday(text: str) -> str:
    return _WEEKDAY.sub("", text).strip(" ,")


def _read_in_each_order(matches: dict[int, re.Match[str]]) -> list[dict[int, date]]:
    """The plausible readings of dates that start with one or two digits."""
    readings = {}
    for order in (_DAY_MONTH_YEAR, _MONTH_DAY_YEAR, _YEAR_MONTH_DAY):
        with contextlib.suppress(ValueError):
            readings[order] = {line: _make_date(*match.group(*order)) for line, match in matches.items()}
    year_first = readings.pop(_YEAR_MONTH_DAY, None)
    year_last = list(readings.values())
    if year_first is None:
        return year_last
    # Daily dates with two-digit years become annual ones when the day and the year are swapped, and vice versa.
    frequent = [reading for reading in year_last if not _is_annual(reading)]
    if _is_annual(year_first):
        return frequent or [*year_last, year_first]
    is_short_iso = all(match.group(2) == "-" for match in matches.values())
    if is_short_iso and not frequent and not any(map(_is_on_month_boundaries, year_last)):
        return [year_first]
    return [*year_last, year_first]


def _is_annual(reading: dict[int, date]) -> bool:
    days = sorted(set(reading.values()))
    return len(days) > 1 and (days[-1] - days[0]).days > 150 * (len(days) - 1)


def _is_on_month_boundaries(reading: dict[int, date]) -> bool:
    return all(1 in (day.day, (day + timedelta(1)).day) for day in reading.values())


def _make_date(year: str, month: str, day: str) -> date:
    if len(year) == 1 or len(day) > 2:
        raise ValueError
    if len(year) == 4:
        return date(int(year), int(month), int(day))
    return date((1900 if int(year) >= 69 else 2000) + int(year), int(month), int(day))  # the POSIX pivot


def _parse_unambiguous_date(text: str, column: Column, line: int) -> date:
    if re.fullmatch(r"\d{5}(\.0*)?", text):
        return _SPREADSHEET_EPOCH + timedelta(int(float(text)))
    with contextlib.suppress(ValueError):
        return date.fromisoformat(text)
    with contextlib.suppress(ValueError, OverflowError):
        # With less than this, pandas would guess an order, or supply a day or a year.
        has_month_name = re.search(r"[^\W\d]{3}", text) and len(re.findall(r"\d+", text)) > 1
        if has_month_name or re.match(r"\d{4}([-./]\d\d?[-./]\d|\d{4})", text):
            return pandas.Timestamp(re.sub(r"^(\d{8})\.0$", r"\1", text)).date()
    raise InputError(f"{column.locate_cell(line)}: {text[:40]!r} is not a date")
