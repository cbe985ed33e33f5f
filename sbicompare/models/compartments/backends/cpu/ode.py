"""An adaptive ODE solver, with a step size for each lane.

The pool advances by the Dormand-Prince 5(4) pair. A lane that turns out to be stiff finishes its segment alone, by
extrapolation of the linearly implicit Euler method (Hairer and Wanner, "Solving Ordinary Differential Equations II",
sections IV.2 and IV.9). A lane whose solution cannot be continued is marked FAILED.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import RK45

from sbicompare.models.compartments.backends.cpu.interpreter import run_program
from sbicompare.models.compartments.backends.cpu.lanes import (
    CANCELLED,
    CLOCK,
    FAILED,
    OK,
    SCRATCH,
    SEGMENT_END,
    STATE,
    STEP_SIZE,
    TIME,
    WINDOW_END,
    Plan,
    Program,
    Workspace,
    add_scaled_row,
    copy_row,
    fill_row,
    get_time_tolerance,
    read_flag,
    swap_lanes,
)
from sbicompare.models.compartments.jit import compile_with_address, compiled, compiled_with_allocation, inlined

RELATIVE_TOLERANCE = 1e-8
ABSOLUTE_TOLERANCE = 1e-12
"""Times the largest state, if that is below 1, so that a model may use tiny units."""
MAX_STEPS = 100_000
"""In one segment."""
STAGE_COUNT = 7
_COEFFICIENTS = np.zeros((STAGE_COUNT, STAGE_COUNT))
_COEFFICIENTS[:6, :5], _COEFFICIENTS[6, :6] = RK45.A, RK45.B
_NODES, _ERROR_WEIGHTS = np.append(RK45.C, 1.0), np.array(RK45.E)
_LAST_STAGE_DIFFERENCE = _COEFFICIENTS[6] - _COEFFICIENTS[5]
_STEPS_BETWEEN_STIFFNESS_TESTS = 32
_MIN_STIFF_STEPS = 100  # with fewer explicit steps left, the implicit method would not pay
_MAX_STIFF_SIZE = 1000  # state rows; the implicit method factorises a dense matrix
_EXTRAPOLATION_ORDER = 6
# A few consecutive steps of the minimum size are accepted whatever their error, so that a rate may jump when the state
# crosses a threshold. More of them mean a singularity.
_MAX_FORCED_STEPS = 3
_START, _TRIAL_STEP, _ERROR, _SUM, _TARGET, _FORCED_COUNT, _TOLERANCE = range(SCRATCH, SCRATCH + 7)
_ACCEPTED = WINDOW_END  # which only the search for jumps uses otherwise


class OdePlan(NamedTuple):
    """The program and the work rows of the ODE solvers."""

    derivatives: Program
    """That of each state row, then a value that changes whenever the state crosses a threshold in a rate."""
    stage_row: int
    """The first of STAGE_COUNT + 1 blocks of rows: the stages' derivatives, then the state at the start of the step."""


@inlined
def _clamp_time(work: np.ndarray, lane: int, time: float) -> float:
    tolerance = get_time_tolerance(work[SEGMENT_END, lane])
    return min(max(time, work[_START, lane] + tolerance), work[SEGMENT_END, lane] - tolerance)


@inlined
def _scale_error(error: float, before: float, after: float, absolute_tolerance: float) -> float:
    return error / (absolute_tolerance + RELATIVE_TOLERANCE * max(abs(before), abs(after)))


@compiled
def _combine_stages(work: np.ndarray, row: int, stride: int, weights: np.ndarray, count: int, lane_count: int) -> None:
    """Fill the row _SUM with the weighted sum of one state row's first `count` stages."""
    sums, first_stage, weight = work[_SUM], work[row], weights[0]
    for lane in range(lane_count):
        sums[lane] = weight * first_stage[lane]
    for stage in range(1, count):
        if weights[stage] != 0:
            add_scaled_row(sums, work[row + stage * stride], weights[stage], lane_count)


@compiled
def _evaluate_stage(plan: Plan, work: np.ndarray, stage: int, lane_count: int) -> None:
    method, size, steps, sums = plan.method, plan.state_count, work[_TRIAL_STEP], work[_SUM]
    for row in range(size if stage else 0):
        _combine_stages(work, method.stage_row + row, size, _COEFFICIENTS[stage], stage, lane_count)
        state, before = work[STATE + row], work[method.stage_row + STAGE_COUNT * size + row]
        for lane in range(lane_count):
            state[lane] = before[lane] + steps[lane] * sums[lane]
    for lane in range(lane_count):
        work[TIME, lane] = _clamp_time(work, lane, work[CLOCK, lane] + _NODES[stage] * steps[lane])
    run_program(method.derivatives, work, lane_count)
    for row in range(size):
        copy_row(work[method.stage_row + stage * size + row], work[method.derivatives.outputs[row]], lane_count)


