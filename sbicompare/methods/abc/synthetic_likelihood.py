"""Bayesian synthetic likelihood (Price, Drovandi, Lee and Nott, JCGS 27, 2018)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError, InputError, require_budget, validate_integer
from sbicompare.core.method import DRAWS_PER_ESS, Problem
from sbicompare.core.posterior import Posterior
from sbicompare.core.simulator import MeteredSimulator
from sbicompare.methods.abc.distance import SummaryDistance, choose_acceptance_count, find_tolerance
from sbicompare.methods.abc.options import ABCOptions
from sbicompare.methods.abc.refinement import Population, adjust_by_regression, fit_smoothing_mixture
from sbicompare.methods.samplers.history import History, Round
from sbicompare.methods.samplers.moves import SamplerState
from sbicompare.methods.samplers.proposals import fit_weighted_proposal

_PILOT_FRACTION = 0.3
_ROUND_FRACTIONS = (0.15, 0.25, 0.4, 1.0)
"""Each is of the budget that remains."""
_MIN_REPLICATES = 4
_MIN_POINTS = 30
_MIN_RELIABLE_ESS = 20


def compute_synthetic_log_likelihood(offsets: Tensor, shrinkage: float | None = None) -> Tensor:
    """Return log(P(success) N(0; mean, covariance)), [points], with the moments of each point's replicates.

    The correlations are multiplied by 1 - shrinkage (Warton, JASA 103, 2008).

    Args:
        offsets: Simulated minus observed summaries, [points, replicates, summaries], with NaN for failures.
        shrinkage: By default, each point's estimate of the optimum (Schäfer and Strimmer, SAGMB 4, 2005).
    """
    succeeded = offsets.isfinite().all(2, keepdim=True)
    count, identity = succeeded.sum(1, keepdim=True).double(), torch.eye(offsets.shape[2], dtype=torch.float64)
    mean = offsets.where(succeeded, 0.0).sum(1, keepdim=True) / count.clamp(min=1)
    deviations, degrees_of_freedom = (offsets - mean).where(succeeded, 0.0), (count - 1).clamp(min=1)
    sd = (deviations.square().sum(1, keepdim=True) / degrees_of_freedom).sqrt()
    # A summary that is constant at one point would have infinite density, so it takes the lowest sd of the others.
    sd = sd.where(sd > 1e-12, sd.where(sd > 1e-12, math.inf).amin(0).nan_to_num(posinf=1e-3))
    correlation = (deviations / sd).mT @ (deviations / sd) / degrees_of_freedom * (1 - identity)
    if shrinkage is None:
        noise = ((1 - correlation.square()).square() * (1 - identity)).sum((1, 2), keepdim=True) / degrees_of_freedom
        retained = 1 - (noise / correlation.square().sum((1, 2), keepdim=True)).nan_to_num(1.0).clamp(1e-6, 1)
    else:
        retained = torch.tensor(1 - max(shrinkage, 1e-9), dtype=torch.float64)
    normal = torch.distributions.MultivariateNormal(mean[:, 0] / sd[:, 0], identity + retained * correlation)
    values = normal.log_prob(identity[0] * 0) - sd[:, 0].log().sum(1) + (count.flatten() / offsets.shape[1]).log()
    return values.where(count.flatten() >= _MIN_REPLICATES - 1, -math.inf)


@dataclass(frozen=True, kw_only=True)
class SyntheticLikelihood:
    """Samples p(theta) N(s_o; mean(theta), covariance(theta)), with the moments of new simulations at each theta.

    A pilot run from the prior learns the summaries and gives a first proposal. The sampler is adaptive importance
    sampling, which needs far fewer values of the likelihood than a random walk.

    Attributes:
        replicates: The simulations at each theta. By default, 10 plus twice the number of summaries.
        shrinkage: From 0 to 1, the fraction by which correlations are shrunk. By default it is estimated.
        learn: Whether to learn summaries by regression. The user's summaries disable it by default.
        device: Where that regression is trained.
    """

    replicates: int | None = None
    shrinkage: float | None = None
    learn: bool | None = None
    device: str = "cpu"

    def __post_init__(self) -> None:
        if self.replicates is not None:
            validate_integer("replicates", self.replicates, _MIN_REPLICATES)
        if self.shrinkage is not None and not (isinstance(self.shrinkage, int | float) and 0 <= self.shrinkage <= 1):
            raise InputError(f"shrinkage must be from 0 to 1, not {self.shrinkage!r}.")

    def check_budget(self, budget: int) -> None:
        """Raise InputError unless `budget` covers the pilot run and 30 values of the likelihood."""
        minimum = _MIN_POINTS * (self.replicates or _MIN_REPLICATES) / (1 - _PILOT_FRACTION)
        require_budget(budget, max(250, math.ceil(minimum)), "synthetic-likelihood")

    def uses_embedding(self, problem: Problem) -> bool:
        """Return whether summaries are learned, since only the regression applies the embedding."""
        return not problem.summarised if self.learn is None else self.learn

    def run(self, problem: Problem, simulator: MeteredSimulator, observation: Tensor, ess: int) -> Posterior:
        """Return draws from a mixture fitted to the weighted points. Its ESS is that of the points."""
        prior, options = (
            problem.prior,
            ABCOptions(learn=self.uses_embedding(problem), distance="l2", device=self.device),
        )
        summariser, pilot = (
            SummaryDistance(problem, options),
            simulator.from_prior(int(_PILOT_FRACTION * simulator.budget)),
        )
        pilot = pilot.successes(problem.layout, minimum_count=40)
        z = prior.to_unbounded(pilot.theta)
        summariser.calibrate(z, pilot.x, len(z), step_count=1200)
        offsets, distances = summariser.compare(pilot.x, observation)
        tolerance = find_tolerance(distances, max(_MIN_POINTS, choose_acceptance_count(len(z), prior.dimension)))
        accepted = Population(z, offsets, distances, torch.ones_like(distances)).select_within(tolerance)
        adjusted = adjust_by_regression(accepted, summariser.validation_error_ratio)
        proposal, history = fit_weighted_proposal(prior, adjusted, accepted.weights), History(prior)
        replicates = self.replicates or max(_MIN_REPLICATES, min(10 + 2 * offsets.shape[1], simulator.remaining // 100))
        for fraction in _ROUND_FRACTIONS:
            z = proposal.sample(max(1, int(fraction * simulator.remaining / replicates)))
            theta = prior.from_unbounded(z[0]).repeat_interleave(replicates, 0)
            offsets = summariser.compare(simulator(theta), observation)[0].unflatten(0, (-1, replicates))
            log_likelihood = compute_synthetic_log_likelihood(offsets, self.shrinkage)[None]
            state = SamplerState(z, prior.log_prob_unbounded(z), log_likelihood)
            history.rounds.append(Round(state, proposal.log_prob(z)))
            if history.compute_ess(1.0) > 1:
                proposal = history.fit_proposal(1.0)
        return _make_posterior(history, ess, replicates)


def _make_posterior(history: History, ess: int, replicates: int) -> Posterior:
    point_ess = history.compute_ess(1.0)
    if not point_ess > 2:
        raise InferenceError(
            "The synthetic likelihood left fewer than 2 effective points. Raise the budget, or use fewer summaries."
        )
    z = fit_smoothing_mixture(*history.get_weighted_points(1.0)).sample(DRAWS_PER_ESS * ess)[0]
    prior = history.prior
    posterior = Posterior(prior.names, prior.from_unbounded(z), ess=point_ess, info={"replicates": replicates})
    if point_ess < _MIN_RELIABLE_ESS:
        posterior.warnings.append(f"The synthetic likelihood left {point_ess:.0f} effective points. Raise the budget.")
    return posterior
