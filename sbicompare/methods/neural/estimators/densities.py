"""Mixture density networks (Bishop, 1994): sbi's estimator, with a loss that avoids its many small matrix products."""

import math
from typing import Any

import torch
from sbi.neural_nets.estimators.mixture_density_estimator import MixtureDensityEstimator
from sbi.neural_nets.estimators.mog import MoG
from torch import Tensor, nn

from sbicompare.methods.neural.estimators.coordinates import UNIFORM_BOUND, Coordinates

_LOGIT_SCALE = 0.1
"""It slows the learning of the weights, which would otherwise reach 0 before the means have converged."""
_WEIGHT_ITERATIONS = 10


class MixtureHead(nn.Module):
    """A linear map from a context [n, width] to the parameters of normal components.

    A component's precision is U^T U, where U = diag(exp(log scales)) (I + a strictly upper triangular matrix).
    """

    upper_mask: Tensor

    def __init__(self, dimension: int, width: int, component_count: int) -> None:
        super().__init__()
        self.context_features, self.dimension, self.component_count = width, dimension, component_count
        self.register_buffer("upper_mask", torch.ones(dimension, dimension).triu(1)[..., None], persistent=False)
        self.layer = nn.Linear(width, component_count * (1 + dimension * (dimension + 2)))
        with torch.no_grad():
            self.layer.weight *= 0.1
            mean_biases = self.layer.bias.zero_().view(component_count, -1)[:, 1 : 1 + dimension]
            mean_biases.normal_(0, 1.0 if component_count > 1 else 0.0)

    def forward(self, context: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return logits [k, n], means and log scales [k, d, n], and upper entries [k, d, d, n], for k components.

        The batch is the last axis, where operations vectorise.
        """
        outputs = torch.addmm(self.layer.bias[:, None], self.layer.weight, context.T)
        sizes = [1, self.dimension, self.dimension, self.dimension**2]
        logits, means, log_scales, upper = outputs.unflatten(0, (self.component_count, -1)).split(sizes, 1)
        upper = upper.unflatten(1, (self.dimension, -1)) * self.upper_mask
        return _LOGIT_SCALE * logits[:, 0], means, log_scales.clamp(-7, 9), upper

    def get_mixture_components(self, context: Tensor) -> MoG:
        """Return the mixture for each row of context [n, width], in sbi's form."""
        logits, means, log_scales, upper = (tensor.movedim(-1, 0) for tensor in self(context))
        factors = log_scales.exp()[..., None] * (upper + torch.eye(self.dimension, device=context.device))
        return MoG(logits=logits, means=means, precisions=factors.mT @ factors, precision_factors=factors)


class NormalMixture(MixtureDensityEstimator):
    """q(y | c) = sum_k w_k(c) N(y; m_k(c), (U_k(c)^T U_k(c))^-1).

    Args:
        dimension: That of y.
        condition_width: That of c.
        encoder: Maps c [n, condition_width] to a context [n, width].
        width: That of the context.
        component_count: The number of components.
    """

    def __init__(
        self, dimension: int, condition_width: int, encoder: nn.Module, width: int, component_count: int
    ) -> None:
        head = MixtureHead(dimension, width, component_count)
        super().__init__(head, torch.Size([dimension]), torch.Size([condition_width]), encoder)

    def loss(self, input: Tensor, condition: Tensor, **kwargs: Any) -> Tensor:
        """Return -log q(y | c), [n], for y = `input` [n, dimension] and c = `condition` [n, condition_width]."""
        logits, log_densities = self.evaluate_components(input, condition)
        return -(logits.log_softmax(0) + log_densities).logsumexp(0)

    def evaluate_components(self, y: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        """Return each component's logit and its log density of y [n, dimension], each [components, n]."""
        logits, means, log_scales, upper = self.net(self.embedding_net(condition))
        values = y.T.contiguous()
        deviations, scales = values - means, log_scales.exp()
        whitened = (deviations + (upper * deviations[:, None]).sum(2)) * scales
        terms = log_scales - 0.5 * whitened.square() - self._compute_log_normalisers(values, whitened, scales)
        return logits, terms.sum(1) - 0.5 * self.net.dimension * math.log(2 * math.pi)

    def _compute_log_normalisers(self, values: Tensor, whitened: Tensor, scales: Tensor) -> Tensor | float:
        return 0.0


class PosteriorMixture(NormalMixture):
    """A `NormalMixture` of the standardised parameters u of `coordinates`. Its methods take and return z.

    The conditional distribution of each uniform parameter, given the later ones, is truncated at its bounds.
    `sample` and `log_prob` omit components whose weight is below `min_weight`. Training barely constrains those, so
    they lie anywhere, and their rare draws would dominate the posterior's moments.
    """

    def __init__(
        self,
        coordinates: Coordinates,
        condition_width: int,
        encoder: nn.Module,
        width: int,
        component_count: int,
        min_weight: float = 0.0,
    ) -> None:
        super().__init__(coordinates.dimension, condition_width, encoder, width, component_count)
        self.coordinates, self.min_weight = coordinates, min_weight

    def _prune_logits(self, logits: Tensor) -> Tensor:
        return logits.masked_fill(logits.softmax(0) < self.min_weight, -math.inf)

    def _compute_log_normalisers(self, values: Tensor, whitened: Tensor, scales: Tensor) -> Tensor | float:
        if not self.coordinates.any_uniform:
            return 0.0
        low, high = ((whitened + (bound - values) * scales) / math.sqrt(2) for bound in (-UNIFORM_BOUND, UNIFORM_BOUND))
        # The clamp can only understate a density, so training gains nothing by reaching it.
        return ((high.erf() - low.erf()) / 2).clamp(min=1e-4).log() * self.coordinates.is_uniform[:, None]

    def loss(self, input: Tensor, condition: Tensor, **kwargs: Any) -> Tensor:
        """Return -log q(u(z) | c), [n], for z = `input` [n, dimension] and c = `condition` [n, condition_width]."""
        return super().loss(self.coordinates.to_standardised(input), condition)

    @torch.no_grad()
    def refit_weights(self, z: Tensor, condition: Tensor) -> None:
        """Maximise the likelihood of z [n, dimension] over the logits' biases, by iterative scaling.

        The logits learn slowly, so a wide component that explains no data retains weight and produces outliers.
        """
        logits, log_densities = self.evaluate_components(self.coordinates.to_standardised(z), condition)
        shifts = torch.zeros_like(logits[:, :1])
        for _ in range(_WEIGHT_ITERATIONS):
            # A pseudocount of 1 retains each component, for rows that these do not represent.
            responsibilities = (logits + shifts + log_densities).softmax(0).sum(1, keepdim=True) + 1
            shifts += (responsibilities / ((logits + shifts).softmax(0).sum(1, keepdim=True) + 1)).log()
        self.net.layer.bias.view(self.net.component_count, -1)[:, :1] += shifts / _LOGIT_SCALE

    def log_prob(self, input: Tensor, condition: Tensor, **kwargs: Any) -> Tensor:
        """Return log q(z | c), [samples, n], for z = `input` [samples, n, dimension]."""
        u = self.coordinates.to_standardised(input.flatten(0, 1))
        logits, log_densities = self.evaluate_components(u, condition.repeat(len(input), 1))
        log_density = (self._prune_logits(logits).log_softmax(0) + log_densities).logsumexp(0).view(input.shape[:2])
        # du/dz = 2 sqrt(3) N(z; 0, 1) for a uniform parameter. The loss omits it, as no weight affects it.
        log_derivatives = math.log(2 * UNIFORM_BOUND / math.sqrt(2 * math.pi)) - input.square() / 2
        return (log_derivatives * self.coordinates.is_uniform).sum(2) + log_density

    def sample(self, sample_shape: tuple[int, ...], condition: Tensor, **kwargs: Any) -> Tensor:
        """Return float64 draws of z, [*sample_shape, n, dimension], for `condition` [n, condition_width]."""
        logits, means, log_scales, upper = (tensor.double() for tensor in self.net(self.embedding_net(condition)))
        component = torch.multinomial(
            self._prune_logits(logits).T.softmax(1), math.prod(sample_shape), replacement=True
        ).T
        rows = torch.arange(len(condition), device=condition.device)
        means, scales = means[component, :, rows], log_scales.exp()[component, :, rows]
        deviations = torch.zeros_like(means)
        for index, is_uniform in reversed(list(enumerate(self.coordinates.is_uniform.tolist()))):
            shift = -(upper[component, index, :, rows] * deviations).sum(2)
            centre, scale = means[..., index] + shift, scales[..., index]
            noise = _sample_truncated_noise(centre, scale) if is_uniform else torch.randn_like(centre)
            deviations[..., index] = shift + noise / scale
        return self.coordinates.to_unbounded(means + deviations).unflatten(0, tuple(sample_shape))


def _sample_truncated_noise(centre: Tensor, inverse_sd: Tensor) -> Tensor:
    """Return standard normal noise, conditional on |centre + noise / inverse_sd| <= UNIFORM_BOUND."""
    # Mirrored, so that the bounds lie in the left tail, where the CDF is accurate.
    low, high = (torch.special.ndtr((bound - centre.abs()) * inverse_sd) for bound in (-UNIFORM_BOUND, UNIFORM_BOUND))
    noise = torch.special.ndtri(low.lerp(high, torch.rand_like(low)).clamp(1e-300, 1 - 1e-16))
    return noise.where(centre > 0, -noise)
