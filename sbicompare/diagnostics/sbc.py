"""Simulation-based calibration (Talts et al., 2018), with coverage, TARP and contraction from the same runs."""

import functools
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import special
from torch import Tensor

from sbicompare.core.simulator import Simulations
from sbicompare.diagnostics.regressor import TestQuantityRegressor
from sbicompare.diagnostics.uniformity import get_uniformity_test

DRAWS = 99
"""The draws from each dataset's posterior. With the true value they make 100 ranks, a multiple of the ECDF's grid."""
FIT = "fit to data"
MAX_FAILED_FRACTION = 0.05
_PRIOR_DRAWS = 20_000


@dataclass(frozen=True)
class SBC:
    """The ranks of the true values among posterior draws, scaled to [0, 1]: uniform if the method is calibrated."""

    names: tuple[str, ...]
    """The test quantities: the parameters, then those that depend on the data too."""
    ranks: np.ndarray = field(repr=False)
    """[datasets that gave a posterior, quantities]"""
    contraction: dict[str, float]
    """For each parameter, the median over datasets of 1 - var(posterior) / var(prior), in the prior's normal scores."""
    tarp: np.ndarray = field(repr=False)
    """The posterior mass nearer than the truth to a random point (Lemos et al., ICML 2023)."""
    failures: dict[str, int]
    """The number of datasets that gave no posterior, by reason."""
    level: float = 0.05

    @property
    def failed(self) -> int:
        """The number of datasets that gave no posterior."""
        return sum(self.failures.values())

    @property
    def datasets(self) -> int:
        """The number of datasets, failed ones included."""
        return len(self.ranks) + self.failed

    @functools.cached_property
    def p_values(self) -> dict[str, float]:
        """For each quantity, multiplied by the number of quantities."""
        if not len(self.ranks):
            return dict.fromkeys(self.names, float("nan"))
        raw = get_uniformity_test(len(self.ranks)).p_values(self.ranks)
        return dict(zip(self.names, np.minimum(raw * len(self.names), 1).tolist()))

    @property
    def p_value(self) -> float:
        """The lowest of `p_values`."""
        return min(self.p_values.values())

    @property
    def passed(self) -> bool:
        """Whether `p_value` exceeds `level`, and at most 5% of the datasets failed."""
        return self.p_value > self.level and self.failed <= MAX_FAILED_FRACTION * self.datasets

    @property
    def mean_contraction(self) -> float:
        """The mean of `contraction` over parameters."""
        return statistics.fmean(self.contraction.values())

    @property
    def largest_deviation(self) -> float:
        """The size of the miscalibration: max |ECDF(u) - u| over quantities and the grid. NaN without ranks."""
        if not len(self.ranks):
            return float("nan")
        grid, curves, _, _ = self.band()
        return float(np.abs(curves - grid).max())

    @functools.cached_property
    def excess_deviation(self) -> float:
        """How far an ECDF leaves the band: a lower confidence limit of the size of a failure, and 0 for a pass.

        It is at least the fraction of failed datasets.
        """
        if self.passed:
            return 0.0
        if not len(self.ranks):
            return 1.0
        _, curves, lower, upper = self.band()
        return max(float(np.maximum(lower - curves, curves - upper).max()), self.failed / self.datasets)

    def describe_failure(self) -> str:
        """`verdict`, with the p-value, the size of the deviation and the least accurate coverage."""
        if not self.p_value <= self.level:
            return self.verdict
        name, coverage = max(self.coverage(0.9).items(), key=lambda item: abs(item[1] - 0.9))
        return (
            f"{self.verdict}. Over {self.datasets:,} datasets its ranks are up to {self.largest_deviation:.0%} from "
            f"uniform (p = {self.p_value:.1g}), and its 90% intervals of {name} hold {coverage:.0%} of the true values"
        )

    def coverage(self, mass: float = 0.9) -> dict[str, float]:
        """For each parameter, the fraction of datasets whose central interval of this mass holds the truth."""
        inside = np.abs(self.ranks - 0.5) <= mass / 2
        return dict(zip(self.contraction, (inside.sum(0) / max(len(inside), 1)).tolist()))

    def band(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The grid, each quantity's ECDF on it, and the lower and upper limits for all of them together."""
        test = get_uniformity_test(len(self.ranks))
        return test.grid, test.ecdf(self.ranks), *test.band(self.level / len(self.names))

    @property
    def verdict(self) -> str:
        """Either "calibrated", or each kind of fault with the quantities that show it."""
        faults: dict[str, list[str]] = {}
        for column, (name, p_value) in enumerate(self.p_values.items()):
            if p_value <= self.level:
                faults.setdefault(self._classify_fault(column), []).append(name)
        parts = ["calibrated"] if self.passed else []
        parts += [f"{fault} ({', '.join(names)})" for fault, names in faults.items()]
        if self.failed:
            parts.append(f"{self.failed} of {self.datasets} datasets failed")
        return "; ".join(parts)

    def _classify_fault(self, column: int) -> str:
        scores = special.ndtri(self.ranks[:, column].clip(0.005, 0.995))
        shift, log_scale = scores.mean(), np.log(scores.std() + 1e-9) * np.sqrt(2)
        if column >= len(self.contraction):  # a distance: low ranks mean that draws lie further out than truths
            return "too wide or ignoring the data" if shift < 0 else "too narrow or biased"
        if abs(shift) > abs(log_scale) or abs(shift) > 1:
            return "biased low" if shift > 0 else "biased high"
        return "too narrow" if log_scale > 0 else "too wide"


def _compute_ranks(values: Tensor) -> Tensor:
    """The rank of values[:, 0] among values[:, 1:], scaled to [0, 1], with ties broken at random."""
    truth, draws = values[:, :1], values[:, 1:]
    below, ties = (draws < truth).sum(1), (draws == truth).sum(1)
    return (below + torch.rand(below.shape, dtype=torch.float64) * (ties + 1)) / values.shape[1]


def _compute_contraction(draws: Tensor, prior_draws: Tensor) -> Tensor:
    """[parameters], from posterior draws [datasets, draws, parameters] and `prior_draws` [n, parameters].

    A heavy-tailed prior has no variance, so each parameter is first mapped to a normal through the prior's ECDF.
    """
    contraction = []
    for posterior, prior in zip(draws.movedim(2, 0).numpy(), prior_draws.T.numpy()):
        values, indices, counts = np.unique(prior, return_inverse=True, return_counts=True)
        scores = special.ndtri((counts.cumsum() - counts / 2) / len(prior))
        variance = np.median(np.interp(posterior, values, scores).var(1, ddof=1))
        contraction.append(1 - variance / scores[indices].var() if len(values) > 1 else 0.0)
    return torch.tensor(contraction, dtype=torch.float64)


def compute_sbc(
    datasets: Simulations, outcomes: Sequence[Tensor | str], regressor: TestQuantityRegressor, level: float = 0.05
) -> SBC:
    """Rank the true parameters, and test quantities that depend on the data, among each posterior's draws.

    Talts et al., "Validating Bayesian inference algorithms with simulation-based calibration", 2018.

    Args:
        datasets: Prior simulations: the true parameters [n, parameters] and their data.
        outcomes: For each dataset, its posterior draws [DRAWS, parameters] or the reason that it has none.
        regressor: Trained on other simulations. Distances from its predictions are the further test quantities.
        level: The false alarm rate, over all quantities.
    """
    prior = regressor.prior
    distances = [f"{name} vs data" for name in prior.names] if 1 < len(prior.names) == prior.dimension else []
    names = (*prior.names, *distances, "products vs data", FIT)
    failures = dict(Counter(outcome for outcome in outcomes if isinstance(outcome, str)))
    succeeded = torch.tensor([isinstance(outcome, Tensor) for outcome in outcomes])
    if not succeeded.any():
        undefined = dict.fromkeys(prior.names, float("nan"))
        return SBC(names, np.empty((0, len(names))), undefined, np.empty(0), failures, level)
    draws = torch.stack([outcome for outcome in outcomes if isinstance(outcome, Tensor)])
    theta, x = torch.cat([datasets.theta[succeeded, None], draws], 1), datasets.x[succeeded]
    mean, sd = regressor.regression.predict_moments(x)
    offsets = prior.to_unbounded(theta) - mean[:, None]
    quantities = [theta, offsets.abs()[..., : len(distances)]]
    quantities += [
        regressor.compute_product_error(theta, x)[..., None],
        regressor.compute_residuals(theta, x).norm(dim=2, keepdim=True),
    ]
    # TARP's points depend on the data, or it too would pass the prior.
    tarp = _compute_ranks((offsets / sd[:, None] - torch.randn_like(mean)[:, None]).norm(dim=2))
    contraction = _compute_contraction(draws, prior.sample(_PRIOR_DRAWS))
    ranks = _compute_ranks(torch.cat(quantities, 2))
    return SBC(names, ranks.numpy(), dict(zip(prior.names, contraction.tolist())), tarp.numpy(), failures, level)
