"""Random variates for one lane. The inlined functions have no branches or loops, so any device can vectorise them.

Binomials are drawn by inversion of one uniform. Two float32 approximations each return the exact quantile, or NaN
where their error bound cannot decide it; `invert_binomial` settles those few cases in float64. For large means the
approximation is the normal asymptotic expansion of Giles and Beentjes, "Approximation of an inverse of the incomplete
beta function", 2024, which extends Giles, ACM TOMS 42(1), 2016, from the Poisson distribution.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import float32, int32, uint32
from scipy import special

from sbicompare.models.compartments.distributions import binomial
from sbicompare.models.compartments.distributions.base import LOG_SQRT_2_PI
from sbicompare.models.compartments.jit import compiled, inlined

MIN_ASYMPTOTIC_MEAN = 4.0
POISSON_PROBABILITY = 2.0**-60
"""Poisson(mean) is drawn as Binomial(mean / p, p) with this p, which bounds their total variation distance."""
_MIN_TAIL = float32(2.0**-13)  # the domain of `approximate_normal_quantile`
_MAX_SEARCH_MEAN = 32.0
_SQRT_HALF_BITS = int(float32(math.sqrt(0.5)).view(int32))
_LOG_2, _NAN, _ONE = float32(math.log(2)), float32(math.nan), float32(1)


def _fit_polynomial(function: Callable[[Any], Any], degree: int, low: float, high: float) -> tuple[float32, ...]:
    """Chebyshev interpolation, as coefficients with the lowest power first."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, (low, high))
    return tuple(float32(term) for term in series.convert(kind=np.polynomial.Polynomial).coef)


def _compute_quantile_ratio(shifted: np.ndarray) -> np.ndarray:
    x = np.sqrt(-np.expm1(-(shifted + 3)))
    return math.sqrt(2) * special.erfinv(x) / x


_LOG_SERIES = _fit_polynomial(lambda x: -np.log1p(x) / x, 6, math.sqrt(0.5) - 1, math.sqrt(2) - 1)
_EXP_SERIES = _fit_polynomial(np.exp2, 5, -0.5, 0.5)
_QUANTILE_SERIES = _fit_polynomial(_compute_quantile_ratio, 10, -3, 4.7)


@inlined
def hash_words(first_key: Any, second_key: Any, counter: Any) -> tuple[Any, Any]:
    """Two random 32-bit words: a hash of a lane's 64-bit key and a counter, so that a lane carries no state."""
    word = uint32(first_key + counter)
    word = uint32(uint32(word ^ (word >> uint32(16))) * uint32(0x21F0AAAD))
    word = uint32(uint32(word ^ (word >> uint32(15)) ^ second_key) * uint32(0x735A2D97))
    other = uint32(uint32(word ^ (word >> uint32(15)) ^ first_key) * uint32(0x9E3779B1))
    return word, other


@inlined
def convert_to_tail(word: Any) -> Any:
    """For the uniform u = (word + 1/2) / 2^32: u if it is below 1/2, and otherwise u - 1. Both tails stay accurate."""
    return (float32(int32(word)) + float32(0.5)) * float32(2.0**-32)


@inlined
def compute_exponential(scaled_uniform: Any) -> Any:
    """-log(scaled_uniform / 2^24) in float32, with an absolute error below 1e-6."""
    bits = float32(scaled_uniform).view(int32)
    power = int32(int32(bits - _SQRT_HALF_BITS) >> 23)
    x = int32(bits - int32(power << 23)).view(float32) - float32(1)
    # Estrin's scheme: the loop is bound by latency, and this halves the longest chain.
    c, square = _LOG_SERIES, x * x
    low = (float32(int32(24 - power)) * _LOG_2 + c[0] * x) + square * (c[1] + c[2] * x)
    return low + square * square * ((c[3] + c[4] * x) + square * (c[5] + c[6] * x))


@inlined
def approximate_exp2(exponent: Any) -> Any:
    """2^exponent in float32 for exponent <= 0, with a relative error below 3e-7. It stops decreasing at 2^-125."""
    exponent = exponent if exponent > float32(-125) else float32(-125)
    power = np.rint(exponent)
    c, x = _EXP_SERIES, exponent - power
    square = x * x
    mantissa = (c[0] + c[1] * x) + square * ((c[2] + c[3] * x) + square * (c[4] + c[5] * x))
    return int32(float32(mantissa).view(int32) + int32(int32(power) << 23)).view(float32)


