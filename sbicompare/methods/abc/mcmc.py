"""MCMC without likelihoods (Marjoram et al., PNAS 100, 2003)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError, require_budget
from sbicompare.core.method import Problem
from sbicompare.core.numerics.chains import compute_bulk_ess
from sbicompare.core.posterior import Posterior
from sbicompare.core.simulator import MeteredSimulator
from sbicompare.methods.abc.distance import SummaryDistance, choose_acceptance_count, find_tolerance
from sbicompare.methods.abc.options import ABCOptions
from sbicompare.methods.abc.refinement import Population, make_abc_posterior
from sbicompare.methods.samplers.mixture import Mixture, fit_proposal

_PILOT_FRACTION = 0.4
_MIN_CHAINS = 4
_RANDOM_WALK_PERIOD = 4
_MIN_LENGTH_FOR_ESS = 8


@dataclass(frozen=True, kw_only=True)
class MCMCABC(ABCOptions):
    """Accepts z' ~ q with probability min(1, p(z') q(z | z') / (p(z) q(z' | z))), if its simulation is within epsilon.

    A pilot run from the prior sets the summaries, the tolerance and q. The chains start at its accepted draws, which
    already follow the ABC posterior, so there is no burn-in.
    """

    def check_budget(self, budget: int) -> None:
        """Raise InputError if `budget` is below 250."""
        require_budget(budget, 250, "mcmc-abc")

    def run(self, problem: Problem, simulator: MeteredSimulator, observation: Tensor, ess: int) -> Posterior:
        """Return the posterior of `observation`, running the chains until the simulator's budget is spent."""
        prior, summary_distance = problem.prior, SummaryDistance(problem, self)
        pilot = simulator.from_prior(int(_PILOT_FRACTION * simulator.budget)).successes(
            problem.layout, minimum_count=20
        )
        z = prior.to_unbounded(pilot.theta)
        summary_distance.calibrate(z, pilot.x, len(z), step_count=1200)
        offsets, distances = summary_distance.compare(pilot.x, observation)
        tolerance = self.epsilon
        if tolerance is None:
            tolerance = find_tolerance(distances, choose_acceptance_count(len(z), prior.dimension))
        state = Population(z, offsets, distances, torch.ones_like(distances)).select_within(tolerance)
        if len(state) < _MIN_CHAINS:
            raise InferenceError(
                f"{len(state)} of {len(z):,} pilot simulations came within epsilon={tolerance:g}, and mcmc-abc needs "
                f"{_MIN_CHAINS}. Raise epsilon or the budget."
            )
        proposal, chain_count = fit_proposal(state.z[None]), len(state)
        history = [state]
        while simulator.remaining >= chain_count or len(history) < 2:
            proposed, log_ratio = _propose_move(proposal, state.z, random_walk=len(history) % _RANDOM_WALK_PERIOD == 0)
            log_ratio = log_ratio + prior.log_prob_unbounded(proposed) - prior.log_prob_unbounded(state.z)
            # A proposal that the ratio rejects needs no simulation.
            candidates = (torch.rand(chain_count).log() < log_ratio).nonzero()[:, 0]
            state = state[torch.arange(chain_count)]  # a copy
            if len(candidates):
                x = simulator(prior.from_unbounded(proposed[candidates]))
                offsets, distances = summary_distance.compare(x, observation)
                within = (distances <= tolerance) & distances.isfinite()
                accepted = candidates[within]
                state.z[accepted], state.offsets[accepted] = proposed[accepted], offsets[within]
                state.distances[accepted] = distances[within]
            history.append(state)
        visited = _merge_repeated_states(history)
        posterior = make_abc_posterior(prior, visited, self, summary_distance.validation_error_ratio, ess)
        if len(history) >= _MIN_LENGTH_FOR_ESS:
            chains = torch.stack([step.z for step in history], 2).transpose(0, 1)
            posterior.ess = min(posterior.ess, float(compute_bulk_ess(chains).min()))
        acceptance = (len(visited) - chain_count) / (chain_count * (len(history) - 1))
        posterior.info = {"epsilon": tolerance, "acceptance": acceptance}
        return posterior


def _propose_move(proposal: Mixture, z: Tensor, random_walk: bool) -> tuple[Tensor, Tensor]:
    """Return z' [chains, dimension] and log q(z | z') - log q(z' | z), [chains]."""
    if random_walk:
        _, offsets = proposal.sample_means_and_offsets(len(z))
        return z + offsets[0], torch.zeros(len(z))
    proposed = proposal.sample(len(z))[0]
    return proposed, proposal.log_prob(z[None])[0] - proposal.log_prob(proposed[None])[0]


def _merge_repeated_states(history: list[Population]) -> Population:
    """Return every state that a chain visited, weighted by the number of steps for which it stayed."""
    z = torch.stack([step.z for step in history], 1).flatten(0, 1)
    offsets = torch.stack([step.offsets for step in history], 1).flatten(0, 1)
    distances = torch.stack([step.distances for step in history], 1).flatten(0, 1)
    run_lengths = z.unique_consecutive(dim=0, return_counts=True)[1]
    starts = run_lengths.cumsum(0) - run_lengths
    return Population(z[starts], offsets[starts], distances[starts], run_lengths.double())