@compiled
def _defer_stiff_lanes(plan: Plan, work: np.ndarray, lane_count: int) -> None:
    """Stop the lanes where step size times the dominant eigenvalue, estimated from the last two stages, exceeds 1."""
    size, stage_row, excess = plan.state_count, plan.method.stage_row, work[_ACCEPTED]
    fill_row(excess, 0.0, lane_count)
    for row in range(plan.carried_count):
        _combine_stages(work, stage_row + row, size, _LAST_STAGE_DIFFERENCE, STAGE_COUNT, lane_count)
        for lane in range(lane_count):
            change = work[stage_row + 6 * size + row, lane] - work[stage_row + 5 * size + row, lane]
            excess[lane] += change * change - work[_SUM, lane] * work[_SUM, lane]
    for lane in range(lane_count):
        if excess[lane] > 0 and work[_TARGET, lane] - work[CLOCK, lane] > _MIN_STIFF_STEPS * work[STEP_SIZE, lane]:
            work[_TARGET, lane], work[_TRIAL_STEP, lane] = work[CLOCK, lane], 0.0


@compiled
def _finish_step(plan: Plan, work: np.ndarray, lane_count: int) -> None:
    """Accept or reject each lane's step, and choose its next step size."""
    size, stage_row = plan.state_count, plan.method.stage_row
    errors, steps, sums, accepted = work[_ERROR], work[_TRIAL_STEP], work[_SUM], work[_ACCEPTED]
    tolerances = work[_TOLERANCE]
    fill_row(errors, 0.0, lane_count)
    for row in range(size):
        _combine_stages(work, stage_row + row, size, _ERROR_WEIGHTS, STAGE_COUNT, lane_count)
        state, before = work[STATE + row], work[stage_row + STAGE_COUNT * size + row]
        for lane in range(lane_count):
            error = _scale_error(steps[lane] * sums[lane], before[lane], state[lane], tolerances[lane])
            errors[lane] += error * error + 0 * state[lane]  # NaN if the state overflowed
    for lane in range(lane_count):
        root = np.sqrt(np.sqrt(np.sqrt(np.sqrt(np.float32(errors[lane])))))
        sums[lane] = np.float32(0.9) / (root * np.sqrt(root))  # 0.9 error^(-3/16), close to the usual -1/5
    for lane in range(lane_count):
        step, accepted[lane] = steps[lane], 0.0
        if step == 0:
            continue
        min_step = get_time_tolerance(work[CLOCK, lane]) / 64
        proposal = max(step * (min(sums[lane], 5.0) if sums[lane] > 0.2 else 0.2), min_step)
        work[_FORCED_COUNT, lane] = 0 if errors[lane] <= 1 else work[_FORCED_COUNT, lane] + (step <= min_step)
        if errors[lane] <= 1 or (
            work[_FORCED_COUNT, lane] <= _MAX_FORCED_STEPS and step <= min_step and errors[lane] < math.inf
        ):
            is_last = step == work[_TARGET, lane] - work[CLOCK, lane]
            work[CLOCK, lane] = work[_TARGET, lane] if is_last else min(work[CLOCK, lane] + step, work[_TARGET, lane])
            work[STEP_SIZE, lane], accepted[lane] = max(proposal, work[STEP_SIZE, lane]) if is_last else proposal, 1.0
        elif step <= min_step:
            work[FAILED, lane] = 1.0
        else:
            work[STEP_SIZE, lane] = proposal
    for row in range(size):
        state, before = work[STATE + row], work[stage_row + STAGE_COUNT * size + row]
        first_stage, last_stage = work[stage_row + row], work[stage_row + 6 * size + row]
        for lane in range(lane_count):
            new_state, new_stage, old_state, old_stage = state[lane], last_stage[lane], before[lane], first_stage[lane]
            before[lane] = new_state if accepted[lane] else old_state
            first_stage[lane] = new_stage if accepted[lane] else old_stage


