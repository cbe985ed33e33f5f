"""From accepted simulations to a posterior: regression adjustment and smoothing."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError
from sbicompare.core.method import DRAWS_PER_ESS
from sbicompare.core.numerics.arrays import standardise_columns
from sbicompare.core.numerics.weights import compute_kish_ess
from sbicompare.core.posterior import Posterior
from sbicompare.core.priors.prior import Prior
from sbicompare.methods.abc.distance import find_tolerance
from sbicompare.methods.abc.options import ABCOptions
from sbicompare.methods.samplers.mixture import Mixture, fit_mixture

type WeightFunction = Callable[[Tensor], Tensor]
"""Maps z [n, dimension] to importance weights [n]."""

_MIN_REFINED_COUNT = 30
_FOLD_COUNT = 4


@dataclass(frozen=True)
class Population:
    """Simulations that have been compared with the observation.

    Attributes:
        z: Unbounded parameters, [n, dimension].
        offsets: Their summaries minus the observation's, [n, summaries].
        distances, weights: [n].
    """

    z: Tensor
    offsets: Tensor
    distances: Tensor
    weights: Tensor

    def __len__(self) -> int:
        return len(self.z)

    def __getitem__(self, rows: Tensor) -> Population:
        return Population(self.z[rows], self.offsets[rows], self.distances[rows], self.weights[rows])

    def select_within(self, tolerance: float) -> Population:
        """Return the rows whose distance is finite and at most `tolerance`."""
        return self[((self.distances <= tolerance) & self.distances.isfinite()).nonzero()[:, 0]]

    @property
    def ess(self) -> float:
        """Kish's effective sample size."""
        return float(compute_kish_ess(self.weights))


