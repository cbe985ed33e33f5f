"""Passes over the intermediate representation that any back end needs: factors, jumps in time, and bounds."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from sbicompare.models.compartments.ir import (
    DISCONTINUOUS_OPERATORS,
    RANDOM,
    Dependency,
    Graph,
    Node,
    Transition,
)

_MAX_FACTORS = 64  # shared nodes could otherwise give a product exponentially many factors


def split_factors(graph: Graph, root: int, dependency: int) -> list[tuple[int, bool]]:
    """The factors of a product, each with whether it divides. A factor that lacks `dependency` is not split."""
    factors, pending = list[tuple[int, bool]](), [(root, False)]
    while pending:
        index, divides = pending.pop()
        operator, operands, _ = graph.nodes[index]
        is_product = operator in ("multiply", "divide", "ratio") and graph.depends_on(index, dependency)
        if is_product and len(factors) + len(pending) < _MAX_FACTORS:
            pending += [(operands[1], divides != (operator != "multiply")), (operands[0], divides)]
        else:
            factors.append((index, divides))
    return factors


def multiply_factors(graph: Graph, factors: Iterable[tuple[int, bool]]) -> int:
    """The inverse of `split_factors`."""
    product = one = graph.add_constant(1)
    for factor, divides in factors:
        if divides:
            product = add_quotient(graph, product, factor)
        else:
            product = factor if product == one else graph.apply("multiply", product, factor)
    return product


def add_quotient(graph: Graph, numerator: int, denominator: int) -> int:
    """A quotient, with 0 / 0 = 0 if it depends on the state."""
    is_random = graph.depends_on(numerator, RANDOM) or graph.depends_on(denominator, RANDOM)
    return graph.apply("ratio" if is_random else "divide", numerator, denominator)


class FactoredRate(NamedTuple):
    """A transition's rate, rewritten by `factor_rate`."""

    rate: int
    """Zero unless all of the transition's reactants are present."""
    sign: int | None
    """If the rate is one coefficient times at most three compartments, that coefficient."""


def factor_rate(graph: Graph, transition: Transition) -> FactoredRate:
    """Rewrite `R_0 / D * S * I / N` as a coefficient that does not depend on the state, times S times I."""
    factors = split_factors(graph, transition.rate, RANDOM)
    fixed = [factor for factor in factors if not graph.depends_on(factor[0], RANDOM)]
    coefficient = multiply_factors(graph, sorted(fixed, key=lambda pair: graph.depends_on(pair[0], Dependency.TIME)))
    numerators = [index for index, divides in factors if graph.depends_on(index, RANDOM) and not divides]
    denominators = [index for index, divides in factors if graph.depends_on(index, RANDOM) and divides]
    rate = graph.reduce("multiply", [coefficient, *numerators], 1)
    if denominators:
        rate = graph.apply("ratio", rate, graph.reduce("multiply", denominators, 1))
    for compartment, count in transition.reactants.items():
        size = graph.add_input("compartment", compartment)
        if count > 1 or size not in numerators:
            is_present = graph.apply("less_equal", graph.add_constant(count), size)
            rate = graph.apply("select", is_present, rate, graph.add_constant(0))
    is_mass_action = all(graph.nodes[index].operator == "compartment" for index in numerators)
    return FactoredRate(rate, coefficient if is_mass_action and len(numerators) <= 3 and not denominators else None)


def find_switches(graph: Graph, roots: Iterable[int]) -> list[int]:
    """The comparisons, floors and roundings below `roots` that depend on time. A rate can jump only where one does."""
    return [
        index
        for index in graph.find_reachable(roots)
        if graph.nodes[index].operator in DISCONTINUOUS_OPERATORS and graph.depends_on(index, Dependency.TIME)
    ]


def find_time_varying(graph: Graph, roots: Iterable[int]) -> list[int]:
    """The nodes below `roots` that change with time between jumps, in order.

    They depend on time other than through step covariates and switches that ignore the state.
    """

    def is_constant_between_jumps(index: int) -> bool:
        operator, _, value = graph.nodes[index]
        if operator == "covariate":
            return not graph.covariates[int(value)].is_linear
        is_switch = operator in DISCONTINUOUS_OPERATORS and not graph.depends_on(index, RANDOM)
        return is_switch or not graph.depends_on(index, Dependency.TIME)

    varying = set[int]()
    for index in graph.find_reachable(roots, is_constant_between_jumps):
        operator, operands, _ = graph.nodes[index]
        if operator == "time" or not (is_constant_between_jumps(index) or varying.isdisjoint(operands)):
            varying.add(index)
    return sorted(varying)


