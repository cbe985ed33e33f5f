"""Metropolis-Hastings moves.

A particle keeps its likelihood, so they remain exact when that is an unbiased estimate (Andrieu and Roberts, Annals
of Statistics 37, 2009).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sbicompare.core.priors.prior import Prior
from sbicompare.methods.samplers.mixture import Mixture

type Index = Tensor | tuple[Tensor | slice | int | None, ...]
type BatchLogLikelihood = Callable[[Tensor, Tensor], Tensor]
"""Maps z [batch, points, dimension], and the indices [batch] of the observations, to [batch, points]."""


@dataclass(frozen=True)
class SamplerState:
    """Particles z [batch, particles, dimension], with their log priors and log-likelihoods [batch, particles]."""

    z: Tensor
    log_prior: Tensor
    log_likelihood: Tensor

    def __getitem__(self, index: Index) -> SamplerState:
        return SamplerState(*(field[index] for field in self._get_fields()))

    def __setitem__(self, index: Tensor, state: SamplerState) -> None:
        for field, values in zip(self._get_fields(), state._get_fields()):
            field[index] = values

    def _get_fields(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.z, self.log_prior, self.log_likelihood

    def gather_particles(self, indices: Tensor) -> SamplerState:
        """Return the particles at indices [batch, count]."""
        return self[torch.arange(len(indices))[:, None], indices]

    def reshape_batch(self, batch_size: int) -> SamplerState:
        """Return the same particles in order, divided into `batch_size` populations."""
        return SamplerState(*(field.reshape(batch_size, -1, *field.shape[2:]) for field in self._get_fields()))

    def concatenate(self, other: SamplerState) -> SamplerState:
        """Return both states' particles, joined along the particle axis."""
        return SamplerState(*(torch.cat(pair, 1) for pair in zip(self._get_fields(), other._get_fields())))

    def compute_log_density(self, inverse_temperature: Tensor | float = 1.0) -> Tensor:
        """Return log prior + inverse_temperature * log-likelihood, [batch, particles]."""
        return self.log_prior + inverse_temperature * self.log_likelihood


@dataclass(frozen=True)
class Target:
    """A batch of unnormalised posteriors with one prior. Indexing it selects some of them.

    Attributes:
        observation_indices: The second argument of `log_likelihood`, [batch].
    """

    prior: Prior
    log_likelihood: BatchLogLikelihood
    observation_indices: Tensor

    def __getitem__(self, index: Tensor) -> Target:
        return Target(self.prior, self.log_likelihood, self.observation_indices[index])

    @property
    def batch_size(self) -> int:
        """The number of posteriors."""
        return len(self.observation_indices)

    def evaluate(self, z: Tensor) -> SamplerState:
        """Return the state at z [batch, particles, dimension]. A non-finite log-likelihood becomes -inf."""
        log_likelihood = self.log_likelihood(z, self.observation_indices).double()
        log_likelihood = log_likelihood.nan_to_num(-math.inf, -math.inf, -math.inf)
        return SamplerState(z, self.prior.log_prob_unbounded(z), log_likelihood)


@dataclass(frozen=True)
class MoveResult:
    """The outcome of some Metropolis-Hastings steps.

    Attributes:
        state: After the last step.
        path: Each particle after each step, [batch, particles, steps, dimension].
        acceptance: The acceptance rate, [batch].
        log_weights: The importance weights of the proposals that were independent, [batch, proposals].
    """

    state: SamplerState
    path: Tensor
    acceptance: Tensor
    log_weights: Tensor

    @staticmethod
    def concatenate_steps(moves: Sequence[MoveResult]) -> MoveResult:
        """Return consecutive moves as one."""
        return MoveResult(
            state=moves[-1].state,
            path=torch.cat([move.path for move in moves], 2),
            acceptance=torch.stack([move.acceptance for move in moves]).mean(0),
            log_weights=torch.cat([move.log_weights for move in moves], 1),
        )


def _accept_in_sequence(
    current: SamplerState, proposed: SamplerState, current_scores: Tensor, proposed_scores: Tensor
) -> tuple[SamplerState, Tensor, Tensor]:
    """Accept each particle's proposals in turn, with probability exp(proposed score - current score).

    There are steps * particles proposals. Returns the final state, the path and the acceptance rate.
    """
    particle_count = current_scores.shape[1]
    proposed_scores = proposed_scores.unflatten(1, (-1, particle_count))
    thresholds = proposed_scores - torch.rand_like(proposed_scores).log()
    indices = torch.arange(particle_count).expand_as(current_scores)
    history = []
    for step in range(proposed_scores.shape[1]):
        accept = thresholds[:, step] > current_scores
        indices = torch.where(accept, torch.arange(particle_count) + (step + 1) * particle_count, indices)
        current_scores = torch.where(accept, proposed_scores[:, step], current_scores)
        history.append(indices)
    candidates, visited = current.concatenate(proposed), torch.stack(history, 2)
    accepted = visited // particle_count == torch.arange(1, len(history) + 1)
    path = candidates.z[torch.arange(len(indices))[:, None, None], visited]
    return candidates.gather_particles(indices), path, accepted.double().mean((1, 2))


def move_independently(
    target: Target,
    state: SamplerState,
    proposal: Mixture,
    step_count: int = 1,
    inverse_temperature: Tensor | float = 1.0,
) -> MoveResult:
    """Take independence steps: z' ~ q is accepted with probability min(1, p(z') q(z) / (p(z) q(z'))).

    The proposals do not depend on the state, so those of all `step_count` steps are evaluated in one call. In p, the
    likelihood is raised to `inverse_temperature`, a number or [batch, 1].
    """
    proposed = target.evaluate(proposal.sample(step_count * state.z.shape[1]))
    current_log_weights = state.compute_log_density(inverse_temperature) - proposal.log_prob(state.z)
    log_weights = proposed.compute_log_density(inverse_temperature) - proposal.log_prob(proposed.z)
    return MoveResult(*_accept_in_sequence(state, proposed, current_log_weights, log_weights), log_weights)


def move_by_random_walk(
    target: Target, state: SamplerState, proposal: Mixture, inverse_temperature: Tensor | float = 1.0
) -> MoveResult:
    """Take one symmetric normal step, with the covariance of a random component of `proposal`.

    Its scale is 2.38 / sqrt(dimension) (Roberts, Gelman and Gilks, Annals of Applied Probability 7, 1997). For narrow
    regions, a third of the steps are shortened by a log-uniform factor of up to 10^1.5.
    """
    _, offsets = proposal.sample_means_and_offsets(state.z.shape[1])
    shrinkage = 10 ** (3 - 4.5 * torch.rand_like(offsets[..., :1])).clamp(max=0)
    proposed = target.evaluate(state.z + 2.38 / math.sqrt(offsets.shape[-1]) * shrinkage * offsets)
    current_scores, scores = (each.compute_log_density(inverse_temperature) for each in (state, proposed))
    return MoveResult(*_accept_in_sequence(state, proposed, current_scores, scores), log_weights=scores[:, :0])