@compiled
def _evaluate_first_lane(plan: Plan, work: np.ndarray, time: float, state: np.ndarray, out: np.ndarray) -> float:
    """Fill `out` with the derivative, and return the last output of `derivatives`."""
    work[TIME, 0] = _clamp_time(work, 0, time)
    for row in range(len(state)):
        work[STATE + row, 0] = state[row]
    run_program(plan.method.derivatives, work, 1)
    for row in range(len(state)):
        out[row] = work[plan.method.derivatives.outputs[row], 0]
    return work[plan.method.derivatives.outputs[-1], 0]


@compiled
def _estimate_jacobian(
    plan: Plan, work: np.ndarray, time: float, state: np.ndarray, derivative: np.ndarray, jacobian: np.ndarray
) -> None:
    """Fill `jacobian` [size + 1, size] with forward differences in each state row, and then in time."""
    size, largest = len(state), 1e6 * work[_TOLERANCE, 0]
    for value in state:
        largest = max(largest, abs(value))
    for row in range(size + 1):
        if row < size:
            value = state[row]
            state[row] = value + 1.5e-8 * max(abs(value), 1e-6 * largest)
            increment = state[row] - value
            _evaluate_first_lane(plan, work, time, state, jacobian[row])
            state[row] = value
        else:
            increment = 1e-8 * max(work[SEGMENT_END, 0] - work[_START, 0], 1e-3 * time)
            _evaluate_first_lane(plan, work, _clamp_time(work, 0, time) + increment, state, jacobian[row])
        for column in range(size):
            jacobian[row, column] = (jacobian[row, column] - derivative[column]) / increment


@compiled
def _factorise_matrix(matrix: np.ndarray, pivots: np.ndarray) -> None:
    """LU in place, with partial pivoting. For a few rows, a call to LAPACK costs more than the arithmetic."""
    for column in range(len(matrix)):
        pivot = column
        for row in range(column + 1, len(matrix)):
            if abs(matrix[row, column]) > abs(matrix[pivot, column]):
                pivot = row
        pivots[column] = pivot
        for index in range(column, len(matrix)):
            matrix[column, index], matrix[pivot, index] = matrix[pivot, index], matrix[column, index]
        for row in range(column + 1, len(matrix)):
            matrix[row, column] = factor = matrix[row, column] / matrix[column, column]
            for index in range(column + 1, len(matrix) if factor != 0 else 0):
                matrix[row, index] -= factor * matrix[column, index]


@compiled
def _solve_in_place(matrix: np.ndarray, pivots: np.ndarray, vector: np.ndarray) -> None:
    for column in range(len(matrix)):
        vector[column], vector[pivots[column]] = vector[pivots[column]], vector[column]
        for row in range(column + 1, len(matrix)):
            vector[row] -= matrix[row, column] * vector[column]
    for row in range(len(matrix) - 1, -1, -1):
        for column in range(row + 1, len(matrix)):
            vector[row] -= matrix[row, column] * vector[column]
        vector[row] /= matrix[row, row]


@compiled_with_allocation
def _solve_stiff_first_lane(plan: Plan, workspace: Workspace) -> bool:
    """Advance lane 0 from CLOCK to SEGMENT_END. Returns whether it got there."""
    work, size, order = workspace.work, plan.state_count, _EXTRAPOLATION_ORDER
    memory, pivots = np.empty((2 * size + 4, size)), np.empty(size, np.int64)
    state, derivative, change = memory[0], memory[1], memory[2]
    matrix, jacobian = memory[3 : 3 + size], memory[3 + size :]
    # Each level has its result, and then how much one more substep would differ from its last. That extrapolates to
    # zero unless a rate jumps in the last substep, which nothing else would notice.
    table = np.empty((order, 2 * size))
    for row in range(size):
        state[row] = work[STATE + row, 0]
    time, end = work[CLOCK, 0], work[SEGMENT_END, 0]
    step, is_new_point, forced_count = end - time, True, 0
    regime = 0.0
    for _ in range(MAX_STEPS):
        if is_new_point:
            regime = _evaluate_first_lane(plan, work, time, state, derivative)
            _estimate_jacobian(plan, work, time, state, derivative, jacobian)
        step = min(step, end - time)
        for level in range(order):
            if read_flag(workspace.cancelled):
                return False
            substep, result, defect = step / (level + 1), table[level, :size], table[level, size:]
            for row in range(size):
                result[row], change[row] = state[row], derivative[row]
                for column in range(size):
                    matrix[row, column] = (row == column) - substep * jacobian[column, row]
            _factorise_matrix(matrix, pivots)
            for index in range(level + 2):
                if index:
                    copy_row(defect, change, size)
                    add_scaled_row(result, change, 1.0, size)
                    _evaluate_first_lane(plan, work, time + index * substep, result, change)
                for row in range(size):
                    change[row] = substep * (change[row] + substep * jacobian[size, row])
                _solve_in_place(matrix, pivots, change)
            for row in range(size):
                defect[row] = (level + 1) * (change[row] - defect[row])
            for lower in range(level - 1, -1, -1):  # Aitken-Neville: table[0] has the highest order
                for row in range(2 * size):
                    difference = table[lower + 1, row] - table[lower, row]
                    table[lower, row] = table[lower + 1, row] + difference * (lower + 1) / (level - lower)
        error = 0.0
        for row in range(size):
            estimate = abs(table[0, row] - table[1, row]) + 0.01 * abs(table[0, size + row])
            error += _scale_error(estimate, state[row], table[0, row], work[_TOLERANCE, 0]) ** 2
        min_step = get_time_tolerance(time) / 64
        may_bisect = error <= 1 and step > 1e4 * min_step
        if may_bisect and _evaluate_first_lane(plan, work, time + step, table[0, :size], change) != regime:
            step, is_new_point = step / 4, False  # the substeps' states are too inexact to locate the threshold
            continue
        forced_count = 0 if error <= 1 else forced_count + (step <= min_step)
        is_new_point = error <= 1 or (step <= min_step and forced_count <= _MAX_FORCED_STEPS and error < math.inf)
        if is_new_point:
            copy_row(state, table[0], size)
            if step == end - time:
                for row in range(size):
                    work[STATE + row, 0] = state[row]
                return True
            time = min(time + step, end)
        elif step <= min_step:
            return False
        factor = 0.85 * error ** (-0.5 / order)
        step = max(step * (min(factor, 5.0) if factor > 0.1 else 0.1), min_step)
    return False


