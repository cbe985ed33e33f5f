"""Exact simulation by a generated kernel."""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from sbicompare.models.compartments.backends.cpu.interpreter import run_program
from sbicompare.models.compartments.backends.cpu.lanes import (
    CANCELLED,
    CLOCK,
    COLUMN,
    GROUP,
    INVALID_RATE,
    KEY_SCRATCH,
    MAX_EVENTS,
    MAX_RATE,
    OK,
    SEGMENT_END,
    STATE,
    STEP_SIZE,
    STRIDE,
    TIME,
    TOO_MANY_EVENTS,
    WINDOW_END,
    Plan,
    Program,
    Workspace,
    copy_row,
    get_time_tolerance,
    read_flag,
)
from sbicompare.models.compartments.jit import compile_with_address, compiled, expanded

# float32 is twice as fast. Within these limits it counts exactly, and resolves every rate that is likely to fire.
_MAX_FLOAT32_EVENTS = 2**15
_MAX_FLOAT32_VALUE = 2.0**23
_STEPS_BETWEEN_POLLS = 2**13
_MAX_EXCESS_EVENTS = 8.0  # in one lane and window: about what it costs to start another window


class GillespiePlan(NamedTuple):
    """The generated kernels of Gillespie's direct method, and the programs that compute their inputs."""

    float32_kernel: int
    """An address, or 0."""
    float64_kernel: int
    coefficients: Program
    sign_rows: np.ndarray
    """The coefficients that decide the sign of a rate. The kernel does not check those rates."""
    excess_rate: Program
    """How wasteful the rates' bounds between TIME and WINDOW_END are. It has no output if no rate is thinned."""
    kernel_row: int
    """Where the float64 kernel's rows start in the work array."""


