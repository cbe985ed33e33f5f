"""Markov chains whose proposal is adapted, then frozen, and that run until they reach a target ESS."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Tensor

from sbicompare.core.numerics.chains import compute_bulk_ess, compute_r_hat
from sbicompare.core.posterior import Posterior
from sbicompare.core.priors.prior import Prior
from sbicompare.methods.samplers.mixture import Mixture, fit_proposal
from sbicompare.methods.samplers.moves import MoveResult, SamplerState, Target, move_by_random_walk, move_independently

_MIN_INDEPENDENT_ACCEPTANCE = 0.08
"""At or below this acceptance rate, most steps of a sweep are random-walk steps."""
_STORED_DRAWS_PER_ESS = 10


class Kernel(Protocol):
    """Markov kernels that preserve a batch of posteriors."""

    def __getitem__(self, indices: Tensor) -> Self:
        """Return the kernels of these posteriors."""

    def run_steps(self, target: Target, state: SamplerState, step_count: float) -> MoveResult:
        """Advance each particle by at least `step_count` steps."""


@dataclass(frozen=True)
class TransitionKernel:
    """A cycle of independence and random-walk Metropolis-Hastings steps (Tierney, Annals of Statistics 22, 1994)."""

    proposal: Mixture
    independent_steps: int = 7
    random_walk_steps: int = 1

    def __getitem__(self, indices: Tensor) -> Self:
        return replace(self, proposal=self.proposal[indices])

    def run_steps(self, target: Target, state: SamplerState, step_count: float) -> MoveResult:
        """Run as many sweeps as cover `step_count` steps, and at least one."""
        sweeps = [self.run_sweep(target, state)]
        while len(sweeps) * (self.independent_steps + self.random_walk_steps) < step_count:
            sweeps.append(self.run_sweep(target, sweeps[-1].state))
        return MoveResult.concatenate_steps(sweeps)

    def run_sweep(self, target: Target, state: SamplerState) -> MoveResult:
        """Apply one cycle to each particle. The acceptance rate and the weights are those of the independence steps."""
        result = move_independently(target, state, self.proposal, self.independent_steps)
        state, paths = result.state, [result.path]
        for _ in range(self.random_walk_steps):
            step = move_by_random_walk(target, state, self.proposal)
            state = step.state
            paths.append(step.path)
        return replace(result, state=state, path=torch.cat(paths, 2))


@dataclass(frozen=True)
class MCMCResult:
    """The chains of one posterior.

    Attributes:
        z: [chains, draws, dimension].
        ess, r_hat: The minimum bulk ESS and the maximum R-hat over the dimensions.
        converged: Whether both met their targets.
        log_weights: The importance weights of every independent proposal, [proposals].
    """

    z: Tensor
    ess: float
    r_hat: float
    converged: bool
    log_weights: Tensor

    @property
    def draw_count(self) -> int:
        """The number of draws in all chains."""
        return self.z.shape[0] * self.z.shape[1]

    def to_posterior(self, prior: Prior) -> Posterior:
        """Return the chains in natural units, thinned to about 10 draws for each effective one."""
        thinning = max(1, int(self.draw_count / (_STORED_DRAWS_PER_ESS * self.ess)))
        draws = prior.from_unbounded(self.z[:, ::thinning].flatten(0, 1))
        return Posterior(prior.names, draws, chains=len(self.z), ess=self.ess, info={"r_hat": self.r_hat})


def adapt_kernel(
    target: Target, state: SamplerState, kernel: TransitionKernel
) -> tuple[SamplerState, TransitionKernel]:
    """Run one sweep of `kernel`, and return the new state and a kernel fitted to the visited points."""
    result = kernel.run_sweep(target, state)
    acceptance = float(result.acceptance.median())
    visited = result.path[:, :, 1::2].flatten(1, 2)
    proposal = fit_proposal(visited, ess=state.z.shape[1] * (0.5 + 3 * min(acceptance, 0.5)))
    if acceptance > _MIN_INDEPENDENT_ACCEPTANCE:
        return result.state, TransitionKernel(proposal)
    return result.state, TransitionKernel(proposal, independent_steps=2, random_walk_steps=6)


def run_chains(
    target: Target,
    population: SamplerState,
    kernel: Kernel,
    ess: int,
    max_r_hat: float,
    max_draws: int,
    on_check: Callable[[float, int], None] | None = None,
) -> list[MCMCResult]:
    """Run 4 to 64 chains for each posterior of the batch, and stop each posterior as soon as it has converged.

    Args:
        target: The posteriors.
        population: Approximate posterior draws [batch, particles, dimension], of which some start the chains.
        kernel: It is not adapted, so the chains are Markovian.
        ess: The target for the bulk ESS of every dimension.
        max_r_hat: The limit for the R-hat of every dimension.
        max_draws: The total over a posterior's chains at which it stops without converging.
        on_check: Receives the median ESS of the unfinished posteriors and their number of draws, after each check.
    """
    # Split R-hat is near 1 + chains / ESS even at stationarity, which limits the number of chains.
    max_chains = max(4, min(64, int(0.4 * ess * (max_r_hat - 1))))
    state = population[:, torch.randperm(population.z.shape[1])[:max_chains]]
    chain_count, active = state.z.shape[1], torch.arange(target.batch_size)
    path, log_weights = state.z[:, :, None][:, :, :0], state.log_prior[:, :0]
    results: dict[int, MCMCResult] = {}
    planned_draws = max(2.0 * ess, 64 * chain_count)
    while len(active):
        move = kernel[active].run_steps(target[active], state, planned_draws / chain_count - path.shape[2])
        state, path = move.state, torch.cat([path, move.path], 2)
        log_weights = torch.cat([log_weights, move.log_weights], 1)
        draw_count, by_dimension = chain_count * path.shape[2], path.permute(0, 3, 1, 2)
        bulk_ess, r_hat = compute_bulk_ess(by_dimension).amin(1), compute_r_hat(by_dimension).amax(1)
        converged = (bulk_ess >= ess) & (r_hat <= max_r_hat)
        done = converged | (draw_count >= max_draws)
        for index in done.nonzero()[:, 0].tolist():
            results[int(active[index])] = MCMCResult(
                z=path[index].clone(),
                ess=float(bulk_ess[index]),
                r_hat=float(r_hat[index]),
                converged=bool(converged[index]),
                log_weights=log_weights[index].clone(),
            )
        active, state, path, log_weights = active[~done], state[~done], path[~done], log_weights[~done]
        if len(active):
            # Early estimates of the ESS are noisy, so each extension aims at 85% of the predicted length.
            ess_ratio = float((ess / bulk_ess[~done]).median())
            planned_draws = min(max_draws, draw_count * min(2.0, max(1.06, 0.85 * ess_ratio)))
            if on_check:
                on_check(ess / ess_ratio, draw_count)
    return [results[index] for index in range(target.batch_size)]
