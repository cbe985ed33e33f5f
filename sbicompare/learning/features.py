"""Fixed features of datasets, selected by the structure that the task declares."""

from typing import Self

import torch
from torch import Tensor, nn

from sbicompare.core.layout import Layout

_MAX_CALIBRATION_DATASETS = 10_000
_MAX_CALIBRATION_ROWS = 200_000
_VALUES_PER_BATCH = 10**6
_LINEAR_RANGE = 4.0
_MAX_POOLED_STEPS = 80
_MAX_CORRELATED_CHANNELS = 20
_MAX_INTEGER = 2.0**52
"""Every larger float64 is an integer."""
_MAX_BINS = 1e6
"""Integers that span more are modelled as continuous, as float32 cannot resolve their bins."""
_MAX_COUNT_SKEW = 300
"""Counts whose 95% quantile is this many times their median take a logarithm, as a root would merge the small ones."""
_ROOT_OF_ZERO = 0.55
"""The floor of that logarithm. It is below sqrt(1/2), so that the bin of 0 has a positive width."""
_LAGS = (1, 2, 3, 5, 8)


def compress_outliers(values: Tensor) -> Tensor:
    """Return v for |v| <= 4 and sign(v) (4 + log(|v| - 3)) beyond, which limits the influence of outliers."""
    clamped = values.clamp(-_LINEAR_RANGE, _LINEAR_RANGE)
    return clamped + values.sign() * (values - clamped).abs().clamp(max=1e30).log1p()


