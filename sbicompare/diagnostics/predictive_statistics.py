"""The statistics of the predictive check, computed in chunks so that no step copies all the simulations."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import batched, combinations

import numpy as np
import torch
from torch import Tensor

from sbicompare.core.errors import InputError, wrap_user_errors
from sbicompare.core.layout import Layout
from sbicompare.core.method import Summary
from sbicompare.core.numerics.arrays import as_tensor
from sbicompare.core.numerics.precision import call_with_precision_fallback

CHUNK_ELEMENTS = 2_000_000
"""The number of values in a temporary array."""
_MAX_JOINT_ENTRIES = 200
_MAX_CHANNEL_PRODUCTS = 10_000
_RESIDUAL_LIMIT = 4.0
_SQUARED_RESIDUAL_LIMIT = 2.0


@dataclass(frozen=True)
class Statistics:
    """Standardised statistics of every dataset, of which only high values indicate a misfit."""

    names: list[str]
    values: np.ndarray
    """[datasets, names, columns]. A name's most extreme column counts. The observation is the last dataset."""
    needs_noise: bool = False
    """Whether a noise-free dataset can have an extreme value."""


def split_indices(count: int, elements_per_index: int) -> list[slice]:
    """Slices of range(count) that each cover at most `CHUNK_ELEMENTS` values, or one index."""
    size = max(1, CHUNK_ELEMENTS // elements_per_index)
    return [slice(start, start + size) for start in range(0, count, size)]


def _stack_both_tails(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values, -values], 2)


