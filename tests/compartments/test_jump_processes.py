"""The simulator and the filter share a kernel, so each is checked against mathematics from outside it."""

import itertools
import math

import numpy as np
import pytest
import torch
from assertions import assert_close
from scipy import linalg, stats

import sbicompare as sc
from sbicompare.models.compartments.backends.cpu import lowering

SIR = """
    [priors]
    beta = "Uniform(0, 5)"
    gamma = "Uniform(0, 5)"
    [constants]
    N = {size}
    [initial]
    S = "N - {first}"
    I = {first}
    [transitions]
    infection = "S + I -> 2 I : beta * S * I / N"
    recovery = "I -> : gamma * I"
    [observe]
    cases = "Poisson(0.8 * infection)"
    ill = "Binomial(I, 0.6)"
"""
DEATHS = """
    [priors]
    rate = "Uniform(0, 5)"
    [initial]
    X = {size}
    [transitions]
    death = "{transition}"
    [observe]
    y = "{noise}"
"""


def make_death_model(size=20, transition="X -> : rate * X", noise="Binomial(X, 1)"):
    return DEATHS.format(size=size, transition=transition, noise=noise)


def estimate_log_likelihood(task, theta, run_count=400, particles=256):
    estimates = task.log_likelihood(torch.tensor([theta]).expand(run_count, -1), particles, seed=0)
    return float(estimates.logsumexp(0)) - math.log(run_count)


def compute_exact_log_likelihood(beta, gamma, size, times, data):
    """The forward algorithm, with the matrix exponential of the generator."""
    states = [(s, i) for s, i in itertools.product(range(size + 1), repeat=2) if s + i <= size]
    generator = np.zeros((len(states), len(states)))
    for row, (s, i) in enumerate(states):
        for after, rate in (((s - 1, i + 1), beta * s * i / size), ((s, i - 1), gamma * i)):
            if rate:
                generator[row, states.index(after)] += rate
                generator[row, row] -= rate
    s, i = np.array(states).T
    distribution = np.array([state == (size - 1, 1) for state in states], float)
    for duration, (cases, ill) in zip(np.diff([0, *times]), data):
        step = linalg.expm(generator * duration)
        if not math.isnan(cases):
            step *= stats.poisson.pmf(cases, 0.8 * np.maximum(s[:, None] - s, 0))
        distribution = distribution @ step * (1 if math.isnan(ill) else stats.binom.pmf(ill, i, 0.6))
    return math.log(distribution.sum())


@pytest.mark.parametrize("particles", [8, 700])
def test_filter_matches_matrix_exponential(model, particles):
    times = [0.5, 1.0, 2.5, 3.0, 4.0]
    data = [[math.nan, math.nan], [1, 2], [2, math.nan], [math.nan, 1], [0, 1]]
    task = model(SIR.format(size=7, first=1), data, times=times)
    estimate = estimate_log_likelihood(task, [1.5, 0.5], 400_000 // particles, particles)
    assert estimate == pytest.approx(compute_exact_log_likelihood(1.5, 0.5, 7, times, data), abs=0.04)


def test_simulator_matches_matrix_exponential(model):
    task = model(SIR.format(size=7, first=1), np.zeros((2, 2)))
    x = task.simulate(torch.tensor([[1.5, 0.5]]).expand(200_000, 2), seed=0)
    for data in ([[0, 0], [0, 0]], [[1, 1], [1, 2]], [[2, 2], [0, 1]]):
        expected = math.exp(compute_exact_log_likelihood(1.5, 0.5, 7, [1, 2], data)) * len(x)
        assert abs((x == torch.tensor(data)).all(2).all(1).sum() - expected) < 4 * math.sqrt(expected)


def test_outbreak_likelihood_at_the_check_point():
    assert estimate_log_likelihood(sc.get_task("seit4l"), [6.36, 1.33, 2.14, 0.47, 11.8, 0.69], 500) == pytest.approx(
        -115.49, abs=0.1
    )


def test_each_row_keeps_its_own_parameters(model):
    rates = torch.rand(3000, 1, generator=torch.Generator().manual_seed(0)) * 2
    x = model(make_death_model(500), np.zeros(2)).simulate(rates, seed=0)
    survival = (-rates * torch.tensor([1.0, 2.0])).exp()
    scores = (x - 500 * survival) / (500 * survival * (1 - survival)).sqrt()
    assert scores.mean().abs() < 0.06 and scores.std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("size", "rate"), [(10**5, 1.0), (10**9, 1e-6)])
def test_many_events_and_huge_counts_stay_exact(model, size, rate):
    task = model(make_death_model(size, noise="Binomial(death, 1)"), np.zeros(2))
    second_day = task.simulate(torch.full((200, 1), rate), seed=0)[:, 1].double()
    probability = math.exp(-rate) - math.exp(-2 * rate)
    assert (
        stats.kstest(
            second_day, stats.norm(size * probability, math.sqrt(size * probability * (1 - probability))).cdf
        ).pvalue
        > 0.001
    )


def test_time_dependent_births_and_parameter_dependent_start(model):
    task = model(make_death_model('"10 * rate"', "-> X : rate * t * (t > 1)"), np.zeros(3), times=[1, 2, 4])
    x = task.simulate(torch.full((20_000, 1), 2.0), seed=0)
    assert_close(x.mean(0), torch.tensor([20.0, 23.0, 35.0]), atol=0.1, rtol=0)


@pytest.mark.parametrize("method", ["", '[simulation]\nmethod = "tau-leap"\nstep = 0.1'])
def test_nothing_is_taken_from_an_empty_compartment(model, method):
    x = model(make_death_model(5, "2 X -> : 50 * rate") + method, np.zeros(2)).simulate(torch.ones(50, 1), seed=0)
    assert (x[:, 1] == 1).all()


