"""The intermediate representation: a model with no groups, whose expressions are nodes of one graph.

Every back end is generated from it. A node is identified by its index, and its operands have lower indices, so a
pass over the graph is a loop in index order.
"""

import enum
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Dependency(enum.IntFlag):
    """What the value of a node depends on."""

    NONE = 0
    PARAMETER = enum.auto()
    TIME = enum.auto()
    STATE = enum.auto()
    """A compartment or a diffusion."""
    COUNT = enum.auto()
    """A transition's count since the previous observation time."""
    NOISE = enum.auto()


RANDOM = Dependency.STATE | Dependency.COUNT | Dependency.NOISE
"""What differs between two particles that have the same parameters and time."""

INPUTS = frozendict(
    parameter=Dependency.PARAMETER,
    time=Dependency.TIME,
    compartment=Dependency.STATE,
    diffusion=Dependency.STATE,
    count=Dependency.COUNT,
    gamma_noise=Dependency.NOISE,
)
"""Operators with no operands. A node's `value` is its index in the corresponding field of `ExpandedModel`."""

OPERATORS: Mapping[str, Callable[..., Any]] = frozendict(
    add=np.add,
    subtract=np.subtract,
    multiply=np.multiply,
    divide=np.divide,
    # 0 / 0 = 0, so that S * I / (S + I + R) is 0 in an empty population.
    ratio=lambda numerator, denominator: np.where(numerator == 0, 0.0, np.divide(numerator, denominator)),
    power=np.power,
    negative=np.negative,
    less=lambda left, right: 1.0 * np.less(left, right),
    less_equal=lambda left, right: 1.0 * np.less_equal(left, right),
    equal=lambda left, right: 1.0 * np.equal(left, right),
    select=lambda condition, if_true, if_false: np.where(condition != 0, if_true, if_false),
    exp=np.exp,
    log=np.log,
    sqrt=np.sqrt,
    sin=np.sin,
    cos=np.cos,
    tanh=np.tanh,
    abs=np.abs,
    floor=np.floor,
    round=np.rint,
    min=np.minimum,
    max=np.maximum,
)
"""The meaning of each operator. There are also "constant", and "covariate", whose operand is a time."""

DISCONTINUOUS_OPERATORS = frozenset({"less", "less_equal", "equal", "floor", "round"})
TIME_RESOLUTION = 2.0**-40
"""Two times are equal if they differ by less than this, relative to max(1, t)."""


class Node(NamedTuple):
    """One operation of a `Graph`, with the indices of its operands."""

    operator: str
    operands: tuple[int, ...] = ()
    value: float = 0
    """A constant's value, or the index of an input or a covariate."""


@dataclass(frozen=True, eq=False)
class Covariate:
    """A function of time, tabulated at increasing `times` [rows]."""

    name: str
    is_linear: bool
    """Whether it is interpolated linearly. Otherwise a value holds until the next row."""
    times: np.ndarray
    values: np.ndarray

    def evaluate(self, time: Any) -> Any:
        if self.is_linear:
            return np.interp(time, self.times, self.values)
        tolerance = TIME_RESOLUTION / 4 * np.maximum(time, 1)
        return self.values[np.maximum(np.searchsorted(self.times, time + tolerance, "right") - 1, 0)]


