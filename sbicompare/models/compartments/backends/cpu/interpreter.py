"""Evaluation of expressions over a pool of lanes, one vectorised loop for each instruction.

Dispatch is paid once for 256 lanes, so this is nearly as fast as generated code, and needs no compilation.
"""

import math
from collections.abc import Sequence

import numpy as np

from sbicompare.core.errors import InputError
from sbicompare.models.compartments.backends.cpu import elementary
from sbicompare.models.compartments.backends.cpu.lanes import Program
from sbicompare.models.compartments.ir import INPUTS, OPERATORS, TIME_RESOLUTION, Dependency, Graph
from sbicompare.models.compartments.jit import call_address, compile_with_address, compiled, get_address, inlined

MAX_ROWS = 200_000
"""Of the work array, which then takes 435 MB."""
_OPCODES = {
    name: opcode
    for opcode, name in enumerate(
        ("constant", "scale", "scale_add", "step_covariate", "linear_covariate", *sorted(OPERATORS))
    )
}
_CONSTANT, _SCALE, _SCALE_ADD, _STEP_COVARIATE, _LINEAR_COVARIATE = range(5)
(
    _ABS, _ADD, _COS, _DIVIDE, _EQUAL, _EXP, _FLOOR, _LESS, _LESS_EQUAL, _LOG, _MAX, _MIN,
    _MULTIPLY, _NEGATIVE, _POWER, _RATIO, _ROUND, _SELECT, _SIN, _SQRT, _SUBTRACT, _TANH,
) = range(5, len(_OPCODES))  # fmt: skip


class Assembler:
    """Assigns rows of the work array to the nodes of a graph, and turns expressions into programs."""

    def __init__(self, graph: Graph, row_count: int) -> None:
        self.graph, self.row_count = graph, row_count
        self.input_rows: dict[tuple[str, int], int] = {}
        self._invariant_rows: dict[int, int] = {}
        """The rows of the nodes that depend on the parameters alone, which the setup program fills."""
        self._knot_offsets = np.cumsum([0, *(len(covariate.times) for covariate in graph.covariates)]).tolist()
        tables = [np.stack([covariate.times, covariate.values]) for covariate in graph.covariates]
        self._knots = np.concatenate([np.empty((2, 0)), *tables], axis=1)

    def allocate_rows(self, count: int) -> int:
        """The first of `count` new rows."""
        self.row_count += count
        if self.row_count > MAX_ROWS:
            raise InputError(f"The model needs more than {MAX_ROWS:,} values for each particle, which is the limit.")
        return self.row_count - count

    def allocate_inputs(self, operator: str, indices: Sequence[int]) -> int:
        """Give consecutive rows to these inputs, and return the first."""
        first_row = self.allocate_rows(len(indices))
        self.input_rows |= {(operator, index): row for row, index in enumerate(indices, first_row)}
        return first_row

    def assemble_program(self, outputs: Sequence[int]) -> Program:
        """A program that evaluates `outputs`, given that the setup program has run."""
        return self._assemble_instructions(outputs, is_setup=False)

    def assemble_setup(self) -> Program:
        """The program that fills the rows that all programs assembled so far take as given."""
        return self._assemble_instructions(list(self._invariant_rows), is_setup=True)

    def _is_invariant(self, index: int) -> bool:
        return not self.graph.dependencies[index] & ~int(Dependency.PARAMETER)

    def _split_scale(self, index: int) -> tuple[int, float] | None:
        """For a constant times a node, the node and the constant."""
        operator, operands, _ = self.graph.nodes[index]
        if operator == "multiply" and not self.graph.dependencies[operands[0]]:
            return operands[1], self.graph.nodes[operands[0]].value
        return None

    def _select_instruction(self, index: int, is_setup: bool) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
        """A node's opcode, its operand nodes, and the immediate operands that follow them."""
        operator, operands, value = self.graph.nodes[index]
        if operator == "constant":
            return operator, (), (0, 0, _get_bits(value))
        if operator == "covariate":
            kind = "linear" if self.graph.covariates[int(value)].is_linear else "step"
            return f"{kind}_covariate", operands, tuple(self._knot_offsets[int(value) : int(value) + 2])
        if scaled := self._split_scale(index):
            return "scale", (scaled[0],), (0, _get_bits(scaled[1]))
        is_fusable = operator == "add" and (is_setup or not self._is_invariant(operands[1]))
        if is_fusable and (scaled := self._split_scale(operands[1])):
            return "scale_add", (scaled[0], operands[0]), (_get_bits(scaled[1]),)
        return operator, operands, (0,) * (3 - len(operands))

    def _assemble_instructions(self, outputs: Sequence[int], is_setup: bool) -> Program:
        rows: dict[int, int] = {}
        selected: dict[int, tuple[str, tuple[int, ...], tuple[int, ...]]] = {}
        pending = list(outputs)
        while pending:
            if (index := pending.pop()) in rows or index in selected:
                continue
            operator, _, value = self.graph.nodes[index]
            if operator in INPUTS:
                rows[index] = self.input_rows[operator, int(value)]
            elif self._is_invariant(index) and not is_setup:
                if index not in self._invariant_rows:
                    self._invariant_rows[index] = self.allocate_rows(1)
                rows[index] = self._invariant_rows[index]
            else:
                selected[index] = self._select_instruction(index, is_setup)
                pending += selected[index][1]
        order = sorted(selected)
        last_uses = {operand: index for index in order for operand in selected[index][1]}
        temporaries, free_rows, instructions = selected.keys() - set(outputs), list[int](), []
        for index in order:
            name, operands, immediates = selected[index]
            # A destination never shares a row with its operands: LLVM would fall back to a scalar loop.
            if is_setup and index in self._invariant_rows:
                rows[index] = self._invariant_rows[index]
            else:
                rows[index] = free_rows.pop() if free_rows else self.allocate_rows(1)
            instructions.append((_OPCODES[name], rows[index], *(rows[operand] for operand in operands), *immediates))
            free_rows += [rows[each] for each in set(operands) if each in temporaries and last_uses[each] == index]
        output_rows = np.array([rows[index] for index in outputs], np.int64)
        program = Program(0, np.array(instructions, np.int64).reshape(-1, 5), output_rows, self._knots)
        return program._replace(interpreter=get_address(_interpret_program, program, np.empty((0, 0)), 0))