class RobustScaler(nn.Module):
    """Standardises `width` columns by their mean and sd after winsorising at 1%, then compresses outliers."""

    centre: Tensor
    inverse_scale: Tensor
    """0 for a constant column."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("inverse_scale", torch.ones(width, dtype=torch.float64))

    def calibrate(self, values: Tensor) -> Self:
        """Fit to values [n, width], ignoring NaN."""
        values = values[:_MAX_CALIBRATION_ROWS].double()
        levels = torch.tensor([0.01, 0.99], dtype=torch.float64)
        low, high = values.nanquantile(levels, dim=0)
        winsorised = values.clamp(low, high).where(low < high, values)
        centre = winsorised.nanmean(0)
        scale = (winsorised - centre).square().nanmean(0).sqrt()
        self.centre = centre.nan_to_num(0.0)
        self.inverse_scale = (1 / scale).where(scale > 1e-12 * centre.abs(), 0.0)
        return self

    def forward(self, values: Tensor) -> Tensor:
        """Map [..., width] to float32 [..., width]."""
        return compress_outliers(((values - self.centre) * self.inverse_scale).float())


class VarianceStabilisingTransform(nn.Module):
    """For each channel, the square root of counts and the logarithm of skewed positive values, then `RobustScaler`.

    It operates on grids [n, steps, channels]. A vector is one step with many channels.
    """

    observed: Tensor
    """[steps, channels]"""
    is_integer: Tensor
    """[channels]: whether the values are modelled as integers."""
    is_count: Tensor
    """[channels]: whether they are non-negative integers."""
    log_floor: Tensor
    """[channels]: the minimum of the logarithm's argument, or 0 where no logarithm is taken."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        step_count = 1 if layout.structure == "vector" else layout.shape[0]
        self.register_buffer("observed", layout.observed.reshape(step_count, -1), persistent=False)
        self.step_count, self.channel_count = self.observed.shape
        self._declared_positive = layout.get_declared_mask("positive").reshape(step_count, -1)[0]
        self.register_buffer("is_integer", torch.zeros(self.channel_count, dtype=torch.bool))
        self.register_buffer("is_count", torch.zeros(self.channel_count, dtype=torch.bool))
        self.register_buffer("log_floor", torch.zeros(self.channel_count, dtype=torch.float64))
        self.scaler = RobustScaler(self.channel_count)

    def to_grid(self, x: Tensor) -> Tensor:
        """Reshape datasets [n, ...] to [n, steps, channels], with 0 for missing values."""
        return x.reshape(len(x), self.step_count, self.channel_count).where(self.observed, 0.0)

    def calibrate(self, x: Tensor) -> Self:
        """Select each channel's transform, and fit its scale, from datasets [n, ...]."""
        grid = self.to_grid(x[: max(100, _MAX_CALIBRATION_ROWS // self.step_count)][:_MAX_CALIBRATION_DATASETS])
        values = grid.where(self.observed, torch.nan).flatten(0, 1).double()
        minimum, low, high = values.nanquantile(values.new_tensor([0, 0.05, 0.95]), dim=0)
        median = values.nanmedian(0).values
        integer = (grid == grid.round()).flatten(0, 1).all(0) & (torch.maximum(-low, high) < _MAX_INTEGER)
        self.is_integer = integer & (high - low < _MAX_BINS)
        self.is_count = integer & (minimum >= 0)
        skewed = self._declared_positive | (high - median > 1.5 * (median - low))
        self.log_floor = (minimum / 1000).where(~integer & (minimum > 0) & skewed, 0.0)
        self.log_floor[self.is_count & (high > _MAX_COUNT_SKEW * (median + 1))] = _ROOT_OF_ZERO
        self.scaler.calibrate(self._stabilise_variance(values))
        return self

    def _stabilise_variance(self, values: Tensor) -> Tensor:
        values = values.clamp(min=0).sqrt().where(self.is_count, values)
        if self.log_floor.any():
            return values.maximum(self.log_floor).log().where(self.log_floor > 0, values)
        return values

    def forward(self, values: Tensor) -> Tensor:
        """Transform values [..., channels], to float32."""
        return self.scaler(self._stabilise_variance(values))

    def inverse(self, transformed: Tensor) -> Tensor:
        """Map transformed values [..., channels] back to the data's units, in float64."""
        clamped, inverse_scale = transformed.clamp(-_LINEAR_RANGE, _LINEAR_RANGE), self.scaler.inverse_scale
        scaled = clamped + transformed.sign() * (transformed - clamped).abs().clamp(max=10).expm1()
        stabilised = self.scaler.centre + (scaled / inverse_scale).where(inverse_scale > 0, 0.0)
        values = stabilised.clamp(max=350).exp().where(self.log_floor > 0, stabilised)
        return values.clamp(min=0).square().where(self.is_count, values)

    def select_summands(self, grid: Tensor, transformed: Tensor) -> Tensor:
        """Return the values [..., channels] that are summed over time, in float32.

        They are `grid` for counts, since it is their totals that deplete a population, and `transformed` otherwise.
        """
        return grid.where(self.is_count, transformed).float()


class Features(nn.Module):
    """A standardised vector of fixed length for each dataset, computed from its observed values.

    A vector gives its transformed values. A set gives permutation-invariant statistics of each channel: mean, sd,
    quantiles and correlations with other channels. A series gives those, its values, their cumulative sums and
    their autocorrelations.

    Args:
        layout: That of one dataset.
        has_higher_moments: Whether a set also gives the third and fourth moments of each pair of channels.

    Attributes:
        width: The number of features.
    """

    def __init__(self, layout: Layout, has_higher_moments: bool = False) -> None:
        super().__init__()
        self.structure, self.has_higher_moments = layout.structure, has_higher_moments
        self.transform = VarianceStabilisingTransform(layout)
        values, statistics = self._compute_unscaled(torch.zeros(1, *layout.shape))
        self.scaler = RobustScaler(statistics.shape[1])
        self.width = values.shape[1] + statistics.shape[1]

    def calibrate(self, x: Tensor) -> Self:
        """Fit the transform and the scales to datasets [n, *shape]."""
        self.transform.calibrate(x)
        if self.structure != "vector":
            self.scaler.calibrate(self._compute_unscaled(x[:_MAX_CALIBRATION_DATASETS])[1])
        return self

    def forward(self, x: Tensor) -> Tensor:
        """Map datasets [n, *shape] to float32 features [n, width]."""
        batch_size = max(1, min(_MAX_CALIBRATION_DATASETS, _VALUES_PER_BATCH // x[0].numel()))
        batches = map(self._compute_unscaled, x.split(batch_size))
        return torch.cat([torch.cat([values, self.scaler(statistics)], 1) for values, statistics in batches])

    def _compute_unscaled(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the transformed values, which are already standardised, and the statistics, which are not."""
        transform = self.transform
        grid, observed = transform.to_grid(x), transform.observed
        transformed = transform(grid) * observed
        no_columns = transformed[:, 0, :0]
        if self.structure == "vector":
            return transformed[:, observed], no_columns
        mean = transformed.sum(1, keepdim=True) / observed.sum(0).clamp(min=1)
        centred = (transformed - mean) * observed
        sd = centred.square().mean(1).add(1e-6).sqrt()
        statistics = [mean[:, 0], sd.log()]
        if 1 < transform.channel_count <= _MAX_CORRELATED_CHANNELS:
            covariance = (centred.mT @ centred) / transform.step_count
            rows, columns = torch.triu_indices(transform.channel_count, transform.channel_count, 1)
            statistics.append(covariance[:, rows, columns] / sd[:, rows] / sd[:, columns])
            if self.structure == "set" and self.has_higher_moments:
                statistics += _compute_higher_moments(centred, observed)
        quantile_count = 32 if self.structure == "set" else 5
        for channel, mask in enumerate(observed.T):
            statistics.append(_compute_quantiles(transformed[:, mask, channel], quantile_count))
        if self.structure == "set":
            return no_columns, torch.cat(statistics, 1)
        for lag in _LAGS:
            statistics.append((centred[:, lag:] * centred[:, :-lag]).sum(1) / transform.step_count / sd**2)
        totals = grid.cumsum(1).clamp(min=0).sqrt().where(transform.is_count, transformed.cumsum(1))
        statistics.append(_pool_steps(totals).flatten(1))
        return _pool_steps(transformed).flatten(1), torch.cat(statistics, 1)


def _compute_higher_moments(centred: Tensor, observed: Tensor) -> list[Tensor]:
    """Return the covariances of each channel's square with the others and their squares, each [n, pairs]."""
    squares = centred.square()
    squares = (squares - squares.sum(1, keepdim=True) / observed.sum(0).clamp(min=1)) * observed
    pairs = ~torch.eye(centred.shape[2], dtype=torch.bool)
    return [(squares.mT @ centred)[:, pairs] / len(observed), (squares.mT @ squares)[:, pairs.triu()] / len(observed)]


def _compute_quantiles(values: Tensor, max_count: int) -> Tensor:
    length = values.shape[1]
    return values.sort(1).values[:, torch.linspace(0, length - 1, min(length, max_count)).round().long()]


def _pool_steps(series: Tensor) -> Tensor:
    if series.shape[1] > _MAX_POOLED_STEPS:
        return nn.functional.adaptive_avg_pool1d(series.mT, _MAX_POOLED_STEPS)
    return series
