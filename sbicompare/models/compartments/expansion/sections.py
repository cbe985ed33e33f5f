"""Builds the intermediate representation and the priors from each section of a model file."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sbicompare.core.errors import InputError
from sbicompare.core.priors.conditional import Conditional
from sbicompare.core.priors.conversion import make_block
from sbicompare.data.covariates import read_covariates
from sbicompare.models.compartments import ir
from sbicompare.models.compartments.expansion.groups import Bindings, Instance
from sbicompare.models.compartments.expansion.priors import build_prior
from sbicompare.models.compartments.expansion.resolver import ALLOWED_IN_DYNAMICS, ALLOWED_IN_INITIAL, Resolver
from sbicompare.models.compartments.ir import Dependency
from sbicompare.models.compartments.parser import ModelFile, prefix_errors


@dataclass(frozen=True)
class Expansion:
    """A model file with every group written out."""

    model: ir.ExpandedModel
    priors: dict[str, Any]
    """A distribution or a `Conditional` for each parameter."""
    constants: dict[str, float]


def expand_groups(file: ModelFile) -> Expansion:
    """Write out every group and resolve every name. Raises `InputError` with the key and the cause of a mistake."""
    with prefix_errors(f"Model file {file.name}"):
        return _Expander(file).expand_sections()


class _Expander:
    def __init__(self, file: ModelFile) -> None:
        self.file, self.resolver = file, Resolver(file)
        self.graph, self.instances = self.resolver.graph, self.resolver.instances

    def _expand_section[T](self, section: str, expand_instance: Callable[[Instance], T]) -> list[T]:
        results = []
        for instance in self.instances[section]:
            self.resolver.current_key = f"[{section}] {instance.name}"
            with prefix_errors(f"[{section}] {instance.entry.key}"):
                results.append(expand_instance(instance))
        return results

    def expand_sections(self) -> Expansion:
        names = {section: [instance.name for instance in instances] for section, instances in self.instances.items()}
        constants = dict(zip(names["constants"], self._expand_section("constants", self._expand_constant)))
        self.parameter_indices = {name: index for index, name in enumerate(names["priors"])}
        priors = dict(zip(names["priors"], self._expand_section("priors", self._expand_prior)))
        for section, operator in (("initial", "compartment"), ("diffusions", "diffusion"), ("transitions", "count")):
            for index, instance in enumerate(self.instances[section]):
                self.resolver.define_symbol(instance, self.graph.add_input(operator, index))
        self._read_covariates()
        derived = dict(zip(names["derived"], self._expand_section("derived", self._expand_derived)))
        compartments = self._expand_section("initial", self._expand_compartment)
        diffusions = self._expand_section("diffusions", self._expand_diffusion)
        transitions = self._expand_section("transitions", self._expand_transition)
        observations = self._expand_section("observe", self._expand_observation)
        model = ir.ExpandedModel(
            graph=self.graph,
            parameters=tuple(priors),
            compartments=tuple(compartments),
            diffusions=tuple(diffusions),
            transitions=tuple(transitions),
            gamma_noises=tuple(self.resolver.gamma_noises),
            observations=tuple(observations),
            derived=derived,
            method=self.file.method,
            step=self._expand_step(),
        )
        return Expansion(model, priors, constants)

    def _expand_step(self) -> float | None:
        if self.file.step is None:
            return None
        with prefix_errors("[simulation] step"):
            step = self.graph.get_constant(self.resolver.resolve_checked(self.file.step, {}, Dependency.NONE))
            if not step > 0:
                raise InputError("a tau-leap needs a positive step, such as 0.1")
            return step

    def _read_covariates(self) -> None:
        instances = self.instances["covariates"]
        if not instances:
            return
        assert self.file.covariates_file
        with prefix_errors("[covariates] file"):
            times, values = read_covariates(
                self.file.covariates_file,
                [instance.name for instance in instances],
                time_unit=self.file.time_unit,
                start_date=self.file.start_date,
            )
        for index, (instance, column) in enumerate(zip(instances, values.T)):
            self.graph.covariates.append(ir.Covariate(instance.name, instance.value == "linear", times, column.copy()))
            self.resolver.define_symbol(
                instance, self.graph.add_node(ir.Node("covariate", (self.resolver.symbols["t"],), index))
            )

    def _expand_constant(self, instance: Instance) -> float:
        node = self.resolver.resolve_checked(instance.value, instance.bindings, Dependency.NONE)
        return self.graph.get_constant(self.resolver.define_symbol(instance, node))

    def _expand_prior(self, instance: Instance) -> Any:
        family, arguments, keywords = instance.value
        prior = build_prior(
            family,
            self.graph,
            [
                self.resolver.resolve_checked(argument, instance.bindings, Dependency.PARAMETER)
                for argument in arguments
            ],
            {
                name: self.resolver.resolve_checked(value, instance.bindings, Dependency.PARAMETER)
                for name, value in keywords
            },
            list(self.parameter_indices),
        )
        if not isinstance(prior, Conditional):
            make_block(prior)  # validates the arguments
        self.resolver.define_symbol(instance, self.graph.add_input("parameter", self.parameter_indices[instance.name]))
        return prior

    def _expand_derived(self, instance: Instance) -> int:
        return self.resolver.define_symbol(
            instance, self.resolver.resolve_checked(instance.value, instance.bindings, ~Dependency.NONE)
        )

    def _expand_compartment(self, instance: Instance) -> ir.Compartment:
        node = self.resolver.resolve_checked(instance.value, instance.bindings, ALLOWED_IN_INITIAL)
        size = self.graph.get_constant(node)
        if self.file.method != "ode" and (size < 0 or (isinstance(instance.value, float) and not size.is_integer())):
            raise InputError(f"a size is a whole number, 0 or more, not {size:g}")
        return ir.Compartment(instance.name, node)

    def _expand_diffusion(self, instance: Instance) -> ir.Diffusion:
        self.resolver.require_tau_leap("a diffusion")
        start, drift, sd = instance.value
        return ir.Diffusion(
            instance.name,
            self.resolver.resolve_checked(start, instance.bindings, ALLOWED_IN_INITIAL),
            self.resolver.resolve_dynamics(drift, instance.bindings, ALLOWED_IN_DYNAMICS),
            self.resolver.resolve_dynamics(sd, instance.bindings, ALLOWED_IN_DYNAMICS),
        )

    def _expand_transition(self, instance: Instance) -> ir.Transition:
        reactants, changes = (self._count_compartments(side, instance.bindings) for side in instance.value[:2])
        changes.subtract(reactants)
        rate = self.resolver.resolve_dynamics(
            instance.value.rate, instance.bindings, ALLOWED_IN_DYNAMICS | Dependency.NOISE
        )
        return ir.Transition(instance.name, dict(reactants), {key: net for key, net in changes.items() if net}, rate)

    def _count_compartments(self, side: tuple[tuple[int, Any], ...], bindings: Bindings) -> Counter[int]:
        counts = Counter[int]()
        for count, reference in side:
            name = reference[1] if isinstance(reference, tuple) else reference
            if name not in self.resolver.declarations or self.resolver.declarations[name].section != "initial":
                raise InputError(f"{name} has no size in [initial]")
            counts[int(self.graph.nodes[self.resolver.resolve_expression(reference, bindings)].value)] += count
        return counts

    def _expand_observation(self, instance: Instance) -> ir.Observation:
        distribution, arguments = instance.value
        nodes = (
            self.resolver.resolve_checked(argument, instance.bindings, ~Dependency.NOISE) for argument in arguments
        )
        return ir.Observation(instance.name, distribution, tuple(nodes))