def _get_bits(value: float) -> int:
    return int(np.float64(value).view(np.int64))


@compiled
def _interpolate_covariate(knots: np.ndarray, start: int, stop: int, time: float, is_linear: bool) -> float:
    """`ir.Covariate.evaluate`, for the covariate in the columns from `start` to `stop`."""
    low, high = start, stop
    limit = time if is_linear else time + TIME_RESOLUTION / 4 * max(time, 1.0)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if knots[0, middle] <= limit else (low, middle)
    if not is_linear or high == stop or time <= knots[0, low]:
        return knots[1, low]
    return knots[1, low] + (knots[1, high] - knots[1, low]) * (time - knots[0, low]) / (knots[0, high] - knots[0, low])


@compiled
def _try_vectorised(
    opcode: int, out: np.ndarray, arguments: np.ndarray, exponents: np.ndarray, lane_count: int
) -> bool:
    """Evaluate an elementary function. Returns False if an argument is outside the domain of its vectorised form."""
    lanes, outside_count = range(lane_count), 0
    if opcode == _POWER and exponents[0] == 2:
        for lane in lanes:
            out[lane] = arguments[lane] * arguments[lane]
            outside_count += exponents[lane] != 2
        return outside_count == 0
    if opcode in (_SIN, _COS):
        quarter_turns = 1.0 if opcode == _COS else 0.0
        for lane in lanes:
            out[lane] = elementary.compute_shifted_sine(arguments[lane], quarter_turns)
            outside_count += not abs(arguments[lane]) <= elementary.MAX_SINE_ARGUMENT
        return outside_count == 0
    # libm's power is exact for whole numbers and their square roots, which exp(y log x) is not.
    if opcode == _LOG or (opcode == _POWER and (2 * exponents[0]) % 1 != 0):
        for lane in lanes:
            out[lane] = elementary.compute_log(arguments[lane])
            outside_count += not ((arguments[lane] > 1e-300) & (arguments[lane] < math.inf))
        if opcode == _LOG:
            return outside_count == 0
        for lane in lanes:
            out[lane] *= exponents[lane]
    elif opcode == _EXP:
        for lane in lanes:
            out[lane] = arguments[lane]
    else:
        return False
    for lane in lanes:
        outside_count += not abs(out[lane]) <= elementary.MAX_EXP_ARGUMENT
        out[lane] = elementary.compute_exp(out[lane])
    return outside_count == 0


