"""The memory layout of a pool of lanes. A lane is one simulation or one particle: a column of the work array."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from sbicompare.models.compartments import ir
from sbicompare.models.compartments.jit import compiled, inlined

GROUP = 16
"""Lanes that one iteration of a vectorised loop advances."""
POOL = 256
"""Lanes that share one work array, which then fits the first-level cache."""
STRIDE = POOL + GROUP
"""The length of a row. A power of two would make rows collide in the cache."""

# The first rows of the work array. The state follows: compartments, diffusions, then counts of transitions.
TIME, WINDOW_END, CLOCK, SEGMENT_END, STEP_SIZE, FAILED, SCRATCH = range(7)
STATE = SCRATCH + 7

# The rows of `Workspace.keys`.
FIRST_KEY, SECOND_KEY, COLUMN, KEY_SCRATCH = range(4)
_KEY_ROW_COUNT = KEY_SCRATCH + 2
MEMO_BITS = 11

OK, INVALID_RATE, TOO_MANY_EVENTS, INVALID_OBSERVATION, TOO_MANY_JUMPS, CANCELLED = range(6)
MAX_EVENTS = 10**7
"""In one lane, between two observation times or jumps."""
MAX_RATE = 1e30
RATE_TOLERANCE = 1e-9
"""A rate that is negative by less than this is a rounding error, and counts as zero."""
_TIME_RESOLUTION = ir.TIME_RESOLUTION


class Program(NamedTuple):
    """Instructions for `interpreter.execute`."""

    interpreter: int
    """The address of the compiled interpreter."""
    instructions: np.ndarray
    """int64 [count, 5]: an opcode, the destination row, and three operands."""
    outputs: np.ndarray
    """The row that holds each result. It may be an input's row, so it must not be written to."""
    knots: np.ndarray
    """[2, count]: the times and values of all covariates, end to end."""


class SparseRows(NamedTuple):
    """Item i has the rows and amounts from offsets[i] to offsets[i + 1]."""

    offsets: np.ndarray
    rows: np.ndarray
    amounts: np.ndarray


class Plan(NamedTuple):
    """A model, lowered for the drivers."""

    method: Any
    """The plan of one of the simulation methods."""
    advance_segment: int
    """The address of that method's function (plan, workspace, lane_count, is_shared, generator) -> status."""
    is_deterministic: bool
    carried_count: int
    """State rows that persist across observation times."""
    state_count: int
    parameter_row: int
    setup: Program
    """Fills the rows that depend on the parameters alone."""
    observe: Program
    """Two arguments for each series."""
    distributions: np.ndarray
    switches: Program
    """Whether a rate may jump between TIME and WINDOW_END. It has no output if none can."""
    switches_use_parameters: bool
    switches_use_state: bool
    jump_times: np.ndarray
    """The rows of covariates at which a segment ends."""


class Workspace(NamedTuple):
    """The mutable memory of one job."""

    work: np.ndarray
    """float64 [rows, STRIDE]"""
    work_float32: np.ndarray
    keys: np.ndarray
    counter: np.ndarray
    """int64 [1]: how many random words each lane has taken."""
    memo: np.ndarray
    """A direct-mapped cache of observation densities."""
    cancelled: np.ndarray
    """uint8 [1]. Another thread sets it to stop the job."""


def allocate_workspace(row_count: int, float32_row_count: int, cancelled: np.ndarray) -> Workspace:
    """Allocate the arrays of one thread. A driver stops once `cancelled[0]` is set."""
    return Workspace(
        work=_allocate_aligned(row_count, np.float64),
        work_float32=_allocate_aligned(float32_row_count, np.float32),
        keys=_allocate_aligned(_KEY_ROW_COUNT, np.uint32),
        counter=np.zeros(1, np.int64),
        memo=np.zeros((2**MEMO_BITS, 5)),
        cancelled=cancelled,
    )


def _allocate_aligned(row_count: int, dtype: type) -> np.ndarray:
    """Zeros [row_count, STRIDE] whose rows start on cache lines, so that no vector load spans two."""
    buffer: np.ndarray = np.zeros(row_count * STRIDE + 16, dtype)
    offset = -buffer.ctypes.data % 64 // buffer.itemsize
    return buffer[offset : offset + row_count * STRIDE].reshape(row_count, STRIDE)


@intrinsic
def read_flag(_: Any, flag: Any) -> Any:
    """`flag[0] != 0`, as an atomic load, which LLVM does not hoist out of a loop."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = builder.load_atomic(context.make_array(flag)(context, builder, values[0]).data, "monotonic", 1)
        return builder.icmp_unsigned("!=", value, value.type(0))

    return types.boolean(flag), generate


@inlined
def get_time_tolerance(time: float) -> float:
    """Rates are read this far inside a segment, so that they are never read on the wrong side of a jump."""
    return _TIME_RESOLUTION * max(time, 1.0)


@compiled
def fill_row(row: np.ndarray, value: float, lane_count: int) -> None:
    """row[:lane_count] = value, as a loop that vectorises."""
    for lane in range(lane_count):
        row[lane] = value


@compiled
def copy_row(destination: np.ndarray, source: np.ndarray, lane_count: int) -> None:
    """destination[:lane_count] = source[:lane_count], as a loop that vectorises."""
    for lane in range(lane_count):
        destination[lane] = source[lane]


@compiled
def add_scaled_row(destination: np.ndarray, source: np.ndarray, scale: float, lane_count: int) -> None:
    """destination[:lane_count] += scale * source[:lane_count]."""
    for lane in range(lane_count):
        destination[lane] += scale * source[lane]


@compiled
def swap_lanes(work: np.ndarray, first: int, second: int) -> None:
    """Exchange the columns `first` and `second` of `work`."""
    for row in range(len(work)):
        work[row, first], work[row, second] = work[row, second], work[row, first]


@compiled
def reset_keys(workspace: Workspace, generator: np.random.Generator) -> None:
    """Give each lane a new 64-bit key for its random words."""
    for lane in range(STRIDE):
        workspace.keys[FIRST_KEY, lane] = generator.random() * 2.0**32
        workspace.keys[SECOND_KEY, lane] = generator.random() * 2.0**32
        workspace.keys[COLUMN, lane] = lane
    workspace.counter[0] = 0
