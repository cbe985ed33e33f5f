"""The method that ignores the data."""

from dataclasses import dataclass

from torch import Tensor

from sbicompare.core.method import DRAWS_PER_ESS, Problem
from sbicompare.core.posterior import Posterior
from sbicompare.core.simulator import MeteredSimulator


@dataclass(frozen=True)
class PriorBaseline:
    """Returns the prior: calibrated, but uninformative. Every other method should improve on it."""

    def uses_embedding(self, problem: Problem) -> bool:
        """Return False, as the data are ignored."""
        return False

    def run(self, problem: Problem, simulator: MeteredSimulator, observation: Tensor, ess: int) -> Posterior:
        """Return 5 * `ess` prior draws, without simulating."""
        return Posterior(problem.prior.names, problem.prior.sample(DRAWS_PER_ESS * ess))
