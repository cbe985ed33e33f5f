"""A likelihood that predicts each value from the parameters and the values before it (Uria et al., NeurIPS 2013)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from sbi.neural_nets.estimators.base import ConditionalDensityEstimator
from torch import Tensor, nn

from sbicompare.core.randomness.seeding import use_seed
from sbicompare.learning.encoder import ResidualMLP
from sbicompare.learning.training import Schedule, train_network
from sbicompare.methods.neural.estimators.coordinates import Coordinates
from sbicompare.methods.neural.estimators.lag_features import LagFeatures

MAX_VALUES = 3000
"""The size of the largest dataset that it models."""
SELECTION_EFFORT = 0.15
"""The fraction of a full training after which its variants are compared."""
_COMPONENT_COUNT = 3
_WIDTH = 48
_DEPTH = 3
_STEP_COUNT = 2500
_VALUES_PER_BATCH = 2000
_MAX_TRAINING_ELEMENTS = 10**8


class AutoregressiveLikelihood(ConditionalDensityEstimator):
    """q(x | z) = prod_t prod_c q(x_tc | z, x_<t, x_t<c), over the observed steps t and channels c.

    Each factor is a mixture of 3 normals on the variance-stabilised scale. For integers it is integrated over the
    bin, so it is a probability mass function with any dispersion. Every step of a simulation is a training example.

    Args:
        lag_features: The features of x_<t. They are shared, and calibrated by the caller.
        coordinates: Those of z.
        per_step: Whether each step has weights of its own. Otherwise time is a smooth input, which overfits less.
    """

    time_features: Tensor
    """[steps, 4]: two functions of time, and the missing fractions of the two previous steps."""

    def __init__(self, lag_features: LagFeatures, coordinates: Coordinates, per_step: bool) -> None:
        (step_count, channel_count), z_width = lag_features.transform.observed.shape, coordinates.width
        layers = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(_DEPTH))
        super().__init__(layers, torch.Size([step_count * channel_count]), torch.Size([coordinates.dimension]))
        self.lag_features, self.coordinates = lag_features, coordinates
        # After a missing value the lagged values are older than usual, so the missing mask is an input.
        observed = lag_features.transform.observed.float()
        time = torch.arange(step_count)[:, None] / step_count
        missing = [
            1 - torch.cat([torch.ones_like(observed[:lag]), observed[:-lag]]).mean(1, keepdim=True) for lag in (1, 2)
        ]
        time_features = torch.cat([3 * time - 1.5, (-10 * time).exp(), *missing], 1)
        self.register_buffer("time_features", time_features, persistent=False)
        self.input_layer = nn.Linear(lag_features.width + time_features.shape[1] + z_width, 2 * _WIDTH)
        step_width = channel_count * (_WIDTH + z_width)
        self.step_weights = nn.Parameter(torch.zeros(step_count, step_width)) if per_step else None
        self.head_weights = nn.Parameter(torch.randn(channel_count * 3 * _COMPONENT_COUNT, _WIDTH) * 0.02)
        self.head_biases = nn.Parameter(torch.randn(channel_count * 3 * _COMPONENT_COUNT) * 0.3)
        if channel_count > 1:
            self.parameter_encoder = nn.Sequential(ResidualMLP(z_width, _WIDTH, depth=2), nn.Linear(_WIDTH, 2 * _WIDTH))
            self.value_weights = nn.Parameter(torch.randn(channel_count, 2 * _WIDTH) * 0.5 / channel_count**0.5)
            self.channel_weights = nn.Parameter(torch.randn(z_width + 1, channel_count * _WIDTH) * 0.1)

    def preprocess(self, x: Tensor) -> list[Tensor]:
        """Return the arguments of `evaluate_steps` that do not depend on z, each [n, steps, ...], for x [n, ...]."""
        features, *values_and_edges = self.lag_features(x)
        steps = torch.arange(features.shape[1], device=x.device).expand(len(x), -1)
        return [torch.cat([features, self.time_features.expand(len(x), -1, -1)], 2), steps, *values_and_edges]

    def fit(self, z: Tensor, x: Tensor, effort: float, device: str) -> Tensor:
        """Train on batches of single steps from any simulations, which lowers the variance of the gradients.

        Args:
            z: [n, dimension].
            x: [n, ...]. If the features would exceed 10^8 elements, each series gives a random subset of its steps.
            effort: A multiplier of the number of optimiser steps.
            device: Where it trains.

        Returns:
            The loss of each validation row.
        """
        step_count, channel_count = self.lag_features.transform.observed.shape
        elements_per_step = len(z) * (self.input_layer.in_features + 3 * channel_count)
        subset_size = max(1, min(step_count, _MAX_TRAINING_ELEMENTS // elements_per_step))
        chunks: list[list[Tensor]] = []
        for rows in x.split(max(1, 200_000 // (step_count * channel_count))):
            with use_seed(len(chunks)):  # the same subset for every variant, so that their losses are comparable
                subset = torch.arange(len(rows))[:, None], torch.rand(len(rows), step_count).topk(subset_size).indices
            chunks.append([tensor[subset] for tensor in self.cpu().preprocess(rows)])
        data = [z[:, None].expand(-1, subset_size, -1), *map(torch.cat, zip(*chunks))]
        del chunks
        schedule = Schedule.scale(
            len(z),
            step_count=_STEP_COUNT * effort,
            batch_size=max(16, min(_VALUES_PER_BATCH // channel_count, 200 * step_count)),
            learning_rate=1.2e-2,
            weight_decay=0.05,
        )
        schedule = replace(schedule, batch_time_steps=True)
        return train_network(self, lambda *batch: -self.evaluate_steps(*batch), data, schedule, device)

    def _predict_mixtures(
        self, z: Tensor, features: Tensor, steps: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return logits, means and log sds [components, ..., channels]. The arguments' leading axes broadcast."""
        z, channel_count, width = self.coordinates(z), values.shape[-1], features.shape[-1]
        linear, weight = nn.functional.linear, self.input_layer.weight
        if z.shape[:-1] == features.shape[:-1]:
            hidden = self.input_layer(torch.cat([features, z], -1))
        else:
            hidden = linear(features, weight[:, :width], self.input_layer.bias) + linear(z, weight[:, width:])
        hidden = hidden[..., None, :]
        if channel_count > 1:
            # An exclusive cumulative sum conditions each channel on the earlier channels of its step.
            terms = values[..., None] * self.value_weights
            hidden = hidden + self.parameter_encoder(z)[..., None, :] + (terms.cumsum(-2) - terms)
        hidden, gate = hidden.chunk(2, -1)
        if channel_count > 1:
            shift = linear(z, self.channel_weights[1:].T, self.channel_weights[0])
            hidden = hidden + shift.unflatten(-1, (channel_count, -1))
        if self.step_weights is not None:
            step_weights = nn.functional.embedding(steps, self.step_weights).unflatten(-1, (channel_count, -1))
            hidden = hidden + step_weights[..., :_WIDTH]
        hidden = torch.addcmul(hidden, hidden, gate, value=0.3)
        for layer in self.net:
            hidden = hidden + layer(nn.functional.silu(hidden))
        # Components lie along the first axis, where sums over them vectorise.
        by_channel = nn.functional.silu(hidden).reshape(-1, channel_count, _WIDTH).permute(1, 2, 0)
        outputs = torch.baddbmm(
            self.head_biases.view(channel_count, -1, 1), self.head_weights.view(channel_count, -1, _WIDTH), by_channel
        )
        logits, means, log_sds = outputs.permute(1, 2, 0).reshape(-1, *hidden.shape[:-1]).contiguous().chunk(3)
        if self.step_weights is not None:
            means = means + (step_weights[..., _WIDTH:] * z[..., None, :]).sum(-1)
        return logits, means, log_sds.clamp(-7, 4)

    def evaluate_steps(
        self, z: Tensor, features: Tensor, steps: Tensor, values: Tensor, lower: Tensor, upper: Tensor
    ) -> Tensor:
        """Return log q(x_t | z, x_<t), [...], for z [..., dimension] and the outputs of `preprocess`."""
        transform = self.lag_features.transform
        logits, means, log_sds = self._predict_mixtures(z, features, steps, values)
        if transform.is_integer.all():
            terms = _compute_log_mass(lower - means, upper - means, log_sds)
        else:
            terms = -0.5 * ((values - means) / log_sds.exp()).square() - log_sds - 0.5 * math.log(2 * math.pi)
            if transform.is_integer.any():
                terms = _compute_log_mass(lower - means, upper - means, log_sds).where(transform.is_integer, terms)
        log_probs = (terms + logits.log_softmax(0)).logsumexp(0)
        return log_probs.where(transform.observed[steps], 0.0).sum(-1)

    def compute_log_likelihood(self, preprocessed: Sequence[Tensor], z: Tensor) -> Tensor:
        """Return log q(x | z), [n, points], for `preprocess` of n datasets and z [n, points, dimension]."""
        return self.evaluate_steps(z[:, :, None], *(tensor[:, None] for tensor in preprocessed)).sum(2)

    def log_prob(self, input: Tensor, condition: Tensor, **kwargs: Any) -> Tensor:
        """Return log q(x | z), [samples, n], for x = `input` [samples, n, values] and z = `condition` [n, dimension].

        The density of a continuous value is on the transformed scale.
        """
        return torch.stack([-self.loss(x, condition) for x in input])

    def loss(self, input: Tensor, condition: Tensor, **kwargs: Any) -> Tensor:
        """Return -log q(x | z), [n], for x = `input` [n, values] and z = `condition` [n, dimension]."""
        return -self.compute_log_likelihood(self.preprocess(input), condition[:, None])[:, 0]

    @torch.no_grad()
    def sample(self, sample_shape: tuple[int, ...], condition: Tensor, **kwargs: Any) -> Tensor:
        """Return datasets [*sample_shape, n, values], with 0 where missing, for z = `condition` [n, dimension]."""
        lag_features, transform = self.lag_features, self.lag_features.transform
        z = condition.repeat(math.prod(sample_shape), 1)
        transformed, summands = z.new_zeros(2, len(z), transform.step_count, transform.channel_count)
        grid = torch.zeros_like(transformed, dtype=torch.float64)
        sums = z.new_zeros(len(z), 1, len(lag_features.decay_rates), transform.channel_count)
        for step, observed in enumerate(transform.observed):
            features = lag_features.compute_features(summands, sums, slice(step, step + 1))[:, 0]
            features = torch.cat([features, self.time_features[step].expand(len(z), -1)], 1)
            steps = torch.full((len(z),), step)
            for channel in observed.nonzero()[:, 0].tolist():
                logits, means, log_sds = self._predict_mixtures(z, features, steps, transformed[:, step])
                gumbel_logits = logits - torch.rand_like(logits).log().neg().log()
                component = gumbel_logits.movedim(0, -1).argmax(-1)[None]
                x = transform.inverse(torch.normal(means.gather(0, component), log_sds.gather(0, component).exp())[0])
                x = x.round().where(transform.is_integer, x).minimum(lag_features.upper_bound)
                grid[:, step, channel], transformed[:, step, channel] = x[:, channel], transform(x)[:, channel]
            summands[:, step] = transform.select_summands(grid[:, step], transformed[:, step])
            sums = lag_features.decay_rates * (sums + summands[:, step, None, None])
        return grid.reshape(*sample_shape, len(condition), -1)


def _compute_log_mass(lower: Tensor, upper: Tensor, log_sds: Tensor) -> Tensor:
    """Return the log probability of a bin, under a centred normal whose CDF is approximated as a logistic of a cubic.

    The approximation (Bowling et al., Journal of Industrial Engineering and Management 2, 2009) is within about 1e-4
    of the CDF, sums to one exactly, and has a form that is stable in both tails.
    """
    inverse_sd = (-log_sds).exp()
    low, high = (lower * inverse_sd).clamp(-1e3, 1e3), (upper * inverse_sd).clamp(-1e3, 1e3)
    width = (upper - lower) * inverse_sd * (1.5976 + 0.070566 * (low * low + low * high + high * high))
    low, high = (edge * (1.5976 + 0.070566 * edge * edge) for edge in (low, high))
    softplus = nn.functional.softplus
    return (-torch.expm1(-width.clamp(1e-12, 30))).log() - softplus(low.clamp(min=-30)) - softplus(-high.clamp(max=30))
