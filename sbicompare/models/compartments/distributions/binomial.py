"""Binomial(trials, probability)."""

import math

import numpy as np

from sbicompare.models.compartments.distributions.base import (
    LOG_SQRT_2_PI,
    MAX_COUNT,
    Distribution,
    compute_deviance,
    compute_stirling_error,
)
from sbicompare.models.compartments.jit import compiled


@compiled
def is_valid(trials: float, probability: float) -> bool:
    """Whether `trials` is a count and `probability` is in [0, 1]."""
    return 0 <= trials < MAX_COUNT and trials == math.floor(trials) and 0 <= probability <= 1


@compiled
def sample(trials: float, probability: float, generator: np.random.Generator) -> float:
    """Draw the number of successes."""
    return float(generator.binomial(int(trials), probability))


@compiled
def compute_log_density(value: float, trials: float, probability: float) -> float:
    """log(C(trials, value) probability^value (1 - probability)^(trials - value)), in Loader's form."""
    if value >= trials:
        return -math.inf if value > trials else 0.0 if trials == 0 else trials * math.log(probability)
    if value == 0:
        return trials * math.log1p(-probability)
    failures, difference = trials - value, value - trials * probability
    deviance = compute_deviance(value, trials * probability, difference)
    deviance += compute_deviance(failures, trials * (1 - probability), -difference)
    stirling = compute_stirling_error(trials) - compute_stirling_error(value) - compute_stirling_error(failures)
    return stirling - deviance - 0.5 * math.log(value * (failures / trials)) - LOG_SQRT_2_PI


BINOMIAL = Distribution(("trials", "probability"), "counts", is_valid, sample, compute_log_density)
