"""Importance weights, resampling and weighted quantiles."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbicompare.core.errors import InputError
from sbicompare.core.numerics.arrays import as_tensor


def compute_kish_ess(weights: Tensor) -> Tensor:
    """Kish's effective sample size [...], (sum w)^2 / sum w^2, of weights [..., n]."""
    return weights.sum(-1).square() / weights.square().sum(-1)


def compute_quantiles(values: Tensor, levels: Any, weights: Tensor | None = None) -> Tensor:
    """The inverse empirical CDF [*levels.shape, ...] of values [n, ...] with weights [n], at `levels` from 0 to 1."""
    levels = as_tensor(levels, "levels")
    if not ((levels >= 0) & (levels <= 1)).all():
        raise InputError(f"levels must be from 0 to 1, not {levels.tolist()}.")
    options: Any = {} if weights is None else {"weights": weights.numpy()}
    return torch.from_numpy(np.quantile(values.numpy(), levels.numpy(), 0, method="inverted_cdf", **options))


def resample_systematic(weights: Tensor, count: int) -> Tensor:
    """Sorted indices [..., count] for weights [..., n]. Index i appears floor(count w_i) or ceil(count w_i) times."""
    totals = weights.double().cumsum(-1)
    offset = torch.rand(*weights.shape[:-1], 1, dtype=torch.float64)
    points = (torch.arange(count) + offset) / count * totals[..., -1:]
    return torch.searchsorted(totals, points, right=True).clamp(max=weights.shape[-1] - 1)


def find_first_duplicates(rows: Tensor) -> Tensor:
    """For each row of [n, d], the index of the first row equal to it."""
    group = torch.zeros(len(rows), dtype=torch.long)
    for column in rows.T:  # much faster than unique(dim=0)
        codes = column.unique(return_inverse=True)[1]
        group = (group * len(rows) + codes).unique(return_inverse=True)[1]
    first = torch.full((len(rows),), len(rows)).scatter_reduce(0, group, torch.arange(len(rows)), "amin")
    return first[group]


def merge_duplicates(rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows that have weight, in order of first appearance, and their summed weights."""
    merged = torch.zeros_like(weights).index_add(0, find_first_duplicates(rows), weights)
    return rows[merged > 0], merged[merged > 0]
