"""Binomial, normal and gamma samplers for a pool of lanes: a vectorised pass, then the few undecided lanes."""

import math

import numpy as np
from numpy import float32, int32, uint32

from sbicompare.models.compartments.backends import variates
from sbicompare.models.compartments.backends.cpu.lanes import FIRST_KEY, KEY_SCRATCH, SECOND_KEY, Workspace
from sbicompare.models.compartments.backends.variates import MIN_ASYMPTOTIC_MEAN, POISSON_PROBABILITY
from sbicompare.models.compartments.jit import compiled

FLOAT32_ROW_COUNT = 6
"""The rows of `Workspace.work_float32` that the samplers overwrite."""
NORMAL_ROW = 1
_MAX_GAMMA_SHAPE = 1e15  # the coefficient of variation is then 3e-8


@compiled
def _sample_tails(tails: np.ndarray, keys: np.ndarray, lane_count: int, generator: np.random.Generator) -> None:
    """Fill `tails` with uniforms in the form of `convert_to_tail`, and keep their words in `keys`."""
    bits = np.int64(generator.random() * 2.0**53)
    counter, mask = uint32(bits), uint32(bits >> 21)
    first_keys, second_keys, words = keys[FIRST_KEY], keys[SECOND_KEY], keys[KEY_SCRATCH]
    for lane in range(lane_count):
        word, _ = variates.hash_words(first_keys[lane], uint32(second_keys[lane] ^ mask), counter)
        words[lane], tails[lane] = word, variates.convert_to_tail(word)


@compiled
def _approximate_normals(out: np.ndarray, tails: np.ndarray, lane_count: int) -> None:
    for lane in range(lane_count):  # two short loops pipeline better than one long one
        out[lane] = variates.compute_quantile_variable(tails[lane])
    for lane in range(lane_count):
        out[lane] = variates.approximate_normal_quantile(tails[lane], out[lane])


@compiled
def sample_binomial(
    out: np.ndarray,
    trials: np.ndarray,
    probabilities: np.ndarray,
    lane_count: int,
    workspace: Workspace,
    generator: np.random.Generator,
) -> None:
    """Fill `out` with exact Binomial(trials, probabilities) draws. The three rows must not overlap."""
    scratch, threshold = workspace.work_float32, float32(MIN_ASYMPTOTIC_MEAN)
    tails, means, fractions, smaller = scratch[0], scratch[1], scratch[2], scratch[3]
    intermediates, offsets = scratch[4], scratch[5]
    _sample_tails(tails, workspace.keys, lane_count, generator)
    for lane in range(lane_count):
        probability = probabilities[lane] if probabilities[lane] <= 0.5 else 1 - probabilities[lane]
        mean = trials[lane] * probability
        out[lane] = np.floor(mean)
        means[lane], fractions[lane], smaller[lane] = mean, mean - np.floor(mean), probability
    large_count = int32(0)
    for lane in range(lane_count):
        large_count = int32(large_count + int32(means[lane] >= threshold))
    if large_count:
        _approximate_normals(intermediates, tails, lane_count)
        for lane in range(lane_count):
            offsets[lane] = variates.try_asymptotic_inversion(
                intermediates[lane], means[lane], fractions[lane], smaller[lane]
            )
    if large_count < lane_count:
        for lane in range(lane_count):
            intermediates[lane] = variates.approximate_zero_probability(means[lane], smaller[lane])
        for lane in range(lane_count):
            zero_probability = intermediates[lane]
            intermediates[lane] = variates.try_sequential_inversion(
                tails[lane], means[lane], smaller[lane], zero_probability
            )
    undecided_count = 0
    for lane in range(lane_count):
        small_draw, large_draw = np.float64(intermediates[lane]), out[lane] + offsets[lane]
        count = small_draw if means[lane] < threshold else large_draw
        is_decided = (count >= 0) & (count <= trials[lane])
        out[lane] = (count if probabilities[lane] <= 0.5 else trials[lane] - count) if is_decided else -1.0
        undecided_count += not is_decided
    lane = 0
    for _ in range(undecided_count):
        while out[lane] >= 0:
            lane += 1
        tail = variates.refine_tail(workspace.keys[KEY_SCRATCH, lane], generator)
        count = variates.invert_binomial(tail, trials[lane], min(probabilities[lane], 1 - probabilities[lane]))
        out[lane] = count if probabilities[lane] <= 0.5 else trials[lane] - count


