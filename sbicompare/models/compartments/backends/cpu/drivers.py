"""The simulator, the particle filter and the exact likelihood of any lowered model.

Each takes `theta` [rows, parameters], the state at `edges[0]` as `states` [rows, carried_count], and the observation
times as `edges[1:]`. Each returns a status, and the interval and the number of lanes at which a failure left the work
array.
"""

import math
from typing import Any

import numpy as np

from sbicompare.models.compartments.backends.cpu.elementary import compute_saturated_exp
from sbicompare.models.compartments.backends.cpu.interpreter import run_program
from sbicompare.models.compartments.backends.cpu.lanes import (
    COLUMN,
    FAILED,
    INVALID_OBSERVATION,
    MEMO_BITS,
    OK,
    POOL,
    STATE,
    STEP_SIZE,
    Plan,
    Workspace,
    copy_row,
    fill_row,
    reset_keys,
)
from sbicompare.models.compartments.backends.cpu.segments import advance_interval
from sbicompare.models.compartments.distributions import registry
from sbicompare.models.compartments.jit import compiled, entry_point, expanded

type Result = tuple[int, int, int]


@compiled
def load_pool(
    plan: Plan, work: np.ndarray, theta: np.ndarray, states: np.ndarray, first: int, stride: int, lane_count: int
) -> None:
    """Start lane i from row first + stride * i."""
    for lane in range(lane_count):
        work[STEP_SIZE, lane] = work[FAILED, lane] = 0.0
        for column in range(theta.shape[1]):
            work[plan.parameter_row + column, lane] = theta[first + stride * lane, column]
        for column in range(plan.carried_count):
            work[STATE + column, lane] = states[first + stride * lane, column]
    run_program(plan.setup, work, lane_count)


@compiled
def _fail_if_negative(plan: Plan, work: np.ndarray, lane: int) -> bool:
    """After an invalid observation: if an ODE took the lane below zero, that is a failed solve and no error."""
    for row in range(STATE, STATE + plan.state_count if plan.is_deterministic else 0):
        if work[row, lane] < 0:
            work[FAILED, lane] = 1.0
    return work[FAILED, lane] != 0


@entry_point
def simulate(
    plan: Plan,
    workspace: Workspace,
    theta: np.ndarray,
    states: np.ndarray,
    edges: np.ndarray,
    out: np.ndarray,
    generator: Any,
) -> Result:
    """Fill `out` [rows, intervals, series], with NaN for a failed solve, and leave the final state in `states`."""
    work, columns = workspace.work, workspace.keys[COLUMN]
    for first in range(0, len(theta), POOL):
        lane_count = min(POOL, len(theta) - first)
        reset_keys(workspace, generator)
        load_pool(plan, work, theta, states, first, 1, lane_count)
        for interval in range(len(edges) - 1):
            status = advance_interval(
                plan, workspace, lane_count, False, edges[interval], edges[interval + 1], generator
            )
            if status == OK:
                status = _sample_observations(plan, work, columns[:lane_count], out[first:, interval], generator)
            if status != OK:
                return status, interval, lane_count
        for lane in range(lane_count):
            for column in range(plan.carried_count):
                states[first + lane, column] = work[STATE + column, lane]
            if work[FAILED, lane]:
                out[first + lane] = math.nan
    return OK, 0, 0


@expanded
def _sample_observations(plan: Plan, work: np.ndarray, lanes: np.ndarray, out: np.ndarray, generator: Any) -> int:
    for series in range(len(plan.distributions)):
        distribution = plan.distributions[series]
        firsts, seconds = work[plan.observe.outputs[2 * series]], work[plan.observe.outputs[2 * series + 1]]
        for lane in lanes:
            if registry.is_valid(distribution, (firsts[lane], seconds[lane])):
                out[lane, series] = registry.sample(distribution, (firsts[lane], seconds[lane], generator))
            elif not _fail_if_negative(plan, work, np.int64(lane)):
                return INVALID_OBSERVATION
    return OK


