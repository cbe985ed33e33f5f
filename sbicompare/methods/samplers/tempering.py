"""Sequential Monte Carlo from the prior to the posterior, through p(z) L(z)^beta for beta from 0 to 1.

Del Moral, Doucet and Jasra, "Sequential Monte Carlo samplers", JRSS B 68, 2006.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sbicompare.core.numerics.weights import compute_kish_ess, resample_systematic
from sbicompare.methods.samplers.mixture import fit_proposal
from sbicompare.methods.samplers.moves import SamplerState, Target, move_by_random_walk, move_independently

_MIN_INDEPENDENT_ACCEPTANCE = 0.2
"""Below this acceptance rate, a random-walk step follows each independence step."""
_MAX_INITIALISATION_RETRIES = 30
_BISECTION_STEPS = 12
_MAX_STAGES = 200


@dataclass(frozen=True)
class TemperingResult:
    """The final particles of a batch of runs.

    Attributes:
        state: Equally weighted. Particles with a common ancestor are adjacent, so their autocorrelation shows their
            dependence as it does in a Markov chain.
        initialised: Whether any prior sample had a finite log-likelihood, [batch].
        finished: Whether beta reached 1, [batch].
        prior_sample_count: The number of prior samples evaluated for a run that was not initialised.
    """

    state: SamplerState
    initialised: Tensor
    finished: Tensor
    prior_sample_count: int


def run_tempering(
    target: Target,
    particle_count: int,
    target_autocorrelation: float,
    max_moves: int,
    on_stage: Callable[[float], None] | None = None,
) -> TemperingResult:
    """Raise beta in stages that each halve the ESS, resampling and moving the particles after each.

    Args:
        target: The posteriors.
        particle_count: For each posterior. It is rounded up to an even number.
        target_autocorrelation, max_moves: As for `rejuvenate_particles`.
        on_stage: Receives the lowest beta after each stage.
    """
    particle_count += particle_count % 2
    state = _initialise_particles(target, particle_count)
    initialised = state.log_likelihood.isfinite().any(1)
    beta = torch.zeros(len(initialised), dtype=torch.float64)
    for _ in range(_MAX_STAGES):
        active = ((beta < 1) & initialised).nonzero()[:, 0]
        if not len(active):
            break
        current = state[active]
        increment = _find_increment(current.log_likelihood, 1 - beta[active])
        log_weights = increment[:, None] * current.log_likelihood
        beta[active] = torch.where(increment == 1 - beta[active], 1.0, beta[active] + increment)
        current = current.gather_particles(resample_systematic(log_weights.softmax(1), particle_count))
        state[active] = rejuvenate_particles(
            target[active], current, beta[active, None], target_autocorrelation, max_moves
        )
        if on_stage:
            on_stage(float(beta[active].min()))
    return TemperingResult(state, initialised, beta == 1, (1 + _MAX_INITIALISATION_RETRIES) * particle_count)


def _initialise_particles(target: Target, particle_count: int) -> SamplerState:
    """Sample the prior. While fewer than a quarter have a finite log-likelihood, resample the others."""
    state = target.evaluate(target.prior.sample_unbounded(target.batch_size, particle_count))
    for _ in range(_MAX_INITIALISATION_RETRIES):
        active = (state.log_likelihood.isfinite().sum(1) < particle_count / 4).nonzero()[:, 0]
        if not len(active):
            break
        additional = target[active].evaluate(target.prior.sample_unbounded(len(active), particle_count))
        candidates = state[active].concatenate(additional)
        finite_first = candidates.log_likelihood.isinf().byte().argsort(dim=1, stable=True)
        state[active] = candidates.gather_particles(finite_first[:, :particle_count])
    return state


def _find_increment(log_likelihood: Tensor, max_increment: Tensor) -> Tensor:
    """Bisect for the largest increment of beta [batch] whose ESS is half the number of finite particles."""
    min_ess = log_likelihood.isfinite().sum(1) / 2

    def is_acceptable(log_fraction: Tensor) -> Tensor:
        increment = max_increment * log_fraction.exp()
        return compute_kish_ess((increment[:, None] * log_likelihood).softmax(1)) >= min_ess

    low, high = torch.full_like(max_increment, -60.0), torch.zeros_like(max_increment)
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        acceptable = is_acceptable(middle)
        low, high = middle.where(acceptable, low), high.where(acceptable, middle)
    return max_increment.where(is_acceptable(torch.zeros_like(max_increment)), max_increment * low.exp())


def rejuvenate_particles(
    target: Target, state: SamplerState, inverse_temperature: Tensor, target_autocorrelation: float, max_moves: int
) -> SamplerState:
    """Move particles by independence steps, and by random-walk steps where those are rarely accepted.

    Each half of a population proposes from a mixture fitted to the other half, as a fit to itself would bias it.

    Args:
        target: The posteriors.
        state: An even number of particles for each.
        inverse_temperature: beta, [batch, 1].
        target_autocorrelation: Moves stop once the product of their rejection rates is at most this.
        max_moves: The limit on the number of independence steps.
    """
    batch_size, particle_count = state.log_prior.shape
    duplicated = torch.arange(batch_size).repeat_interleave(2)
    target, beta, state = target[duplicated], inverse_temperature[duplicated], state.reshape_batch(2 * batch_size)
    other_half = torch.arange(2 * batch_size) ^ 1
    proposal = fit_proposal(state.z, ess=particle_count / 3)[other_half]
    autocorrelation = torch.ones(len(beta), dtype=torch.float64)
    for _ in range(max_moves):
        active = (autocorrelation > target_autocorrelation).nonzero()[:, 0]
        if not len(active):
            break
        result = move_independently(target[active], state[active], proposal[active], inverse_temperature=beta[active])
        state[active] = result.state
        autocorrelation[active] *= 1 - result.acceptance
        if len(slow := active[result.acceptance < _MIN_INDEPENDENT_ACCEPTANCE]):
            result = move_by_random_walk(target[slow], state[slow], proposal[slow], beta[slow])
            state[slow] = result.state
            autocorrelation[slow] *= 1 - result.acceptance / (1 + state.z.shape[-1])
    return state.reshape_batch(batch_size)
