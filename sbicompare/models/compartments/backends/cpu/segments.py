"""Advancing a pool between two observation times, in segments that end wherever a rate may jump."""

from typing import Any

import numpy as np

from sbicompare.models.compartments.backends.cpu.interpreter import run_program
from sbicompare.models.compartments.backends.cpu.lanes import (
    CANCELLED,
    CLOCK,
    OK,
    SCRATCH,
    SEGMENT_END,
    STATE,
    TIME,
    TOO_MANY_JUMPS,
    WINDOW_END,
    Plan,
    Workspace,
    fill_row,
    get_time_tolerance,
    read_flag,
)
from sbicompare.models.compartments.jit import call_address, compiled, expanded

_SUCCESS_COUNT = SCRATCH
_MAX_SEARCH_STEPS = 100_000
_MAX_SHORT_SEGMENTS = 1000


@expanded
def _find_segment_ends(plan: Plan, workspace: Workspace, lane_count: int, stop: float) -> int:
    """Set SEGMENT_END to each lane's next jump, or to `stop`.

    Interval arithmetic proves that no switch changes in a window. The window moves on if so, and is halved if not,
    so no jump is missed, however short the pulse.
    """
    work, tolerance = workspace.work, get_time_tolerance(stop)
    last, may_change = stop - tolerance, work[plan.switches.outputs[0]]
    for lane in range(lane_count):
        work[TIME, lane], work[WINDOW_END, lane] = min(work[CLOCK, lane] + tolerance, last), last
        work[SEGMENT_END, lane], work[_SUCCESS_COUNT, lane] = -1.0, 0.0
    for _ in range(_MAX_SEARCH_STEPS):
        run_program(plan.switches, work, lane_count)
        searching_count = 0
        for lane in range(lane_count):
            if work[SEGMENT_END, lane] >= 0:
                continue
            start, end = work[TIME, lane], work[WINDOW_END, lane]
            if may_change[lane] == 0 and end >= last:
                work[SEGMENT_END, lane] = stop
            elif may_change[lane] == 0:
                work[_SUCCESS_COUNT, lane] += 1
                width = (end - start) * (2 if work[_SUCCESS_COUNT, lane] > 1 else 1)
                work[TIME, lane], work[WINDOW_END, lane] = end, min(end + width, last)
            elif end - start < tolerance / 2:
                work[SEGMENT_END, lane] = end
            else:
                work[WINDOW_END, lane], work[_SUCCESS_COUNT, lane] = (start + end) / 2, 0.0
            searching_count += work[SEGMENT_END, lane] < 0
        if searching_count == 0:
            return OK
        if read_flag(workspace.cancelled):
            return CANCELLED
    return TOO_MANY_JUMPS


@expanded
def _advance_to(plan: Plan, workspace: Workspace, lane_count: int, is_shared: bool, stop: float, generator: Any) -> int:
    """Advance every lane from CLOCK to `stop`. No row of a covariate lies between."""
    work, short_count = workspace.work, 0
    is_synchronous = not plan.switches_use_state and (is_shared or not plan.switches_use_parameters)
    while short_count < _MAX_SHORT_SEGMENTS:
        if len(plan.switches.outputs):
            status = _find_segment_ends(plan, workspace, 1 if is_synchronous else lane_count, stop)
            if status != OK:
                return status
            if is_synchronous:
                fill_row(work[SEGMENT_END], work[SEGMENT_END, 0], lane_count)
            is_short = True
            for lane in range(lane_count):
                is_short &= work[SEGMENT_END, lane] - work[CLOCK, lane] < 16 * get_time_tolerance(stop)
            short_count = short_count + 1 if is_short else 0
        else:
            fill_row(work[SEGMENT_END], stop, lane_count)
        status = call_address(plan.advance_segment, (plan, workspace, lane_count, is_shared, generator))
        if status != OK or read_flag(workspace.cancelled):
            return CANCELLED if status == OK else status
        is_finished = True
        for lane in range(lane_count):
            is_finished &= work[CLOCK, lane] >= stop
        if is_finished:
            return OK
    return TOO_MANY_JUMPS


@compiled
def advance_interval(
    plan: Plan, workspace: Workspace, lane_count: int, is_shared: bool, start: float, end: float, generator: Any
) -> int:
    """Advance the state from `start` to `end`, and run `plan.observe` there. Returns a status.

    `is_shared` says that all lanes have the same parameters, as the particles of a filter do.
    """
    work, jump_times, tolerance = workspace.work, plan.jump_times, get_time_tolerance(end) / 2
    for row in range(STATE + plan.carried_count, STATE + plan.state_count):
        fill_row(work[row], 0.0, lane_count)
    fill_row(work[CLOCK], start, lane_count)
    index, stop = np.searchsorted(jump_times, start + tolerance), -1.0
    while stop < end:
        stop = jump_times[index] if index < len(jump_times) and jump_times[index] < end - tolerance else end
        status = _advance_to(plan, workspace, lane_count, is_shared, stop, generator)
        if status != OK:
            return status
        index += 1
    fill_row(work[TIME], end, lane_count)
    run_program(plan.observe, work, lane_count)
    return OK