@intrinsic
def _call_kernel(
    _: Any, address: Any, work: Any, keys: Any, lane_count: Any, counter: Any, max_steps: Any, min_running: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = [context.make_array(signature.args[i])(context, builder, values[i]).data for i in (1, 2)]
        arguments = [*pointers, *values[3:]]
        function = ir.FunctionType(ir.IntType(64), [argument.type for argument in arguments])
        return builder.call(builder.inttoptr(values[0], function.as_pointer()), arguments)

    return types.int64(types.int64, work, keys, *[types.int64] * 4), generate


@compiled
def _compact_lanes(rows: np.ndarray, keys: np.ndarray, lane_count: int, clock_row: int, moved_count: int) -> int:
    """Swap the lanes with time left to the front, with their first `moved_count` rows, and count them."""
    running_count = 0
    for lane in range(lane_count):
        running_count += int(rows[clock_row, lane] > 0)
    # The two lists are filled without branches, which would be unpredictable.
    idle_count = late_count = 0
    for lane in range(running_count):
        keys[KEY_SCRATCH, idle_count] = lane
        idle_count += int(not rows[clock_row, lane] > 0)
    for lane in range(running_count, lane_count):
        keys[KEY_SCRATCH + 1, late_count] = lane
        late_count += int(rows[clock_row, lane] > 0)
    for pair in range(idle_count):
        idle, late = keys[KEY_SCRATCH, pair], keys[KEY_SCRATCH + 1, pair]
        for row in range(moved_count):
            rows[row, idle], rows[row, late] = rows[row, late], rows[row, idle]
        rows[clock_row, idle], rows[clock_row, late] = rows[clock_row, late], rows[clock_row, idle]
        for row in range(KEY_SCRATCH):
            keys[row, idle], keys[row, late] = keys[row, late], keys[row, idle]
    return running_count


@compiled
def _run_kernel(
    kernel: int, rows: np.ndarray, plan: Plan, workspace: Workspace, lane_count: int, is_shared: bool, max_steps: int
) -> int:
    """Step until every lane's time is spent, dropping finished lanes whenever half are idle. Then store the state."""
    work, keys, clock_row = workspace.work, workspace.keys, plan.state_count + len(plan.method.coefficients.outputs)
    status, step_count, running_count = OK, 0, lane_count
    while running_count and status == OK:
        min_running = (running_count + GROUP - 1) // (2 * GROUP) * GROUP
        limit = min(max_steps - step_count, _STEPS_BETWEEN_POLLS)
        steps = _call_kernel(kernel, rows, keys, running_count, workspace.counter[0], limit, min_running)
        step_count += abs(steps)
        workspace.counter[0] += abs(steps)
        if steps < 0 or step_count >= max_steps:
            status = INVALID_RATE if steps < 0 else TOO_MANY_EVENTS
        elif steps == limit:
            status = CANCELLED if read_flag(workspace.cancelled) else OK
        elif min_running:
            moved_count = plan.state_count if is_shared else clock_row
            running_count = _compact_lanes(rows, keys, running_count, clock_row, moved_count)
        else:
            running_count = 0
    for row in range(plan.state_count):
        if is_shared:
            copy_row(work[STATE + row], rows[row], lane_count)
        else:
            for lane in range(lane_count):
                work[STATE + row, keys[COLUMN, lane]] = rows[row, lane]
    return status


@compiled
def _load_rows(rows: np.ndarray, plan: Plan, workspace: Workspace, lane_count: int, is_shared: bool) -> bool:
    """Copy the state and the coefficients to a kernel's rows. Returns whether all are small enough for float32."""
    work, columns, is_small = workspace.work, workspace.keys[COLUMN], True
    coefficient_rows = plan.method.coefficients.outputs
    for row in range(plan.state_count + len(coefficient_rows)):
        is_state, destination = row < plan.state_count, rows[row]
        source = work[STATE + row if is_state else coefficient_rows[row - plan.state_count]]
        if not is_shared:
            for lane in range(lane_count):
                destination[lane] = source[columns[lane]]
        elif is_state:
            copy_row(destination, source, lane_count)
        else:
            value = source[0]
            for lane in range(lane_count):
                destination[lane] = value
        for lane in range(lane_count if is_state or not is_shared else 1):
            is_small &= not abs(destination[lane]) > np.float32(_MAX_FLOAT32_VALUE)
    return is_small


@expanded
def _choose_window(excess_rate: Program, work: np.ndarray, lane_count: int) -> None:
    """Shorten the segment until the rates' bounds over it are finite, and few proposed events will be rejected."""
    width, tolerance = 0.0, get_time_tolerance(work[SEGMENT_END, 0])
    for lane in range(lane_count):
        width = max(width, work[SEGMENT_END, lane] - work[CLOCK, lane])
        work[TIME, lane] = work[CLOCK, lane] + get_time_tolerance(work[SEGMENT_END, lane])
    limit = 2 * work[STEP_SIZE, 0] if work[STEP_SIZE, 0] > 0 else math.inf
    width = width if width < 1.25 * limit else limit
    while True:
        for lane in range(lane_count):
            if work[CLOCK, lane] + 1.001 * width < work[SEGMENT_END, lane]:
                work[SEGMENT_END, lane] = work[CLOCK, lane] + width
            work[WINDOW_END, lane] = max(
                work[SEGMENT_END, lane] - get_time_tolerance(work[SEGMENT_END, lane]), work[TIME, lane]
            )
        run_program(excess_rate, work, lane_count)
        excess_events = 0.0
        for lane in range(lane_count):
            excess_events += work[excess_rate.outputs[0], lane] * (work[SEGMENT_END, lane] - work[CLOCK, lane])
        if excess_events <= _MAX_EXCESS_EVENTS * lane_count or width < 64 * tolerance:
            break
        width = limit = width / 2
    work[STEP_SIZE, 0] = limit


@compile_with_address
def advance_segment(plan: Plan, workspace: Workspace, lane_count: int, is_shared: bool, generator: Any) -> int:
    """Gillespie's direct method. It starts in float32 where that is safe, and goes on in float64 where it is not.

    The kernel reorders its lanes, and `keys[COLUMN]` maps them to columns of the work array. If `is_shared`, the
    lanes differ in their state alone and are exchangeable, so the map is not applied.
    """
    method, work, columns = plan.method, workspace.work, workspace.keys[COLUMN]
    distinct_count, clock_row = 1 if is_shared else lane_count, plan.state_count + len(method.coefficients.outputs)
    is_thinned = len(method.excess_rate.outputs) > 0
    if is_thinned:
        _choose_window(method.excess_rate, work, lane_count)
    for lane in range(0 if is_thinned else lane_count):
        work[TIME, lane] = (work[CLOCK, lane] + work[SEGMENT_END, lane]) / 2
    run_program(method.coefficients, work, distinct_count)
    for row in method.sign_rows:
        is_valid = True
        for lane in range(distinct_count):
            is_valid &= (work[row, lane] >= 0) & (work[row, lane] < MAX_RATE)
        if not is_valid:
            return INVALID_RATE
    rows, rows_float32 = work[method.kernel_row :], workspace.work_float32
    for lane in range(STRIDE):
        rows[clock_row, lane] = work[SEGMENT_END, 0] - work[CLOCK, 0] if lane < lane_count else -1.0
    for lane in range(0 if is_shared else lane_count):
        rows[clock_row, lane] = work[SEGMENT_END, columns[lane]] - work[CLOCK, columns[lane]]
    copy_row(work[CLOCK], work[SEGMENT_END], lane_count)
    if method.float32_kernel and _load_rows(rows_float32, plan, workspace, lane_count, is_shared):
        copy_row(rows_float32[clock_row], rows[clock_row], STRIDE)
        kernel = method.float32_kernel
        if _run_kernel(kernel, rows_float32, plan, workspace, lane_count, is_shared, _MAX_FLOAT32_EVENTS) == OK:
            return OK
        copy_row(rows[clock_row], rows_float32[clock_row], lane_count)
    _load_rows(rows, plan, workspace, lane_count, is_shared)
    status = _run_kernel(method.float64_kernel, rows, plan, workspace, lane_count, is_shared, MAX_EVENTS)
    for lane in range(lane_count if is_thinned and status != OK else 0):  # for the error message
        column = lane if is_shared else np.int64(columns[lane])
        work[TIME, column] = work[WINDOW_END, column] - (rows[clock_row, lane] if rows[clock_row, lane] > 0 else 0.0)
    return status
