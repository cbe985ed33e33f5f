"""Feature selection for long vectors, whose noise entries would let a network overfit."""

import math

import torch
from scipy import stats
from torch import Tensor

from sbicompare.core.numerics.arrays import standardise_columns

_MIN_ROWS, _MAX_ROWS = 500, 5000
_MIN_ENTRIES, _MAX_ENTRIES = 12, 1000
_MAX_PRODUCTS = 2000
_FALSE_POSITIVE_RATE = 1e-3
_PERMUTATION_COUNT = 10
_BASIS_SIZE = 4


def _expand_in_cosine_basis(values: Tensor) -> Tensor:
    """Return the standardised cos(k pi rank / n) of values [n, columns], for k = 1 to 4: [n, columns, 4]."""
    ranks = torch.from_numpy(stats.rankdata(values.numpy(), axis=0)).float() / len(values)
    return standardise_columns((math.pi * ranks[:, :, None] * torch.arange(1, _BASIS_SIZE + 1)).cos())


def select_relevant_entries(z: Tensor, entries: Tensor) -> Tensor:
    """Select the entries that depend on the parameters, or on entries already selected.

    Dependence is tested by correlations between cosines of ranks, with a Bonferroni correction. A covariate is
    selected through its dependence on the responses. If the remaining entries are jointly informative, or the input
    is outside the size limits, all are selected. Omitting an entry can widen a posterior, but cannot make it
    overconfident.

    Args:
        z: Unbounded parameters, [n, dimension].
        entries: The simulated vectors, [n, entries].

    Returns:
        A Boolean mask, [entries].
    """
    all_entries = torch.ones(entries.shape[1], dtype=torch.bool)
    if len(z) < _MIN_ROWS or not _MIN_ENTRIES <= len(all_entries) <= _MAX_ENTRIES:
        return all_entries
    parameters, columns = _expand_in_cosine_basis(z[:_MAX_ROWS]), _expand_in_cosine_basis(entries[:_MAX_ROWS])
    selected = ~all_entries
    while not selected.all():
        relevant = torch.cat([parameters, columns[:, selected]], 1)
        if relevant.shape[1] * z.shape[1] > _MAX_PRODUCTS:
            break
        products = standardise_columns(relevant[:, :, None, 0] * parameters[:, None, :, 0])
        predictors = torch.cat([relevant.flatten(1), products.flatten(1)], 1) / math.sqrt(len(relevant))
        remaining = columns[:, ~selected]
        scores = (predictors.T @ remaining.flatten(1)).unflatten(1, (-1, _BASIS_SIZE))
        dependent = scores.abs().amax((0, 2)) > stats.norm.isf(_FALSE_POSITIVE_RATE / scores.numel())
        if not dependent.any():
            return selected if selected.any() and not _is_jointly_dependent(predictors, remaining) else all_entries
        selected[~selected] = dependent
    return all_entries


def _is_jointly_dependent(predictors: Tensor, remaining: Tensor) -> bool:
    """Test the largest sum of squared correlations over the entries, against cyclic shifts of the rows."""

    def compute_statistic(rows: Tensor) -> Tensor:
        return torch.einsum("nw,ncd->wcd", rows, remaining[:, :, :2]).square().sum(1).max()

    null = torch.stack([compute_statistic(predictors.roll(shift + 1, 0)) for shift in range(_PERMUTATION_COUNT)])
    return bool(compute_statistic(predictors) > null.mean() + 5 * null.std())
