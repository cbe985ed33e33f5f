"""The prior distributions of model files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from sbicompare.core.errors import InputError
from sbicompare.core.priors.conditional import Conditional
from sbicompare.core.priors.truncated import TruncatedNormal
from sbicompare.models.compartments.ir import Graph

PRIOR_FAMILIES: Mapping[str, Any] = frozendict(
    {
        "TruncatedNormal": TruncatedNormal,
        **{
            name: getattr(td, name)
            for name in (
                *("Normal", "LogNormal", "HalfNormal", "Uniform", "Beta", "Gamma", "InverseGamma"),
                *("Exponential", "Cauchy", "HalfCauchy", "StudentT", "Laplace", "Weibull"),
            )
        },
    }
)


@dataclass(frozen=True)
class _PriorFunction:
    """Maps the values of a prior's parents, each [n], to its distribution, with batch shape [n]."""

    family: str
    graph: Graph
    arguments: tuple[int, ...]
    keywords: Mapping[str, int]
    parent_indices: tuple[int, ...]

    def __call__(self, *parents: Tensor) -> Any:
        inputs = {"parameter": {index: parent.numpy() for index, parent in zip(self.parent_indices, parents)}}
        values = [
            torch.tensor(value, dtype=torch.float64)
            for value in self.graph.evaluate([*self.arguments, *self.keywords.values()], inputs)
        ]
        keywords: dict[str, Any] = dict(zip(self.keywords, values[len(self.arguments) :]))
        if self.family != "TruncatedNormal":
            keywords["validate_args"] = False  # Prior explains invalid arguments better than torch does
        try:
            return PRIOR_FAMILIES[self.family](*values[: len(self.arguments)], **keywords)
        except (TypeError, RuntimeError) as error:
            raise InputError(f"wrong arguments for {self.family} ({error})") from error


def build_prior(
    family: str, graph: Graph, arguments: Sequence[int], keywords: Mapping[str, int], parameter_names: Sequence[str]
) -> Any:
    """A float64 distribution, or a `Conditional` if an argument depends on other parameters.

    Arguments:
        family: A key of `PRIOR_FAMILIES`.
        graph: The graph that holds the arguments.
        arguments: The nodes of the positional arguments.
        keywords: The nodes of the keyword arguments.
        parameter_names: The name of each of the graph's parameters.
    """
    parents = graph.find_inputs([*arguments, *keywords.values()], "parameter")
    function = _PriorFunction(family, graph, tuple(arguments), dict(keywords), tuple(parents))
    return Conditional(tuple(parameter_names[index] for index in parents), function) if parents else function()