def _compute_scale(low: np.ndarray, centre: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The sd of a normal with these 2.5% and 97.5% quantiles. A constant has the scale |centre|, or 1 at 0."""
    return np.where(high > low, (high - low) / 3.92, np.where(centre == 0, 1.0, np.abs(centre)))


class Datasets:
    """Simulations and then the observation, as a grid [datasets, steps, channels]. A vector has one step.

    Centres and scales treat the observation as one more simulation, which keeps the datasets exchangeable.
    """

    def __init__(self, layout: Layout, x: Tensor, observation: Tensor) -> None:
        self.layout, self.count = layout, len(x) + 1
        self.step_count = 1 if layout.structure == "vector" else layout.shape[0]
        self.observed = layout.observed.reshape(self.step_count, -1).numpy()
        self.channel_count = self.observed.shape[1]
        self._simulations = x.reshape(len(x), *self.observed.shape).numpy()
        self._observation = observation.reshape(1, *self.observed.shape).numpy()
        quantiles = np.empty((3, *self.observed.shape))
        for channels in split_indices(self.channel_count, self.count):
            for steps in split_indices(self.step_count, self.count * self.channel_count):
                values = self.get_values(slice(None), steps, channels)
                quantiles[:, steps, channels] = np.quantile(values, [0.025, 0.5, 0.975], axis=0)
        low, centre, high = np.ma.array(quantiles, mask=np.broadcast_to(~self.observed, quantiles.shape))
        self.channel_centre = centre.mean(0).filled(0)
        self.channel_scale = _compute_scale(low.min(0).filled(0), self.channel_centre, high.max(0).filled(0))
        self.centre, self.scale = quantiles[1], _compute_scale(*quantiles)
        if layout.structure == "set":  # the index of a trial has no meaning
            self.centre[:], self.scale[:] = self.channel_centre, self.channel_scale

    def get_values(self, rows: slice, steps: slice = slice(None), channels: slice = slice(None)) -> np.ndarray:
        """A float64 copy of part of the grid, with 0 at missing entries."""
        parts = [self._simulations[rows, steps, channels]]
        if rows.indices(self.count)[1] == self.count:
            parts.append(self._observation[:, steps, channels])
        return np.where(self.observed[steps, channels], np.concatenate(parts, dtype=np.float64), 0.0)

    def get_residuals(self, rows: slice, channels: slice = slice(None)) -> np.ndarray:
        """(value - centre) / scale for part of the grid, with 0 at missing entries."""
        offsets = self.get_values(rows, channels=channels) - self.centre[:, channels]
        return offsets / self.scale[:, channels] * self.observed[:, channels]

    def get_channel_name(self, channel: int) -> str:
        """The column's name, or else its number from 1."""
        return self.layout.columns[channel] if self.layout.columns else str(channel + 1)

    def compute_total_deviation(self) -> np.ndarray:
        """[datasets]: the sum of squared residuals, each clipped so that one entry cannot dominate."""
        chunks = (self.get_residuals(rows) for rows in split_indices(self.count, self.observed.size))
        return np.concatenate([np.square(_clip_residuals(chunk)).sum((1, 2)) for chunk in chunks])


def _clip_residuals(residuals: np.ndarray) -> np.ndarray:
    return residuals.clip(-_RESIDUAL_LIMIT, _RESIDUAL_LIMIT)


def generate_statistics(datasets: Datasets, summaries: Mapping[str, Summary]) -> Iterator[Statistics]:
    """Every statistic that applies to the datasets' structure, and those of the task's `summaries`."""
    if datasets.layout.structure == "vector":
        yield from _generate_vector_statistics(datasets)
    else:
        for channel in np.flatnonzero(datasets.observed.any(0)):
            yield from _generate_channel_statistics(datasets, int(channel))
        if datasets.step_count > 1:
            yield from _generate_dependence_statistics(datasets)
    ordered = datasets.layout.structure != "set" or datasets.step_count == 1
    if ordered and 1 < datasets.observed.size <= _MAX_JOINT_ENTRIES:
        yield _compute_joint_deviation(datasets)
    for name, summary in summaries.items():
        yield from _generate_summary_statistics(datasets, name, summary)


def _generate_vector_statistics(datasets: Datasets) -> Iterator[Statistics]:
    total = np.zeros((datasets.count, 1, 1))
    for channels in split_indices(datasets.channel_count, datasets.count):
        residuals = datasets.get_residuals(slice(None), channels)
        total += _clip_residuals(residuals).sum(2, keepdims=True)
        yield Statistics(["largest deviation"], _stack_both_tails(residuals))
    yield Statistics(["mean"], _stack_both_tails(total / datasets.observed.sum()), needs_noise=True)


def _generate_channel_statistics(datasets: Datasets, channel: int) -> Iterator[Statistics]:
    """Statistics of spread are one-sided: data with less noise than the model's are no misfit."""
    observed, channels = datasets.observed[:, channel], slice(channel, channel + 1)
    is_series = datasets.layout.structure == "series" and observed.sum() > 1
    one_sided, two_sided = [], []
    for rows in split_indices(datasets.count, datasets.step_count):
        values = datasets.get_values(rows, channels=channels)[:, observed, 0]
        values = (values - datasets.channel_centre[channel]) / datasets.channel_scale[channel]
        spread = {"highest": values.max(1), "lowest": -values.min(1)}
        location = {"mean": values.mean(1)}
        if observed.sum() > 1:
            spread["sd"] = values.std(1)
        if is_series:
            residuals = datasets.get_residuals(rows, channels)[:, observed, 0]
            clipped = _clip_residuals(residuals)
            spread["roughness"] = np.abs(np.diff(values)).mean(1)
            spread["largest deviation"] = np.abs(residuals).max(1)
            spread["total deviation"] = np.square(clipped).mean(1)
            spread["autocovariance"] = (clipped[:, 1:] * clipped[:, :-1]).mean(1)
            location["time of peak"] = values.argmax(1)
        one_sided.append(np.stack(list(spread.values()), 1))
        two_sided.append(np.stack(list(location.values()), 1))
    suffix = f" of {datasets.get_channel_name(channel)}" if datasets.channel_count > 1 else ""
    both_tails = _stack_both_tails(np.concatenate(two_sided)[..., None])
    yield Statistics([name + suffix for name in location], both_tails, needs_noise=True)
    yield Statistics([name + suffix for name in spread], np.concatenate(one_sided)[..., None])


def _generate_dependence_statistics(datasets: Datasets) -> Iterator[Statistics]:
    """Covariances over steps between two channels' residuals, and between one's and the other's squares.

    Up to 100 channels, all pairs are used. With more, pairs come from blocks of adjacent channels.
    """
    block_size = max(2, _MAX_CHANNEL_PRODUCTS // datasets.channel_count)
    for block in batched(range(datasets.channel_count), block_size, strict=False):
        if len(block) == 1:
            continue
        channels, (first, second) = slice(block[0], block[-1] + 1), np.triu_indices(len(block), 1)
        observed, chunks = datasets.observed[:, channels], []
        for rows in split_indices(datasets.count, len(block) * max(datasets.step_count, len(block))):
            residuals = _clip_residuals(datasets.get_residuals(rows, channels))
            linear, squared = (
                (values - values.sum(1, keepdims=True) / observed.sum(0).clip(min=1)) * observed
                for values in (residuals, np.square(residuals).clip(max=_SQUARED_RESIDUAL_LIMIT))
            )
            plain, mixed = linear.mT @ linear, linear.mT @ squared
            chunks.append(np.stack([plain[:, first, second], mixed[:, first, second], mixed[:, second, first]], 2))
        covariances = np.concatenate(chunks) / datasets.step_count
        names = [f"dependence of {a} and {b}" for a, b in combinations(map(datasets.get_channel_name, block), 2)]
        for pairs in split_indices(len(names), 6 * datasets.count):
            yield Statistics(names[pairs], _stack_both_tails(covariances[:, pairs]), needs_noise=True)


def _compute_joint_deviation(datasets: Datasets) -> Statistics:
    """The Mahalanobis distance of each dataset's residuals, which detects a violated correlation."""
    residuals = datasets.get_residuals(slice(None)).reshape(datasets.count, -1).clip(-100, 100)
    residuals -= residuals.mean(0)
    covariance = np.cov(residuals, rowvar=False) + 1e-4 * np.eye(residuals.shape[1])
    squared = (residuals * np.linalg.solve(covariance, residuals.T).T).sum(1)
    return Statistics(["joint deviation"], np.sqrt(squared)[:, None, None])


def _generate_summary_statistics(datasets: Datasets, name: str, summary: Summary) -> Iterator[Statistics]:
    description, chunks = f"The summary {name!r}", []
    for rows in split_indices(datasets.count, datasets.observed.size):
        x = torch.from_numpy(datasets.get_values(rows)).reshape(-1, *datasets.layout.shape)
        with wrap_user_errors(description, InputError):
            chunks.append(as_tensor(call_with_precision_fallback(summary, x), description).reshape(len(x), -1).numpy())
    table = np.concatenate(chunks)
    indices = np.flatnonzero(np.isfinite(table[-1]))
    for columns in split_indices(len(indices), 2 * datasets.count):
        values = table[:, indices[columns]]
        defined = np.isfinite(values)
        values = np.where(defined, values, np.nanmedian(np.where(defined, values, np.nan), axis=0))
        low, centre, high = np.quantile(values, [0.025, 0.5, 0.975], axis=0)
        standardised = (values - centre) / _compute_scale(low, centre, high)
        names = [f"{name} {index + 1}" for index in indices[columns]]
        yield Statistics(names, _stack_both_tails(standardised[..., None]), needs_noise=True)
