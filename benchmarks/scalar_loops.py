"""Plain scalar loops in numba, one event or one binomial at a time: the baselines for the vectorised kernels."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

compiled = numba.njit(fastmath=True, error_model="numpy")
inlined = numba.njit(inline="always", fastmath=True, error_model="numpy")


class Loops(NamedTuple):
    start: np.ndarray
    day: Callable[..., None]
    simulate: Callable[..., np.ndarray]
    filter: Callable[..., float]


def build_gillespie_loops(
    start: list[int], changes: list[list[int]], constants: Any, rates: Any, draw: Any, density: Any
) -> Loops:
    """The last entry of the state counts the day's observed events."""
    first, effects = np.array(start, float), np.array(changes, float)
    events, width = effects.shape

    @compiled
    def day(state: np.ndarray, theta: np.ndarray, index: int, key: np.ndarray) -> None:
        fixed, clock, word = constants(theta, index + 0.5), 0.0, key[0]
        state[-1] = 0
        while True:
            current, total = rates(state, fixed), 0.0
            for event in range(events):
                total += current[event]
            word = word * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            mixed = (word ^ (word >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            if total > 0:
                clock -= math.log(((mixed >> np.uint64(32)) + 0.5) / 2**32) / total
            if total <= 0 or clock > 1:
                break
            pick, chosen = ((word >> np.uint64(32)) + 0.5) / 2**32 * total, 0
            for event in range(events - 1):
                pick -= current[event]
                chosen += pick > 0
            for entry in range(width):
                state[entry] += effects[chosen, entry]
        key[0] = word

    @compiled
    def simulate(thetas: np.ndarray, days: int, series: int) -> np.ndarray:
        key, out = np.full(1, np.random.randint(2**62), np.uint64), np.empty((len(thetas), days, series))
        for row, theta in enumerate(thetas):
            state = first.copy()
            for index in range(days):
                day(state, theta, index, key)
                for column in range(series):
                    out[row, index, column] = draw(state, theta, column)
        return out

    @compiled
    def bootstrap(theta: np.ndarray, data: np.ndarray, particles: int) -> float:
        key, total = np.full(1, np.random.randint(2**62), np.uint64), 0.0
        states, weights = np.ones((particles, 1)) * first, np.empty(particles)
        for index, values in enumerate(data):
            for particle in range(particles):
                day(states[particle], theta, index, key)
                weights[particle] = math.exp(density(states[particle], theta, values))
            total += math.log(weights.mean())
            points = (np.arange(particles) + np.random.random()) * weights.mean()
            states = states[np.minimum(np.searchsorted(np.cumsum(weights), points), particles - 1)]
        return total

    return Loops(first, day, simulate, bootstrap)


def seit4l() -> Loops:
    moves = [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (5, 6), (6, 0), (6, None)]
    changes = [[(index == to) - (index == source) for index in range(7)] + [source == 1] for source, to in moves]

    @inlined
    def rates(x: Any, c: Any) -> Any:
        beta, onset, recovery, stage, alpha = c
        stages = stage * x[3], stage * x[4], stage * x[5], (1 - alpha) * stage * x[6], alpha * stage * x[6]
        return beta * x[0] * x[2], onset * x[1], recovery * x[2], *stages

    return build_gillespie_loops(
        [279, 0, 2, 3, 0, 0, 0, 0],
        changes,
        inlined(lambda p, t: (p[0] / p[2] / 284, 1 / p[1], 1 / p[2], 4 / p[4], p[3])),
        rates,
        inlined(lambda x, p, column: np.random.poisson(p[5] * x[7])),
        inlined(lambda x, p, y: y[0] * math.log(p[5] * x[7] + 1e-30) - p[5] * x[7] - math.lgamma(y[0] + 1)),
    )


def predator_prey() -> Loops:
    return build_gillespie_loops(
        [100, 100, 0],
        [[1, 0, 0], [-1, 0, 0], [-1, 1, 0], [0, -1, 0]],
        inlined(lambda p, t: (p[0], p[1], p[2])),
        inlined(lambda x, c: (c[0] * x[0], 0.0003 * x[0] * x[0], c[1] * x[0] * x[1], c[2] * x[1])),
        inlined(lambda x, p, column: np.random.normal(x[column], 15)),
        inlined(lambda x, p, y: -((y[0] - x[0]) ** 2 + (y[1] - x[1]) ** 2) / 450 - math.log(450 * math.pi)),
    )


def seasonal_sirs() -> Loops:
    """It holds the seasonal rate constant within a day, so it does less work than an exact simulator."""

    @inlined
    def density(x: Any, p: Any, y: Any) -> float:
        share = 10 / (10.1 + p[2] * x[3])
        ways = math.lgamma(y[0] + 10) - math.lgamma(10) - math.lgamma(y[0] + 1)
        return ways + 10 * math.log(share) + y[0] * math.log(1 - share)

    return build_gillespie_loops(
        [1500, 30, 1470, 0],
        [[-1, 1, 0, 1], [0, -1, 1, 0], [1, 0, -1, 0]],
        inlined(lambda p, t: p[0] * (1 + p[1] * math.cos(2 * math.pi * t / 60))),
        inlined(lambda x, beta: (beta * x[0] * (x[1] + 1) / (x[0] + x[1] + x[2]), 0.33 * x[1], 0.02 * x[2])),
        inlined(lambda x, p, column: np.random.poisson(np.random.gamma(10, (p[2] * x[3] + 0.1) / 10))),
        density,
    )


@compiled
def _weigh_and_resample(states: np.ndarray, log_weights: np.ndarray, uniform: float) -> tuple[np.ndarray, float]:
    weights = np.exp(log_weights - log_weights.max())
    points = (np.arange(len(weights)) + uniform) * weights.mean()
    ancestors = np.minimum(np.searchsorted(np.cumsum(weights), points), len(weights) - 1)
    return states[ancestors], log_weights.max() + math.log(weights.mean())


@inlined
def _compute_negative_binomial_log_density(value: float, mean: float, size: float) -> float:
    combinations = math.lgamma(value + size) - math.lgamma(size) - math.lgamma(value + 1)
    return combinations + value * math.log(mean / (mean + size) + 1e-300) - size * math.log1p(mean / size)


@compiled
def run_ebola_filter(theta: np.ndarray, data: np.ndarray, particle_count: int, generator: np.random.Generator) -> float:
    """The log-likelihood of the built-in task `ebola`, by a bootstrap filter."""
    states = np.ones((particle_count, 1), np.int64) * np.array([4_092_239, 8, 8, 8, 47])
    hazards, log_weights, total = np.full(5, 3 * 0.619761), np.empty(particle_count), 0.0
    hazards[4] = 1.005034
    for values in data:
        for particle, state in enumerate(states):
            onset_count = 0
            for _ in range(10):
                hazards[0], arrivals = theta[0] * hazards[4] * state[4] / 4_092_310, 0
                for stage in range(5):
                    exits = generator.binomial(state[stage], -math.expm1(-0.1 * hazards[stage]))
                    onset_count += exits * (stage == 3)
                    state[stage], arrivals = state[stage] + arrivals - exits, exits
            log_weights[particle] = _compute_negative_binomial_log_density(values[0], 0.2 * onset_count, 1 / theta[1])
        states, increment = _weigh_and_resample(states, log_weights, generator.random())
        total += increment
    return total


@compiled
def run_age_groups_filter(
    theta: np.ndarray, data: np.ndarray, particle_count: int, generator: np.random.Generator
) -> float:
    """The log-likelihood of models/age_groups.toml, by a bootstrap filter."""
    contacts, log_weights, total = np.eye(16) * 4 + 0.5, np.empty(particle_count), 0.0
    states = np.ones((particle_count, 1, 16), np.int64) * np.array([[99_980], [0], [20]])
    forces, onsets = np.empty(16), np.empty(16)
    onset_probability, recovery_probability = -math.expm1(-0.25 * 0.5), -math.expm1(-0.25 * theta[1])
    for values in data:
        for particle, state in enumerate(states):
            onsets[:] = 0
            for _ in range(4):
                for age in range(16):
                    forces[age] = 0
                    for other in range(16):
                        forces[age] += theta[0] * contacts[age, other] * state[2, other] / 100_000
                for age in range(16):
                    infections = generator.binomial(state[0, age], -math.expm1(-0.25 * forces[age]))
                    new_cases = generator.binomial(state[1, age], onset_probability)
                    state[0, age] -= infections
                    state[1, age] += infections - new_cases
                    state[2, age] += new_cases - generator.binomial(state[2, age], recovery_probability)
                    onsets[age] += new_cases
            log_weights[particle] = 0
            for age in range(16):
                log_weights[particle] += _compute_negative_binomial_log_density(
                    values[age], theta[2] * onsets[age] + 1, 5.0
                )
        states, increment = _weigh_and_resample(states, log_weights, generator.random())
        total += increment
    return total


@compiled
def solve_lynx_hare(thetas: np.ndarray, steps_per_year: int) -> np.ndarray:
    """The states [rows, 21, 2] of the built-in task `lynx-hare`, by the classical Runge-Kutta method in fixed steps."""
    out, step = np.empty((len(thetas), 21, 2)), 1 / steps_per_year
    for row, theta in enumerate(thetas):
        hare, lynx = theta[4], theta[5]
        for year in range(21):
            out[row, year] = hare, lynx
            for _ in range(steps_per_year if year < 20 else 0):
                hare_slope = lynx_slope = hare_sum = lynx_sum = 0.0
                for fraction, weight in ((0.0, 1.0), (0.5, 2.0), (0.5, 2.0), (1.0, 1.0)):
                    x, y = hare + fraction * step * hare_slope, lynx + fraction * step * lynx_slope
                    hare_slope, lynx_slope = (theta[0] - theta[1] * y) * x, (theta[3] * x - theta[2]) * y
                    hare_sum, lynx_sum = hare_sum + weight * hare_slope, lynx_sum + weight * lynx_slope
                hare, lynx = hare + step / 6 * hare_sum, lynx + step / 6 * lynx_sum
    return out
