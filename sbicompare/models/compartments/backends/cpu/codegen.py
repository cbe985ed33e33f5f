"""Generated numba source for Gillespie's direct method, compiled once for each model and cached on disk.

A kernel works on an array with one column for each lane. Its rows are the state, the coefficients (the parts of the
rates that do not depend on the state), the time left, and scratch. No name from the model file reaches the source.
A rate that varies with time is thinned, as `thinning` describes, with one bound for the whole of a call.
"""

import functools
import hashlib
import importlib.util
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numba
from numba import types

from sbicompare.core.storage import get_cache_directory, write_atomically
from sbicompare.models.compartments import analysis
from sbicompare.models.compartments.analysis import FactoredRate
from sbicompare.models.compartments.backends.cpu.lanes import GROUP, MAX_RATE, RATE_TOLERANCE, STRIDE
from sbicompare.models.compartments.ir import INPUTS, RANDOM, Graph
from sbicompare.models.compartments.jit import REVISION, apply_with_cache, inlined

_TEMPLATES = frozendict(
    add="{} + {}",
    subtract="{} - {}",
    multiply="{} * {}",
    ratio="compute_ratio({}, {})",
    power="{} ** {}",
    negative="-{}",
    less="ONE if {} < {} else ZERO",
    less_equal="ONE if {} <= {} else ZERO",
    equal="ONE if {} == {} else ZERO",
    select="{1} if {0} != ZERO else {2}",
    round="np.rint({})",
    min="np.minimum({}, {})",
    max="np.maximum({}, {})",
    **{name: f"np.{name}({{}})" for name in ("exp", "log", "sqrt", "sin", "cos", "tanh", "abs", "floor")},
)
_VECTORISED_TEMPLATES = _TEMPLATES | {
    "divide": "{} / {}",
    "sin": "compute_shifted_sine({}, ZERO)",
    "cos": "compute_shifted_sine({}, ONE)",
    "exp": "elementary.compute_saturated_exp({})",
}
_FLOAT32_TIME_OPERATORS = ("add", "subtract", "multiply", "divide", "negative", "abs", "min", "max")
_HEADER = f"""\
import numpy as np
from numpy import float32, float64, int32, uint32

from {__name__} import compile_kernel, compute_ratio
from sbicompare.models.compartments.backends.cpu import elementary
from sbicompare.models.compartments.backends.variates import compute_exponential, hash_words
"""
# One event in every lane a step. It returns the number of steps taken, negated if a rate was invalid, as soon as no
# more than `min_running` lanes have time left. Several short loops pipeline better than one long one.
_KERNEL = """
@compile_kernel("{dtype}")
def advance_{dtype}(work, keys, lane_count, counter, max_steps, min_running):
    ZERO, ONE, NEVER = {dtype}(0), {dtype}(1), {dtype}(np.inf)
    MIN_RATE, MAX_RATE = {dtype}({min_rate}), {dtype}({max_rate})
    padded_count = (lane_count + {group} - 1) // {group} * {group}
    for step in range(1, max_steps + 1):
        tick = uint32((counter + step) * 0x9E3779B9)
        running = invalid = int32(0)
        {loops}
        if invalid:
            return -step
        if running <= min_running:
            return step
    return max_steps
"""


@inlined
def compute_ratio(numerator: Any, denominator: Any) -> Any:
    """numerator / denominator, with 0 / 0 = 0."""
    return numerator if numerator == 0 else numerator / denominator


def compile_kernel(dtype: str) -> Any:
    """The decorator of a kernel. Drivers call kernels by address, so that they compile once for all models."""
    signature = types.int64(types.CPointer(getattr(types, dtype)), types.CPointer(types.uint32), *[types.int64] * 4)
    decorator = functools.partial(numba.cfunc, signature, error_model="numpy", fastmath={"contract"})
    return functools.partial(apply_with_cache, decorator)


