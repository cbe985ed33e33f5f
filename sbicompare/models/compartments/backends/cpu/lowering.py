"""From the intermediate representation to a `Plan`: the rows of the work array, and the programs that fill them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sbicompare.models.compartments import analysis
from sbicompare.models.compartments.backends.cpu import gillespie, lanes, ode, samplers, tau_leap, thinning
from sbicompare.models.compartments.backends.cpu.codegen import KernelSource
from sbicompare.models.compartments.backends.cpu.gillespie import GillespiePlan
from sbicompare.models.compartments.backends.cpu.interpreter import Assembler
from sbicompare.models.compartments.backends.cpu.tau_leap import TauLeapPlan
from sbicompare.models.compartments.backends.cpu.thinning import ThinningPlan
from sbicompare.models.compartments.distributions.registry import DISTRIBUTIONS
from sbicompare.models.compartments.ir import DISCONTINUOUS_OPERATORS, RANDOM, Dependency, ExpandedModel, Transition
from sbicompare.models.compartments.jit import get_address

_METHODS = {
    GillespiePlan: gillespie.advance_segment,
    ThinningPlan: thinning.advance_segment,
    TauLeapPlan: tau_leap.advance_segment,
    ode.OdePlan: ode.advance_segment,
}
_TOLERATED_REJECTION_RATIO = 0.1
_MAX_KERNEL_SIZE = 500  # rows and operations; a larger kernel takes too long to compile, so it is interpreted


def find_state(model: ExpandedModel) -> list[tuple[str, int]]:
    """The operator and the index of each input that must be simulated: compartments, diffusions, then counts."""
    roots = [*model.get_dynamics_nodes(), *model.get_observation_nodes()]
    compartments = set(model.graph.find_inputs(roots, "compartment"))
    compartments.update(index for transition in model.transitions for index in transition.reactants)
    return [
        *(("compartment", index) for index in sorted(compartments)),
        *(("diffusion", index) for index in range(len(model.diffusions))),
        *(("count", index) for index in model.graph.find_inputs(roots, "count")),
    ]


class LoweredModel:
    """A model's `plan`, the size of its workspace, and the row of each input. It is valid in one process only."""

    def __init__(self, model: ExpandedModel) -> None:
        self.model, self.graph, self.state = model, model.graph.copy(), find_state(model)
        self._assembler = assembler = Assembler(self.graph, lanes.STATE + len(self.state))
        assembler.input_rows |= {key: row for row, key in enumerate(self.state, lanes.STATE)}
        assembler.input_rows |= {("time", 0): lanes.TIME, ("time", 1): lanes.WINDOW_END}
        parameter_row = assembler.allocate_inputs("parameter", range(len(model.parameters)))
        self._noise_row = assembler.allocate_inputs("gamma_noise", range(len(model.gamma_noises)))
        self.input_rows = assembler.input_rows
        self.float32_row_count = samplers.FLOAT32_ROW_COUNT
        lower_method = {"exact": self._lower_exact, "tau-leap": self._lower_tau_leap, "ode": self._lower_ode}
        method = lower_method[model.method]()
        # A tau-leap holds the state fixed during a step, so it can also locate the jumps that depend on the state.
        switches = [
            index
            for index in analysis.find_switches(self.graph, model.get_dynamics_nodes())
            if not self.graph.depends_on(index, Dependency.NOISE if model.method == "tau-leap" else RANDOM)
        ]
        changes = [self.graph.apply("less", *bounds) for bounds in analysis.add_bounds(self.graph, switches)]
        arguments = [argument for each in model.observations for argument in (each.arguments * 2)[:2]]
        plan = lanes.Plan(
            method=method,
            advance_segment=0,
            is_deterministic=model.method == "ode",
            carried_count=sum(operator != "count" for operator, _ in self.state),
            state_count=len(self.state),
            parameter_row=parameter_row,
            observe=assembler.assemble_program(arguments),
            distributions=np.array([list(DISTRIBUTIONS).index(each.distribution) for each in model.observations]),
            switches=assembler.assemble_program([self.graph.reduce("add", changes, 0)] if changes else []),
            switches_use_parameters=any(self.graph.depends_on(index, Dependency.PARAMETER) for index in switches),
            switches_use_state=any(self.graph.depends_on(index, RANDOM) for index in switches),
            jump_times=self._find_jump_times(switches),
            setup=assembler.assemble_setup(),  # last, when all invariants are known
        )
        self.row_count = assembler.row_count
        examples = plan, lanes.allocate_workspace(0, 0, np.zeros(1, np.uint8)), 0, False, np.random.default_rng(0)
        self.plan = plan._replace(advance_segment=get_address(_METHODS[type(method)], *examples))

    def _find_jump_times(self, switches: Sequence[int]) -> np.ndarray:
        """Where a step covariate changes, and the rows of each linear one whose kinks matter."""
        times, in_switches = [np.empty(0)], self.graph.find_inputs(switches, "covariate")
        for index in self.graph.find_inputs(self.model.get_dynamics_nodes(), "covariate"):
            covariate = self.graph.covariates[index]
            if not covariate.is_linear:
                times.append(covariate.times[1:][np.diff(covariate.values) != 0])
            elif self.model.method != "tau-leap" or index in in_switches:
                times.append(covariate.times)
        return np.unique(np.concatenate(times))

    def _get_changes(self, index: int) -> dict[int, int]:
        """What one event of a transition adds to each row of the work array."""
        changes = {("compartment", key): net for key, net in self.model.transitions[index].changes.items()}
        return {
            self.input_rows[key]: net
            for key, net in (changes | {("count", index): 1}).items()
            if key in self.input_rows
        }

    def _lower_exact(self) -> GillespiePlan | ThinningPlan:
        graph, assembler = self.graph, self._assembler
        factored = [analysis.factor_rate(graph, transition) for transition in self.model.transitions]
        rates, changes = [each.rate for each in factored], list(map(self._get_changes, range(len(factored))))
        is_time_varying = bool(analysis.find_time_varying(graph, rates))
        bounds = analysis.add_bounds(graph, rates) if is_time_varying else [(rate, rate) for rate in rates]
        lower_total, total = (
            graph.reduce("add", [graph.apply("max", each, graph.add_constant(0)) for each in side], 0)
            for side in zip(*bounds)
        )
        state_changes = [{row - lanes.STATE: net for row, net in each.items()} for each in changes]
        kernel = KernelSource(graph, [graph.add_input(*key) for key in self.state], factored, state_changes)
        if kernel.size <= _MAX_KERNEL_SIZE:
            self.float32_row_count = kernel.row_count
            coefficients = assembler.assemble_program(kernel.coefficients)
            signs = sorted({kernel.coefficients.index(each.sign) for each in kernel.rates if each.sign is not None})
            tolerated = graph.apply("multiply", graph.add_constant(1 + _TOLERATED_REJECTION_RATIO), lower_total)
            excess = assembler.assemble_program([graph.apply("subtract", total, tolerated)] if is_time_varying else [])
            kernel_row = assembler.allocate_rows(kernel.row_count)
            return GillespiePlan(*kernel.compile(), coefficients, coefficients.outputs[signs], excess, kernel_row)
        if is_time_varying:
            return ThinningPlan(
                assembler.assemble_program([total]), assembler.assemble_program(rates), _build_sparse_rows(changes)
            )
        bound = assembler.assemble_program([total, *rates])
        evaluated_rates = bound._replace(instructions=bound.instructions[:0], outputs=bound.outputs[1:])
        return ThinningPlan(bound, evaluated_rates, _build_sparse_rows(changes))

    def _lower_tau_leap(self) -> TauLeapPlan:
        model, assembler, groups = self.model, self._assembler, dict[Any, list[int]]()
        for index in range(len(model.transitions)):
            consumed = frozendict({row: -net for row, net in self._get_changes(index).items() if net < 0})
            groups.setdefault((consumed, None if consumed else index), []).append(index)  # births do not compete
        order = [index for members in groups.values() for index in members]
        rates = [analysis.factor_rate(self.graph, model.transitions[index]).rate for index in order]
        produced = [{row: net for row, net in self._get_changes(index).items() if net > 0} for index in order]
        produced += [{self.input_rows["diffusion", index]: 1} for index in range(len(model.diffusions))]
        return TauLeapPlan(
            step=float(model.step or 0),
            noise_sds=assembler.assemble_program([noise.sd for noise in model.gamma_noises]),
            noise_row=self._noise_row,
            rates=assembler.assemble_program(
                [*rates, *(node for each in model.diffusions for node in (each.drift, each.sd))]
            ),
            group_offsets=np.cumsum([0, *map(len, groups.values())]),
            consumed=_build_sparse_rows([consumed for consumed, _ in groups]),
            produced=_build_sparse_rows(produced),
            increment_row=assembler.allocate_rows(len(produced)),
        )

    def _lower_ode(self) -> ode.OdePlan:
        graph, terms = self.graph, [list[int]() for _ in self.state]
        for index, transition in enumerate(self.model.transitions):
            rate = analysis.factor_rate(graph, Transition(transition.name, {}, {}, transition.rate)).rate
            for row, net in self._get_changes(index).items():
                factors = [(graph.add_constant(net), False), (rate, False)]
                terms[row - lanes.STATE].append(analysis.multiply_factors(graph, factors))
        outputs = [graph.reduce("add", each, 0) for each in terms]
        thresholds = [
            graph.apply("multiply", graph.add_constant(math.sqrt(index)), index)
            for index in graph.find_reachable(outputs)
            if graph.nodes[index].operator in DISCONTINUOUS_OPERATORS and graph.depends_on(index, RANDOM)
        ]
        derivatives = self._assembler.assemble_program([*outputs, graph.reduce("add", thresholds, 0)])
        return ode.OdePlan(derivatives, self._assembler.allocate_rows((ode.STAGE_COUNT + 1) * len(self.state)))


def _build_sparse_rows(items: Iterable[Mapping[int, int]]) -> lanes.SparseRows:
    items = list(items)
    return lanes.SparseRows(
        offsets=np.cumsum([0, *map(len, items)]),
        rows=np.array([row for item in items for row in item], np.int64),
        amounts=np.array([amount for item in items for amount in item.values()], np.float64),
    )
