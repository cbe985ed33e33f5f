"""Poisson(mean)."""

import math

import numpy as np

from sbicompare.models.compartments.distributions.base import (
    LOG_SQRT_2_PI,
    MAX_COUNT,
    Distribution,
    compute_deviance,
    compute_stirling_error,
)
from sbicompare.models.compartments.jit import compiled, compiled_with_allocation

_MAX_INVERSION_MEAN = 20  # below it, inversion is the fastest sampler


@compiled
def is_valid(mean: float, _: float) -> bool:
    """Whether `mean` is in [0, MAX_COUNT)."""
    return 0 <= mean < MAX_COUNT


@compiled_with_allocation
def _sample_by_rejection(mean: float, generator: np.random.Generator) -> float:
    return float(generator.poisson(mean))


@compiled
def sample(mean: float, _: float, generator: np.random.Generator) -> float:
    """Draw a count, by inversion for a small `mean` and by rejection otherwise."""
    if mean >= _MAX_INVERSION_MEAN:
        return _sample_by_rejection(min(mean, MAX_COUNT), generator)
    count = 0.0
    if mean > 0:
        term = math.exp(-mean)
        remainder = generator.random() - term
        while remainder > 0 and term > 1e-18:
            count += 1
            term *= mean / count
            remainder -= term
    return count


@compiled
def compute_log_density(value: float, mean: float, _: float) -> float:
    """log(mean^value exp(-mean) / value!), in Loader's form."""
    if value == 0:
        return -mean
    log_normaliser = compute_stirling_error(value) + 0.5 * math.log(value) + LOG_SQRT_2_PI
    return -compute_deviance(value, mean, value - mean) - log_normaliser


POISSON = Distribution(("mean",), "counts", is_valid, sample, compute_log_density)