class Graph:
    """An append-only expression graph that shares equal nodes and folds constants."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.dependencies: list[int] = []
        """A `Dependency` for each node, as a plain integer because flag arithmetic is slow."""
        self.covariates: list[Covariate] = []
        self._indices: dict[Node, int] = {}

    def copy(self) -> Graph:
        graph = Graph()
        graph.nodes, graph.dependencies = self.nodes.copy(), self.dependencies.copy()
        graph.covariates, graph._indices = self.covariates, self._indices.copy()
        return graph

    def add_node(self, node: Node) -> int:
        """The index of `node`, which is appended if it is new."""
        index = self._indices.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            dependency = int(INPUTS.get(node.operator, 0))
            for operand in node.operands:
                dependency |= self.dependencies[operand]
            self.nodes.append(node)
            self.dependencies.append(dependency)
        return index

    def add_constant(self, value: float) -> int:
        return self.add_node(Node("constant", (), float(value)))

    def add_input(self, operator: str, index: int = 0) -> int:
        return self.add_node(Node(operator, (), index))

    def apply(self, operator: str, *operands: int) -> int:
        """The node for `operator` on `operands`."""
        if any(self.dependencies[operand] for operand in operands):
            return self.add_node(Node(operator, operands))
        with np.errstate(all="ignore"):
            return self.add_constant(OPERATORS[operator](*(self.nodes[operand].value for operand in operands)))

    def reduce(self, operator: str, operands: Iterable[int], if_empty: float) -> int:
        """A left fold of a binary operator."""
        result = None
        for operand in operands:
            result = operand if result is None else self.apply(operator, result, operand)
        return self.add_constant(if_empty) if result is None else result

    def depends_on(self, index: int, dependency: int) -> bool:
        return bool(self.dependencies[index] & int(dependency))

    def find_reachable(self, roots: Iterable[int], is_leaf: Callable[[int], bool] | None = None) -> list[int]:
        """The sorted indices of `roots` and their transitive operands, without descending below a leaf."""
        found, pending = set[int](), list(roots)
        while pending:
            if (index := pending.pop()) not in found:
                found.add(index)
                if not (is_leaf and is_leaf(index)):
                    pending += self.nodes[index].operands
        return sorted(found)

    def find_inputs(self, roots: Iterable[int], operator: str) -> list[int]:
        """The sorted values of the nodes with this operator that `roots` depend on."""
        nodes = (self.nodes[index] for index in self.find_reachable(roots))
        return sorted({int(node.value) for node in nodes if node.operator == operator})

    def evaluate(self, roots: Iterable[int], inputs: Mapping[str, Any]) -> list[Any]:
        """Evaluate with NumPy, where `inputs[operator][index]` is an input's value. Arrays broadcast."""
        roots, values = list(roots), dict[int, Any]()
        with np.errstate(all="ignore"):
            for index in self.find_reachable(roots):
                operator, operands, value = self.nodes[index]
                if operator == "constant":
                    values[index] = value
                elif operator in INPUTS:
                    values[index] = inputs[operator][value]
                else:
                    function = self.covariates[int(value)].evaluate if operator == "covariate" else OPERATORS[operator]
                    values[index] = function(*(values[operand] for operand in operands))
        return [values[root] for root in roots]

    def get_constant(self, index: int) -> float:
        """A node's value, or NaN if it is not a constant."""
        return math.nan if self.dependencies[index] else self.nodes[index].value


class Compartment(NamedTuple):
    """A number of individuals."""

    name: str
    initial: int
    """Evaluated at time 0, and rounded unless the method is "ode"."""


class Diffusion(NamedTuple):
    """dX = drift dt + sd dW, from `initial`."""

    name: str
    initial: int
    drift: int
    sd: int


class Transition(NamedTuple):
    """An event that changes compartments, at a total `rate` for each unit of time."""

    name: str
    reactants: dict[int, int]
    """For each compartment's index, the size that is needed for the transition to fire."""
    changes: dict[int, int]
    """For each compartment's index, the net change of one event, if it is not zero."""
    rate: int


class GammaNoise(NamedTuple):
    """White noise with mean 1. Its integral over a step of length h is gamma distributed with variance sd^2 h."""

    key: str
    """The section and key where it is written."""
    sd: int


class Observation(NamedTuple):
    """One observed series: the name of its distribution, and the nodes of that distribution's arguments."""

    name: str
    distribution: str
    arguments: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class ExpandedModel:
    """A compartment model. Every `int` that stands for an expression is an index into `graph`."""

    graph: Graph
    parameters: tuple[str, ...]
    compartments: tuple[Compartment, ...]
    diffusions: tuple[Diffusion, ...]
    transitions: tuple[Transition, ...]
    gamma_noises: tuple[GammaNoise, ...]
    observations: tuple[Observation, ...]
    derived: Mapping[str, int]
    method: str
    """"exact", "tau-leap" or "ode"."""
    step: float | None
    """The longest step of a tau-leap."""

    def get_dynamics_nodes(self) -> list[int]:
        """The expressions that are evaluated between observation times."""
        return [
            *(transition.rate for transition in self.transitions),
            *(node for diffusion in self.diffusions for node in (diffusion.drift, diffusion.sd)),
            *(noise.sd for noise in self.gamma_noises),
        ]

    def get_observation_nodes(self) -> list[int]:
        """The expressions that are evaluated at observation times."""
        return [argument for observation in self.observations for argument in observation.arguments]
