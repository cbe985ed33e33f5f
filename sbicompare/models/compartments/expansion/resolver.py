"""Name resolution: from parsed expressions to nodes of the intermediate representation."""

import itertools
import math
from datetime import date

from sbicompare.core.errors import InputError, make_unknown_name_error
from sbicompare.data.units import convert_date_to_time
from sbicompare.models.compartments import analysis, ir
from sbicompare.models.compartments.expansion.groups import Bindings, Instance, format_name, instantiate_entry
from sbicompare.models.compartments.expansion.limits import check_limits
from sbicompare.models.compartments.expressions import COMPARISONS, Expression, normalise_name
from sbicompare.models.compartments.ir import Dependency
from sbicompare.models.compartments.parser import Entry, ModelFile, prefix_errors

_DEPENDENCY_DESCRIPTIONS = {
    Dependency.PARAMETER: "a parameter",
    Dependency.TIME: "t or a covariate",
    Dependency.STATE: "a compartment or a diffusion",
    Dependency.COUNT: "a transition's count, which only [observe] can use",
    Dependency.NOISE: "gamma_noise, which only a rate can use",
}
ALLOWED_IN_INITIAL = Dependency.PARAMETER | Dependency.TIME
ALLOWED_IN_DYNAMICS = ALLOWED_IN_INITIAL | Dependency.STATE


