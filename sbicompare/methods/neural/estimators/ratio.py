"""A likelihood ratio that is a log-sum-exp of quadratics in the parameters.

The data and the parameters are embedded separately, so each row is compared with hundreds of negative samples in one
matrix product.
"""

import math
from typing import Any

import torch
from sbi.neural_nets.ratio_estimators import RatioEstimator
from torch import Tensor, nn

from sbicompare.methods.neural.estimators.coordinates import Coordinates
from sbicompare.methods.neural.estimators.densities import NormalMixture

_PRIOR_NEGATIVES = 128
_LOCAL_NEGATIVES = 15
_LOCAL_SCALE_COUNT = 3
_MIN_LOCAL_SCALE = 0.01


class ParameterTerms(nn.Module):
    """The standardised parameters u, followed by `learned_count` learned functions of them."""

    def __init__(self, coordinates: Coordinates, learned_count: int) -> None:
        super().__init__()
        self.coordinates, self.width = coordinates, coordinates.dimension + learned_count
        self.learned = None
        if learned_count:
            self.learned = nn.Sequential(nn.Linear(coordinates.dimension, learned_count), nn.SiLU())

    def forward(self, z: Tensor) -> Tensor:
        """Map z [..., dimension] to float64 terms [..., width]."""
        u = self.coordinates.to_standardised(z)
        return (torch.cat([u, self.learned(u)], -1) if self.learned else u).double()