@inlined
def compute_quantile_variable(signed_tail: Any) -> Any:
    """-log(4 u (1 - u)) - 3, for a result of `convert_to_tail`: the variable of the normal quantile's polynomial."""
    return compute_exponential(float32(2.0**26) * abs(signed_tail) * (_ONE - abs(signed_tail))) - float32(3)


@inlined
def approximate_normal_quantile(signed_tail: Any, x: Any) -> Any:
    """The standard normal quantile to 1e-6, given x from `compute_quantile_variable`; NaN beyond 3.67."""
    c, tail = _QUANTILE_SERIES, abs(signed_tail)
    square = x * x
    fourth = square * square
    low = (c[0] + c[1] * x) + square * (c[2] + c[3] * x)
    middle = (c[4] + c[5] * x) + square * (c[6] + c[7] * x)
    ratio = low + fourth * (middle + fourth * ((c[8] + c[9] * x) + square * c[10]))
    return ratio * (signed_tail + signed_tail - np.copysign(_ONE, signed_tail)) if tail > _MIN_TAIL else _NAN


@compiled
def refine_tail(word: int, generator: np.random.Generator) -> float:
    """`convert_to_tail` in float64, with new random bits below the word's last."""
    tail = (int32(word) + generator.random()) * 2.0**-32
    return math.copysign(max(abs(tail), 2.0**-60), int32(word) + 0.5)


@compiled
def compute_normal_quantile(signed_tail: float) -> float:
    """In float64: Abramowitz and Stegun 26.2.22, then Halley's method."""
    tail = abs(signed_tail)
    root = math.sqrt(-2 * math.log(tail))
    z = root - (2.30753 + 0.27061 * root) / (1 + root * (0.99229 + 0.04481 * root))
    for _ in range(2 if tail > 1e-3 else 3):
        step = (0.5 * math.erfc(z * math.sqrt(0.5)) - tail) * math.exp(0.5 * z * z + LOG_SQRT_2_PI)
        z += step / (1 - 0.5 * z * step)
    return -z if signed_tail > 0 else z


@inlined
def _expand_quantile(z: Any, mean: Any, probability: Any) -> tuple[Any, Any, Any]:
    """A continuous binomial quantile minus the mean, a bound on its error, and the standard deviation.

    The quantile at the normal score z is the floor of the continuous one. The bound was fitted with a margin of a
    third to exact CDFs, for mean >= 4, probability <= 1/2 and |z| < 9.
    """
    variance, product = mean * (_ONE - probability), probability * (_ONE - probability)
    inverse_sd, skew, square = _ONE / np.sqrt(variance), _ONE - float32(2) * probability, z * z
    sd = variance * inverse_sd
    first = float32(0.5) + skew * (square * float32(1 / 6) - float32(1 / 6))
    second = z * (
        (float32(14 / 72) * product - float32(2 / 72)) - (float32(1 / 72) + float32(2 / 72) * product) * square
    )
    third = (
        skew * (float32(2) + product) * ((float32(3 / 1620) * square + float32(7 / 1620)) * square - float32(16 / 1620))
    )
    error = ((float32(0.001) * square + float32(0.004)) * square + float32(0.008)) * square + float32(0.016)
    offset = sd * z + first + inverse_sd * (second + inverse_sd * third)
    return offset, error * (inverse_sd * inverse_sd * inverse_sd), sd


@inlined
def try_asymptotic_inversion(z: Any, mean: Any, fraction: Any, probability: Any) -> Any:
    """The binomial quantile at the normal score z, minus floor(mean), or NaN. `fraction` is mean - floor(mean)."""
    offset, error, sd = _expand_quantile(z, mean, probability)
    error += sd * (float32(8e-7) + float32(4e-7) * z * z)  # rounding in float32
    lower = np.floor(offset + fraction - error)
    return lower if offset + fraction + error < lower + _ONE else _NAN


@inlined
def approximate_zero_probability(mean: Any, probability: Any) -> Any:
    """(1 - probability)^(mean / probability). The series of atanh keeps log(1 - probability) accurate."""
    inverse = _ONE / (float32(2) - probability)
    square = (probability * inverse) * (probability * inverse)
    series = float32(1 / 7) + square * (float32(1 / 9) + square * (float32(1 / 11) + square * float32(1 / 10.5)))
    series = _ONE + square * (float32(1 / 3) + square * (float32(1 / 5) + square * series))
    return approximate_exp2(mean * inverse * float32(-2 / math.log(2)) * series)