def test_a_transition_needs_all_of_its_reactants(model):
    assert (model(make_death_model(5, "3 X -> 2 X : 50"), [0]).simulate(torch.ones(50, 1), seed=0) == 2).all()


def test_a_rate_that_reaches_zero_by_rounding_is_not_negative(model):
    x = model(make_death_model(1, "-> X : 50 * X * (1 - 0.1 * X) * rate"), np.zeros(2)).simulate(
        torch.ones(50, 1), seed=0
    )
    assert (x == 10).all()


def test_tau_leaping_converges_to_the_exact_kernel(model):
    theta, text = torch.tensor([[1.5, 0.5]]).expand(2000, 2), SIR.format(size=1000, first=20)
    exact = model(text, np.zeros((6, 2))).simulate(theta, seed=0)
    errors = []
    for step in (0.5, 0.1, 0.005):
        leaped = model(f'{text}[simulation]\nmethod = "tau-leap"\nstep = {step}', np.zeros((6, 2))).simulate(
            theta, seed=1
        )
        errors.append(float(((leaped.mean(0) - exact.mean(0)) / exact.std(0)).abs().max()))
    assert errors[0] > 2 * errors[1] > 4 * errors[2] and errors[2] < 0.12
    assert_close(leaped.std(0), exact.std(0), rtol=0.1, atol=0)


def test_tau_leaping_splits_a_compartment_between_competing_transitions(model):
    text = make_death_model(10**6, 'X -> : rate * X"\nother = "X -> : 3 * rate * X', "Poisson(death)")
    task = model(f'{text}[simulation]\nmethod = "tau-leap"\nstep = 1', [0])
    assert task.simulate(torch.ones(100, 1), seed=0).mean() == pytest.approx(10**6 * (1 - math.exp(-4)) / 4, rel=1e-3)


def test_extinction_gives_a_likelihood_of_zero(model):
    task = model(make_death_model(2, noise="Poisson(death)"), [2, 0, 0, 5])
    assert task.log_likelihood(torch.tensor([[50.0], [0.3]]), seed=0).isfinite().tolist() == [False, True]
    assert task.log_likelihood(torch.tensor([[50.0]]), seed=0) == -math.inf


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        (
            make_death_model(transition="X -> : (rate - 2) * X"),
            sc.InputError,
            r"\[transitions\] death: its rate is negative.*rate=1",
        ),
        (make_death_model(transition="X -> : X - 15.5"), sc.InputError, r"death: its rate is negative.*X=15"),
        (make_death_model(transition="-> X : 1 / (X - 20)"), sc.InputError, "death: its rate is not finite"),
        (
            make_death_model(transition="-> X : rate * X * X"),
            sc.InferenceError,
            r"MAX_EVENTS=10,000,000 in \[0, 1\] at rate=1",
        ),
        (
            make_death_model(transition="-> X : X * X") + '[simulation]\nmethod = "tau-leap"\nstep = 0.1',
            sc.InferenceError,
            "A rate exceeded MAX_COUNT",
        ),
        (make_death_model(noise="Binomial(X, 2 * rate)"), sc.InputError, r"\[observe\] y: Binomial.*probability=2"),
        (make_death_model('"rate - 5"'), sc.InputError, r"\[initial\] X: its size is -4"),
    ],
)
def test_runtime_errors_name_the_key_and_the_state(model, text, error, message):
    with pytest.raises(error, match=message):
        model(text, np.zeros(3)).simulate(torch.ones(4, 1), seed=0)


def test_a_model_too_large_for_a_generated_kernel_has_the_same_likelihood(model, monkeypatch):
    monkeypatch.setattr(lowering, "_MAX_KERNEL_SIZE", 0)
    times, data = [1.0, 2.5, 3.0], [[1, 2], [2, math.nan], [0, 1]]
    estimate = estimate_log_likelihood(model(SIR.format(size=7, first=1), data, times=times), [1.5, 0.5], 1000)
    assert estimate == pytest.approx(compute_exact_log_likelihood(1.5, 0.5, 7, times, data), abs=0.04)


def test_gamma_noise_has_the_stated_variance_at_any_step(model):
    for step in (1, 0.1):
        text = make_death_model(0, "-> X : 1e9 * gamma_noise(0.7 * rate)", "Exact(X / 1e9)")
        task = model(f'{text}[simulation]\nmethod = "tau-leap"\nstep = {step}', [0], times=[2])
        integral = task.simulate(torch.ones(20_000, 1), seed=0)[:, 0]
        assert stats.kstest(integral, stats.gamma(2 / 0.49, scale=0.49).cdf).pvalue > 0.001
        assert task.simulate(torch.zeros(100, 1), seed=0).std() < 1e-4


def test_a_diffusion_matches_the_kalman_filter(model):
    text = (
        make_death_model(noise="Normal(level, 0.3)")
        + """
        [diffusions]
        level = { start = "rate", drift = "-0.4 * level", sd = 0.5 }
        [simulation]
        method = "tau-leap"
        step = "1/2"
    """
    )
    data, mean, variance, expected = [0.9, 0.1, -0.4, 0.3], 1.0, 0.0, 0.0
    for value in data:
        for _ in range(2):
            mean, variance = 0.8 * mean, 0.64 * variance + 0.125
        expected += stats.norm.logpdf(value, mean, math.sqrt(variance + 0.09))
        gain = variance / (variance + 0.09)
        mean, variance = mean + gain * (value - mean), (1 - gain) * variance
    assert estimate_log_likelihood(model(text, data), [1.0]) == pytest.approx(expected, abs=0.02)
