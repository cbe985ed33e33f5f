"""LogNormal(meanlog, sdlog). With meanlog = log(0) it is a point mass at 0."""

import math

import numpy as np

from sbicompare.models.compartments.distributions import normal
from sbicompare.models.compartments.distributions.base import Distribution
from sbicompare.models.compartments.jit import compiled


@compiled
def is_valid(meanlog: float, sdlog: float) -> bool:
    """Whether `meanlog` is below infinity and `sdlog` is finite and not negative."""
    return meanlog < math.inf and 0 <= sdlog < math.inf


@compiled
def sample(meanlog: float, sdlog: float, generator: np.random.Generator) -> float:
    """Draw exp(X) for X ~ Normal(meanlog, sdlog)."""
    return math.exp(normal.sample(meanlog, sdlog, generator))


@compiled
def compute_log_density(value: float, meanlog: float, sdlog: float) -> float:
    """The normal log density of log(value), minus log(value)."""
    log_value = math.log(value)
    return normal.compute_log_density(log_value, meanlog, sdlog) - log_value


LOG_NORMAL = Distribution(("meanlog", "sdlog"), "positive", is_valid, sample, compute_log_density)