class KernelSource:
    """The source of a model's kernels, and the layout of their rows.

    Arguments:
        graph: The graph that holds the rates.
        state: The input node of each state row.
        rates: One for each transition.
        changes: For each transition, what one event adds to each state row that it changes.
    """

    def __init__(
        self, graph: Graph, state: Sequence[int], rates: Sequence[FactoredRate], changes: Sequence[dict[int, int]]
    ) -> None:
        self.graph, self.changes, self.state = graph, changes, state
        self._varying = analysis.find_time_varying(graph, [rate.rate for rate in rates])
        self._thinned_rates = {position: rate.rate for position, rate in enumerate(rates) if rate.rate in self._varying}
        self.rates = list(rates)
        """The rates at which events are proposed: an upper bound for each one that varies within a segment."""
        for position, (_, upper) in zip(self._thinned_rates, analysis.add_bounds(graph, self._thinned_rates.values())):
            self.rates[position] = FactoredRate(upper, None)
        self._statements = self._get_varying_statements()
        self._stored = [index for index in self._statements if graph.nodes[index].operator in ("sin", "cos", "exp")]
        """These have loops and rows of their own."""
        roots = [rate.rate for rate in self.rates]
        for _, operands in self._statements.values():
            roots += [operand for operand in operands if operand not in self._statements]
        nodes = graph.find_reachable(roots, lambda index: not graph.depends_on(index, RANDOM))
        self.coefficients = [index for index in nodes if not graph.depends_on(index, RANDOM)]
        self.operations = [i for i in nodes if graph.depends_on(i, RANDOM) and graph.nodes[i].operator not in INPUTS]
        self.clock_row = len(state) + len(self.coefficients)
        self.row_count = self.clock_row + 3 + len(rates) + len(self._stored)
        self.size = self.row_count + len(self.operations) + len(self._varying) + 20 * len(self._stored)

    def _get_template(self, index: int, templates: Mapping[str, str]) -> tuple[str, tuple[int, ...]]:
        operator, operands, _ = self.graph.nodes[index]
        is_square = operator == "power" and self.graph.get_constant(operands[1]) == 2
        return "{0} * {0}" if is_square else templates[operator], operands

    def _get_varying_statements(self) -> dict[int, tuple[str, tuple[int, ...]]]:
        """The template and the operands that evaluate each varying node at `time_left` before the window's end."""
        graph, varying, statements = self.graph, set(self._varying), dict[int, tuple[str, tuple[int, ...]]]()
        start, end = graph.add_input("time", 0), graph.add_input("time", 1)
        end_values = {start: end}  # of the nodes that are linear in time, and ignore the state
        for index in self._varying:
            operator, operands, _ = node = graph.nodes[index]
            arguments = [operand for operand in operands if operand in varying]
            is_linear = (
                operator in ("time", "covariate", "add", "subtract", "negative")
                or (operator == "multiply" and len(arguments) == 1)
                or (operator == "divide" and operands[1] not in varying)
            )
            if is_linear and not graph.depends_on(index, RANDOM) and all(each in end_values for each in arguments):
                at_end = node._replace(operands=tuple(end_values.get(each, each) for each in operands))
                last = end_values.setdefault(index, graph.add_node(at_end))
                slope = graph.apply("ratio", graph.apply("subtract", last, index), graph.apply("subtract", end, start))
                statements[index] = "{} - {} * time_left", (last, slope)
            elif operator in ("sin", "cos") and operands[0] in end_values:  # whole turns are removed in float64
                last, slope = statements[operands[0]][1]
                turns = graph.apply("round", graph.apply("multiply", graph.add_constant(1 / math.tau), last))
                phase = graph.apply("add", last, graph.apply("multiply", graph.add_constant(-math.tau), turns))
                statements[index] = _VECTORISED_TEMPLATES[operator].format("{} - {} * time_left"), (phase, slope)
            else:
                statements[index] = self._get_template(index, _VECTORISED_TEMPLATES)
        used = set(self._thinned_rates.values())
        for index in reversed(self._varying):
            if index in used and "time_left" not in statements[index][0]:
                used.update(statements[index][1])
        return {index: statement for index, statement in statements.items() if index in used}

    def _supports_float32(self) -> bool:
        """False if rounding could change the sign of a rate or flip a comparison, as in 1 - c * X."""
        graph = self.graph
        in_state = [index for index in (*self.operations, *self._statements) if graph.depends_on(index, RANDOM)]
        nodes = [graph.nodes[index] for index in in_state]
        guards = {node.operands[0] for node in nodes if node.operator == "select"}  # these compare whole numbers
        is_safe_in_state = all(
            index in guards or node.operator in ("add", "multiply", "ratio", "power", "select")
            for index, node in zip(in_state, nodes)
        )
        # Functions of time alone may combine lines and sinusoids, whose offsets and phases come from float64.
        return is_safe_in_state and all(
            "time_left" in template or graph.nodes[index].operator in _FLOAT32_TIME_OPERATORS
            for index, (template, _) in self._statements.items()
            if not graph.depends_on(index, RANDOM)
        )

    def _render_thinning(self, names: Mapping[int, str], evaluate: list[str], cells: Sequence[str]) -> list[list[str]]:
        """Loops that reject a proposed event if its pick lies between the true rate and the bound."""
        clock, _, pick, *rest = cells[self.clock_row :]
        sums, stored_cells = rest[: len(self.rates)], dict(zip(self._stored, rest[len(self.rates) :]))
        names = {**names, **{index: f"u{position}" for position, index in enumerate(self._statements)}}
        loops, lines = [], [*evaluate, f"time_left = {clock}"]
        for index, (template, operands) in self._statements.items():
            statement = f"{names[index]} = {template.format(*(names[each] for each in operands))}"
            if index in stored_cells:  # LLVM removes the lines that a loop does not use
                loops.append([*lines, f"{stored_cells[index]} = {statement}"])
                statement = f"{names[index]} = {stored_cells[index]}"
            lines.append(statement)
        lines.append(f"pick, valid, rejected = {pick}, True, False")
        for position, index in self._thinned_rates.items():
            lines += [
                f"valid &= ({names[index]} >= MIN_RATE) & ({names[index]} < MAX_RATE)",
                f"lower = {sums[position - 1] if position else 'ZERO'}",
                f"rejected |= (pick >= lower) & (pick >= lower + {names[index]}) & (pick < {sums[position]})",
            ]
        lines.append("invalid = int32(invalid | int32((not valid) & (pick < NEVER)))")
        return [*loops, [*lines, f"{pick} = NEVER if rejected else pick"]]

    def _render_kernel(self, dtype: str) -> str:
        cells = [f"work[{row * STRIDE} + lane]" for row in range(self.row_count)]
        clock, wait, pick, *sums = cells[self.clock_row : self.clock_row + 3 + len(self.rates)]
        # In float32, 24 bits keep the largest pick below the total after rounding.
        uniform = "float32(int32(pick >> uint32(8))) * float32(2.0**-24)"
        draw = [
            f"wait, pick = hash_words(keys[lane], keys[{STRIDE} + lane], tick)",
            f"{wait} = float32(int32((wait >> uint32(8)) | uint32(1)))",
            f"{pick} = {uniform if dtype == 'float32' else '(float64(pick) + 0.5) * 2.0**-32'}",
        ]
        # Variables are numbered by position, so that models that differ only in their constants share a kernel.
        names = {index: f"v{row}" for row, index in enumerate([*self.state, *self.coefficients, *self.operations])}
        evaluate = [f"v{row} = {cells[row]}" for row in range(self.clock_row)]
        for index in self.operations:
            template, operands = self._get_template(index, _TEMPLATES)
            evaluate.append(f"{names[index]} = {template.format(*(names[each] for each in operands))}")
        choose = [*evaluate, "valid = True"]
        for position, rate in enumerate(self.rates):
            choose.append(f"rate = {names[rate.rate]}")
            if rate.sign is None:
                choose += ["valid &= (rate >= MIN_RATE) & (rate < MAX_RATE)", "rate = rate if rate > ZERO else ZERO"]
            choose.append(f"{sums[position]} = total = rate" + (" + total" if position else ""))
        choose += [
            f"before = {clock}",
            f"spare = before * total - {wait}",
            f"{clock} = spare / total if valid else before",
            "fires = valid & (spare > ZERO)",
            "running = int32(running + int32(fires))",
            "invalid = int32(invalid | int32((not valid) & (before > ZERO)))",
            f"{pick} = {pick} * total if fires else NEVER",
        ]
        # Transition i fires when `below{i}` is 1 and `below{i - 1}` is 0.
        fire = [f"below{i} = ONE if {pick} < {total} else ZERO" for i, total in enumerate(sums)]
        fire += ["fired0 = below0", *(f"fired{i} = below{i} - below{i - 1}" for i in range(1, len(sums)))]
        for row in range(len(self.state)):
            if terms := [f"{dtype}({each[row]}) * fired{i}" for i, each in enumerate(self.changes) if row in each]:
                fire.append(f"{cells[row]} += {' + '.join(terms)}")
        bodies = [draw, [f"{wait} = compute_exponential({wait})"], choose, fire]
        if self._thinned_rates:
            bodies[-1:-1] = self._render_thinning(names, evaluate, cells)
        loops = [("\n" + " " * 12).join(["for lane in range(padded_count):", *body]) for body in bodies]
        # A rate that is negative in float32 is evaluated again in float64, which tolerates only rounding.
        min_rate = 0.0 if dtype == "float32" else -RATE_TOLERANCE
        body = ("\n" + " " * 8).join(loops)
        suffix = "_float32" if dtype == "float32" else ""
        body = body.replace("compute_shifted_sine", f"elementary.compute_shifted_sine{suffix}")
        return _KERNEL.format(dtype=dtype, min_rate=min_rate, max_rate=MAX_RATE, group=GROUP, loops=body)

    def compile(self) -> tuple[int, int]:
        """The addresses of the float32 kernel (0 if there is none) and the float64 kernel."""
        dtypes = ["float32", "float64"] if self._supports_float32() else ["float64"]
        return _load_kernels("\n".join([_HEADER, *map(self._render_kernel, dtypes)]))


@functools.cache
def _load_kernels(source: str) -> tuple[int, int]:
    """Numba caches only what it finds in a file, so the source is written to one, named by its hash."""
    digest = hashlib.sha256((source + REVISION).encode()).hexdigest()[:24]
    path = get_cache_directory("kernels") / f"sbicompare_kernel_{digest}.py"
    if not path.exists():
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.advance_float32.address if hasattr(module, "advance_float32") else 0, module.advance_float64.address
