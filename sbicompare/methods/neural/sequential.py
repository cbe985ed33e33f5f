"""The neural methods in rounds, each simulating near the previous round's posterior."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import ClassVar

import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError, require_budget, validate_integer
from sbicompare.core.method import Problem, unwrap_posterior
from sbicompare.core.numerics.weights import resample_systematic
from sbicompare.core.posterior import Posterior
from sbicompare.core.priors.prior import Prior
from sbicompare.core.simulator import MeteredSimulator, Simulations
from sbicompare.methods.neural.estimators.sbi_configs import CLASSIFIER_CONFIGS
from sbicompare.methods.neural.local_coordinates import LocalCoordinates
from sbicompare.methods.neural.method import EstimatorOptions, HybridOptions, NeuralMethod
from sbicompare.methods.neural.nle import NLE
from sbicompare.methods.neural.npe import NPE
from sbicompare.methods.neural.nre import NRE
from sbicompare.methods.samplers.mixture import fit_proposal
from sbicompare.methods.samplers.proposals import AveragedProposal, PriorProposal, fit_weighted_proposal

_INTERMEDIATE_ESS = 1000
_CANDIDATES_PER_DRAW = 40
_EXCLUDED_MASS = 1e-3
_MAX_LOCAL_MASS = 0.25
"""A region with more of the prior's mass is not worth new coordinates, or the loss of the simulations outside it."""

type Region = Callable[[Tensor], Tensor]
"""Maps z [n, dimension] to whether each row is inside."""


@dataclass(frozen=True, kw_only=True)
class SequentialNeuralMethod(EstimatorOptions):
    """Refits `amortised_class` after each round.

    Earlier rounds only determine the next proposal, so they train one network with a third of the effort.

    Attributes:
        rounds: The number of rounds, which divide the budget equally.
    """

    rounds: int = 3
    amortised_class: ClassVar[type[NeuralMethod]]
    trains_locally: ClassVar[bool] = False
    """Whether it trains only on the simulations inside a small region, in coordinates fitted to them."""

    def check_budget(self, budget: int) -> None:
        """Raise InputError if `budget` is below 100 for each round."""
        require_budget(budget, 100 * validate_integer("rounds", self.rounds, maximum=100), f"{self.rounds} rounds")

    def sample_proposal(self, prior: Prior, z: Tensor, count: int) -> tuple[Tensor, Region | None]:
        """Sample [count, dimension] from the prior, truncated to the region of posterior draws z [n, dimension].

        The region, which is also returned, holds 99.9% of them. Within it the proposal is proportional to the prior,
        so no loss needs a correction (Deistler, Goncalves and Macke, NeurIPS 2022).
        """
        density = fit_weighted_proposal(prior, z, torch.ones_like(z[:, 0]), max_ess=len(z) / 4)
        threshold = density.log_prob(z[None]).quantile(_EXCLUDED_MASS)

        def is_in_region(z: Tensor) -> Tensor:
            return density.log_prob(z[None])[0] >= threshold

        # Importance resampling, whose cost, unlike that of rejection, does not grow as the region shrinks.
        widened = fit_weighted_proposal(prior, z, torch.ones_like(z[:, 0]), max_ess=len(z) / 4, widening=2.0)
        source = AveragedProposal(widened, PriorProposal(prior))
        candidates = source.sample(_CANDIDATES_PER_DRAW * count)[0]
        candidates = candidates[is_in_region(candidates)]
        log_weights = prior.log_prob_unbounded(candidates) - source.log_prob(candidates[None])[0]
        return candidates[resample_systematic(log_weights.softmax(0), count)], is_in_region

    def run(self, problem: Problem, simulator: MeteredSimulator, observation: Tensor, ess: int) -> Posterior:
        """Return the last round's posterior of `observation`."""
        prior, round_count, region = problem.prior, int(self.rounds), None
        method = self.amortised_class(**{each.name: getattr(self, each.name) for each in fields(self.amortised_class)})
        simulations = simulator.from_prior(simulator.budget // round_count)
        prior_z = prior.to_unbounded(simulations.theta)
        for remaining_rounds in range(round_count - 1, 0, -1):
            quick_method = replace(method, ensemble=1, effort=self.effort / 3)
            posterior = _fit_posterior(quick_method, problem, simulations, region, observation, _INTERMEDIATE_ESS)
            count = simulator.remaining // remaining_rounds
            z, region = self.sample_proposal(prior, prior.to_unbounded(posterior.draws), count)
            theta = prior.from_unbounded(z)
            theta = theta[prior.is_possible(theta)]
            simulations = simulations.join(Simulations(theta, simulator(theta)))
            if not (self.trains_locally and region and region(prior_z).double().mean() <= _MAX_LOCAL_MASS):
                region = None
        return _fit_posterior(method, problem, simulations, region, observation, ess)


def _fit_posterior(
    method: NeuralMethod,
    problem: Problem,
    simulations: Simulations,
    region: Region | None,
    observation: Tensor,
    ess: int,
) -> Posterior:
    """Train on all simulations or, with features and coordinates fitted to them alone, on those in `region`."""
    if region is None:
        return unwrap_posterior(method.fit(problem, simulations).posteriors(observation[None], ess)[0])
    prior, z = problem.prior, problem.prior.to_unbounded(simulations.theta)
    inside = region(z)
    coordinates = LocalCoordinates.fit(prior, z[inside])
    local_simulations = Simulations(coordinates.from_unbounded(z[inside]), simulations.x[inside])
    local = _fit_posterior(method, coordinates.make_problem(problem), local_simulations, None, observation, ess)
    theta = coordinates.to_parameters(local.draws)
    possible = prior.is_possible(theta) & theta.isfinite().all(1)
    if not possible.any():
        raise InferenceError("Every draw of the round's posterior lies where the prior is zero.")
    posterior = Posterior(
        prior.names, theta[possible], ess=local.ess * float(possible.double().mean()), info=local.info
    )
    posterior.warnings = local.warnings
    return posterior


@dataclass(frozen=True, kw_only=True)
class SNPE(SequentialNeuralMethod, HybridOptions):
    """`NPE` in rounds, from truncated priors (Deistler, Goncalves and Macke, NeurIPS 2022)."""

    amortised_class = NPE
    trains_locally = True


@dataclass(frozen=True, kw_only=True)
class SNRE(SequentialNeuralMethod, HybridOptions):
    """`NRE` in rounds, from truncated priors (Miller et al., NeurIPS 2021)."""

    amortised_class = NRE
    sbi_config_classes = CLASSIFIER_CONFIGS


class SNLE(SequentialNeuralMethod):
    """`NLE` in rounds (Papamakarios, Sterratt and Murray, AISTATS 2019)."""

    amortised_class = NLE

    def sample_proposal(self, prior: Prior, z: Tensor, count: int) -> tuple[Tensor, Region | None]:
        """Sample [count, dimension] from a widened fit to z, as a likelihood can be learned from any proposal."""
        return fit_proposal(z[None], ess=len(z) / 2).scale_components(1.15).sample(count)[0], None
