"""Exact(value): an observation with no noise."""

import math

import numpy as np

from sbicompare.models.compartments.distributions.base import Distribution
from sbicompare.models.compartments.jit import compiled

_RELATIVE_TOLERANCE = 1e-15  # a few rounding errors, as in 3 * 0.1


@compiled
def is_valid(expected: float, _: float) -> bool:
    """Whether `expected` is finite."""
    return math.isfinite(expected)


@compiled
def sample(expected: float, _: float, generator: np.random.Generator) -> float:
    """Return `expected`."""
    return expected


@compiled
def compute_log_density(value: float, expected: float, _: float) -> float:
    """0 if `value` equals `expected` within the relative tolerance, and otherwise -inf."""
    return 0.0 if abs(value - expected) <= _RELATIVE_TOLERANCE * abs(expected) else -math.inf


EXACT = Distribution(("value",), "real", is_valid, sample, compute_log_density)
