"""The classifier two-sample test (Lopez-Paz and Oquab, ICLR 2017), safe for chains and weighted particles.

Copies of a row are merged into one weighted row, and folds are made of contiguous blocks of each sample, so that
neither repeats nor autocorrelation let the classifier recognise its training data.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from scipy import stats
from torch import Tensor

from sbicompare.core.errors import InputError
from sbicompare.core.numerics.arrays import as_tensor, compute_principal_axes, standardise_columns
from sbicompare.core.numerics.chains import compute_bulk_ess
from sbicompare.core.numerics.weights import (
    compute_kish_ess,
    find_first_duplicates,
    merge_duplicates,
    resample_systematic,
)
from sbicompare.core.posterior import Posterior
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.diagnostics.classifier import Classifiers, compute_log_loss, train_classifiers
from sbicompare.learning.features import compress_outliers
from sbicompare.learning.training import validate_device

MIN_EFFECTIVE_DRAWS = 1000
"""Minimum ESS per sample; below it, accuracy is biased towards 0.5."""
_FOLDS = 5
_BLOCKS = 40
_MAX_ROWS = 10_000
_BATCH_SIZE = 128
_FREQUENCIES = 6


@dataclass(frozen=True)
class C2ST:
    """The result of a classifier two-sample test."""

    accuracy: float
    """0.5 if the samples cannot be told apart, and 1 if they never overlap."""
    interval: tuple[float, float]
    """95%, for the accuracy."""
    p_value: float
    ess: tuple[float, float]
    """The effective sizes of the reference and of the other sample, as they were used."""
    self_accuracy: float | None = None
    """One half of the reference against the other: the score of a perfect method."""

    @property
    def enough_draws(self) -> bool:
        """Whether both effective sizes reach `MIN_EFFECTIVE_DRAWS`."""
        return min(self.ess) >= MIN_EFFECTIVE_DRAWS


@dataclass(frozen=True)
class Sample:
    """Distinct rows [n, parameters] in their original order, with weights [n]."""

    rows: Tensor
    weights: Tensor
    ess: float


def get_weighted_rows(sample: Any, description: str) -> tuple[Tensor, Tensor]:
    """The rows [n, parameters] and weights of a posterior, or of an array in chain order."""
    if isinstance(sample, Posterior):
        return sample.draws.double(), sample.weights
    rows = as_tensor(sample, description, torch.float64)
    rows = rows.reshape(-1, 1) if rows.ndim < 2 else rows.flatten(0, -2)
    if not rows.numel() or not rows.isfinite().all():
        raise InputError(f"{description} must be finite numbers, with a row for each draw.")
    return rows, torch.full((len(rows),), 1 / len(rows), dtype=torch.float64)


def _prepare_sample(rows: Tensor, weights: Tensor, description: str) -> Sample:
    steps = rows.diff(dim=0)
    if (((steps >= 0).all(0) | (steps <= 0).all(0)) & (steps != 0).any(0)).any():
        order = torch.randperm(len(rows))  # blocks of sorted rows would give each fold its own range of values
        rows, weights = rows[order], weights[order]
    distinct, merged = merge_duplicates(rows, weights)
    if len(distinct) < _BLOCKS:
        raise InputError(f"{description} has {len(distinct)} distinct draws, and a C2ST needs at least {_BLOCKS}.")
    in_order = rows[resample_systematic(weights, len(rows))].T[:, None]
    autocorrelation_ess = compute_bulk_ess(in_order)[rows.std(0) > 0].min()
    if len(distinct) > _MAX_ROWS:
        counts = resample_systematic(merged, _MAX_ROWS).bincount(minlength=len(merged))
        distinct, merged = distinct[counts > 0], counts[counts > 0].double()
    return Sample(distinct, merged / merged.sum(), float(min(compute_kish_ess(merged), autocorrelation_ess)))


def c2st(reference: Any, draws: Any, seed: int | None = 0, *, against_itself: bool = True, device: str = "cpu") -> C2ST:
    """The cross-validated accuracy of a classifier between two samples (Lopez-Paz and Oquab, ICLR 2017).

    The best possible accuracy is (1 + total variation distance) / 2.

    Args:
        reference: A posterior, a DataFrame, or an array [n, parameters] in chain order.
        draws: The same, for the sample under test. Named parameters are matched by name.
        seed: For the classifier's training.
        against_itself: Whether to also score one half of the reference against the other.
        device: The torch device that trains the classifier.
    """
    first, second = get_weighted_rows(reference, "The reference"), get_weighted_rows(draws, "The draws")
    names, others = (
        list(getattr(each, "columns", each.names if isinstance(each, Posterior) else ())) for each in (reference, draws)
    )
    if names and others:
        if set(names) != set(others):
            raise InputError(f"The samples' parameters differ: {names} and {others}.")
        second = second[0][:, [others.index(name) for name in names]], second[1]
    if first[0].shape[1] != second[0].shape[1]:
        raise InputError(f"The samples have {first[0].shape[1]} and {second[0].shape[1]} parameters.")
    with use_seed(seed, "c2st"):
        sides = _prepare_sample(*first, "The reference"), _prepare_sample(*second, "The sample")
        accuracy, error = _compute_accuracy(*sides, device)
        halves = [
            Sample(rows, weights, sides[0].ess / 2)
            for rows, weights in zip(sides[0].rows.chunk(2), sides[0].weights.chunk(2))
        ]
        baseline = (
            _compute_accuracy(halves[0], halves[1], device)[0]
            if against_itself and len(halves[1].rows) >= _BLOCKS
            else None
        )
    # Folds train on one another, which can double the variance of their mean.
    null_error = math.sqrt(2 * sum(1 / (16 * side.ess) for side in sides))
    interval = max(0.0, accuracy - 1.96 * error), min(1.0, accuracy + 1.96 * error)
    p_value = float(stats.norm.sf(accuracy, 0.5, null_error))
    return C2ST(accuracy, interval, p_value, (sides[0].ess, sides[1].ess), baseline)


def _compute_inputs(first: Tensor, second: Tensor) -> Tensor:
    """Both samples, whitened by the reference, so that strong correlations do not slow the training.

    Cosine features of each parameter's rank follow. They expose an error in one marginal among many.
    """
    rows = standardise_columns(torch.cat([first, second]))
    reference = rows[: len(first)]
    variances, axes = compute_principal_axes(reference)
    whitening = axes * (variances + 1e-8).rsqrt() @ axes.T
    columns = rows.T.contiguous()
    ranks = torch.searchsorted(columns.sort().values, columns).T / len(rows)
    cosines = (math.pi * ranks[:, :, None] * torch.arange(1, _FREQUENCIES + 1)).cos().flatten(1) / 2
    return torch.cat([compress_outliers((rows - reference.mean(0)) @ whitening).float(), cosines], 1)


def _compute_accuracy(first: Sample, second: Sample, device: str) -> tuple[float, float]:
    """The cross-validated accuracy, with the two sides weighted equally, and its standard error."""
    target, sides = validate_device(device), (first, second)
    labels = torch.cat([torch.full((len(side.rows),), float(label)) for label, side in enumerate(sides)])
    block = torch.cat([torch.arange(len(side.rows)) * _BLOCKS // len(side.rows) for side in sides])
    block = block[find_first_duplicates(torch.cat([first.rows, second.rows]))]
    fold = block % _FOLDS
    test_mask = fold == torch.arange(_FOLDS)[:, None]
    validation_mask = ~test_mask & (block % 8 == torch.arange(1, _FOLDS + 1)[:, None])
    by_side = torch.cat([side.weights / side.weights.sum() for side in sides]) * torch.stack([1 - labels, labels])
    rows = _compute_inputs(first.rows, second.rows).to(target)

    def balance_weights(mask: Tensor) -> Tensor:
        weights = mask[:, None] * (by_side + 1e-30 * (by_side > 0))
        return (weights / weights.sum(2, keepdim=True).clamp(min=1e-300)).sum(1) / 2

    training = balance_weights(~test_mask & ~validation_mask)
    epoch = resample_systematic(training, max(len(rows), 4 * _BATCH_SIZE)).to(target)
    targets = labels.to(target)
    validation_weights, validation_rows = (
        balance_weights(validation_mask).float().to(target).topk(int(validation_mask.sum(1).max()))
    )

    def sample_batch() -> tuple[Tensor, Tensor]:
        indices = epoch[:, torch.randint(epoch.shape[1], (2 * _BATCH_SIZE,))]
        return rows[indices], targets[indices]

    def compute_validation_loss(model: Classifiers) -> Tensor:
        return (compute_log_loss(model(rows[validation_rows]), targets[validation_rows]) * validation_weights).sum(1)

    model = Classifiers(_FOLDS, first.rows.shape[1], 48, linear=_FREQUENCIES * first.rows.shape[1]).to(target)
    model = train_classifiers(
        model, sample_batch, compute_validation_loss, steps_per_check=25, max_checks=150, early_stopping_checks=4
    )
    logits = torch.cat([model(part.expand(_FOLDS, -1, -1)) for part in rows.split(2000)], 1).cpu()
    correct = (logits.gather(0, fold[None])[0].sign() * (2 * labels - 1) + 1).double() / 2
    # Within each fold the sides count equally, so a constant classifier scores 0.5.
    accuracy = float((balance_weights(test_mask) @ correct).mean())
    variance = sum(
        (rate * (1 - rate) + 1 / side.ess) / (4 * side.ess) for rate, side in zip((by_side @ correct).tolist(), sides)
    )
    return accuracy, math.sqrt(1.5 * variance)