@compile_with_address
def advance_segment(plan: Plan, workspace: Workspace, lane_count: int, is_shared: bool, generator: Any) -> int:
    """Integrate each lane from its CLOCK to its SEGMENT_END, with adaptive steps. Returns a status."""
    work, size = workspace.work, plan.state_count
    before_row, steps = plan.method.stage_row + STAGE_COUNT * size, work[_TRIAL_STEP]
    for lane in range(lane_count):
        work[_START, lane], work[_TARGET, lane], steps[lane] = work[CLOCK, lane], work[SEGMENT_END, lane], 0.0
        work[_FORCED_COUNT, lane] = largest = 0.0
        for row in range(STATE, STATE + size):
            largest = max(largest, abs(work[row, lane]))
        work[_TOLERANCE, lane] = ABSOLUTE_TOLERANCE * (largest if 1e-100 < largest < 1 else 1.0)
        if work[STEP_SIZE, lane] == 0:
            work[STEP_SIZE, lane] = (work[SEGMENT_END, lane] - work[CLOCK, lane]) / 16
    for row in range(size):
        copy_row(work[before_row + row], work[STATE + row], lane_count)
    _evaluate_stage(plan, work, 0, lane_count)
    for step_count in range(1, MAX_STEPS):
        running_count = 0
        for lane in range(lane_count):
            step = min(work[STEP_SIZE, lane], work[_TARGET, lane] - work[CLOCK, lane])
            steps[lane] = step = 0.0 if work[FAILED, lane] else step
            running_count += step > 0
        if running_count == 0 or read_flag(workspace.cancelled):
            break
        for stage in range(1, STAGE_COUNT):
            _evaluate_stage(plan, work, stage, lane_count)
        if step_count % _STEPS_BETWEEN_STIFFNESS_TESTS == 0 and size <= _MAX_STIFF_SIZE:
            _defer_stiff_lanes(plan, work, lane_count)
        _finish_step(plan, work, lane_count)
    for row in range(size):
        copy_row(work[STATE + row], work[before_row + row], lane_count)
    for lane in range(lane_count):
        if work[CLOCK, lane] < work[SEGMENT_END, lane] and not work[FAILED, lane]:
            swap_lanes(work, 0, lane)
            work[FAILED, 0] = size > _MAX_STIFF_SIZE or not _solve_stiff_first_lane(plan, workspace)
            swap_lanes(work, 0, lane)
    copy_row(work[CLOCK], work[SEGMENT_END], lane_count)
    for row in range(STATE, STATE + size):  # a size that is negative within the tolerance is 0
        for lane in range(lane_count):
            work[row, lane] = 0.0 if -1000 * work[_TOLERANCE, lane] < work[row, lane] < 0 else work[row, lane]
    return CANCELLED if read_flag(workspace.cancelled) else OK