class DataCoefficients(nn.Module):
    """For each component of `mixture`, a constant and the coefficients of the terms and of the products u_i u_j.

    They are the expansion of -|U (u - m)|^2 / 2 minus the prior's quadratic, since U and m are easier to learn.
    """

    identity: Tensor
    prior_precision: Tensor

    def __init__(self, mixture: NormalMixture, coordinates: Coordinates, learned_count: int) -> None:
        super().__init__()
        self.register_buffer("prior_precision", (~coordinates.is_uniform).double().diag(), persistent=False)
        self.register_buffer("identity", torch.eye(coordinates.dimension, dtype=torch.float64), persistent=False)
        self.mixture, self.learned = mixture, nn.Parameter(torch.zeros(mixture.net.context_features, learned_count))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map inputs [n, ...] to [n, coefficients], in float64, as the terms of a narrow quadratic nearly cancel."""
        context = self.mixture.embedding_net(inputs)
        logits, means, log_scales, upper = (
            tensor.movedim(-1, 0).to(torch.float64, memory_format=torch.contiguous_format)
            for tensor in self.mixture.net(context)
        )
        factor = (upper + self.identity) * log_scales.exp()[..., None]
        precision = factor.mT @ factor
        linear = (precision * means[..., None, :]).sum(3)
        constant = logits + (log_scales - 0.5 * linear * means).sum(2)
        products = (self.prior_precision - precision).flatten(2) / 2
        learned = (context @ self.learned)[:, None].expand(-1, logits.shape[1], -1)
        return torch.cat([constant[..., None], linear, learned, products], 2).flatten(1)


class QuadraticLogSumExp(nn.Module):
    """log sum_k exp(c_k + b_k . t + u^T A_k u), for `width` terms t whose first `dimension` are u."""

    def __init__(self, dimension: int, width: int) -> None:
        super().__init__()
        self.dimension, self.width = dimension, width

    def evaluate(self, coefficients: Tensor, terms: Tensor) -> Tensor:
        """Return [n, points], for coefficients [n, ...] and terms [points, width] or [n, points, width]."""
        dimension, u = self.dimension, terms.mT[..., : self.dimension, :]
        sizes = [1, self.width, dimension**2]
        constant, linear, products = coefficients.unflatten(1, (-1, sum(sizes))).split(sizes, 2)
        if terms.ndim == 2:  # the products of shared points are computed once for all rows
            quadratic = products @ (u[:, None] * u).flatten(0, 1)
        else:
            transformed = (products.reshape(len(u), -1, dimension) @ u).unflatten(1, (-1, dimension))
            quadratic = (transformed * u[:, None]).sum(2)
        values = constant + linear @ terms.mT + quadratic
        return values.logsumexp(1) if values.shape[1] > 1 else values[:, 0]

    def forward(self, concatenated: Tensor) -> Tensor:
        """Map terms followed by coefficients, as sbi passes them, to [..., 1]."""
        rows = concatenated.reshape(-1, concatenated.shape[-1])
        return self.evaluate(rows[:, self.width :], rows[:, None, : self.width]).reshape(*concatenated.shape[:-1], 1)


class ContrastiveRatio(RatioEstimator):
    """r(z, x) = log p(z | x) - log N(z; 0, I), up to a term in x alone (Durkan, Murray and Papamakarios, ICML 2020).

    Args:
        mixture: The density q(u | x) whose parameters give the quadratics.
        coordinates: Those of z.
        learned_count: The number of terms beyond the quadratic.
    """

    def __init__(self, mixture: NormalMixture, coordinates: Coordinates, learned_count: int) -> None:
        terms = ParameterTerms(coordinates, learned_count)
        coefficients = DataCoefficients(mixture, coordinates, learned_count)
        head = QuadraticLogSumExp(coordinates.dimension, terms.width)
        super().__init__(head, (coordinates.dimension,), tuple(mixture.condition_shape), terms, coefficients)

    def compute_coefficients(self, inputs: Tensor) -> Tensor:
        """Return what depends only on the data, [n, coefficients], for inputs [n, width]."""
        return self.embedding_net_x(inputs)

    def compute_log_ratio(self, coefficients: Tensor, z: Tensor) -> Tensor:
        """Return r, [n, points], for z [n, points, dimension], or [points, dimension] for all rows."""
        return self.net.evaluate(coefficients, self.embedding_net_theta(z))

    def loss(self, input: Tensor, condition: Tensor, **kwargs: Any) -> Tensor:
        """Return the InfoNCE loss [n] of z = `input` [n, dimension] and the inputs `condition` [n, width].

        It is the sum over groups of negatives z' of softplus(logsumexp r(z', x) - r(z, x)). One group is from the
        prior. Against those alone, the gradient vanishes for a narrow posterior, so three more are from
        neighbourhoods of z (Ceylan and Gutmann, ICML 2018).
        """
        z, coefficients = input[:, None], self.compute_coefficients(condition)
        local_terms = self.embedding_net_theta(torch.cat([z, _sample_local_negatives(z)], 1))
        prior_terms = self.embedding_net_theta(torch.randn(_PRIOR_NEGATIVES, z.shape[2], device=z.device))
        positive, local = self.net.evaluate(coefficients, local_terms).tensor_split([1], 1)
        negatives = [
            local.unflatten(1, (_LOCAL_SCALE_COUNT, -1)).logsumexp(2),
            self.net.evaluate(coefficients, prior_terms).logsumexp(1, keepdim=True),
        ]
        return nn.functional.softplus(torch.cat(negatives, 1) - positive).sum(1).float()

    def compute_mixture_loss(self, z: Tensor, inputs: Tensor) -> Tensor:
        """Return -log q(u(z) | x), [n]: without learned terms, the limit of infinitely many prior negatives."""
        return self.embedding_net_x.mixture.loss(self.embedding_net_theta.coordinates.to_standardised(z), inputs)

    def sample_mixture(self, count: int, inputs: Tensor) -> Tensor:
        """Return draws of z from the mixture, [count, n, dimension], for inputs [n, width]."""
        u = self.embedding_net_x.mixture.sample((count,), inputs)
        return self.embedding_net_theta.coordinates.to_unbounded(u.double())


def _sample_local_negatives(z: Tensor) -> Tensor:
    """Return groups of points at log-uniform scales, each exchangeable with z [n, 1, dimension] under N(0, I)."""
    exponents = (torch.arange(_LOCAL_SCALE_COUNT) + torch.rand(len(z), 1)) / _LOCAL_SCALE_COUNT
    scale = (math.log(_MIN_LOCAL_SCALE) * exponents).exp().to(z)[:, :, None, None]
    noise = scale * torch.randn(len(z), _LOCAL_SCALE_COUNT, 1 + _LOCAL_NEGATIVES, z.shape[2], device=z.device)
    correlation = (1 - scale.square()).sqrt()
    centre = correlation * z[:, None] + noise[:, :, :1]
    return (correlation * centre + noise[:, :, 1:]).flatten(1, 2)
