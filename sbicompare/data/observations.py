"""A file or a frame as an observation. docs/data-files.md gives the rules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import numpy as np

from sbicompare.core.errors import InputError, make_unknown_name_error
from sbicompare.core.layout import Structure, Values
from sbicompare.data.formats.sources import open_table
from sbicompare.data.groups import pivot_groups
from sbicompare.data.numerals import parse_numbers
from sbicompare.data.options import DataOptions
from sbicompare.data.selection import filter_rows, get_bounds, remove_missing_rows, remove_totals_row
from sbicompare.data.tables import MAX_ROWS, Table, format_names, normalise_name
from sbicompare.data.times.axis import TimeAxis, read_time_axis, reconcile_with_calendar
from sbicompare.data.times.detection import (
    STANDARD_TIME_COLUMNS,
    check_consecutive_rows,
    find_distinguishing_columns,
    find_time_column,
)
from sbicompare.data.times.grid import build_time_grid, match_times
from sbicompare.data.units import is_time_name


@dataclass(frozen=True)
class DataSchema:
    """What a task expects of its data."""

    columns: tuple[str, ...] = ()
    """In channel order. Without any, all columns but the time are read."""
    values: tuple[Values, ...] = ()
    """One kind for all columns, or one for each."""
    structure: Structure | None = None
    times: tuple[float, ...] | None = None
    """The only times that the data may have."""
    follows_times: bool = False
    """Whether the model runs from time 0 to whatever times the data have."""
    counts_events: bool = False
    """Whether a value is a total since the previous time."""
    time_unit: str | None = None
    start_date: date | None = None
    """The date of model time 1."""


@dataclass(frozen=True)
class ObservedTable:
    """The values of a table, and where they came from."""

    values: np.ndarray
    """float64 [rows, columns], in order of time, with NaN for missing values."""
    columns: tuple[str, ...]
    """Empty if neither the task nor the table names them."""
    ignored_columns: tuple[str, ...]
    times: tuple[float, ...] | None = None
    start_date: date | None = None
    time_unit: str | None = None


def read_observation(source: Any, schema: DataSchema, options: DataOptions) -> ObservedTable:
    """Read a file or a frame by name.

    Arguments:
        source: A path, a DataFrame, a Series, a dictionary of columns or a structured array.
        schema: What the task expects.
        options: How to read the table.
    """
    for name in options.columns.keys() - set(schema.columns or options.columns):
        raise make_unknown_name_error("column of the task,", name, schema.columns)
    names = schema.columns or tuple(options.columns)
    headings = [options.columns.get(name, name) for name in names]
    with open_table(source, headings, options.encoding) as table:
        time_column = options.time_column or None
        if options.time_column is None and schema.structure != "set":
            time_column = find_time_column(table, [*headings, *_get_label_columns(options)], bool(schema.time_unit))
        if not names:
            names = _find_data_columns(table, time_column, schema, options)
            headings = list(names)
        all_rows = remove_totals_row(table if time_column is None else remove_missing_rows(table), time_column)
        selected_rows = filter_rows(all_rows, options.where)
        table = pivot_groups(selected_rows, headings, time_column)
        if len(table.rows) > MAX_ROWS:
            raise InputError(f"it has more than the limit of {MAX_ROWS:,} rows")
        used = set(map(normalise_name, ["", time_column or "", *headings, *options.where]))
        if schema.structure != "set" and options.time_column is None:
            used.update(STANDARD_TIME_COLUMNS)
        result = ObservedTable(
            _read_values(table, headings, schema, options.round),
            names if table.has_header or schema.columns else (),
            tuple(name for name in table.header if normalise_name(name) not in used),
        )
        lines = np.array(list(table.rows))
        if time_column is not None:
            result, lines = _arrange_by_time(result, table, time_column, headings, schema, options)
        elif schema.structure != "set" and options.time_column is None:
            check_consecutive_rows(table, headings, _is_series(schema))
        if options.cumulative:
            starts_late = _drops_earlier_rows(all_rows, selected_rows, time_column, options)
            locations = [f"line {line}" for line in lines]
            increments = difference_running_totals(result.values, names, options.cumulative, locations, starts_late)
            result = replace(result, values=increments)
        return result


def round_counts(values: np.ndarray, kinds: Sequence[Values]) -> np.ndarray:
    """Values [..., channels] with the counts rounded, halves to even. Without `kinds`, all values are counts."""
    return np.where([kind == "counts" for kind in kinds] or True, values.round(), values)


def difference_running_totals(
    values: np.ndarray,
    names: Sequence[str],
    cumulative: bool | Sequence[str],
    locations: Sequence[str],
    starts_late: bool = False,
) -> np.ndarray:
    """Running totals [rows, columns] as increments. The increments before and after a missing total are missing.

    Arguments:
        values: The totals, in order of time.
        names: The names of the columns, if they have any.
        cumulative: True for all columns, or the names of those that are running totals.
        locations: Each row's position in the source, for error messages.
        starts_late: Whether earlier rows were left out, so that the first increment is unknown.
    """
    selected = np.ones(values.shape[1], bool)
    if not isinstance(cumulative, bool):
        for name in set(cumulative) - set(names):
            raise make_unknown_name_error("column in cumulative,", name, names)
        selected = np.isin(names, cumulative)
    previous_maximum = np.fmax.accumulate(values, axis=0)
    for row, column in np.argwhere((values < previous_maximum) & selected)[:1]:
        raise InputError(
            f"cumulative is set, but {names[column] if names else 'the total'} decreases from "
            f"{previous_maximum[row, column]:g} to {values[row, column]:g} at {locations[row]}"
        )
    return np.where(selected, np.diff(values, axis=0, prepend=np.nan if starts_late else 0.0), values)


def _is_series(schema: DataSchema) -> bool:
    return schema.structure == "series" or schema.times is not None


def _get_label_columns(options: DataOptions) -> list[str]:
    """The columns in which `where` selects a single value."""
    return [
        name
        for name, condition in options.where.items()
        if isinstance(condition, str | int | float | date) and get_bounds(condition) is None
    ]


def _find_data_columns(
    table: Table, time_column: str | None, schema: DataSchema, options: DataOptions
) -> tuple[str, ...]:
    """For a task that names no columns: all but those that hold times or that `where` uses."""
    excluded = set(map(normalise_name, ["", time_column or "", *options.where]))
    if options.time_column != "" and (schema.structure != "set" or len(table.header) > 1):
        excluded.update(STANDARD_TIME_COLUMNS)
    names = tuple(name for name in table.header if normalise_name(name) not in excluded)
    if _is_series(schema) and time_column is None and options.time_column is None:
        names = tuple(name for name in names if not is_time_name(name)) or names
    if not names:
        raise InputError("it has no column of data")
    return names


def _read_values(table: Table, headings: Sequence[str], schema: DataSchema, should_round: bool) -> np.ndarray:
    kinds = schema.values if len(schema.values) == len(headings) else (schema.values[:1] or ("real",)) * len(headings)
    columns = [table.get_column(heading) for heading in headings]
    values = np.stack([parse_numbers(column, kind == "counts") for column, kind in zip(columns, kinds)], 1)
    if should_round:
        return round_counts(values, kinds if schema.values else ())
    for row, index in np.argwhere((values % 1 > 0) & [kind == "counts" for kind in kinds])[:1]:
        raise InputError(
            f"{columns[index].locate_cell(list(table.rows)[row])}: {values[row, index]:.10g} is not a count. "
            "To round it, pass round=True (--round)"
        )
    return values


def check_distinct_times(table: Table, axis: TimeAxis, headings: Sequence[str]) -> None:
    """Raise InputError if two rows have the same time, naming the columns outside `headings` that tell them apart."""
    first_lines: dict[float, int] = {}
    for line, tick in zip(table.rows, axis.ticks.tolist()):
        if (first_line := first_lines.setdefault(tick, line)) != line:
            message = f"lines {first_line} and {line} have the same {axis.name}"
            if labels := find_distinguishing_columns(table, (first_line, line), [axis.name, *headings]):
                message += f". They differ in {format_names(labels)}: to read one series, use where (--where)"
            raise InputError(message)


def _arrange_by_time(
    result: ObservedTable,
    table: Table,
    time_column: str,
    headings: Sequence[str],
    schema: DataSchema,
    options: DataOptions,
) -> tuple[ObservedTable, np.ndarray]:
    """The values on the observation's times, and the line of each time, or 0."""
    are_totals = options.totals or (options.cumulative is True and schema.counts_events)
    axis = read_time_axis(
        table, time_column, schema.time_unit, schema.start_date, are_totals=are_totals and schema.counts_events
    )
    start_date = axis.start_date
    if options.time_column is None:
        start_date = reconcile_with_calendar(table, axis, list(headings))
    check_distinct_times(table, axis, headings)
    times, values, lines = axis.convert_ticks(axis.ticks), result.values, np.array(list(table.rows))
    first = times.argmin()
    is_first_missing = bool(np.isnan(values[first]).all())
    if axis.is_dated and schema.start_date and times[first] <= 0 and (schema.counts_events or times[first] < 0):
        text = table.get_column(time_column).cells[lines[first]]
        raise InputError(f"its first date, {text}, is before the model's start, {schema.start_date}")
    if schema.times is None:
        grid = build_time_grid(
            axis,
            follows_times=schema.follows_times,
            counts_events=schema.counts_events,
            are_totals=are_totals,
            first_starts_at_zero=is_first_missing or options.cumulative is True,
        )
    else:
        grid = np.array(schema.times)
    indices = match_times(times, grid)
    if axis.is_dated and schema.start_date is None and indices.min() < 0 and _are_proportional(np.sort(times), grid):
        indices, start_date = times.argsort().argsort(), None  # the task's times have their own origin and unit
    for row in np.flatnonzero(indices < 0)[:1]:
        raise InputError(f"line {lines[row]} is at time {times[row]:.10g}, which is not one of the task's times")
    if len(set(indices.tolist())) < len(indices):
        raise InputError(f"two values of {axis.name} differ only by rounding error")
    grid_values, grid_lines = np.full((len(grid), values.shape[1]), np.nan), np.zeros(len(grid), int)
    grid_values[indices], grid_lines[indices] = values, lines
    # A row at time 0 that is empty, or that has running totals of 0, only marks the start of the first interval.
    is_marker = is_first_missing or (options.cumulative is True and not values[first].any())
    if is_marker and schema.counts_events and schema.times is None and grid[0] == 0 and len(grid) > 1:
        grid, grid_values, grid_lines = grid[1:], grid_values[1:], grid_lines[1:]
    time_unit = schema.time_unit or (axis.tick_unit if schema.times is None else None)
    arranged = replace(
        result, values=grid_values, times=tuple(grid.tolist()), start_date=start_date, time_unit=time_unit
    )
    return arranged, grid_lines


def _are_proportional(times: np.ndarray, grid: np.ndarray) -> bool:
    if len(times) != len(grid):
        return False
    ratios = np.diff(times) / np.diff(grid)
    return bool(np.allclose(ratios, ratios[:1], rtol=0.1))


def _drops_earlier_rows(all_rows: Table, table: Table, time_column: str | None, options: DataOptions) -> bool:
    """Whether `where` left out earlier rows of the same series."""
    labels = {name: options.where[name] for name in _get_label_columns(options)}
    series = filter_rows(all_rows, labels)
    if len(series.rows) == len(table.rows):
        return False
    if time_column is None:
        return min(series.rows) < min(table.rows)
    ticks = dict(zip(series.rows, read_time_axis(series, time_column, None, None).ticks))
    return min(ticks.values()) < min(ticks[line] for line in table.rows)