@compiled
def convert_poisson_to_binomial(
    means: np.ndarray, trials: np.ndarray, probabilities: np.ndarray, lane_count: int
) -> None:
    """Fill the arguments with which `sample_binomial` draws from Poisson(means)."""
    for lane in range(lane_count):
        trials[lane], probabilities[lane] = means[lane] / POISSON_PROBABILITY, POISSON_PROBABILITY


@compiled
def sample_normal(lane_count: int, workspace: Workspace, generator: np.random.Generator) -> None:
    """Fill the float32 row NORMAL_ROW with standard normal draws."""
    tails, normals = workspace.work_float32[0], workspace.work_float32[NORMAL_ROW]
    _sample_tails(tails, workspace.keys, lane_count, generator)
    _approximate_normals(normals, tails, lane_count)
    undecided_count = int32(0)
    for lane in range(lane_count):
        undecided_count = int32(undecided_count + int32(math.isnan(normals[lane])))
    for lane in range(lane_count if undecided_count else 0):
        if math.isnan(normals[lane]):
            tail = variates.refine_tail(workspace.keys[KEY_SCRATCH, lane], generator)
            normals[lane] = variates.compute_normal_quantile(tail)


@compiled
def _sample_exponential(out: np.ndarray, lane_count: int, workspace: Workspace, generator: np.random.Generator) -> None:
    tails = workspace.work_float32[0]
    _sample_tails(tails, workspace.keys, lane_count, generator)
    for lane in range(lane_count):
        out[lane] = variates.compute_exponential(abs(tails[lane]) * float32(2.0**25))


@compiled
def sample_unit_gamma(
    out: np.ndarray, shapes: np.ndarray, lane_count: int, workspace: Workspace, generator: np.random.Generator
) -> None:
    """Fill `out` with Gamma(shape, rate=shape) draws, which have mean 1. The two rows must not overlap."""
    scratch = workspace.work_float32
    exponentials, clamped_shapes, roots, factors = scratch[2], scratch[3], scratch[4], scratch[5]
    normals = scratch[NORMAL_ROW]
    sample_normal(lane_count, workspace, generator)
    _sample_exponential(exponentials, lane_count, workspace, generator)
    for lane in range(lane_count):
        clamped_shapes[lane] = shapes[lane] if shapes[lane] < _MAX_GAMMA_SHAPE else _MAX_GAMMA_SHAPE
    for lane in range(lane_count):
        shape = clamped_shapes[lane]
        shifted_shape = shape + (float32(2 / 3) if shape < float32(1) else float32(-1 / 3))
        roots[lane] = variates.try_gamma(normals[lane], exponentials[lane], shifted_shape)
    # Below shape 1, Gamma(shape) is Gamma(shape + 1) times U^(1 / shape).
    _sample_exponential(exponentials, lane_count, workspace, generator)
    for lane in range(lane_count):
        shape = clamped_shapes[lane]
        power = variates.approximate_exp2(exponentials[lane] * float32(-1 / math.log(2)) / shape)
        factors[lane] = power * (shape + float32(2 / 3)) / shape if shape < float32(1) else float32(-1 / 3) / shape
    for lane in range(lane_count):
        root, factor = 1.0 + roots[lane], np.float64(factors[lane])
        out[lane] = root * root * root * (factor if factor >= 0 else 1 + factor) if shapes[lane] < math.inf else 1.0
    for lane in range(lane_count):
        if math.isnan(out[lane]):
            out[lane] = generator.standard_gamma(shapes[lane]) / shapes[lane]