@expanded
def add_log_densities(plan: Plan, workspace: Workspace, lane_count: int, values: np.ndarray, out: np.ndarray) -> int:
    """Add each lane's log density of `values` to `out`. Sizes are whole numbers, so most lanes hit the memo."""
    work, memo = workspace.work, workspace.memo
    for series in range(len(plan.distributions)):
        distribution, value = plan.distributions[series], values[series]
        if math.isnan(value):
            continue
        firsts, seconds = work[plan.observe.outputs[2 * series]], work[plan.observe.outputs[2 * series + 1]]
        tag, salt = distribution + 1.0, np.float64(value).view(np.uint64) >> np.uint64(13)
        for lane in range(lane_count):
            first, second = firsts[lane], seconds[lane]
            mixed = np.float64(first).view(np.uint64) + (np.float64(second).view(np.uint64) >> np.uint64(7)) + salt
            entry = memo[
                ((mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - MEMO_BITS)
            ]
            if not ((entry[0] == first) & (entry[1] == second) & (entry[2] == value) & (entry[3] == tag)):
                if not registry.is_valid(distribution, (first, second)):
                    if _fail_if_negative(plan, work, lane):
                        continue
                    return INVALID_OBSERVATION
                entry[0], entry[1], entry[2], entry[3] = first, second, value, tag
                entry[4] = registry.compute_log_density(distribution, (value, first, second))
            out[lane] += entry[4]
    return OK


@entry_point
def compute_exact_likelihood(
    plan: Plan,
    workspace: Workspace,
    theta: np.ndarray,
    states: np.ndarray,
    edges: np.ndarray,
    data: np.ndarray,
    out: np.ndarray,
    generator: Any,
) -> Result:
    """Fill `out` [rows] with the log-likelihood of `data` [intervals, series] under deterministic dynamics."""
    for first in range(0, len(theta), POOL):
        lane_count = min(POOL, len(theta) - first)
        load_pool(plan, workspace.work, theta, states, first, 1, lane_count)
        fill_row(out[first:], 0.0, lane_count)
        for interval in range(len(edges) - 1):
            status = advance_interval(
                plan, workspace, lane_count, False, edges[interval], edges[interval + 1], generator
            )
            if status == OK:
                status = add_log_densities(plan, workspace, lane_count, data[interval], out[first:])
            if status != OK:
                return status, interval, lane_count
        for lane in range(lane_count):
            if workspace.work[FAILED, lane]:
                out[first + lane] = -math.inf
    return OK, 0, 0


@compiled
def resample_particles(weights: np.ndarray, ancestors: np.ndarray, uniform: float) -> float:
    """Systematic resampling from log weights, which are overwritten. Returns the log of the mean weight.

    It fills all but the last entry of `ancestors`, which is scratch.
    """
    count, offspring_count, peak = len(weights), len(ancestors) - 1, -math.inf
    for particle in range(count):
        peak = max(peak, weights[particle])
    if peak == -math.inf:
        return peak
    for particle in range(count):
        weights[particle] = compute_saturated_exp(weights[particle] - peak)
    total = 0.0
    for particle in range(count):
        total += weights[particle]
        weights[particle] = total
    # Mark where each particle's offspring end, then sum the marks: there is no branch to mispredict.
    for particle in range(offspring_count + 1):
        ancestors[particle] = 0
    scale = offspring_count / total
    for particle in range(count - 1):
        ancestors[min(int(weights[particle] * scale + uniform), offspring_count)] += 1
    for particle in range(1, offspring_count):
        ancestors[particle] += ancestors[particle - 1]
    return peak + math.log(total / count)


@entry_point
def run_particle_filter(
    plan: Plan,
    workspace: Workspace,
    theta: np.ndarray,
    states: np.ndarray,
    edges: np.ndarray,
    data: np.ndarray,
    particle_count: int,
    out: np.ndarray,
    generator: Any,
) -> Result:
    """Fill `out` [rows] with the log of a bootstrap filter's unbiased estimate of the likelihood of `data`."""
    work, particles = workspace.work, np.empty((2, plan.carried_count, particle_count))
    weights, ancestors = np.empty(particle_count), np.empty(particle_count + 1, np.uint32)
    reset_keys(workspace, generator)
    for index in range(len(theta)):
        load_pool(plan, work, theta, states, index, 0, min(POOL, particle_count))
        out[index], ancestors[:] = 0.0, 0
        for row in range(plan.carried_count):
            particles[0, row, 0] = states[index, row]
        for interval in range(len(edges) - 1):
            before, after = particles[interval % 2], particles[1 - interval % 2]
            fill_row(weights, 0.0, particle_count)
            for first in range(0, particle_count, POOL):
                lane_count = min(POOL, particle_count - first)
                for row in range(plan.carried_count):
                    for lane in range(lane_count):
                        work[np.uint64(STATE + row), lane] = before[row, ancestors[np.uint64(first + lane)]]
                start, end = edges[interval], edges[interval + 1]
                status = advance_interval(plan, workspace, lane_count, True, start, end, generator)
                if status == OK:
                    status = add_log_densities(plan, workspace, lane_count, data[interval], weights[first:])
                if status != OK:
                    return status, interval, lane_count
                for row in range(plan.carried_count):
                    copy_row(after[row, first:], work[STATE + row], lane_count)
            out[index] += resample_particles(weights, ancestors, generator.random())
            if out[index] == -math.inf:
                break
    return OK, 0, 0
