"""The size of a particle filter, chosen from the variance of its log-likelihood estimates."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError
from sbicompare.core.model import Likelihood
from sbicompare.core.priors.prior import Prior
from sbicompare.methods.exact.target import make_exact_target

MIN_PARTICLES = 32
TARGET_VARIANCE = 0.8
"""Of the log estimate. An effective draw costs exp(variance) / variance, which is flat near its minimum at 1."""
_PROBE_PARTICLES, _PROBE_POINT_COUNT = 4096, 4
_MAX_PROBE_VARIANCE, _MAX_FINAL_VARIANCE = 3.0, 1.5
"""Limits on the variance, extrapolated to the maximum count: at the best points so far, and at the posterior."""
_DIFFERENCE_QUANTILE = 0.6
_NORMAL_DIFFERENCE = math.sqrt(2) * float(torch.special.ndtri(torch.tensor((1 + _DIFFERENCE_QUANTILE) / 2)))
"""That quantile of |X - Y|, for independent standard normals."""


class FilterVarianceError(InferenceError):
    """No feasible particle count gives a usable likelihood. `theta` [parameters] is among the best fits found."""

    def __init__(self, message: str, theta: Tensor) -> None:
        super().__init__(message)
        self.theta = theta


def estimate_variance(estimates: Tensor) -> float:
    """Return a robust variance within the rows of log-likelihood estimates [points, repeats].

    It comes from a quantile of the differences between repeats, so a few very low estimates, which cost a sampler
    little, do not dominate it. Estimates of -inf add -log P(finite), which has the same effect on a sampler's cost.
    """
    first, second = torch.triu_indices(estimates.shape[1], estimates.shape[1], offset=1)
    differences = (estimates[:, first] - estimates[:, second]).abs()
    differences = differences[differences.isfinite()]
    sd = float(differences.quantile(_DIFFERENCE_QUANTILE)) / _NORMAL_DIFFERENCE if len(differences) else 0.0
    return sd**2 - float(estimates.isfinite().double().mean().log())


@dataclass
class ParticleTuner:
    """Keeps the variance of beta * log-likelihood near `TARGET_VARIANCE`, as the inverse temperature beta rises.

    Attributes:
        particle_count: The current number of particles.
        is_fixed: Whether `particle_count` never changes.
        predicted_count: The count that beta = 1 will need, as last measured.
    """

    prior: Prior
    likelihood: Likelihood
    max_count: int
    particle_count: int
    is_fixed: bool
    predicted_count: float = 0.0
    _probed_count: int = 0

    def update_count(self, z: Tensor, beta: float) -> None:
        """Choose `particle_count` for draws z [points, dimension] of the tempered posterior, the best fits first.

        Raises FilterVarianceError if `max_count` would not suffice at beta = 1.
        """
        if self.is_fixed or (beta < 1 and 0 < self.predicted_count * beta**2 < self.particle_count / 4):
            return
        while True:
            estimates = self._repeat_estimates(z, 3 if beta < 1 else 6, self.particle_count)
            self.predicted_count = self.particle_count * estimate_variance(estimates) / TARGET_VARIANCE
            required = self.particle_count * estimate_variance(beta * estimates) / TARGET_VARIANCE
            if self.particle_count == self.max_count:
                self._check_variance(z, estimates, self.particle_count, _MAX_FINAL_VARIANCE / beta)
            elif required > self.particle_count >= 3 * self._probed_count and self.predicted_count > self.max_count / 4:
                # A few large filters can refuse now what would otherwise fail only after thousands.
                self._probed_count, probe_count = (
                    self.particle_count,
                    min(max(self.particle_count, _PROBE_PARTICLES), self.max_count),
                )
                probes = self._repeat_estimates(z[:_PROBE_POINT_COUNT], 4, probe_count)
                self._check_variance(z, probes, probe_count, _MAX_PROBE_VARIANCE)
            previous, bounded = (
                self.particle_count,
                min(max(required, self.particle_count / 2), 4 * self.particle_count),
            )
            self.particle_count = min(self.max_count, max(MIN_PARTICLES, 16 * round(bounded / 16)))
            if required <= 4 * previous or previous == self.max_count:
                return

    def _repeat_estimates(self, z: Tensor, repeat_count: int, particle_count: int) -> Tensor:
        target = make_exact_target(self.prior, self.likelihood, particle_count)
        return target.evaluate(z.repeat_interleave(repeat_count, 0)[None]).log_likelihood.reshape(-1, repeat_count)

    def _check_variance(self, z: Tensor, estimates: Tensor, particle_count: int, max_variance: float) -> None:
        variance = estimate_variance(estimates)
        if variance * particle_count / self.max_count <= max_variance:
            return
        noise = f"has sd {math.sqrt(variance):.1f}, where about 1 is needed"
        raise FilterVarianceError(
            f"pmmh would need more than {self.max_count:,} particles: with {particle_count:,}, the log-likelihood "
            f"estimate {noise if math.isfinite(variance) else 'is always -inf'}.",
            self.prior.from_unbounded(z[0]),
        )
