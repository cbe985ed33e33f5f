"""A particle filter that records its genealogy, from which latent paths are traced."""

import math
from typing import Any

import numpy as np

from sbicompare.models.compartments.backends.cpu.drivers import (
    Result,
    add_log_densities,
    load_pool,
    resample_particles,
)
from sbicompare.models.compartments.backends.cpu.lanes import (
    COLUMN,
    OK,
    POOL,
    STATE,
    Plan,
    Workspace,
    copy_row,
    fill_row,
    reset_keys,
)
from sbicompare.models.compartments.backends.cpu.segments import advance_interval
from sbicompare.models.compartments.distributions import registry
from sbicompare.models.compartments.jit import compiled, entry_point


@compiled
def _compute_coalescence(parents: np.ndarray, offsets: np.ndarray, ancestors: np.ndarray, scratch: np.ndarray) -> float:
    """The probability that two of the resampled `ancestors` descend from one particle of a window's first interval.

    `offsets` locates each of the window's intervals in `parents`.
    """
    count, lineages, offspring_counts = len(ancestors), scratch[0], scratch[1]
    copy_row(lineages, ancestors, count)
    for interval in range(len(offsets) - 1, 0, -1):
        interval_parents = parents[offsets[interval] :]
        for particle in range(count):
            lineages[particle] = interval_parents[lineages[particle]]
    for particle in range(count):
        offspring_counts[lineages[particle]] = 0
    pair_count = 0.0
    for particle in range(count):
        pair_count += 2.0 * offspring_counts[lineages[particle]] + 1
        offspring_counts[lineages[particle]] += 1
    return pair_count / count / count


@compiled
def _trace_paths(
    history: np.ndarray,
    parents: np.ndarray,
    offsets: np.ndarray,
    ancestors: np.ndarray,
    uniform: float,
    out: np.ndarray,
) -> None:
    """Fill `out` [paths, intervals, states] with the lineages of evenly spaced `ancestors`, from a random start."""
    for path in range(len(out)):
        particle = np.int64(ancestors[int((uniform + path / len(out)) * len(ancestors)) % len(ancestors)])
        for interval in range(out.shape[1] - 1, -1, -1):
            for row in range(len(history)):
                out[path, interval, row] = history[row, offsets[interval] + particle]
            particle = np.int64(parents[offsets[interval] + particle])


@entry_point
def sample_ancestral_paths(
    plan: Plan,
    workspace: Workspace,
    theta: np.ndarray,
    states: np.ndarray,
    edges: np.ndarray,
    data: np.ndarray,
    offsets: np.ndarray,
    windows: np.ndarray,
    paths: np.ndarray,
    coalescence: np.ndarray,
    generator: Any,
) -> Result:
    """Run a bootstrap filter for each row. The first arguments and the result are as in `drivers`.

    Arguments:
        offsets: [intervals + 1]. Interval i has offsets[i + 1] - offsets[i] particles.
        windows: The first and last interval of each window, [windows, 2], in order.
        paths: Filled with the state rows of each path, [rows, paths, intervals, state_count]. There may be no paths.
        coalescence: [rows, windows]. A row is filled up to the interval in which all of its weights are zero.
    """
    work, columns, interval_count, max_count = workspace.work, workspace.keys[COLUMN], len(edges) - 1, 0
    for interval in range(interval_count):
        max_count = max(max_count, offsets[interval + 1] - offsets[interval])
    # With no paths to trace, two blocks of states alternate.
    history = np.empty((plan.state_count, offsets[-1] if paths.shape[1] else 2 * max_count))
    parents, weights = np.empty(offsets[-1], np.uint32), np.empty(max_count)
    ancestors, scratch = np.zeros(max_count + 1, np.uint32), np.empty((2, max_count), np.uint32)
    reset_keys(workspace, generator)
    for index in range(len(theta)):
        load_pool(plan, work, theta, states, index, 0, min(POOL, max_count))
        window = block = 0
        for interval in range(interval_count):
            count, previous_block = offsets[interval + 1] - offsets[interval], block
            block = offsets[interval] if paths.shape[1] else interval % 2 * max_count
            fill_row(weights, 0.0, count)
            for first in range(0, count, POOL):
                lane_count = min(POOL, count - first)
                copy_row(columns, ancestors[first:], lane_count)  # an exact kernel reorders these with its lanes
                for row in range(plan.carried_count):
                    destination, source = work[STATE + row], history[row, previous_block:]
                    if interval == 0:
                        fill_row(destination, states[index, row], lane_count)
                    for lane in range(lane_count if interval else 0):
                        destination[lane] = source[columns[lane]]
                start, end = edges[interval], edges[interval + 1]
                status = advance_interval(plan, workspace, lane_count, True, start, end, generator)
                if status == OK:
                    status = add_log_densities(plan, workspace, lane_count, data[interval], weights[first:])
                if status != OK:
                    return status, interval, lane_count
                copy_row(parents[offsets[interval] + first :], columns, lane_count)
                for row in range(plan.state_count):
                    copy_row(history[row, block + first :], work[STATE + row], lane_count)
            next_count = offsets[interval + 2] - offsets[interval + 1] if interval + 1 < interval_count else count
            if resample_particles(weights[:count], ancestors[: next_count + 1], generator.random()) == -math.inf:
                break
            while window < len(windows) and interval == windows[window, 1]:
                window_offsets = offsets[windows[window, 0] : interval + 1]
                coalescence[index, window] = _compute_coalescence(
                    parents, window_offsets, ancestors[:next_count], scratch
                )
                window += 1
            if interval + 1 == interval_count:
                _trace_paths(history, parents, offsets, ancestors[:count], generator.random(), paths[index])
    return OK, 0, 0


@entry_point
def sample_series(distribution: int, firsts: np.ndarray, seconds: np.ndarray, out: np.ndarray, generator: Any) -> None:
    """Fill `out` [n] with a draw for each pair of arguments, or with NaN where they are invalid."""
    for index in range(len(out)):
        is_valid = registry.is_valid(distribution, (firsts[index], seconds[index]))
        out[index] = registry.sample(distribution, (firsts[index], seconds[index], generator)) if is_valid else math.nan
