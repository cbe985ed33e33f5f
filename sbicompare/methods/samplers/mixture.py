"""Batches of mixtures of normal or Student t distributions, fitted to weighted points by EM."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbicompare.core.numerics.weights import compute_kish_ess

_POINTS_PER_PARAMETER = 4
_MAX_COMPONENTS = 16


@dataclass(frozen=True)
class Mixture:
    """q(z) = sum_k w_k t(z; m_k, L_k L_k^T), for each element of a batch.

    Attributes:
        weights: [batch, components].
        means: [batch, components, dimension].
        scale_tril: The lower Cholesky factors L, [batch, components, dimension, dimension].
        degrees_of_freedom: None for normal components.
    """

    weights: Tensor
    means: Tensor
    scale_tril: Tensor
    degrees_of_freedom: int | None = None

    def __getitem__(self, indices: Tensor) -> Mixture:
        return Mixture(self.weights[indices], self.means[indices], self.scale_tril[indices], self.degrees_of_freedom)

    def evaluate_components(self, z: Tensor) -> Tensor:
        """Return log w_k + log t_k(z), [batch, components, points], for z [batch, points, dimension]."""
        dimension = z.shape[-1]
        inverse = torch.linalg.solve_triangular(self.scale_tril, torch.eye(dimension, dtype=z.dtype), upper=False)
        whitened = (inverse.flatten(1, 2) @ z.mT).unflatten(1, (-1, dimension)) - inverse @ self.means[..., None]
        squares = whitened.square().sum(2)
        constant = self.weights.log() - self.scale_tril.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        if self.degrees_of_freedom is None:
            return constant[..., None] - 0.5 * (squares + dimension * math.log(2 * math.pi))
        nu = self.degrees_of_freedom
        constant = constant + math.lgamma((nu + dimension) / 2) - math.lgamma(nu / 2)
        constant = constant - dimension / 2 * math.log(nu * math.pi)
        return constant[..., None] - (nu + dimension) / 2 * (squares / nu).log1p()

    def log_prob(self, z: Tensor) -> Tensor:
        """Return log q(z), [batch, points], for z [batch, points, dimension]."""
        return self.evaluate_components(z).logsumexp(1)

    def sample_means_and_offsets(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the means of random components, and offsets from N(0, L L^T): each [batch, count, dimension]."""
        indices = (torch.arange(len(self.weights))[:, None], torch.multinomial(self.weights, count, replacement=True))
        means = self.means[indices]
        offsets = torch.zeros_like(means)
        # By columns, as a whole factor for every draw would take gigabytes in 30 dimensions.
        for column, noise in zip(self.scale_tril.unbind(-1), torch.randn_like(means).split(1, -1)):
            offsets.addcmul_(column[indices], noise)
        return means, offsets

    def sample(self, count: int) -> Tensor:
        """Return independent draws, [batch, count, dimension]."""
        means, offsets = self.sample_means_and_offsets(count)
        if self.degrees_of_freedom is not None:
            offsets *= torch.randn(*means.shape[:2], self.degrees_of_freedom).square().mean(-1, keepdim=True).rsqrt()
        return means + offsets

    def make_defensive(self, weight: float = 0.04) -> Mixture:
        """Return a proposal with t tails and a wide component of this `weight` (Hesterberg, Technometrics 37, 1995)."""
        mean = (self.weights[..., None] * self.means).sum(1, keepdim=True)
        deviations = (self.means - mean)[..., None]
        moments = self.scale_tril @ self.scale_tril.mT + deviations @ deviations.mT
        covariance = (self.weights[..., None, None] * moments).sum(1, keepdim=True)
        return Mixture(
            torch.cat([self.weights * (1 - weight), torch.full_like(self.weights[:, :1], weight)], 1),
            torch.cat([self.means, mean], 1),
            torch.cat([self.scale_tril * 0.97, 1.5 * _compute_cholesky(covariance)], 1),
            degrees_of_freedom=self.means.shape[-1] + 6,
        )

    def scale_components(self, factor: float) -> Mixture:
        """Return the mixture with every component's standard deviations multiplied by `factor`."""
        return replace(self, scale_tril=self.scale_tril * factor)

    def average_with(self, other: Mixture) -> Mixture:
        """Return the mean of two densities with the same degrees of freedom."""
        return replace(
            self,
            weights=torch.cat([self.weights, other.weights], 1) / 2,
            means=torch.cat([self.means, other.means], 1),
            scale_tril=torch.cat([self.scale_tril, other.scale_tril], 1),
        )


