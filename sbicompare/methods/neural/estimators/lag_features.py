"""The predictors of each value of a series: the last values, exponential moving averages and the cumulative sum."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from sbicompare.core.numerics.arrays import compute_principal_axes
from sbicompare.learning.features import RobustScaler, VarianceStabilisingTransform

_LAG_COUNT = 3
_TIME_CONSTANTS = (1.5, 3.0, 6.0, 12.0, 24.0)
_LONG_SERIES_STEPS = 150
"""A longer series gets a further time constant, a quarter of its length."""
_MIN_WEIGHT = 1e-13
"""Smaller weights would only produce denormal numbers, which are slow."""
_MAX_JOINTLY_WHITENED = 1500
"""More features are whitened within each channel, so that memory is linear in the number of channels."""


class LagFeatures(nn.Module):
    """For each step t and channel, 3 lagged values and sum_{s<t} exp(-(t - s) / tau) x_s / tau, for several tau.

    The features are standardised, then ZCA-whitened, since the averages are highly correlated.

    Args:
        transform: The transform of the data, which `calibrate` fits.
        exchangeable: Whether the steps are the trials of a set. The only feature is then the mean of earlier trials.

    Attributes:
        width: The number of features at each step, over all channels.
    """

    lag_indices: Tensor
    """[steps, lags, channels]: the steps of the last observed values, or -1."""
    decay_rates: Tensor
    """[time constants, 1]"""
    normalisers: Tensor
    """The factors that turn sums into averages at each step."""
    upper_bound: Tensor
    """[channels]: the maximum of a bounded integer channel, and otherwise infinity."""
    whitening: Tensor
    """[width, width], or [channels, width / channels, width / channels] above `_MAX_JOINTLY_WHITENED`."""

    def __init__(self, transform: VarianceStabilisingTransform, exchangeable: bool) -> None:
        super().__init__()
        self.transform, observed = transform, transform.observed
        step_count, channel_count = observed.shape
        if step_count == 1:
            lag_count, time_constants = 0, []
        elif exchangeable:
            lag_count, time_constants = 0, [math.inf]
        elif step_count > _LONG_SERIES_STEPS:
            lag_count, time_constants = _LAG_COUNT, [*_TIME_CONSTANTS, step_count / 4, math.inf]
        else:
            lag_count, time_constants = _LAG_COUNT, [*_TIME_CONSTANTS, math.inf]
        tau = torch.tensor(time_constants)[:, None]
        earlier_count = (observed.cumsum(0) - observed.long())[:, None]
        ranks = earlier_count - torch.arange(1, lag_count + 1)[:, None]
        observed_first = (~observed).byte().argsort(dim=0, stable=True)
        lag_indices = observed_first[ranks.clamp(min=0), torch.arange(channel_count)].where(ranks >= 0, -1)
        lengths = earlier_count + 1 if exchangeable else tau.nan_to_num(posinf=step_count).expand(step_count, -1, -1)
        self.register_buffer("lag_indices", lag_indices.contiguous(), persistent=False)
        self.register_buffer("decay_rates", (-1 / tau).exp(), persistent=False)
        self.register_buffer("normalisers", (1 / lengths).contiguous(), persistent=False)
        self.register_buffer("upper_bound", torch.full((channel_count,), math.inf, dtype=torch.float64))
        channel_width = lag_count + len(time_constants)
        self.width = channel_width * channel_count
        self.scaler = RobustScaler(self.width)
        if self.width > _MAX_JOINTLY_WHITENED:
            self.register_buffer("whitening", torch.eye(channel_width).repeat(channel_count, 1, 1))
        else:
            self.register_buffer("whitening", torch.eye(self.width))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """A fit of format 1 whitens any number of features jointly."""
        stored = state_dict.get(f"{prefix}whitening")
        if stored is not None and stored.shape == (self.width, self.width) != self.whitening.shape:
            self.whitening = self.whitening.new_empty(stored.shape)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def calibrate(self, x: Tensor) -> None:
        """Fit the transform, the upper bounds, the scales and the whitening to datasets [n, ...]."""
        transform = self.transform.calibrate(x)
        grid = transform.to_grid(x[: max(200, 200_000 // transform.step_count)])
        maximum = grid.flatten(0, 1).amax(0)
        # An integer that often takes its maximum, as a binary value does, is taken to be bounded.
        is_bounded = (grid == maximum).sum((0, 1)) > 0.02 * len(grid) * transform.observed.sum(0)
        self.upper_bound = maximum.where(is_bounded & transform.is_integer, math.inf).double()
        if not self.width:
            return
        summands = transform.select_summands(grid, transform(grid) * transform.observed)
        features = self._compute_unscaled(summands, self._compute_decayed_sums(summands), slice(None)).flatten(0, 1)
        features = self.scaler.calibrate(features)(features)
        if self.whitening.ndim == 2:
            self.whitening = _compute_whitening(features)
        else:
            channels = features.unflatten(1, (-1, transform.channel_count)).unbind(2)
            self.whitening = torch.stack([_compute_whitening(channel) for channel in channels])

    def _compute_decayed_sums(self, summands: Tensor) -> Tensor:
        """Return the decayed sums of earlier values, [n, steps, time constants, channels], by a parallel scan."""
        sums = nn.functional.pad(summands[:, :-1], (0, 0, 1, 0))[:, :, None] * self.decay_rates
        for power in range((self.transform.step_count - 1).bit_length()):
            weights = self.decay_rates ** (stride := 2**power)
            sums[:, stride:] += sums[:, :-stride] * weights.where(weights > _MIN_WEIGHT, 0.0)
        return sums

    def _compute_unscaled(self, summands: Tensor, sums: Tensor, steps: slice) -> Tensor:
        indices, channels = self.lag_indices[steps], torch.arange(self.transform.channel_count, device=summands.device)
        lagged = summands[:, indices, channels] * (indices >= 0)
        features = torch.cat([lagged, sums * self.normalisers[steps]], 2)
        # Counts were averaged in their own units, and other values were transformed first.
        return self.transform(features).where(self.transform.is_count, features).flatten(2)

    def compute_features(self, summands: Tensor, sums: Tensor, steps: slice = slice(None)) -> Tensor:
        """Return the features [n, selected steps, width].

        Args:
            summands: From `select_summands` of the transform, [n, steps, channels].
            sums: Their decayed sums, [n, selected steps, time constants, channels].
            steps: The selected steps.
        """
        features = self.scaler(self._compute_unscaled(summands, sums, steps))
        if self.whitening.ndim == 2:
            return features @ self.whitening
        by_channel = features.unflatten(2, (-1, self.transform.channel_count))
        return torch.einsum("nsic,cij->nsjc", by_channel, self.whitening).flatten(2)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Map datasets [n, ...] to their features [n, steps, width], and three tensors [n, steps, channels].

        Those are the transforms of x, and of the edges x - 0.5 and x + 0.5 of its bin. The end bins are unbounded.
        """
        grid, transform = self.transform.to_grid(x), self.transform
        lower = transform(grid - 0.5).masked_fill(transform.is_count & (grid <= 0), -1e3)
        upper = transform(grid + 0.5).masked_fill(grid >= self.upper_bound, 1e3)
        transformed = transform(grid) * transform.observed
        summands = transform.select_summands(grid, transformed)
        return self.compute_features(summands, self._compute_decayed_sums(summands)), transformed, lower, upper


def _compute_whitening(features: Tensor) -> Tensor:
    """Return (covariance + 0.01 I)^(-1/2), for features [n, width]."""
    variances, axes = compute_principal_axes(features)
    return axes * (variances + 0.01).rsqrt() @ axes.T
