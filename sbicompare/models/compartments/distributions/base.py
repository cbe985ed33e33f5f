"""What an observation distribution provides, and the pieces that several share."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sbicompare.core.layout import Values
from sbicompare.models.compartments.jit import compiled

MAX_COUNT = 1e15
LOG_SQRT_2_PI = 0.5 * math.log(2 * math.pi)
_STIRLING_ERRORS = np.array(
    [0.0] + [math.lgamma(n + 1) - (n + 0.5) * math.log(n) + n - LOG_SQRT_2_PI for n in range(1, 16)]
)


class Distribution(NamedTuple):
    """Compiled functions of two float64 arguments. With one name in `argument_names`, the second repeats the first."""

    argument_names: tuple[str, ...]
    values: Values
    is_valid: Callable[[float, float], bool]
    sample: Callable[[float, float, np.random.Generator], float]
    compute_log_density: Callable[[float, float, float], float]
    """(value, first argument, second argument)"""


@compiled
def compute_stirling_error(n: float) -> float:
    """log(n!) - log(sqrt(2 pi n) (n / e)^n), for n > 0."""
    if n > 15:
        square = 1 / (n * n)
        return (1 / 12 - (1 / 360 - (1 / 1260 - (1 / 1680 - square / 1188) * square) * square) * square) / n
    if n == math.floor(n):
        return _STIRLING_ERRORS[int(n)]
    return math.lgamma(n + 1) - (n + 0.5) * math.log(n) + n - LOG_SQRT_2_PI


@compiled
def compute_deviance(count: float, mean: float, difference: float) -> float:
    """count log(count / mean) - difference, where difference = count - mean is given to full precision.

    With `compute_stirling_error`, it gives log probabilities with no cancellation at any size (Loader, "Fast and
    accurate computation of binomial probabilities", 2000).
    """
    ratio = difference / (count + mean)
    if abs(ratio) > 0.01:
        return count * (math.log(count) - math.log(mean) if abs(ratio) > 0.9 else math.log(count / mean)) - difference
    square = ratio * ratio
    return ratio * (difference + 2 * count * square * (1 / 3 + square * (1 / 5 + square * (1 / 7 + square / 9))))