class Resolver:
    """Adds expressions to `graph`, with each name replaced by the node that defines it.

    Attributes:
        declarations: The first entry of each name, without its indices.
        instances: The instances of each section's entries.
        symbols: The node of each normalised, expanded name that is defined so far.
        current_key: The section and key being expanded, which labels its gamma noises.
    """

    def __init__(self, file: ModelFile) -> None:
        self.file, self.graph = file, ir.Graph()
        self.levels = {
            group: {normalise_name(level): level for level in levels} for group, levels in file.groups.items()
        }
        self.declarations: dict[str, Entry] = {}
        self.symbols = {"t": self.graph.add_input("time")}
        self.gamma_noises: list[ir.GammaNoise] = []
        self.current_key = ""
        check_limits(file, self.levels)
        self.instances = {section: self._instantiate_section(section) for section in file.sections}

    def _instantiate_section(self, section: str) -> list[Instance]:
        instances: dict[str, Instance] = {}
        for entry in self.file.sections[section]:
            with prefix_errors(f"[{section}] {entry.key}"):
                if section != "observe":
                    first = self.declarations.setdefault(normalise_name(entry.name), entry)
                    if first.section != section or len(first.indices) != len(entry.indices):
                        raise InputError(f"this name is already used in [{first.section}]")
                    if normalise_name(entry.name) in self.levels:
                        raise InputError("this name is already used in [groups]")
                for instance in instantiate_entry(entry, self.levels):
                    previous = instances.setdefault(normalise_name(instance.name), instance)
                    if previous is not instance:
                        raise InputError(f"{instance.name} is already defined by {previous.entry.key}")
        return list(instances.values())

    def define_symbol(self, instance: Instance, node: int) -> int:
        """Bind the instance's name to `node`, and return that node."""
        self.symbols[normalise_name(instance.name)] = node
        return node

    def require_tau_leap(self, feature: str) -> None:
        """Raise InputError, naming `feature`, unless the model uses the tau-leap."""
        if self.file.method != "tau-leap":
            raise InputError(f'{feature} needs method = "tau-leap" in [simulation], not "{self.file.method}"')

    def resolve_dynamics(self, expression: Expression, bindings: Bindings, allowed: Dependency) -> int:
        """As `resolve_checked`, for a rate or a drift, where a condition must hold for longer than an instant."""
        graph, node = self.graph, self.resolve_checked(expression, bindings, allowed)
        for index in graph.find_reachable([node], lambda index: not graph.depends_on(index, Dependency.TIME)):
            operator, operands, _ = graph.nodes[index]
            if operator == "equal" and any(map(self._is_linear_in_time, operands)):
                raise InputError("== on t is true for an instant only, which has no effect. Use floor(t) == 5 instead")
        return node

    def _is_linear_in_time(self, root: int) -> bool:
        graph, arithmetic = self.graph, ("add", "subtract", "multiply", "divide", "negative")
        found = graph.find_reachable([root], lambda index: graph.nodes[index].operator not in arithmetic)
        return self.symbols["t"] in found

    def resolve_checked(self, expression: Expression, bindings: Bindings, allowed: Dependency) -> int:
        """As `resolve_expression`. Raises InputError unless it is finite and has only `allowed` dependencies."""
        node = self.resolve_expression(expression, bindings)
        if forbidden := self.graph.dependencies[node] & ~int(allowed):
            raise InputError(f"it cannot depend on {_DEPENDENCY_DESCRIPTIONS[max(Dependency(forbidden))]}")
        if not self.graph.dependencies[node] and not math.isfinite(value := self.graph.get_constant(node)):
            raise InputError(f"its value is {value}")
        return node

    def resolve_expression(self, expression: Expression, bindings: Bindings) -> int:
        """The node of a parsed expression."""
        graph = self.graph
        if isinstance(expression, float):
            return graph.add_constant(expression)
        if isinstance(expression, str):
            return self._resolve_name(expression, (), bindings)
        operator, *parts = expression
        match operator:
            case "index":
                return self._resolve_name(parts[0], tuple(parts[1:]), bindings)
            case "sum":
                return self._resolve_sum(parts[0], parts[1], parts[2], bindings)
            case "date":
                if self.file.start_date is None:
                    raise InputError(f"the date {parts[0]} needs start in [data], the date of time 1")
                day = date.fromisoformat(parts[0])
                return graph.add_constant(convert_date_to_time(day, self.file.start_date, self.file.time_unit))
            case "gamma_noise":
                self.require_tau_leap("gamma_noise")
                sd = self.resolve_checked(parts[0], bindings, ALLOWED_IN_DYNAMICS)
                self.gamma_noises.append(ir.GammaNoise(self.current_key, sd))
                return graph.add_input("gamma_noise", len(self.gamma_noises) - 1)
        positions = self._get_level_positions(parts, bindings) if operator in COMPARISONS.values() else []
        operands = positions or [self.resolve_expression(part, bindings) for part in parts]
        match operator:
            case "greater" | "greater_equal":
                return graph.apply(operator.replace("greater", "less"), *reversed(operands))
            case "not_equal":
                return graph.apply("subtract", graph.add_constant(1), graph.apply("equal", *operands))
            case "divide":
                return analysis.add_quotient(graph, *operands)
            case "remainder":
                quotient = graph.apply("floor", analysis.add_quotient(graph, *operands))
                return graph.apply("subtract", operands[0], graph.apply("multiply", operands[1], quotient))
        return graph.apply(operator, *operands)

    def _get_level_positions(self, parts: list[Expression], bindings: Bindings) -> list[int]:
        """For `j == age` or `j < adult`, the position of each side in its group. Otherwise an empty list."""
        bound = [binding for part in parts if isinstance(part, str) and (binding := bindings.get(part))]
        if not bound:
            return []
        levels, positions = list(self.levels[bound[0][0]]), []
        for part in parts:
            level = normalise_name(self._get_level(part, bindings)) if isinstance(part, str) else None
            if level not in levels:
                return []
            positions.append(self.graph.add_constant(levels.index(level)))
        return positions

    def _resolve_sum(
        self, term: Expression, loops: tuple[tuple[str, str], ...], conditions: tuple[Expression, ...], outer: Bindings
    ) -> int:
        graph, total = self.graph, None
        for _, group in loops:
            if group not in self.levels:
                raise make_unknown_name_error("group", group, self.levels)
        for levels in itertools.product(*(self.file.groups[group] for _, group in loops)):
            bindings = {**outer, **{variable: (group, level) for (variable, group), level in zip(loops, levels)}}
            if all(graph.get_constant(self.resolve_checked(each, bindings, Dependency.NONE)) for each in conditions):
                # As a constant times the rest, the terms of different rows of a contact matrix share the rest.
                factors = analysis.split_factors(graph, self.resolve_expression(term, bindings), ~Dependency.NONE)
                constant = analysis.multiply_factors(
                    graph, [pair for pair in factors if not graph.dependencies[pair[0]]]
                )
                rest = analysis.multiply_factors(graph, [pair for pair in factors if graph.dependencies[pair[0]]])
                if graph.get_constant(constant) != 0:
                    product = analysis.multiply_factors(graph, [(constant, False), (rest, False)])
                    total = product if total is None else graph.apply("add", total, product)
        return graph.add_constant(0) if total is None else total

    def _get_level(self, index: str, bindings: Bindings) -> str:
        if index not in bindings:
            if index in self.levels:
                raise InputError(f"the index {index} is not bound. Add it to the key, or use sum(... for j in {index})")
            return index
        if (binding := bindings[index]) is None:
            raise InputError(f"the key repeats {index}, so name its indices, as in [i in {index}, j in {index}]")
        return binding[1]

    def _resolve_name(self, name: str, indices: tuple[str, ...], bindings: Bindings) -> int:
        full_name = normalise_name(format_name(name, [self._get_level(index, bindings) for index in indices]))
        if (node := self.symbols.get(full_name)) is not None:
            return node
        if name in bindings:
            raise InputError(f"the index {name} is not a number. Compare it with a level, or use it in brackets")
        if name not in self.declarations:
            raise make_unknown_name_error("name", name, ["t", *self.declarations])
        entry = self.declarations[name]
        if len(indices) != len(entry.indices):
            raise InputError(f"{name} takes {len(entry.indices)} index(es), as in {entry.key}, not {len(indices)}")
        if any(normalise_name(instance.name) == full_name for instance in self.instances[entry.section]):
            raise InputError(f"{full_name} is in [{entry.section}], and is not yet defined here")
        raise InputError(f"{full_name} is not defined: [{entry.section}] declares {entry.key}")
