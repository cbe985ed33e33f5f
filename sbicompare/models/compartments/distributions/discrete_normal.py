"""DiscreteNormal(mean, sd): a normal that is rounded, with all below zero at 0."""

import math

import numpy as np

from sbicompare.models.compartments.distributions import normal
from sbicompare.models.compartments.distributions.base import LOG_SQRT_2_PI, Distribution
from sbicompare.models.compartments.jit import compiled

_SQRT_HALF = math.sqrt(0.5)
_MAX_ERFC_SCORE = 35.0  # erfc underflows at about 38 standard deviations


@compiled
def sample(mean: float, sd: float, generator: np.random.Generator) -> float:
    """Draw a normal value, round it, and clamp it at 0."""
    return max(0.0, np.floor(normal.sample(mean, sd, generator) + 0.5))


@compiled
def _compute_far_log_tail(z: float) -> float:
    """log P(Z > z), from the asymptotic series of the Mills ratio."""
    inverse = 1 / (z * z)
    return -0.5 * z * z - math.log(z) - LOG_SQRT_2_PI + math.log1p(inverse * (-1 + inverse * (3 - 15 * inverse)))


@compiled
def compute_log_density(value: float, mean: float, sd: float) -> float:
    """log P(value - 1/2 < X <= value + 1/2) for X ~ Normal(mean, sd). The bin at 0 has no lower limit."""
    if sd == 0:
        return 0.0 if value == max(0.0, np.floor(mean + 0.5)) else -math.inf
    low, high = -math.inf if value == 0 else (value - 0.5 - mean) / sd, (value + 0.5 - mean) / sd
    if high - low < 1e-6:
        return normal.compute_log_density(value, mean, sd)
    if low + high < 0:  # the upper tail has no cancellation
        low, high = -high, -low
    if low < _MAX_ERFC_SCORE:
        return math.log(0.5 * (math.erfc(low * _SQRT_HALF) - math.erfc(high * _SQRT_HALF)))
    log_tail = _compute_far_log_tail(low)
    if log_tail == -math.inf:
        return log_tail
    return log_tail + math.log(-math.expm1(_compute_far_log_tail(high) - log_tail))


DISCRETE_NORMAL = Distribution(("mean", "sd"), "counts", normal.is_valid, sample, compute_log_density)
