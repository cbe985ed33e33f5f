"""NegativeBinomial(mean, size), whose variance is mean + mean^2 / size."""

import math

import numpy as np

from sbicompare.models.compartments.distributions import poisson
from sbicompare.models.compartments.distributions.base import (
    LOG_SQRT_2_PI,
    MAX_COUNT,
    Distribution,
    compute_deviance,
    compute_stirling_error,
)
from sbicompare.models.compartments.jit import compiled

_MAX_SIZE = 1e100  # from here on the distribution is Poisson to rounding, and a larger size could overflow


@compiled
def is_valid(mean: float, size: float) -> bool:
    """Whether `mean` is in [0, MAX_COUNT) and `size` is positive."""
    return 0 <= mean < MAX_COUNT and size > 0


@compiled
def sample(mean: float, size: float, generator: np.random.Generator) -> float:
    """Draw a Poisson count whose mean is gamma distributed, which has variance mean + mean^2 / size."""
    size = min(size, _MAX_SIZE)
    return poisson.sample(mean * (generator.standard_gamma(size) / size), 0.0, generator)


@compiled
def compute_log_density(value: float, mean: float, size: float) -> float:
    """size / (value + size) times the binomial probability of `value` in value + size trials."""
    size = min(size, _MAX_SIZE)
    if value == 0:
        return -size * math.log1p(mean / size)
    trials, difference = value + size, (value - mean) * (size / (size + mean))
    scale = trials / (size + mean)
    deviance = compute_deviance(value, mean * scale, difference) + compute_deviance(size, size * scale, -difference)
    stirling = compute_stirling_error(trials) - compute_stirling_error(value) - compute_stirling_error(size)
    return stirling - deviance + 0.5 * math.log(size / trials / value) - LOG_SQRT_2_PI


NEGATIVE_BINOMIAL = Distribution(("mean", "size"), "counts", is_valid, sample, compute_log_density)
