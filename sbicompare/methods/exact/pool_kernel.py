"""Metropolis-Hastings with a pool of independent proposals (Calderhead, PNAS 111, 2014)."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sbicompare.methods.samplers.history import History, Round
from sbicompare.methods.samplers.moves import MoveResult, SamplerState, Target
from sbicompare.methods.samplers.proposals import Proposal

_EXTRA_PROPOSAL_FACTOR = 1.5
"""A pool has this many times sqrt(steps) more proposals than steps, so a chain stops short of its first state."""
_MIN_STEPS = 100


def move_through_pool(
    target: Target, state: SamplerState, proposal: Proposal, step_count: int
) -> tuple[MoveResult, Round]:
    """Advance chains [1, chains] by `step_count` steps. Also returns the pools, less the chains' new states.

    Each chain's state forms a pool with slightly more than `step_count` proposals. Any kernel on the pool that
    preserves the weights w = p / q preserves p. This one lays the weights around a circle, starts at a uniform point
    in the arc of the state, and rotates by a constant angle, which minimises rejections (Suwa, Physica A 633, 2024).
    It is nearly as efficient as importance sampling, and about twice as efficient as one proposal at a time.
    """
    chain_count, pool_size = state.z.shape[1], step_count + math.ceil(_EXTRA_PROPOSAL_FACTOR * math.sqrt(step_count))
    points = state.concatenate(target.evaluate(proposal.sample(pool_size * chain_count)))
    pools = Round(points, proposal.log_prob(points.z))
    log_weights = pools.compute_log_weights()
    # Point i is member i // chain_count of the pool of chain i % chain_count. A pool of zero weight keeps its state.
    edges = log_weights.reshape(-1, chain_count).T.softmax(1).cumsum(1).nan_to_num(1.0)
    angles = edges[:, :1] * torch.rand_like(edges[:, :1]) + torch.arange(step_count + 1).double() / pool_size
    members = torch.searchsorted(edges, angles % 1 * edges[:, -1:], right=True)
    visited = members * chain_count + torch.arange(chain_count)[:, None]
    is_discarded = torch.ones(points.z.shape[1], dtype=torch.bool).index_fill(0, visited[:, -1], False)
    move = MoveResult(
        state=points[:, visited[:, -1]],
        path=points.z[:, visited[:, 1:]],
        acceptance=(visited.diff() != 0).double().mean()[None],
        log_weights=log_weights[:, chain_count:],
    )
    return move, Round(points[:, is_discarded], pools.log_proposal[:, is_discarded])


@dataclass
class PoolKernel:
    """Applies `move_through_pool`, and fits the proposal again whenever the number of points has doubled.

    The fit uses only discarded points, which are independent of the chains' states, so every step preserves the
    posterior exactly (Holden, Hauge and Holden, Annals of Applied Probability 19, 2009).

    Attributes:
        fitted_count: The number of points, from near the posterior, to which `proposal` was fitted.
        new_count: The number of points since then.
    """

    history: History
    proposal: Proposal
    fitted_count: int
    new_count: int = 0

    def __getitem__(self, indices: Tensor) -> Self:
        return self

    def run_steps(self, target: Target, state: SamplerState, step_count: float) -> MoveResult:
        """Advance chains [1, chains] by at least `step_count` steps."""
        moves, chain_count = list[MoveResult](), state.z.shape[1]
        while step_count > 0:
            if self.new_count >= self.fitted_count:
                self.proposal = self.history.fit_proposal(1.0)
                self.fitted_count, self.new_count = self.fitted_count + self.new_count, 0
            steps_to_refit = (self.fitted_count - self.new_count) / chain_count
            length = math.ceil(max(_MIN_STEPS, step_count if step_count < 1.5 * steps_to_refit else steps_to_refit))
            move, discarded = move_through_pool(target, state, self.proposal, length)
            self.history.rounds.append(discarded)
            self.new_count += discarded.log_proposal.shape[1]
            state, step_count = move.state, step_count - length
            moves.append(move)
        return MoveResult.concatenate_steps(moves)
