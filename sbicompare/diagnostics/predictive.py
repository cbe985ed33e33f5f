"""Predictive checks: whether data simulated from a posterior look like the observation."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from sbicompare.core.layout import Layout
from sbicompare.core.method import Summary
from sbicompare.diagnostics.predictive_statistics import CHUNK_ELEMENTS, Datasets, generate_statistics, split_indices

BAND_LEVELS = (0.025, 0.25, 0.5, 0.75, 0.975)
PREDICTIVE_DRAWS = 1000
_LEVEL = 0.05
_MAX_LISTED = 5
_TIE_TOLERANCE = 1e-5
"""Standardised statistics that differ by less are equal, so that rounding in a constant is no misfit."""


@dataclass(frozen=True)
class Predictive:
    """The result of a predictive check."""

    bands: np.ndarray = field(repr=False)
    """The quantiles `BAND_LEVELS` of every entry, [5, *shape]. A set's trials are sorted first."""
    p_values: dict[str, float]
    """For each statistic on its own. They are conservative, as the posterior is conditioned on the data."""
    adjusted_p_values: dict[str, float] | None = field(default=None, repr=False)
    """The same, adjusted for the number of statistics. Without them, `misfits` uses Bonferroni's correction."""

    @property
    def misfits(self) -> list[str]:
        """The statistics that are rejected at a family-wise error rate of 5%, the most extreme first."""
        adjusted = self.adjusted_p_values
        if adjusted is None:
            adjusted = {name: p_value * len(self.p_values) for name, p_value in self.p_values.items()}
        return sorted((name for name in adjusted if adjusted[name] < _LEVEL), key=adjusted.__getitem__)

    def describe_misfits(self) -> str:
        """The first few of `misfits`, and the number of the others."""
        names = self.misfits
        remainder = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
        return ", ".join(names[:_MAX_LISTED]) + remainder


def _compute_tail_scores(values: np.ndarray) -> np.ndarray:
    """[datasets, names] from [datasets, names, columns]: the largest -log(upper tail probability) over columns.

    Ranks cannot give a probability below 1 / datasets. A column's highest value therefore also scores its distance
    from the second highest, relative to the spread of the top 2%, which orders the maxima of different columns.
    """
    count = len(values)
    columns = np.ascontiguousarray(values.reshape(count, -1).T)
    ordered = np.sort(columns)
    below = torch.searchsorted(torch.from_numpy(ordered), torch.from_numpy(columns - _TIE_TOLERANCE)).numpy()
    second = ordered[:, [-2]]
    spread = second - ordered[:, [max(0, count - 3 - count // 50)]]
    excess = (columns - second - _TIE_TOLERANCE).clip(min=0) / np.where(spread > _TIE_TOLERANCE, spread, 1.0)
    scores = np.log(count / (count - below)) + np.log1p(excess)
    return scores.T.reshape(values.shape).max(2)


def _is_noise_free(datasets: Datasets) -> bool:
    """Whether the observation's RMS residual is below that of 95% of the datasets, and below half their median."""
    deviation = datasets.compute_total_deviation()
    low, median = np.quantile(deviation, [0.05, 0.5])
    return bool(deviation[-1] < min(low, median / 4))


def _compute_bands(layout: Layout, x: Tensor) -> np.ndarray:
    if layout.structure == "set":  # sorting makes a copy, so a large set uses fewer simulations
        x = x[: max(100, 5 * CHUNK_ELEMENTS // layout.observed.numel())]
        x = torch.from_numpy(np.sort(x.where(layout.observed, torch.nan).numpy(), axis=1))
    entries = x.flatten(1).numpy()
    with np.errstate(invalid="ignore"):  # a simulation may be infinite at a missing entry
        chunks = [np.quantile(entries[:, part], BAND_LEVELS, axis=0) for part in split_indices(x[0].numel(), len(x))]
    return np.concatenate(chunks, 1).reshape(len(BAND_LEVELS), *layout.shape)


def compute_predictive_check(
    layout: Layout, x: Tensor, observation: Tensor, summaries: Mapping[str, Summary]
) -> Predictive:
    """Test whether the observation could be one of the simulations.

    With s_k(d) the tail score of statistic k in dataset d, the adjusted p-value of k is the fraction of all n + 1
    datasets with max_j s_j(d) >= s_k(observation). This is Westfall and Young's single-step procedure
    (Resampling-Based Multiple Testing, 1993), and it can reach 1 / (n + 1) for any number of statistics.

    Args:
        layout: The structure of a dataset, and its missing entries.
        x: Successful simulations from the posterior or the prior, [n, *layout.shape].
        observation: The data, [*layout.shape].
        summaries: Further statistics by name, each a function from [n, *layout.shape] to [n, columns].
    """
    datasets = Datasets(layout, x, observation)
    noise_free = _is_noise_free(datasets)
    maxima = np.zeros(datasets.count)
    scores: dict[str, np.ndarray] = {}
    for statistics in generate_statistics(datasets, summaries):
        tail_scores = _compute_tail_scores(statistics.values)
        if noise_free and statistics.needs_noise:
            tail_scores[-1] = 0
        maxima = np.maximum(maxima, tail_scores.max(1))
        for name, column in zip(statistics.names, tail_scores.T.astype(np.float32)):
            scores[name] = np.maximum(scores.get(name, 0), column)
    maxima = maxima.astype(np.float32)
    return Predictive(
        _compute_bands(layout, x),
        {name: float((column >= column[-1]).mean()) for name, column in scores.items()},
        {name: float((maxima >= column[-1]).mean()) for name, column in scores.items()},
    )
