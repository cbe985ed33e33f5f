"""The points at which `pmmh` has evaluated the likelihood, as one importance sample of p(z) L(z)^beta."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sbicompare.core.numerics.weights import compute_kish_ess, resample_systematic
from sbicompare.core.priors.prior import Prior
from sbicompare.methods.samplers.moves import SamplerState
from sbicompare.methods.samplers.proposals import Proposal, fit_weighted_proposal

_ESS_RETAINED = 0.35
"""The fraction of the ESS that an increase of beta keeps."""
_MIN_BETA = 1e-15


@dataclass(frozen=True)
class Round:
    """Independent points [1, count] from one proposal, with its log density [1, count] there."""

    state: SamplerState
    log_proposal: Tensor

    def compute_log_weights(self, beta: Tensor | float = 1.0) -> Tensor:
        """Return log(p L^beta / q), [betas, count], for beta [betas, 1]. It is -inf wherever it is not finite."""
        log_weights = self.state.compute_log_density(beta) - self.log_proposal
        return log_weights.nan_to_num(-math.inf, -math.inf, -math.inf)

    def compute_efficiency(self, beta: Tensor | float = 1.0) -> Tensor:
        """Return the ESS for each point, [betas]."""
        log_weights = self.compute_log_weights(beta)
        return compute_kish_ess(log_weights.softmax(1)).nan_to_num(1.0) / log_weights.shape[1]


class History:
    """Rounds, of which each counts in proportion to its efficiency (Gramacy, Samworth and King, 2010).

    Attributes:
        min_ess: The ESS that is needed to fit a covariance matrix of this dimension.
    """

    def __init__(self, prior: Prior) -> None:
        self.prior, self.rounds = prior, list[Round]()
        self.min_ess = max(40, 2 * prior.dimension + prior.dimension**2 // 2)

    def _compute_weights(self, beta: Tensor | float) -> Tensor:
        scaled = [each.compute_log_weights(beta) + each.compute_efficiency(beta).log()[:, None] for each in self.rounds]
        return torch.cat(scaled, 1).softmax(1)

    def compute_ess(self, beta: float) -> float:
        """Return Kish's ESS over all rounds."""
        return float(compute_kish_ess(self._compute_weights(beta)))

    def _compute_clipped_weights(self, beta: float) -> Tensor:
        """If a few points have all the weight, the largest weights are made equal (Koblents and Míguez, 2015)."""
        weights, count = self._compute_weights(beta)[0], self.min_ess // 2
        if compute_kish_ess(weights) >= count:
            return weights
        log_weights = torch.cat([each.compute_log_weights(beta)[0] for each in self.rounds])
        return log_weights.clamp(max=log_weights[log_weights.isfinite()].sort().values[-count:][0]).softmax(0)

    def get_weighted_points(self, beta: float) -> tuple[Tensor, Tensor]:
        """Return z [points, dimension], and weights [points] that are clipped if their ESS is too low for a fit."""
        return torch.cat([each.state.z[0] for each in self.rounds]), self._compute_clipped_weights(beta)

    def fit_proposal(self, beta: float) -> Proposal:
        """Return a proposal for p(z) L(z)^beta."""
        return fit_weighted_proposal(self.prior, *self.get_weighted_points(beta))

    def sample_points(self, beta: float, count: int) -> Tensor:
        """Return approximate draws z [count, dimension] from p(z) L(z)^beta, in order of decreasing likelihood."""
        z, weights = self.get_weighted_points(beta)
        log_likelihood = torch.cat([each.state.log_likelihood[0] for each in self.rounds])
        indices = resample_systematic(weights, count)
        return z[indices[log_likelihood[indices].argsort(descending=True)]]

    def find_next_beta(self, beta: float, min_ess: float) -> float:
        """Return the largest value from `beta` to 1 that keeps `min_ess`, and `_ESS_RETAINED` of the ESS at `beta`."""
        low, high = max(beta, _MIN_BETA), 1.0
        threshold = max(min_ess, _ESS_RETAINED * self.compute_ess(low))
        for _ in range(3):  # each pass refines a grid
            grid = low * (high / low) ** torch.linspace(0, 1, 9, dtype=torch.float64)
            grid[-1] = high
            acceptable = (compute_kish_ess(self._compute_weights(grid[:, None])) >= threshold).nonzero()
            index = int(acceptable.max()) if len(acceptable) else 0
            low, high = float(grid[index]), float(grid[min(index + 1, len(grid) - 1)])
        return low
