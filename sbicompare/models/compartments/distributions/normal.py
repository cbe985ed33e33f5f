"""Normal(mean, sd). With sd = 0 it is a point mass."""

import math

import numpy as np

from sbicompare.models.compartments.distributions.base import LOG_SQRT_2_PI, Distribution
from sbicompare.models.compartments.jit import compiled


@compiled
def is_valid(mean: float, sd: float) -> bool:
    """Whether `mean` is finite and `sd` is finite and not negative."""
    return math.isfinite(mean) and 0 <= sd < math.inf


@compiled
def sample(mean: float, sd: float, generator: np.random.Generator) -> float:
    """Draw mean + sd Z, for a standard normal Z."""
    return mean + sd * generator.standard_normal()


@compiled
def compute_log_density(value: float, mean: float, sd: float) -> float:
    """-((value - mean) / sd)^2 / 2 - log(sd sqrt(2 pi)). With sd = 0, it is 0 at the mean and -inf elsewhere."""
    if sd == 0:
        return 0.0 if value == mean else -math.inf
    return -0.5 * ((value - mean) / sd) ** 2 - math.log(sd) - LOG_SQRT_2_PI


NORMAL = Distribution(("mean", "sd"), "real", is_valid, sample, compute_log_density)
