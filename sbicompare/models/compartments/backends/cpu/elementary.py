"""Branch-free functions, accurate to a few units in the last place. LLVM vectorises these, but not libm's."""

import math

import numpy as np

from sbicompare.models.compartments.jit import inlined

MAX_EXP_ARGUMENT = 700.0
MAX_SINE_ARGUMENT = 1e6
# Each high part has trailing zero bits, so that its product with an integer is exact (Cody and Waite, 1980).
_LOG_2_HIGH, _LOG_2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_HALF_PI_HIGH, _HALF_PI_LOW = 1.57079632673412561417e00, 6.07710050650619224932e-11
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(2, 14))
_ATANH_SERIES = tuple(2 / power for power in range(3, 27, 2))
_FLOAT32_SINE_SERIES = tuple(np.float32((-1) ** index / math.factorial(2 * index + 1)) for index in range(1, 6))
_SINE_SERIES = tuple((-1) ** index / math.factorial(2 * index + 1) for index in range(1, 13))


@inlined
def _evaluate_polynomial(c: tuple[float, ...], x: float) -> float:
    """Twelve coefficients, lowest power first, by Estrin's scheme."""
    square = x * x
    low = (c[0] + c[1] * x) + square * (c[2] + c[3] * x)
    middle = (c[4] + c[5] * x) + square * (c[6] + c[7] * x)
    high = (c[8] + c[9] * x) + square * (c[10] + c[11] * x)
    return low + (square * square) * (middle + (square * square) * high)


@inlined
def compute_exp(x: float) -> float:
    """exp(x) for |x| <= MAX_EXP_ARGUMENT."""
    power = np.rint(x * (1 / math.log(2)))
    rest = (x - power * _LOG_2_HIGH) - power * _LOG_2_LOW
    mantissa = 1 + (rest + rest * rest * _evaluate_polynomial(_EXP_SERIES, rest))
    return np.int64(np.float64(mantissa).view(np.int64) + (np.int64(np.int32(power)) << 52)).view(np.float64)


@inlined
def compute_saturated_exp(x: float) -> float:
    """exp(x), but 0 or infinity where |x| > MAX_EXP_ARGUMENT."""
    result = compute_exp(x)
    return result if abs(x) <= MAX_EXP_ARGUMENT else 0.0 if x < 0 else x * math.inf


@inlined
def compute_log(x: float) -> float:
    """log(x) for a positive, finite, normal x."""
    bits = np.float64(x).view(np.int64)
    power = np.int32((bits - _SQRT_HALF_BITS) >> 32) >> 20
    mantissa = np.int64(bits - (np.int64(power) << 52)).view(np.float64)
    ratio, scale = (mantissa - 1) / (mantissa + 1), np.float64(np.int32(power))
    series = ratio * (2 + ratio * ratio * _evaluate_polynomial(_ATANH_SERIES, ratio * ratio))
    return scale * _LOG_2_HIGH + (series + scale * _LOG_2_LOW)


@inlined
def compute_shifted_sine(x: float, quarter_turns: float) -> float:
    """sin(x + quarter_turns pi / 2) for |x| <= MAX_SINE_ARGUMENT: the sine at 0, and the cosine at 1."""
    half_turns = np.rint(x * (1 / math.pi) + 0.5 * quarter_turns)
    multiple = 2 * half_turns - quarter_turns
    rest = (x - multiple * _HALF_PI_HIGH) - multiple * _HALF_PI_LOW
    sine = rest + rest * (rest * rest) * _evaluate_polynomial(_SINE_SERIES, rest * rest)
    sine = np.copysign(abs(sine) if abs(sine) < 1 - 4e-16 else 1.0, sine)  # exactly 1 at a peak
    return sine if np.floor(0.5 * half_turns) == 0.5 * half_turns else -sine


@inlined
def compute_shifted_sine_float32(x: np.float32, quarter_turns: np.float32) -> np.float32:
    """`compute_shifted_sine` for an argument of a few turns, with an absolute error of about 1e-7 (1 + |x|)."""
    half, one = np.float32(0.5), np.float32(1)
    half_turns = np.rint(x * np.float32(1 / math.pi) + half * quarter_turns)
    rest = x - (half_turns - half * quarter_turns) * np.float32(math.pi)
    c, square = _FLOAT32_SINE_SERIES, rest * rest
    sine = rest + rest * square * ((c[0] + c[1] * square) + square * square * (c[2] + square * (c[3] + c[4] * square)))
    sine = np.copysign(abs(sine) if abs(sine) < one else one, sine)
    return sine if np.floor(half * half_turns) == half * half_turns else -sine
