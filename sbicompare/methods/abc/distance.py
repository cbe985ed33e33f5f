"""The distance between a simulation and the observation, and tolerances on it."""

import math

import torch
from torch import Tensor, nn

from sbicompare.core.errors import InferenceError, InputError, wrap_user_errors
from sbicompare.core.method import Distance, Problem
from sbicompare.core.numerics.arrays import as_tensor, compute_principal_axes
from sbicompare.core.numerics.precision import call_with_precision_fallback
from sbicompare.learning.features import Features
from sbicompare.learning.regression import Regression
from sbicompare.methods.abc.options import ABCOptions

_MAX_CALIBRATION_ROWS = 100_000
_MAD_TO_SD = 1.4826


class SummaryDistance(nn.Module):
    """d(x, x_o) = |(s(x) - s(x_o)) / scale|, for summaries s and their prior predictive scale, or the user's distance.

    A constant summary is ignored. A failed simulation, or a distance of NaN, is at distance infinity.
    """

    inverse_scale: Tensor
    whitening: Tensor
    """[summaries, summaries] for the Mahalanobis distance, and otherwise empty."""

    def __init__(self, problem: Problem, options: ABCOptions) -> None:
        super().__init__()
        self.layout, self.distance = problem.layout, options.resolve_distance(problem)
        self.device_name = options.device
        self.regression = Regression(problem) if options.should_learn(problem) else None
        # Trials are exchangeable, so a set is compared by its quantiles and moments.
        uses_features = self.regression is None and self.layout.structure == "set"
        self.features = Features(self.layout, problem.has_higher_moments) if uses_features else None
        width = self._compute_unscaled(torch.zeros(1, *self.layout.shape, dtype=torch.float64)).shape[1]
        self.register_buffer("inverse_scale", torch.ones(width, dtype=torch.float64))
        whitened_width = width if self.distance == "mahalanobis" else 0
        self.register_buffer("whitening", torch.eye(whitened_width, dtype=torch.float64))

    def _compute_unscaled(self, x: Tensor) -> Tensor:
        return (self.regression or self.features or self.layout.entries)(x).double()

    def calibrate(self, z: Tensor, x: Tensor, prior_row_count: int, step_count: float) -> None:
        """Fit the summaries and their scales to successful simulations.

        Args:
            z: Unbounded parameters, [n, dimension].
            x: Datasets, [n, *shape].
            prior_row_count: How many of the first rows are from the prior. Only they determine the scales.
            step_count: As for `Regression.fit`.
        """
        if self.regression:
            self.regression.fit(z, x, step_count, self.device_name)
        if self.features:
            self.features.calibrate(x[:prior_row_count])
        summaries = self._compute_unscaled(x[: min(prior_row_count, _MAX_CALIBRATION_ROWS)])
        # The median absolute deviation resists outliers, but is 0 for a summary that is mostly one value.
        scale = _MAD_TO_SD * (summaries - summaries.median(0).values).abs().median(0).values
        scale = scale.maximum(summaries.std(0) / 3) if self.regression else scale.where(scale > 0, summaries.std(0))
        self.inverse_scale = (1 / scale).where(summaries.amax(0) > summaries.amin(0), 0.0)
        if self.distance == "mahalanobis":
            variances, axes = compute_principal_axes(summaries * self.inverse_scale)
            self.whitening = axes * variances.rsqrt().where(variances > 1e-9 * variances.max(), 0.0)

    def compute_summaries(self, x: Tensor) -> Tensor:
        """Return the scaled summaries [n, summaries] of datasets [n, *shape], with NaN for failed simulations."""
        return (self._compute_unscaled(x) * self.inverse_scale).where(self.layout.is_valid(x)[:, None], math.nan)

    def compute_distances(self, offsets: Tensor, x: Tensor, observation: Tensor) -> Tensor:
        """Return the distances [n].

        Args:
            offsets: The summaries of `x` minus those of `observation`, [n, summaries].
            x, observation: [n, *shape] and [*shape]. Only the user's distance reads them.
        """
        if callable(self.distance):
            distances = self._call_user_distance(self.distance, x, observation)
        elif self.distance == "mahalanobis":
            distances = (offsets @ self.whitening).norm(dim=1)
        else:
            distances = offsets.norm(p=1 if self.distance == "l1" else 2, dim=1)
        return distances.nan_to_num(math.inf, math.inf)

    def _call_user_distance(self, distance: Distance, x: Tensor, observation: Tensor) -> Tensor:
        distances, valid = torch.full((len(x),), math.inf, dtype=torch.float64), self.layout.is_valid(x)
        if valid.any():
            with wrap_user_errors("The distance, which is given tensors,", InputError):
                values = call_with_precision_fallback(
                    distance, self.layout.fill_missing(x[valid]), self.layout.fill_missing(observation)
                )
            values = as_tensor(values, "The distance", torch.float64)
            if values.numel() != valid.sum():
                raise InputError(f"The distance of {valid.sum()} datasets has shape {list(values.shape)}.")
            distances[valid] = values.flatten()
        return distances

    def compare(self, x: Tensor, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Return the offsets [n, summaries] and the distances [n] of datasets [n, *shape] from the observation."""
        offsets = self.compute_summaries(x) - self.compute_summaries(observation[None])
        return offsets, self.compute_distances(offsets, x, observation)

    @property
    def validation_error_ratio(self) -> float:
        """The factor by which learned summaries understate the errors of their own training simulations."""
        return float(self.regression.validation_error_ratio.mean()) if self.regression else 1.0


def find_tolerance(distances: Tensor, count: int) -> float:
    """Return the smallest tolerance that accepts `count` of distances [n], or all finite ones if those are fewer."""
    finite = distances[distances.isfinite()]
    if not len(finite):
        raise InferenceError(f"The distance was NaN or infinite for all {len(distances):,} simulations.")
    return float(finite.kthvalue(min(count, len(finite))).values)


def choose_acceptance_count(simulation_count: int, dimension: int) -> int:
    """Return the default number to accept of n simulations: max(2.5, 0.9 dimension) sqrt(n), from 10 to n / 4.

    More parameters need more points, and gain less from a smaller tolerance.
    """
    return max(10, min(simulation_count // 4, round(max(2.5, 0.9 * dimension) * math.sqrt(simulation_count))))
