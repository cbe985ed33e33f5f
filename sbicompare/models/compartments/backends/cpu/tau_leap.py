"""The binomial tau-leap, with gamma noise and Euler-Maruyama steps for diffusions.

It is the Euler-multinomial scheme of Bretó, He, Ionides and King, Annals of Applied Statistics 3(1), 2009.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sbicompare.models.compartments.backends.cpu import samplers
from sbicompare.models.compartments.backends.cpu.interpreter import run_program
from sbicompare.models.compartments.backends.cpu.lanes import (
    CANCELLED,
    CLOCK,
    INVALID_RATE,
    OK,
    RATE_TOLERANCE,
    SCRATCH,
    SEGMENT_END,
    STEP_SIZE,
    TIME,
    TOO_MANY_EVENTS,
    Plan,
    Program,
    SparseRows,
    Workspace,
    add_scaled_row,
    copy_row,
    fill_row,
    get_time_tolerance,
    read_flag,
)
from sbicompare.models.compartments.distributions.base import MAX_COUNT
from sbicompare.models.compartments.jit import compile_with_address, compiled, expanded

_STEPS_LEFT, _TRIALS, _PROBABILITY, _HAZARD, _EVENTS = range(SCRATCH, SCRATCH + 5)
_MAX_HAZARD = 64.0  # exp(-64) is 0 beside 1
_SERIES = tuple((-1) ** power / math.factorial(power + 1) for power in range(9))  # of (1 - exp(-x)) / x
_MAX_SERIES_HAZARD = 0.25  # where the series has a relative error of 1e-12


class TauLeapPlan(NamedTuple):
    """The step length, programs and work rows of the tau-leap."""

    step: float
    noise_sds: Program
    noise_row: int
    rates: Program
    """The rate of each transition, then the drift and the sd of each diffusion."""
    group_offsets: np.ndarray
    """Transitions that consume the same compartments are consecutive, and form a group."""
    consumed: SparseRows
    """For each group."""
    produced: SparseRows
    """For each transition, then each diffusion."""
    increment_row: int
    """The first of the rows for each transition's events and each diffusion's increment."""


@compiled
def _compute_exit_probabilities(work: np.ndarray, expected: np.ndarray, trials: np.ndarray, lane_count: int) -> None:
    """1 - exp(-expected / trials), by a series at a small hazard, and then p -> p (2 - p) to double the hazard."""
    hazards, probabilities, largest_bits = work[_HAZARD], work[_PROBABILITY], np.int32(0)
    for lane in range(lane_count):
        hazard = expected[lane] / (trials[lane] if trials[lane] > 1 else 1.0)
        hazards[lane] = hazard = hazard if hazard < _MAX_HAZARD else _MAX_HAZARD
        largest_bits = max(largest_bits, np.float32(hazard).view(np.int32))  # an integer maximum vectorises
    scale, doubling_count = 1.0, 0
    while np.int32(largest_bits).view(np.float32) * scale > _MAX_SERIES_HAZARD:
        scale, doubling_count = scale / 2, doubling_count + 1
    for lane in range(lane_count):
        c, x = _SERIES, hazards[lane] * scale
        square = x * x
        high = (c[4] + c[5] * x) + square * ((c[6] + c[7] * x) + square * c[8])
        probabilities[lane] = x * ((c[0] + c[1] * x) + square * ((c[2] + c[3] * x) + square * high))
    for _ in range(doubling_count):
        for lane in range(lane_count):
            probabilities[lane] *= 2 - probabilities[lane]


@compiled
def _accumulate_rates(work: np.ndarray, rate_rows: np.ndarray, first_row: int, lane_count: int) -> int:
    """Fill the rows from `first_row` with the running total of the expected events of a group's transitions."""
    step_sizes, invalid_count = work[STEP_SIZE], 0
    for index in range(len(rate_rows)):
        rates, totals = work[rate_rows[index]], work[first_row + index]
        for lane in range(lane_count):
            rate, step_size = rates[lane], step_sizes[lane]
            invalid_count += (step_size > 0) & (not ((rate >= -RATE_TOLERANCE) & (rate < MAX_COUNT)))
            totals[lane] = rate * step_size if (rate > 0) & (step_size > 0) else 0.0
        for lane in range(lane_count if invalid_count else 0):
            if MAX_COUNT <= rates[lane] < math.inf:
                return TOO_MANY_EVENTS
        if index:
            add_scaled_row(totals, work[first_row + index - 1], 1.0, lane_count)
    return INVALID_RATE if invalid_count else OK


@expanded
def _sample_group(method: TauLeapPlan, group: int, workspace: Workspace, lane_count: int, generator: Any) -> None:
    """Draw a group's events, remove what they consume, and divide them among its transitions."""
    work, consumed = workspace.work, method.consumed
    first_row = method.increment_row + method.group_offsets[group]
    last_row = method.increment_row + method.group_offsets[group + 1] - 1
    entries = range(consumed.offsets[group], consumed.offsets[group + 1])
    trials, probabilities = work[_TRIALS], work[_PROBABILITY]
    if len(entries) == 0:
        samplers.convert_poisson_to_binomial(work[last_row], trials, probabilities, lane_count)
    else:
        if len(entries) == 1 and consumed.amounts[entries.start] == 1:
            trials = work[consumed.rows[entries.start]]
        else:
            fill_row(trials, math.inf, lane_count)
            for entry in entries:
                sizes, amount = work[consumed.rows[entry]], consumed.amounts[entry]
                for lane in range(lane_count):
                    trials[lane] = min(trials[lane], np.floor(sizes[lane] / amount))
        _compute_exit_probabilities(work, work[last_row], trials, lane_count)
    events = work[first_row if first_row == last_row else _EVENTS]
    samplers.sample_binomial(events, trials, probabilities, lane_count, workspace, generator)
    for entry in entries:
        add_scaled_row(work[consumed.rows[entry]], events, -consumed.amounts[entry], lane_count)
    for row in range(last_row, first_row, -1):
        totals, earlier_totals = work[row], work[row - 1]
        for lane in range(lane_count):
            share = (totals[lane] - earlier_totals[lane]) / totals[lane]
            probabilities[lane] = share if share > 0 else 0.0
        samplers.sample_binomial(work[row], events, probabilities, lane_count, workspace, generator)
        add_scaled_row(events, work[row], -1.0, lane_count)
    if first_row < last_row:
        copy_row(work[first_row], events, lane_count)


