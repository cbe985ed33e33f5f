"""SMC-ABC with adaptive tolerances (Beaumont et al., Biometrika 96, 2009; Lenormand et al., 2013)."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError, require_budget, validate_integer
from sbicompare.core.method import Problem
from sbicompare.core.numerics.weights import resample_systematic
from sbicompare.core.posterior import Posterior
from sbicompare.core.priors.prior import Prior
from sbicompare.core.simulator import MeteredSimulator
from sbicompare.methods.abc.distance import SummaryDistance, choose_acceptance_count, find_tolerance
from sbicompare.methods.abc.options import ABCOptions
from sbicompare.methods.abc.refinement import Population, find_adaptive_tolerance, make_abc_posterior, refine_population
from sbicompare.methods.samplers.mixture import Mixture, choose_component_count, fit_mixture

_TEXTBOOK_COMPONENTS = 200
_MIN_DEFAULT_PARTICLES = 50
_POINTS_PER_BATCH = 2000


@dataclass
class _PooledProposal:
    """The mixture of the prior and every later proposal, in proportion to their numbers of simulations."""

    prior: Prior
    prior_count: int
    proposals: list[tuple[int, Mixture]] = field(default_factory=list)

    def compute_weights(self, z: Tensor) -> Tensor:
        log_prior = self.prior.log_prob_unbounded(z)
        batches = z[None].split(_POINTS_PER_BATCH, 1)
        terms = [math.log(self.prior_count) + log_prior]
        for count, proposal in self.proposals:
            terms.append(math.log(count) + torch.cat([proposal.log_prob(batch)[0] for batch in batches]))
        log_weights = log_prior - torch.stack(terms).logsumexp(0)
        return log_weights.masked_fill(log_prior == -math.inf, -math.inf).softmax(0)


@dataclass(frozen=True, kw_only=True)
class SMCABC(ABCOptions):
    """Each generation proposes near the accepted particles of the previous one, and the tolerance decreases.

    All generations are reused, with weights p(z) / sum_g n_g q_g(z) for n_g simulations from proposal q_g (Owen and
    Zhou, JASA 95, 2000). With `epsilon`, the tolerance stops there.

    Attributes:
        particles: The number of simulations that each generation accepts. By default it depends on the budget.
        generations: The number of generations, which divide the budget equally.
    """

    particles: int | None = None
    generations: int | None = None

    def check_budget(self, budget: int) -> None:
        """Raise InputError if `budget` is below 2 * particles * generations."""
        particle_count, generation_count = _MIN_DEFAULT_PARTICLES, 2
        if self.particles is not None:
            particle_count = validate_integer("particles", self.particles, 10)
        if self.generations is not None:
            generation_count = validate_integer("generations", self.generations, 2, 1000)
        require_budget(budget, 2 * particle_count * generation_count, f"smc-abc with {particle_count} particles")

    def run(self, problem: Problem, simulator: MeteredSimulator, observation: Tensor, ess: int) -> Posterior:
        """Return the posterior of `observation`, with a record of each generation in `info["history"]`."""
        prior, summary_distance, budget = problem.prior, SummaryDistance(problem, self), simulator.budget
        default_count = max(_MIN_DEFAULT_PARTICLES, choose_acceptance_count(budget, prior.dimension))
        particle_count = int(self.particles or default_count)
        max_generations = 5 if summary_distance.regression else 12
        generation_count = int(self.generations or max(2, min(budget // (2 * particle_count), max_generations)))
        prior_simulations = simulator.from_prior(budget // generation_count)
        successes = prior_simulations.successes(problem.layout, minimum_count=10)
        z, x = prior.to_unbounded(successes.theta), successes.x
        pooled, history = _PooledProposal(prior, len(prior_simulations)), []
        for generation in range(generation_count):
            is_last = generation == generation_count - 1
            if generation == 0 or summary_distance.regression:
                summary_distance.calibrate(z, x, len(successes), step_count=450 if is_last else 230)
            error_ratio = summary_distance.validation_error_ratio
            offsets, distances = summary_distance.compare(x, observation)
            population = Population(z, offsets, distances, torch.ones_like(distances))
            tolerance = self._choose_tolerance(population, particle_count, is_last)
            accepted = population.select_within(tolerance)
            refined = refine_population(accepted, self.should_adjust, error_ratio, pooled.compute_weights)
            history.append({"epsilon": tolerance, "simulations": simulator.spent} | _describe_particles(prior, refined))
            if is_last:
                break
            count, proposal = simulator.remaining // (generation_count - 1 - generation), self._fit_proposal(refined)
            pooled.proposals.append((count, proposal))
            new_z = proposal.sample(count)[0]
            new_x = simulator(prior.from_unbounded(new_z))
            valid = problem.layout.is_valid(new_x)
            z, x = torch.cat([z, new_z[valid]]), torch.cat([x, new_x[valid]])
        if self.epsilon is not None and tolerance > self.epsilon:
            raise InferenceError(
                f"smc-abc spent its budget at tolerance {tolerance:.3g}, above epsilon={self.epsilon:g}. "
                "Raise epsilon or the budget, or use fewer particles."
            )
        posterior = make_abc_posterior(prior, accepted, self, error_ratio, ess, pooled.compute_weights)
        posterior.info = {"epsilon": tolerance, "history": history}
        return posterior

    def _choose_tolerance(self, population: Population, particle_count: int, is_last: bool) -> float:
        count = min(particle_count, max(10, len(population) // 3))
        if is_last and self.particles is None and self.epsilon is None and self.should_adjust:
            return find_adaptive_tolerance(population, count)
        return max(find_tolerance(population.distances, count), self.epsilon or 0.0)

    def _fit_proposal(self, accepted: Population) -> Mixture:
        z, weights = accepted.z, accepted.weights[None]
        if self.textbook:  # normal kernels on resampled particles, with twice their covariance
            scale_tril = fit_mixture(z[None], weights, component_count=1).scale_tril * math.sqrt(2)
            return Mixture(
                weights=torch.full((1, _TEXTBOOK_COMPONENTS), 1 / _TEXTBOOK_COMPONENTS, dtype=torch.float64),
                means=z[resample_systematic(weights, _TEXTBOOK_COMPONENTS)],
                scale_tril=scale_tril.expand(1, _TEXTBOOK_COMPONENTS, -1, -1),
            )
        component_count = choose_component_count(accepted.ess / 2, z.shape[1])
        # Adjusted draws are narrower than their proposal, and their weights have low variance only if it is wide.
        return fit_mixture(z[None], weights, component_count).scale_components(1.5).make_defensive(weight=0.1)


def _describe_particles(prior: Prior, accepted: Population) -> dict[str, Any]:
    theta, weights = prior.from_unbounded(accepted.z).double(), accepted.weights
    mean = weights @ theta
    std = (weights @ (theta - mean) ** 2).sqrt()
    return {"accepted": len(accepted), "ess": accepted.ess, "mean": mean.tolist(), "std": std.tolist()}
