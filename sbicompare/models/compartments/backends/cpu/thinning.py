"""Exact simulation by the interpreter, for models that are too large for a generated kernel.

It uses thinning (Lewis and Shedler, Naval Research Logistics Quarterly 26(3), 1979).
Candidate events arrive at an upper bound of the total rate over a window of time, which interval arithmetic gives,
and each is accepted with the ratio of the true rate to the bound. The window adapts, and affects only the speed.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sbicompare.models.compartments.backends.cpu.interpreter import run_program
from sbicompare.models.compartments.backends.cpu.lanes import (
    CANCELLED,
    CLOCK,
    INVALID_RATE,
    KEY_SCRATCH,
    MAX_EVENTS,
    MAX_RATE,
    OK,
    RATE_TOLERANCE,
    SCRATCH,
    SEGMENT_END,
    STEP_SIZE,
    TIME,
    TOO_MANY_EVENTS,
    WINDOW_END,
    Plan,
    Program,
    SparseRows,
    Workspace,
    copy_row,
    get_time_tolerance,
    read_flag,
    swap_lanes,
)
from sbicompare.models.compartments.jit import compile_with_address, compiled

_PICK, _CHOICE, _END = range(SCRATCH, SCRATCH + 3)
_STEPS_BETWEEN_COMPACTIONS = 16


class ThinningPlan(NamedTuple):
    """The programs of exact simulation with rates that vary continuously in time."""

    bound: Program
    """The upper bound of the total rate between TIME and WINDOW_END."""
    rates: Program
    """If it has no instructions of its own, `bound` has already evaluated its outputs."""
    changes: SparseRows


@compiled
def _propose_events(work: np.ndarray, bounds: np.ndarray, lane_count: int, generator: np.random.Generator) -> int:
    """Move each lane to its next candidate event or the end of its window. The pick is infinite if there is none."""
    for lane in range(lane_count):
        time, window, bound = work[TIME, lane], work[STEP_SIZE, lane], bounds[lane]
        work[_PICK, lane], work[_CHOICE, lane] = math.inf, 0.0
        if time >= work[_END, lane]:
            continue
        if not bound < MAX_RATE:
            if window <= get_time_tolerance(time):
                return INVALID_RATE
            work[STEP_SIZE, lane] = window / 2
            continue
        candidate = time + generator.standard_exponential() / bound
        if candidate < work[WINDOW_END, lane]:
            work[TIME, lane], work[_PICK, lane] = candidate, generator.random() * bound
        else:
            work[TIME, lane] = work[WINDOW_END, lane]
            if work[TIME, lane] < work[_END, lane]:
                work[STEP_SIZE, lane] = 2 * window
    return OK


@compiled
def _fire_events(method: ThinningPlan, work: np.ndarray, lane_count: int) -> int:
    picks, choices, changes, invalid_count = work[_PICK], work[_CHOICE], method.changes, 0
    for row in method.rates.outputs:
        rates = work[row]
        for lane in range(lane_count):
            rate = rates[lane]
            invalid_count += not ((rate >= -RATE_TOLERANCE) & (rate < MAX_RATE))
            picks[lane] -= rate if rate > 0 else 0.0
            choices[lane] += 1.0 if picks[lane] >= 0 else 0.0
    if invalid_count:
        return INVALID_RATE
    for lane in range(lane_count):
        if picks[lane] < 0:
            choice = int(choices[lane])
            for entry in range(changes.offsets[choice], changes.offsets[choice + 1]):
                work[changes.rows[entry], lane] += changes.amounts[entry]
        elif picks[lane] < math.inf:  # rejected
            work[STEP_SIZE, lane] = max(work[STEP_SIZE, lane] / 2, get_time_tolerance(work[TIME, lane]))
    return OK


@compile_with_address
def advance_segment(plan: Plan, workspace: Workspace, lane_count: int, is_shared: bool, generator: Any) -> int:
    """Simulate each lane to its SEGMENT_END by thinning (Lewis and Shedler, 1979). Returns a status."""
    method, work, swaps = plan.method, workspace.work, workspace.keys[KEY_SCRATCH:]
    for lane in range(lane_count):
        tolerance = get_time_tolerance(work[SEGMENT_END, lane])
        work[_END, lane] = work[SEGMENT_END, lane] - tolerance
        work[TIME, lane] = min(work[CLOCK, lane] + tolerance, work[_END, lane])
        if work[STEP_SIZE, lane] == 0:
            work[STEP_SIZE, lane] = work[SEGMENT_END, lane] - work[CLOCK, lane]
    status, active_count, swap_count = TOO_MANY_EVENTS, lane_count, 0
    for step in range(1, MAX_EVENTS):
        running_count = 0
        for lane in range(active_count):
            work[WINDOW_END, lane] = min(work[TIME, lane] + work[STEP_SIZE, lane], work[_END, lane])
            running_count += work[TIME, lane] < work[_END, lane]
        if running_count == 0:
            status = OK
            break
        if step % _STEPS_BETWEEN_COMPACTIONS == 0 and 2 * running_count <= active_count:
            for lane in range(running_count):
                while work[TIME, lane] >= work[_END, lane]:
                    active_count -= 1
                    if work[TIME, active_count] < work[_END, active_count]:
                        swap_lanes(work, lane, active_count)
                        swaps[0, swap_count], swaps[1, swap_count] = lane, active_count
                        swap_count += 1
            active_count = running_count
        run_program(method.bound, work, active_count)
        if _propose_events(work, work[method.bound.outputs[0]], active_count, generator) != OK:
            return INVALID_RATE
        run_program(method.rates, work, active_count)
        if _fire_events(method, work, active_count) != OK:
            return INVALID_RATE
        if read_flag(workspace.cancelled):
            return CANCELLED
    for index in range(swap_count - 1, -1, -1):
        swap_lanes(work, np.int64(swaps[0, index]), np.int64(swaps[1, index]))
    copy_row(work[CLOCK], work[SEGMENT_END], lane_count)
    return status
