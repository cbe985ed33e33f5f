"""The observation distributions by name, and compiled functions that select one by its index."""

from collections.abc import Sequence
from typing import Any

from sbicompare.models.compartments.distributions.binomial import BINOMIAL
from sbicompare.models.compartments.distributions.discrete_normal import DISCRETE_NORMAL
from sbicompare.models.compartments.distributions.exact import EXACT
from sbicompare.models.compartments.distributions.log_normal import LOG_NORMAL
from sbicompare.models.compartments.distributions.negative_binomial import NEGATIVE_BINOMIAL
from sbicompare.models.compartments.distributions.normal import NORMAL
from sbicompare.models.compartments.distributions.poisson import POISSON
from sbicompare.models.compartments.jit import inlined

DISTRIBUTIONS = frozendict(
    Poisson=POISSON,
    NegativeBinomial=NEGATIVE_BINOMIAL,
    Binomial=BINOMIAL,
    Normal=NORMAL,
    LogNormal=LOG_NORMAL,
    DiscreteNormal=DISCRETE_NORMAL,
    Exact=EXACT,
)


def _build_dispatcher(functions: Sequence[Any]) -> Any:
    """A compiled function (index, arguments) that returns `functions[index](*arguments)`."""
    first = functions[0]
    if len(functions) == 1:
        return inlined(lambda index, arguments: first(*arguments))
    rest = _build_dispatcher(functions[1:])
    return inlined(lambda index, arguments: first(*arguments) if index == 0 else rest(index - 1, arguments))


is_valid = _build_dispatcher([each.is_valid for each in DISTRIBUTIONS.values()])
sample = _build_dispatcher([each.sample for each in DISTRIBUTIONS.values()])
compute_log_density = _build_dispatcher([each.compute_log_density for each in DISTRIBUTIONS.values()])