def _fit_ridge(inputs: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the intercepts and slopes of a weighted ridge regression, with James-Stein shrinkage for each target."""
    ess = compute_kish_ess(weights)
    input_mean, target_mean = weights @ inputs, weights @ targets
    inputs, targets = inputs - input_mean, targets - target_mean
    gram = inputs.T @ (weights[:, None] * inputs)
    penalty = (1e-6 + (inputs.shape[1] / ess) ** 2) * gram.diagonal() + 1e-30
    slopes = torch.linalg.solve(gram + penalty.diag(), inputs.T @ (weights[:, None] * targets))
    explained = weights @ (inputs @ slopes).square()
    noise = weights @ (targets - inputs @ slopes).square() * inputs.shape[1] / ess
    slopes = slopes * (1 - noise / explained.clamp(min=1e-300)).clamp(min=0)
    return target_mean - input_mean @ slopes, slopes


def adjust_by_regression(accepted: Population, validation_error_ratio: float = 1.0) -> Tensor:
    """Return m(s_o) + (z - m(s)) sigma(s_o) / sigma(s), [n, dimension], with m and sigma linear in the summaries s.

    Beaumont et al., Genetics 162, 2002; Blum and Francois, Statistics and Computing 20, 2010. The residuals are
    inflated by `validation_error_ratio`, and for the degrees of freedom that the regression uses.
    """
    weights = accepted.weights / accepted.weights.sum()
    # s_o is clamped to the range of the accepted summaries, so that the regression is not extrapolated.
    offsets = accepted.offsets - torch.zeros(()).clamp(accepted.offsets.amin(0), accepted.offsets.amax(0))
    intercepts, slopes = _fit_ridge(offsets, accepted.z, weights)
    residuals = accepted.z - intercepts - offsets @ slopes
    magnitudes = residuals.abs() / (weights @ residuals.abs()).clamp(min=1e-300)
    scale_intercepts, scale_slopes = _fit_ridge(offsets, magnitudes, weights)
    scale = scale_intercepts.clamp(min=0.4) / (scale_intercepts + offsets @ scale_slopes).clamp(min=0.4)
    mean_leverage = (offsets.shape[1] + 1) / accepted.ess
    return intercepts + residuals * scale * validation_error_ratio * (1 + min(mean_leverage, 1.0)) ** 0.5


def find_adaptive_tolerance(population: Population, min_count: int) -> float:
    """Return a tolerance that accepts `min_count` rows, doubling that count while adjustment removes the bias.

    Doubling stops at half the population, or when the adjusted draws inside and outside the previous tolerance
    differ significantly in their moments.
    """
    distances, count = population.distances, min_count
    tolerance = find_tolerance(distances, count)
    while (count := 2 * count) <= distances.isfinite().sum() / 2:
        next_tolerance = find_tolerance(distances, count)
        accepted = population.select_within(next_tolerance)
        inner = accepted.distances <= tolerance
        if not inner.all():
            z = standardise_columns(adjust_by_regression(accepted))
            moments = torch.cat([z, z.abs(), z * z.roll(1, 1), z.square() * z.roll(1, 1)], 1)
            inner_weights, outer_weights = (
                accepted.weights * mask / accepted.weights[mask].sum() for mask in (inner, ~inner)
            )
            contrast = inner_weights - outer_weights
            scores = contrast @ moments / (contrast[:, None] * (moments - moments.mean(0))).norm(dim=0)
            if not (scores.square().mean() < 1.3 and scores.abs().max() < 3):
                break
        tolerance = next_tolerance
    return tolerance


def fit_smoothing_mixture(z: Tensor, weights: Tensor) -> Mixture:
    """Fit a normal mixture to z [n, dimension] and weights [n], choosing its size by 4-fold cross-validation."""
    folds = torch.randperm(len(z)) % _FOLD_COUNT == torch.arange(_FOLD_COUNT)[:, None]
    copies, best_count, best_score = z.expand(_FOLD_COUNT, -1, -1), 1, -torch.inf
    for component_count in (1, 2, 3, 5, 8, 12):
        if component_count > 2 * best_count + 1 or component_count * (z.shape[1] + 2) * 3 > compute_kish_ess(weights):
            break
        mixtures = fit_mixture(copies, weights * ~folds, component_count, iteration_count=15)
        score = float((mixtures.log_prob(copies) * weights * folds).sum())
        if score > best_score:
            best_count, best_score = component_count, score
    restarts = fit_mixture(copies, weights.expand(_FOLD_COUNT, -1), best_count, iteration_count=30)
    return restarts[(restarts.log_prob(copies) @ weights).argmax()[None]]


def refine_population(
    accepted: Population, adjust: bool, validation_error_ratio: float, compute_weights: WeightFunction | None
) -> Population:
    """Return `accepted` with normalised weights and, if `adjust` is True, after `adjust_by_regression`.

    Adjusted draws follow the posterior under their proposal, so `compute_weights` is applied after the adjustment.
    """
    z = adjust_by_regression(accepted, validation_error_ratio) if adjust else accepted.z
    weights = compute_weights(z) if compute_weights else accepted.weights
    if adjust:
        # Adjustment can move a draw to where the proposal's density is negligible (Ionides, JCGS 17, 2008).
        weights = weights.clamp(max=weights.mean() * len(weights) ** 0.4)
    return replace(accepted, z=z, weights=weights / weights.sum())


def make_abc_posterior(
    prior: Prior,
    accepted: Population,
    options: ABCOptions,
    validation_error_ratio: float,
    ess: int,
    compute_weights: WeightFunction | None = None,
) -> Posterior:
    """Return the posterior, whose ESS is that of the accepted simulations however many draws smoothing gives.

    Args:
        prior: Maps z to natural units.
        accepted: The simulations within the tolerance. Fewer than 30 are neither adjusted nor smoothed.
        options: Whether to adjust and to smooth.
        validation_error_ratio: As for `adjust_by_regression`.
        ess: Determines the number of smoothed draws.
        compute_weights: The prior's density over the proposal's, if those differ.
    """
    if not len(accepted):
        raise InferenceError(
            f"No simulation came within epsilon={options.epsilon} of the observation. Raise epsilon or the budget."
        )
    can_refine = len(accepted) >= _MIN_REFINED_COUNT
    refined = refine_population(accepted, can_refine and options.should_adjust, validation_error_ratio, compute_weights)
    if not (can_refine and options.should_smooth):
        return Posterior(prior.names, prior.from_unbounded(refined.z), refined.weights)
    # Weighting after smoothing keeps a few large weights from dominating the fit.
    mixture = fit_smoothing_mixture(refined.z, accepted.weights)
    z = mixture.sample(DRAWS_PER_ESS * ess * (2 if compute_weights else 1))[0]
    weights = compute_weights(z) if compute_weights else None
    return Posterior(prior.names, prior.from_unbounded(z), weights, ess=refined.ess)