@inlined
def _add_term(search: Any, index: int, slope: Any, intercept: Any) -> Any:
    term, remainder, count, margin = search
    count = int32(count + int32(remainder > float32(0)))
    term = term * (slope * float32(1 / index) - intercept) + float32(1e-30)  # which avoids slow subnormals
    remainder -= term
    return term, remainder, count, margin if margin < abs(remainder) else abs(remainder)


@inlined
def _add_four_terms(search: Any, index: int, slope: Any, intercept: Any) -> Any:
    """Unrolled by hand: LLVM does not vectorise a loop that contains another."""
    search = _add_term(_add_term(search, index, slope, intercept), index + 1, slope, intercept)
    return _add_term(_add_term(search, index + 2, slope, intercept), index + 3, slope, intercept)


@inlined
def try_sequential_inversion(signed_tail: Any, mean: Any, probability: Any, zero_probability: Any) -> Any:
    """The binomial quantile by a search up to 12, or NaN. P(X > 12) < 0.0003 below MIN_ASYMPTOTIC_MEAN."""
    inverse = _ONE / (_ONE - probability)
    slope, intercept = (mean + probability) * inverse, probability * inverse
    remainder = (signed_tail if signed_tail > float32(0) else _ONE + signed_tail) - zero_probability
    search = _add_four_terms((zero_probability, remainder, int32(0), abs(remainder)), 1, slope, intercept)
    _, remainder, count, margin = _add_four_terms(_add_four_terms(search, 5, slope, intercept), 9, slope, intercept)
    return float32(count) if (margin > float32(2e-6)) & (remainder < float32(0)) else _NAN


@inlined
def _get_mass_ratio(count: float, direction: float, trials: float, odds: float) -> float:
    """P(X = count + direction) / P(X = count)."""
    return (trials - count) * odds / (count + 1) if direction > 0 else count / ((trials - count + 1) * odds)


@compiled
def invert_binomial(signed_tail: float, trials: float, probability: float) -> float:
    """The binomial quantile of a result of `refine_tail`, in float64, for probability <= 1/2."""
    mean, odds = trials * probability, probability / (1 - probability)
    if mean < _MAX_SEARCH_MEAN:
        count, term = 0.0, math.exp(trials * math.log1p(-probability))
        remainder = (signed_tail if signed_tail > 0 else 1 + signed_tail) - term
        while remainder > 0 and count < trials and (term > 1e-17 or count < mean):
            term *= _get_mass_ratio(count, 1.0, trials, odds)
            count, remainder = count + 1, remainder - term
        return count
    offset, error, sd = _expand_quantile(compute_normal_quantile(signed_tail), mean, probability)
    offset, error = offset + (mean - np.floor(mean)), error + 1e-13 * sd + 1e-6
    direction = -1.0 if signed_tail > 0 else 1.0
    count = min(max(np.floor(mean) + np.floor(offset - direction * error), 0.0), trials)
    if np.floor(offset - error) == np.floor(offset + error):
        return count
    # Sum the tail from the innermost candidate, then step outwards while the rest of it exceeds the uniform.
    mass = math.exp(binomial.compute_log_density(count, trials, probability))
    position, term, tail_mass = count, mass, 0.0
    while term > 1e-16 * tail_mass:
        term *= _get_mass_ratio(position, direction, trials, odds)
        position, tail_mass = position + direction, tail_mass + term
    while tail_mass > abs(signed_tail) and 0 <= count + direction <= trials:
        mass *= _get_mass_ratio(count, direction, trials, odds)
        count, tail_mass = count + direction, tail_mass - mass
    return count


@inlined
def try_gamma(z: Any, exponential: Any, shifted_shape: Any) -> Any:
    """y such that d (1 + y)^3 is Gamma(d + 1/3), where d is `shifted_shape`, or NaN if the proposal z is rejected.

    Marsaglia and Tsang, ACM TOMS 26(3), 2000. For small y their log ratio cancels, so a series replaces it.
    """
    y = z / np.sqrt(float32(9) * shifted_shape)
    direct = y * (y * (float32(0.5) - y * float32(1 / 3)) - _ONE) - compute_exponential(float32(2.0**24) * (_ONE + y))
    series = float32(1 / 7) + y * (float32(-1 / 8) + y * (float32(1 / 9) + y * float32(-1 / 10)))
    series = (y * y) * (y * y) * (float32(-1 / 4) + y * (float32(1 / 5) + y * (float32(-1 / 6) + y * series)))
    log_ratio = float32(3) * shifted_shape * (series if abs(y) < float32(0.25) else direct)
    return y if (y > -_ONE) & (log_ratio > -exponential) else _NAN