def _compute_cholesky(covariance: Tensor) -> Tensor:
    jitter = 1e-9 * covariance.diagonal(dim1=-2, dim2=-1) + 1e-18
    return torch.linalg.cholesky(covariance + jitter.diag_embed())


def choose_component_count(ess: float, dimension: int) -> int:
    """Return the number of components, from 1 to 16, that leaves 4 of `ess` effective points for each parameter."""
    parameters_per_component = max(10, (dimension + 1) * (dimension + 2) // 2)
    return max(1, min(_MAX_COMPONENTS, int(ess / (_POINTS_PER_PARAMETER * parameters_per_component))))


def fit_mixture(z: Tensor, weights: Tensor, component_count: int, iteration_count: int = 8) -> Mixture:
    """Fit normal mixtures by EM (Dempster, Laird and Rubin, JRSS B 39, 1977).

    Each covariance is shrunk towards the pooled covariance, so that none becomes singular.

    Args:
        z: [batch, points, dimension].
        weights: Unnormalised, [batch, points].
        component_count: The number of components.
        iteration_count: The number of EM iterations.
    """
    weights = weights / weights.sum(1, keepdim=True)
    dimension, ess = z.shape[-1], compute_kish_ess(weights)[:, None, None, None]
    centre = weights[:, None] @ z
    z = z - centre
    variances = weights[:, None] @ z.square()
    responsibilities = _initialise_responsibilities(z / variances.sqrt().clamp(min=1e-12), weights, component_count)
    for _ in range(iteration_count if component_count > 1 else 1):
        mass = responsibilities * weights[:, None]
        totals = mass.sum(2).clamp(min=1e-12)
        means = mass @ z / totals[..., None]
        deviations = z[:, None] - means[:, :, None]
        scatter = (deviations * mass[..., None]).mT @ deviations
        pooled = scatter.sum(1, keepdim=True) + 1e-8 * variances.diag_embed()
        # With few points, shrinkage towards its diagonal keeps the pooled covariance itself from being singular.
        pooled = pooled.lerp(pooled.diagonal(dim1=-2, dim2=-1).diag_embed(), (dimension / ess).square().clamp(max=1))
        shrinkage = (dimension / 2 + 1) / ess
        covariances = (scatter + shrinkage * pooled) / (totals[..., None, None] + shrinkage)
        mixture = Mixture(totals, means, _compute_cholesky(covariances))
        responsibilities = mixture.evaluate_components(z).softmax(1)
    return replace(mixture, means=mixture.means + centre)


def _initialise_responsibilities(z: Tensor, weights: Tensor, component_count: int) -> Tensor:
    """Assign each point to the nearest k-means++ centre. Returns one-hot [batch, components, points]."""
    distances, probabilities = [], weights
    for _ in range(component_count):
        centre = z[torch.arange(len(z)), torch.multinomial(probabilities + 1e-300, 1)[:, 0]]
        distances.append((z - centre[:, None]).square().sum(-1))
        probabilities = weights * torch.stack(distances).amin(0)
    return torch.nn.functional.one_hot(torch.stack(distances, -1).argmin(-1), component_count).mT.double()


def fit_proposal(z: Tensor, ess: float | None = None) -> Mixture:
    """Fit a defensive mixture to equally weighted points z [batch, points, dimension].

    `ess`, by default the number of points, determines the number of components.
    """
    component_count = choose_component_count(ess or z.shape[1], z.shape[-1])
    mixture = fit_mixture(z, torch.ones_like(z[..., 0]), component_count, iteration_count=4 + component_count)
    return mixture.make_defensive()