@expanded
def _sample_noise(method: TauLeapPlan, workspace: Workspace, lane_count: int, generator: Any) -> int:
    work, shapes = workspace.work, workspace.work[_TRIALS]
    run_program(method.noise_sds, work, lane_count)
    for index in range(len(method.noise_sds.outputs)):
        sds, step_sizes, invalid_count = work[method.noise_sds.outputs[index]], work[STEP_SIZE], 0
        for lane in range(lane_count):
            sd, step_size = sds[lane], step_sizes[lane]
            invalid_count += (step_size > 0) & (not ((sd >= 0) & (sd < MAX_COUNT)))
            shapes[lane] = step_size / (sd * sd) if step_size > 0 else math.inf
        if invalid_count:
            return INVALID_RATE
        samplers.sample_unit_gamma(work[method.noise_row + index], shapes, lane_count, workspace, generator)
    return OK


@expanded
def _sample_diffusions(method: TauLeapPlan, workspace: Workspace, lane_count: int, generator: Any) -> int:
    work, outputs, transition_count = workspace.work, method.rates.outputs, method.group_offsets[-1]
    step_sizes, normals, invalid_count = work[STEP_SIZE], workspace.work_float32[samplers.NORMAL_ROW], 0
    for index in range((len(outputs) - transition_count) // 2):
        drifts, sds = work[outputs[transition_count + 2 * index]], work[outputs[transition_count + 2 * index + 1]]
        increments = work[method.increment_row + transition_count + index]
        samplers.sample_normal(lane_count, workspace, generator)
        for lane in range(lane_count):
            increment = drifts[lane] * step_sizes[lane] + sds[lane] * np.sqrt(step_sizes[lane]) * normals[lane]
            increments[lane] = increment = increment if step_sizes[lane] > 0 else 0.0
            invalid_count += not abs(increment) < math.inf
    return INVALID_RATE if invalid_count else OK


@expanded
def _take_step(method: TauLeapPlan, workspace: Workspace, lane_count: int, generator: Any) -> int:
    """Transitions that consume the same compartments compete for them, so no size falls below zero."""
    work, offsets, produced = workspace.work, method.group_offsets, method.produced
    if _sample_noise(method, workspace, lane_count, generator) != OK:
        return INVALID_RATE
    run_program(method.rates, work, lane_count)
    if _sample_diffusions(method, workspace, lane_count, generator) != OK:
        return INVALID_RATE
    for group in range(len(offsets) - 1):
        rate_rows = method.rates.outputs[offsets[group] : offsets[group + 1]]
        status = _accumulate_rates(work, rate_rows, method.increment_row + offsets[group], lane_count)
        if status != OK:
            return status
    for group in range(len(offsets) - 1):
        _sample_group(method, group, workspace, lane_count, generator)
    for index in range(len(produced.offsets) - 1):
        for entry in range(produced.offsets[index], produced.offsets[index + 1]):
            increments = work[method.increment_row + index]
            add_scaled_row(work[produced.rows[entry]], increments, produced.amounts[entry], lane_count)
    return OK


@compile_with_address
def advance_segment(plan: Plan, workspace: Workspace, lane_count: int, is_shared: bool, generator: Any) -> int:
    """Equal steps, no longer than the model's, that read their rates at their start.

    If the time of a jump depends on the state, it takes one step only, so that the caller looks for the jump again.
    """
    method, work = plan.method, workspace.work
    times, clocks, ends = work[TIME], work[CLOCK], work[SEGMENT_END]
    step_sizes, steps_left, max_step_count = work[STEP_SIZE], work[_STEPS_LEFT], np.int32(0)
    for lane in range(lane_count):
        duration = ends[lane] - clocks[lane]
        count = np.ceil((duration - 2 * get_time_tolerance(ends[lane])) * (1 / method.step) - 1e-9)
        steps_left[lane] = count = count if count > 1 else 1.0
        step_sizes[lane] = duration / count
        max_step_count = max(max_step_count, np.int32(count))
    for _ in range(1 if plan.switches_use_state else max_step_count):
        for lane in range(lane_count):
            times[lane] = clocks[lane] + get_time_tolerance(ends[lane])
        status = _take_step(method, workspace, lane_count, generator)
        if status != OK or read_flag(workspace.cancelled):
            return CANCELLED if status == OK else status
        for lane in range(lane_count):
            steps_left[lane] -= 1
            step_sizes[lane] *= 1.0 if steps_left[lane] > 0 else 0.0
        for lane in range(lane_count):
            clocks[lane] = ends[lane] - steps_left[lane] * step_sizes[lane]
    return OK