def add_bounds(graph: Graph, roots: Iterable[int]) -> list[tuple[int, int]]:
    """Lower and upper bounds of each root over a window of time, by interval arithmetic (Moore, 1966).

    The window runs from the input ("time", 0) to the input ("time", 1). It must not contain a row of a covariate.
    """
    roots, bounds = list(roots), dict[int, tuple[int, int]]()
    for index in graph.find_reachable(roots, lambda index: not graph.depends_on(index, Dependency.TIME)):
        node = graph.nodes[index]
        if not graph.depends_on(index, Dependency.TIME):
            bounds[index] = index, index
        elif node.operator == "time":
            bounds[index] = index, graph.add_input("time", 1)
        elif node.operator in ("multiply", "ratio") and _is_nonnegative_in_state(graph, node.operands[1]):
            low, high = (graph.apply(node.operator, bound, node.operands[1]) for bound in bounds[node.operands[0]])
            bounds[index] = low, high
        else:
            bounds[index] = _bound_node(graph, node, [bounds[operand] for operand in node.operands])
    return [bounds[root] for root in roots]


def _is_nonnegative_in_state(graph: Graph, root: int) -> bool:
    """Whether a node is built from sizes and non-negative constants by sums, products and quotients."""
    if graph.dependencies[root] != Dependency.STATE:
        return False
    nodes = (graph.nodes[index] for index in graph.find_reachable([root]))
    return all(
        node.operator in ("constant", "compartment", "add", "multiply", "ratio") and node.value >= 0 for node in nodes
    )


def _bound_node(graph: Graph, node: Node, operands: list[tuple[int, int]]) -> tuple[int, int]:
    apply, constant, operator = graph.apply, graph.add_constant, node.operator
    (low, high), (right_low, right_high), zero = operands[0], operands[-1], constant(0)

    def get_hull(candidates: Iterable[int]) -> tuple[int, int]:
        distinct = list(dict.fromkeys(candidates))
        return graph.reduce("min", distinct, 0), graph.reduce("max", distinct, 0)

    def get_corners() -> list[int]:
        return [apply(operator, left, right) for left in (low, high) for right in (right_low, right_high)]

    def crosses_zero(low: int, high: int) -> int:
        return apply("multiply", apply("less", low, zero), apply("less_equal", zero, high))

    def contains_phase(phase: float) -> int:
        turns = [
            apply("multiply", apply("subtract", end, constant(phase)), constant(1 / math.tau)) for end in (low, high)
        ]
        return apply("less", apply("floor", turns[0]), apply("floor", turns[1]))

    match operator:
        case "covariate":
            return get_hull(graph.add_node(node._replace(operands=(end,))) for end in (low, high))
        case "add" | "min" | "max":
            return apply(operator, low, right_low), apply(operator, high, right_high)
        case "subtract":
            return apply(operator, low, right_high), apply(operator, high, right_low)
        case "negative":
            return apply(operator, high), apply(operator, low)
        case "exp" | "tanh" | "floor" | "round":
            return apply(operator, low), apply(operator, high)
        case "log" | "sqrt":
            return apply(operator, apply("max", low, zero)), apply(operator, high)
        case "abs":
            negated_low, negated_high = apply("negative", low), apply("negative", high)
            return apply("max", zero, apply("max", low, negated_high)), apply("max", negated_low, high)
        case "less" | "less_equal":
            return apply(operator, high, right_low), apply(operator, low, right_high)
        case "equal":
            overlaps = apply("multiply", apply("less_equal", low, right_high), apply("less_equal", right_low, high))
            return apply("multiply", apply("equal", low, right_high), apply("equal", right_low, high)), overlaps
        case "multiply":
            return get_hull(get_corners())
        case "divide" | "ratio":
            lower, upper = get_hull(get_corners())
            if right_low == right_high:
                return lower, upper
            has_pole = crosses_zero(right_low, right_high)
            return (
                apply("select", has_pole, constant(-math.inf), lower),
                apply("select", has_pole, constant(math.inf), upper),
            )
        case "power":
            corners = get_corners()
            at_zero = apply("select", crosses_zero(low, high), apply("power", zero, right_high), corners[0])
            return get_hull([*corners, at_zero])
        case "sin" | "cos":
            lower, upper = get_hull([apply(operator, low), apply(operator, high)])
            peak = math.pi / 2 if operator == "sin" else 0.0
            return (
                apply("select", contains_phase(peak + math.pi), constant(-1), lower),
                apply("select", contains_phase(peak), constant(1), upper),
            )
    assert operator == "select" and low == high, node  # only `factor_rate` selects, and on the state alone
    return apply(operator, low, operands[1][0], right_low), apply(operator, low, operands[1][1], right_high)


def is_count(graph: Graph, root: int) -> bool:
    """Whether a node is a non-negative integer in every state of a jump process."""

    def is_comparison(index: int) -> bool:
        return graph.nodes[index].operator in ("less", "less_equal", "equal")

    for index in graph.find_reachable([root], is_comparison):
        operator, _, value = graph.nodes[index]
        if operator == "constant":
            if not (value >= 0 and float(value).is_integer()):
                return False
        elif not (is_comparison(index) or operator in ("compartment", "count", "add", "multiply", "min", "max")):
            return False
    return True
