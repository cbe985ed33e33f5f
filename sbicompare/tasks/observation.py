"""Reads observed values, and aligns them with a task's shape and times."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from datetime import date
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sbicompare.core.errors import InputError
from sbicompare.core.numerics.arrays import as_tensor
from sbicompare.data.formats.sources import is_table
from sbicompare.data.observations import DataSchema, difference_running_totals, read_observation, round_counts
from sbicompare.data.options import DataOptions
from sbicompare.data.tables import MAX_ROWS

_ARRAY_OPTIONS = ("cumulative", "totals", "round")


class Dataset(NamedTuple):
    """An observation, with what its source says about its rows and columns."""

    values: Tensor
    times: tuple[float, ...] | None
    columns: tuple[str, ...]
    ignored_columns: tuple[str, ...]
    has_time_column: bool
    time_unit: str | None
    start_date: date | None


def read_dataset(
    source: Any,
    times: Sequence[float] | None,
    options: DataOptions,
    schema: DataSchema,
    shape: tuple[int, ...] | None,
    task_times: tuple[float, ...] | None,
    model_channel_count: int,
) -> Dataset:
    """Read and check one dataset.

    Arguments:
        source, times, options: As for `Task.observe`.
        schema, shape: As for `align_shape`.
        task_times: The task's present times, which serve an observation that has none.
        model_channel_count: The number of series that the model names, or 0.
    """
    given_times, table = None if times is None else validate_times(times), None
    if is_table(source):
        table = read_observation(source, replace(schema, times=given_times or schema.times), options)
        schema = replace(schema, columns=table.columns)
        source = table.values[:, 0] if table.values.shape[1] == 1 else table.values
    values = align_shape(source, schema, shape)
    if schema.follows_times and model_channel_count:
        check_channel_count(values, model_channel_count)
    if len(schema.values) not in (0, 1, values.shape[-1]):
        raise InputError(f"values names {len(schema.values)} kinds, for {values.shape[-1]} channels.")
    if table is None:
        values = apply_array_options(values, schema, options)
    if values.isnan().all():
        raise InputError("The observation has no values.")
    table_times = table.times if table else None
    row_times = table_times or given_times or choose_times(len(values), task_times, schema.follows_times)
    if row_times and len(row_times) != len(values):
        raise InputError(f"There are {len(row_times)} times, but the observation has {len(values)} rows.")
    if given_times and schema.counts_events and not (options.totals or options.cumulative):
        check_first_interval(values, given_times)
    calendar = table if table and table_times else schema
    ignored_columns = table.ignored_columns if table else ()
    return Dataset(
        values, row_times, schema.columns, ignored_columns, bool(table_times), calendar.time_unit, calendar.start_date
    )


def validate_times(times: Any) -> tuple[float, ...]:
    """`times` as a tuple of finite, increasing floats."""
    values = tuple(as_tensor(times, "times").flatten().tolist())
    if not values or not all(map(math.isfinite, values)) or any(a >= b for a, b in pairwise(values)):
        raise InputError("times must be finite numbers that increase.")
    return values


def check_shapes_match(observed: Sequence[int], simulated: Sequence[int]) -> None:
    """Raise InputError unless the shapes are equal, apart from axes of size 1."""
    if [size for size in observed if size != 1] != [size for size in simulated if size != 1]:
        raise InputError(
            f"The observation has shape {list(observed)}, but a simulated dataset has shape {list(simulated)}."
        )


def align_shape(values: Any, schema: DataSchema, shape: tuple[int, ...] | None) -> Tensor:
    """A copy of `values` as one float64 dataset, without a batch axis of size 1.

    Arguments:
        values: An array of any library.
        schema: What the task expects.
        shape: That of the task's datasets, if it is known. It does not bind a model that follows the data's times.
    """
    dataset = torch.atleast_1d(as_tensor(values, "The observation")).clone()
    has_rows = schema.structure in ("series", "set")
    has_channels = has_rows and max(len(schema.columns), len(schema.values)) > 1
    if len(dataset) == 1 and ((dataset.ndim == 2 and not has_channels) or (dataset.ndim == 3 and has_rows)):
        dataset = dataset[0]
    if schema.follows_times:
        dataset = dataset.flatten() if dataset.shape[1:] == (1,) else dataset
        if len(dataset) > MAX_ROWS:
            raise InputError(f"The observation has {len(dataset):,} rows; the limit is {MAX_ROWS:,}.")
    elif shape:
        check_shapes_match(dataset.shape, shape)
        dataset = dataset.reshape(shape)
    return dataset


def check_channel_count(dataset: Tensor, channel_count: int) -> None:
    """Raise InputError unless a series is [times] for one channel, or [times, channel_count] for several."""
    if dataset.shape[1:] != ((channel_count,) if channel_count > 1 else ()):
        expected = f"[times, {channel_count}]" if channel_count > 1 else "[times]"
        raise InputError(f"The observation has shape {list(dataset.shape)}, but the model needs {expected}.")


def choose_times(row_count: int, task_times: tuple[float, ...] | None, follows_times: bool) -> tuple[float, ...] | None:
    """The times of an observation that comes without any: the task's own, or 1, 2, ... if those are its times too."""
    if not follows_times or (task_times and len(task_times) == row_count):
        return task_times
    if task_times and task_times != tuple(range(1, len(task_times) + 1)):
        shown = ", ".join(f"{time:g}" for time in task_times[:3])
        raise InputError(
            f"The observation has {row_count} rows and no times, but the task has {len(task_times)} times, starting "
            f"with {shown}. Pass times, or add a time column."
        )
    return tuple(map(float, range(1, row_count + 1)))


def check_first_interval(dataset: Tensor, times: tuple[float, ...]) -> None:
    """For counts at evenly spaced `times`, raise InputError if the first would cover a much longer interval."""
    intervals = torch.tensor(times, dtype=torch.float64).diff()
    is_regular = len(intervals) > 1 and torch.allclose(intervals, intervals[0])
    if is_regular and times[0] > 1.5 * intervals[0] and not dataset[0].isnan().all():
        raise InputError(
            f"times are {intervals[0]:g} apart, but the first count would be the total from time 0 to {times[0]:g}. If "
            f"so, pass totals=True; otherwise start with a missing value at time {times[0] - intervals[0]:g}."
        )


def apply_array_options(dataset: Tensor, schema: DataSchema, options: DataOptions) -> Tensor:
    """An array's values after `round` and `cumulative`. Options that name a table's columns are refused."""
    for field in fields(options):
        if field.name not in _ARRAY_OPTIONS and getattr(options, field.name) != field.default:
            raise InputError(f"{field.name} applies to a file or a DataFrame, but the observation is an array.")
    if options.round:
        dataset = torch.from_numpy(round_counts(dataset.numpy(), schema.values))
    if options.cumulative:
        totals, locations = dataset.reshape(len(dataset), -1), [f"row {row + 1}" for row in range(len(dataset))]
        increments = difference_running_totals(totals.numpy(), schema.columns, options.cumulative, locations)
        dataset = torch.from_numpy(increments).reshape(dataset.shape)
    return dataset
