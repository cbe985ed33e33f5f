"""The local classifier two-sample test (Linhart, Gramfort and Rodrigues, NeurIPS 2023).

A classifier learns to tell true (theta, x) pairs from the method's. At the observation, its distance from 1/2
shows where the posterior is wrong. The same training with labels swapped at random gives the null.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from sbicompare.core.numerics.arrays import standardise_columns
from sbicompare.core.simulator import Simulations
from sbicompare.diagnostics.classifier import Classifiers, compute_log_loss, train_classifiers
from sbicompare.diagnostics.regressor import TestQuantityRegressor
from sbicompare.learning.features import compress_outliers
from sbicompare.learning.training import validate_device

_NULLS = 99
_PAIRS_PER_BATCH = 48
_DRAWS = 1000


@dataclass(frozen=True)
class LC2ST:
    """The result of a local classifier two-sample test."""

    statistic: float
    """The mean of (probability - 1/2)^2 over posterior draws at the observation."""
    p_value: float
    probabilities: np.ndarray = field(repr=False)
    """[1 + nulls, draws]: each classifier's probability that a draw is the method's. Row 0 has true labels."""
    failed: int = 0
    """Calibration datasets that gave no posterior."""

    @property
    def passed(self) -> bool:
        """Whether `p_value` exceeds 0.05."""
        return self.p_value > 0.05


def compute_lc2st(
    datasets: Simulations,
    draws: Tensor,
    observation: Tensor,
    at_observation: Tensor,
    regressor: TestQuantityRegressor,
    device: str = "cpu",
) -> LC2ST:
    """Test a posterior at one observation, without a reference (Linhart et al., NeurIPS 2023).

    Args:
        datasets: Prior simulations: the true parameters [n, parameters] and their data.
        draws: One posterior draw for each dataset, [n, parameters].
        observation: The data, in the shape of one dataset.
        at_observation: Posterior draws for `observation`, [m, parameters].
        regressor: Trained on other simulations. It provides the classifier's inputs.
        device: The torch device that trains the classifiers.
    """
    target, summaries = validate_device(device), regressor.regression(datasets.x)

    def compute_inputs(theta: Tensor, x: Tensor) -> Tensor:
        location = standardise_columns(regressor.regression(x), summaries)[:, None].expand(-1, theta.shape[1], -1)
        # The location is scaled down, so that what holds for all datasets is learned before what is local.
        return compress_outliers(torch.cat([regressor.compute_residuals(theta, x).float(), location / 2], 2)).to(target)

    pairs = compute_inputs(torch.stack([datasets.theta, draws], 1), datasets.x)
    swapped = torch.randint(2, (1 + _NULLS, len(pairs), 1))
    swapped[0] = 0
    labels = (swapped ^ torch.arange(2)).float().to(target)
    validation_count = len(pairs) // 6

    def select_pairs(rows: Tensor) -> tuple[Tensor, Tensor]:
        return pairs[rows].flatten(0, 1).expand(1 + _NULLS, -1, -1), labels[:, rows].flatten(1)

    def compute_validation_loss(model: Classifiers) -> Tensor:
        rows, targets = select_pairs(torch.arange(validation_count))
        return compute_log_loss(model(rows), targets).mean(1)

    model = train_classifiers(
        Classifiers(1 + _NULLS, pairs.shape[2], 24, depth=1).to(target),
        lambda: select_pairs(torch.randint(validation_count, len(pairs), (_PAIRS_PER_BATCH,))),
        compute_validation_loss,
        steps_per_check=25,
        max_checks=12,
        early_stopping_checks=12,  # equal training keeps the real classifier exchangeable with the nulls
    )
    rows = compute_inputs(at_observation[None, :_DRAWS], observation[None])
    probabilities = model(rows.expand(1 + _NULLS, -1, -1)).sigmoid().cpu()
    statistics = (probabilities - 0.5).square().mean(1)
    return LC2ST(float(statistics[0]), float((statistics >= statistics[0]).double().mean()), probabilities.numpy())
