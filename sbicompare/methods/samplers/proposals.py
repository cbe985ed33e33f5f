"""Independent proposals for one posterior, with the coordinates and the number of components chosen by fit."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from sbicompare.core.numerics.weights import compute_kish_ess, resample_systematic
from sbicompare.core.priors.prior import Prior
from sbicompare.methods.samplers.mixture import Mixture, fit_mixture

_COMPONENT_COUNTS = (1, 2, 4, 8, 16, 32)
_MAX_FIT_POINTS = 4000
_SUPPORT_SAMPLE_COUNT = 2**15
_MIN_SUPPORT_MASS = 0.1
_EQUIVALENT_SCORE = 0.2
"""Fits whose mean log densities differ by less are averaged."""
_WIDENING = 1.05
"""A proposal that is too narrow costs far more than one that is too wide."""


class Proposal(Protocol):
    """A normalised density on the prior's unbounded space, as a batch of one."""

    def sample(self, count: int) -> Tensor:
        """Return independent draws z, [1, count, dimension]."""

    def log_prob(self, z: Tensor) -> Tensor:
        """Return log q(z), [1, points], for z [1, points, dimension]."""


@dataclass(frozen=True)
class AveragedProposal:
    """The mean of two densities."""

    first: Proposal
    second: Proposal

    def sample(self, count: int) -> Tensor:
        """Return independent draws z, [1, count, dimension]."""
        first_count = int((torch.rand(count) < 0.5).sum())
        parts = (self.first, first_count), (self.second, count - first_count)
        return torch.cat([proposal.sample(size) for proposal, size in parts if size], 1)[:, torch.randperm(count)]

    def log_prob(self, z: Tensor) -> Tensor:
        """Return log q(z), [1, points], for z [1, points, dimension]."""
        return self.first.log_prob(z).logaddexp(self.second.log_prob(z)) - math.log(2)


@dataclass(frozen=True)
class PriorProposal:
    """The prior, as a batch of one proposal."""

    prior: Prior

    def sample(self, count: int) -> Tensor:
        """Return prior draws z, [1, count, dimension]."""
        return self.prior.sample_unbounded(1, count)

    def log_prob(self, z: Tensor) -> Tensor:
        """Return the log prior [1, points] of z [1, points, dimension]."""
        return self.prior.log_prob_unbounded(z)


def convert_to_log_space(prior: Prior, z: Tensor) -> tuple[Tensor, Tensor]:
    """Return u [..., parameters] and log |du/dz| [...], where u is log(theta) if theta >= 0 a priori, or else theta."""
    theta, is_positive = prior.from_unbounded(z), prior.bounds[0] >= 0
    u = theta.log().where(is_positive, theta)
    # |dtheta/dz| is the ratio of the prior's two densities.
    return u, prior.log_prob_unbounded(z) - prior.log_prob(theta) - u[..., is_positive].sum(-1)


def convert_from_log_space(prior: Prior, u: Tensor) -> Tensor:
    """Return theta [..., parameters], which may lie outside the prior's support."""
    return u.exp().where(prior.bounds[0] >= 0, u)


@dataclass(frozen=True)
class LogSpaceProposal:
    """A mixture in the coordinates of `convert_to_log_space`, truncated to the prior's support.

    Data that fix only a product or a ratio of parameters leave a ridge, which is straight in these coordinates.
    """

    prior: Prior
    mixture: Mixture

    def _sample_in_support(self, count: int) -> Tensor:
        theta = convert_from_log_space(self.prior, self.mixture.sample(count)[0])
        return theta[self.prior.is_possible(theta) & theta.isfinite().all(1)]

    @cached_property
    def support_mass(self) -> float:
        """A Monte Carlo estimate of the mixture's mass in the support. It affects the log evidence, and no draw."""
        return len(self._sample_in_support(_SUPPORT_SAMPLE_COUNT)) / _SUPPORT_SAMPLE_COUNT

    def sample(self, count: int) -> Tensor:
        """Return independent draws z, [1, count, dimension]."""
        z = torch.empty(0, self.prior.dimension, dtype=torch.float64)
        while len(z) < count:
            theta = self._sample_in_support(math.ceil(1.1 * count / self.support_mass) + 100)
            z = torch.cat([z, self.prior.to_unbounded(theta)])
            z = z[z.isfinite().all(1)]
        return z[None, :count]

    def log_prob(self, z: Tensor) -> Tensor:
        """Return log q(z), [1, points], for z [1, points, dimension]. It is -inf where theta has underflowed."""
        u, log_jacobian = convert_to_log_space(self.prior, z)
        log_density = self.mixture.log_prob(u) + log_jacobian - math.log(self.support_mass)
        return log_density.nan_to_num(-math.inf, -math.inf, -math.inf)


def fit_weighted_proposal(
    prior: Prior, z: Tensor, weights: Tensor, max_ess: float = math.inf, widening: float = _WIDENING
) -> Proposal:
    """Fit a defensive mixture, in z or in logarithms, by AIC.

    Args:
        prior: Defines both spaces.
        z, weights: [points, dimension] and [points].
        max_ess: A limit on the ESS, and so on the number of components, for points that are not independent.
        widening: A factor for each component's sds.
    """
    # Resampling drops the points of negligible weight, which would cost as much to fit as the others.
    point_count = min(_MAX_FIT_POINTS, int(8 * compute_kish_ess(weights)))
    indices, counts = resample_systematic(weights, point_count).unique(return_counts=True)
    z, weights = z[indices], counts.double() / point_count
    ess = min(max_ess, float(compute_kish_ess(weights)))
    mixture, score = _select_mixture(z, weights, ess, widening)
    if prior.dimension < len(prior.names):
        return mixture
    u, log_jacobian = convert_to_log_space(prior, z)
    if not (u.isfinite().all() and log_jacobian.isfinite().all()):
        return mixture
    log_mixture, log_score = _select_mixture(u, weights, ess, widening)
    advantage, proposal = log_score + float(weights @ log_jacobian) - score, LogSpaceProposal(prior, log_mixture)
    if advantage < -_EQUIVALENT_SCORE or proposal.support_mass < _MIN_SUPPORT_MASS:
        return mixture
    return proposal if advantage > _EQUIVALENT_SCORE else AveragedProposal(mixture, proposal)


def _select_mixture(points: Tensor, weights: Tensor, ess: float, widening: float) -> tuple[Mixture, float]:
    """Double the number of components until the score, the mean log density less parameters / `ess`, falls.

    Returns the average of the last two fits, made defensive, and the best score.
    """
    dimension, mixtures, best_score = points.shape[1], list[Mixture](), -math.inf
    for component_count in _COMPONENT_COUNTS:
        mixtures.append(fit_mixture(points[None], weights[None], component_count, iteration_count=12))
        penalty = component_count * (dimension + 1) * (dimension + 2) / 2 / ess
        score = float(weights @ mixtures[-1].log_prob(points[None])[0]) - penalty
        if len(mixtures) > 1 and score <= best_score:
            break
        best_score = score
    return mixtures[-2].average_with(mixtures[-1]).make_defensive().scale_components(widening), best_score