@compiled
def _execute_function(program: Program, index: int, work: np.ndarray, lane_count: int) -> None:
    """An elementary function or a covariate. It is evaluated once if all lanes share its argument, as with time."""
    opcode, second, third = (
        program.instructions[index, 0],
        program.instructions[index, 3],
        program.instructions[index, 4],
    )
    out, arguments = work[program.instructions[index, 1]], work[program.instructions[index, 2]]
    exponents = work[second] if opcode == _POWER else arguments
    is_uniform = True
    for lane in range(lane_count):
        is_uniform &= (arguments[lane] == arguments[0]) & (exponents[lane] == exponents[0])
    if not is_uniform and _try_vectorised(opcode, out, arguments, exponents, lane_count):
        return
    for lane in range(1 if is_uniform else lane_count):
        argument = arguments[lane]
        if opcode == _POWER:
            out[lane] = argument ** exponents[lane]
        elif opcode == _EXP:
            out[lane] = math.exp(argument)
        elif opcode == _LOG:
            out[lane] = math.log(argument)
        elif opcode == _SIN:
            out[lane] = math.sin(argument)
        elif opcode == _COS:
            out[lane] = math.cos(argument)
        elif opcode == _TANH:
            out[lane] = math.tanh(argument)
        else:
            out[lane] = _interpolate_covariate(program.knots, second, third, argument, opcode == _LINEAR_COVARIATE)
    result = out[0]
    for lane in range(lane_count if is_uniform else 0):
        out[lane] = result


@compile_with_address
def _interpret_program(program: Program, work: np.ndarray, lane_count: int) -> int:
    instructions, lanes = program.instructions, range(lane_count)
    for index in range(len(instructions)):
        opcode, out = instructions[index, 0], work[instructions[index, 1]]
        a, b = work[instructions[index, 2]], work[instructions[index, 3]]
        immediate = np.int64(instructions[index, 4]).view(np.float64)
        if opcode == _MULTIPLY:
            for lane in lanes:
                out[lane] = a[lane] * b[lane]
        elif opcode == _SCALE_ADD:
            for lane in lanes:
                out[lane] = immediate * a[lane] + b[lane]
        elif opcode == _SCALE:
            for lane in lanes:
                out[lane] = immediate * a[lane]
        elif opcode == _ADD:
            for lane in lanes:
                out[lane] = a[lane] + b[lane]
        elif opcode == _SUBTRACT:
            for lane in lanes:
                out[lane] = a[lane] - b[lane]
        elif opcode == _DIVIDE:
            for lane in lanes:
                out[lane] = a[lane] / b[lane]
        elif opcode == _RATIO:
            for lane in lanes:
                quotient = a[lane] / b[lane]
                out[lane] = 0.0 if a[lane] == 0 else quotient
        elif opcode == _CONSTANT:
            for lane in lanes:
                out[lane] = immediate
        elif opcode == _NEGATIVE:
            for lane in lanes:
                out[lane] = -a[lane]
        elif opcode == _LESS:
            for lane in lanes:
                out[lane] = 1.0 if a[lane] < b[lane] else 0.0
        elif opcode == _LESS_EQUAL:
            for lane in lanes:
                out[lane] = 1.0 if a[lane] <= b[lane] else 0.0
        elif opcode == _EQUAL:
            for lane in lanes:
                out[lane] = 1.0 if a[lane] == b[lane] else 0.0
        elif opcode == _SELECT:
            c = work[instructions[index, 4]]
            for lane in lanes:
                if_true, if_false = b[lane], c[lane]
                out[lane] = if_true if a[lane] != 0 else if_false
        elif opcode == _MIN:
            for lane in lanes:
                out[lane] = a[lane] if (a[lane] < b[lane]) | math.isnan(a[lane]) else b[lane]
        elif opcode == _MAX:
            for lane in lanes:
                out[lane] = a[lane] if (a[lane] > b[lane]) | math.isnan(a[lane]) else b[lane]
        elif opcode == _ABS:
            for lane in lanes:
                out[lane] = abs(a[lane])
        elif opcode == _FLOOR:
            for lane in lanes:
                out[lane] = np.floor(a[lane])
        elif opcode == _ROUND:
            for lane in lanes:
                out[lane] = np.rint(a[lane])
        elif opcode == _SQRT:
            for lane in lanes:
                out[lane] = np.sqrt(a[lane])
        else:
            _execute_function(program, index, work, lane_count)
    return 0


@inlined
def run_program(program: Program, work: np.ndarray, lane_count: int) -> None:
    """Run a program on the first `lane_count` lanes. The operators mean what `ir.OPERATORS` says."""
    if len(program.instructions):
        call_address(program.interpreter, (program, work, lane_count))
