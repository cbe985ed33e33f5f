"""The times of an observation: those of the rows, and the times between them at which values are missing."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from sbicompare.core.errors import InputError
from sbicompare.data.tables import MAX_ROWS
from sbicompare.data.times.axis import TimeAxis

_TOLERANCE = 1e-6
"""Relative. It covers float32, and times written with seven significant figures."""
_IRREGULARITY = 1.5
"""Intervals within this ratio, such as calendar months, count as one spacing."""
_BOTH_READINGS = "If they are totals, pass totals=True (--totals); otherwise add the skipped rows, with empty cells"


def match_times(times: np.ndarray, grid: Sequence[float] | np.ndarray) -> np.ndarray:
    """For each time, its index in the increasing `grid` up to rounding error, or -1."""
    points = np.asarray(grid, dtype=np.float64)
    indices = np.searchsorted((points[1:] + points[:-1]) / 2, times)
    tolerance = min(_TOLERANCE * np.abs(points).max(), 1e-2 * np.diff(points).min(initial=np.inf))
    return np.where(np.abs(points[indices] - times) <= tolerance, indices, -1)


def build_time_grid(
    axis: TimeAxis, *, follows_times: bool, counts_events: bool, are_totals: bool, first_starts_at_zero: bool
) -> np.ndarray:
    """The observation's times [times], in increasing order.

    Arguments:
        axis: The times of the rows, all distinct.
        follows_times: Whether the model runs from time 0 to whatever times the data have.
        counts_events: Whether it counts events since the previous time, so that each interval must be right.
        are_totals: Whether the user declared that each row covers the interval since the previous row.
        first_starts_at_zero: Whether the earliest row may cover all the time since 0, being empty or a running total.
    """
    ticks = np.sort(axis.ticks)
    has_calendar_steps = axis.tick_unit is not None and bool((ticks % 1 == 0).all()) and not are_totals
    if has_calendar_steps:
        ticks = _fill_calendar_steps(ticks, axis, follows_times, counts_events)
    elif counts_events and not are_totals:
        _check_no_skipped_rows(ticks, axis)
    if follows_times and (has_calendar_steps or counts_events):
        ticks = _extend_to_time_zero(ticks, axis, has_calendar_steps, counts_events and not first_starts_at_zero)
    return axis.convert_ticks(ticks)


def _make_range(first: float, step: float, count: int, axis: TimeAxis) -> np.ndarray:
    if count > MAX_ROWS:
        raise InputError(f"its {axis.name} column spans more than the limit of {MAX_ROWS:,} rows")
    return first + step * np.arange(count)


def _fill_calendar_steps(ticks: np.ndarray, axis: TimeAxis, follows_times: bool, counts_events: bool) -> np.ndarray:
    """Dates, days and weeks are regular, so those that are skipped are restored."""
    intervals = np.diff(ticks).astype(int) if len(ticks) > 1 else np.ones(1, int)
    step, unit = math.gcd(*intervals.tolist()), f"{axis.tick_unit}s"
    is_regular = step == intervals.min()
    # Rows that are at most one of the model's units apart can only be totals.
    is_ambiguous = counts_events and intervals.min() > math.ceil(axis.ticks_per_unit)
    if is_ambiguous and (not is_regular or (ticks[0] + axis.offset) % step):
        raise InputError(
            f"its rows are at least {intervals.min()} {unit} apart, so each count could be for one {axis.tick_unit} "
            f"or for all the {unit} since the previous row. {_BOTH_READINGS}"
        )
    if not is_regular and (not follows_times or axis.ticks_per_unit > 1):
        if counts_events:
            _check_no_skipped_rows(ticks, axis)
        return ticks
    if counts_events and (index := _find_change_of_spacing(intervals // step)) is not None:
        raise InputError(
            f"its rows are {step} {axis.tick_unit}(s) apart, but {intervals[index]} from time "
            f"{axis.convert_ticks(ticks)[index]:g}. The counts there could be for {step} {axis.tick_unit}(s) each, or "
            f"totals since the previous row. {_BOTH_READINGS}"
        )
    return _make_range(ticks[0], step, round((ticks[-1] - ticks[0]) / step) + 1, axis)


def _find_change_of_spacing(multiples: np.ndarray) -> int | None:
    """The start of a run of intervals that is unlikely to be skipped rows: two of 4 steps or more, or three equal."""
    two_long = (multiples[:-1] >= 4) & (multiples[1:] >= 4)
    three_equal = (multiples[:-2] > 1) & (multiples[:-2] == multiples[1:-1]) & (multiples[:-2] == multiples[2:])
    return min([*np.flatnonzero(two_long).tolist(), *np.flatnonzero(three_equal).tolist()], default=None)


def _check_no_skipped_rows(ticks: np.ndarray, axis: TimeAxis) -> None:
    """Refuses an interval that is about a multiple of the usual one, as a row may have been skipped there."""
    intervals = np.diff(ticks)
    if len(intervals) < 2:
        return
    ((usual, count),) = Counter(intervals.round(6).tolist()).most_common(1)
    usual = usual if count > 1 else intervals.min()
    multiples = intervals / usual
    for index in np.flatnonzero((multiples > _IRREGULARITY) & (np.abs(multiples - multiples.round()) < 0.12))[:1]:
        earlier, later = axis.convert_ticks(ticks[index : index + 2])
        step = usual / axis.ticks_per_unit
        raise InputError(
            f"its rows are {step:g} apart, but none lies between times {earlier:g} and {later:g}. The count at "
            f"{later:g} could be the total since {earlier:g}, or since {later - step:g} with the rows between "
            f"missing. {_BOTH_READINGS}"
        )


def _extend_to_time_zero(ticks: np.ndarray, axis: TimeAxis, has_calendar_steps: bool, counts: bool) -> np.ndarray:
    """Adds earlier times, so that the first row covers one step, and not all the time since the model started."""
    elapsed, intervals = ticks[0] + axis.offset, np.diff(ticks)
    if elapsed <= 0 or not (len(intervals) or has_calendar_steps):
        return ticks
    step = float(intervals.mean()) if len(intervals) else 1.0
    is_regular = np.allclose(intervals, step, rtol=1e-3)
    step_count = elapsed / step
    if is_regular and (has_calendar_steps or axis.is_dated or abs(step_count - round(step_count)) < 1e-3):
        count = math.ceil(step_count - 1e-3) - 1
        return np.concatenate([_make_range(ticks[0] - count * step, step, count, axis), ticks])
    if counts and elapsed > intervals.max() * (1.001 if is_regular else _IRREGULARITY):
        time = axis.convert_ticks(ticks)[0]
        raise InputError(
            f"its first count, at time {time:g}, could be the total since time 0 or cover one interval like the "
            "others. Add a row with empty cells at the time when that count begins"
        )
    return ticks
