"""The ODE solver, against SciPy's."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import sbicompare as sc

MODEL = """
    [priors]
    k = "Uniform(0, 5)"
    [initial]
    {initial}
    [transitions]
    {transitions}
    [observe]
    {observe}
    [simulation]
    method = "ode"
"""


def make_model(initial, transitions, observation="Exact({})"):
    return MODEL.format(
        initial="\n".join(f"{name} = {size}" for name, size in initial.items()),
        transitions="\n".join(f'flow{index} = "{text}"' for index, text in enumerate(transitions)),
        observe="\n".join(f'{name} = "{observation.format(name)}"' for name in initial),
    )


def solve_with_scipy(function, initial, times):
    return integrate.solve_ivp(function, (0, times[-1]), initial, "LSODA", times, rtol=1e-11, atol=1e-16).y.T


def test_robertson_kinetics_which_are_stiff(model):
    transitions = ["A -> B : k * A", "2 B -> B + C : 3e7 * B^2", "B + C -> A + C : 1e4 * B * C"]
    times = [0.1, 10, 1e3, 1e5]
    task = model(make_model({"A": 1, "B": 0, "C": 0}, transitions), np.zeros((4, 3)), times=times)
    for k, actual in zip((0.04, 0.0, 2.0), task.simulate([[0.04], [0.0], [2.0]], seed=0)):

        def get_derivative(_, y, k=k):
            first, second, third = k * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
            return third - first, first - second - third, second

        np.testing.assert_allclose(actual, solve_with_scipy(get_derivative, [1, 0, 0], times), rtol=1e-5, atol=1e-11)


def test_stiff_forcing_and_a_threshold_in_the_state(model):
    transitions = ["-> X : 1e6 * (2 + cos(t) - X)", "-> Y : k * (X < 2)"]
    task = model(make_model({"X": 0, "Y": 0}, transitions), np.zeros((2, 2)), times=[3, 7])
    expected = [[2 + math.cos(3), 3 - math.pi / 2], [2 + math.cos(7), math.pi]]
    np.testing.assert_allclose(task.simulate([[1.0]], seed=0)[0], expected, atol=1e-5)


def test_tiny_units_keep_their_relative_accuracy(model):
    task = model(make_model({"X": 1e-21, "Y": 0}, ["X -> Y : k * X * (1 + cos(9 * t))"]), np.zeros((1, 2)), times=[3])
    survival = math.exp(-3 - math.sin(27) / 9)
    np.testing.assert_allclose(1e21 * task.simulate([[1.0]], seed=0)[0, 0], [survival, 1 - survival], rtol=1e-6)


def test_lynx_hare_likelihood_across_its_prior():
    task = sc.get_task("lynx-hare")
    theta = task.prior.sample(12, seed=0)
    assert not task.likelihood.estimated
    for (alpha, beta, gamma, delta, *rest), actual in zip(theta.tolist(), task.log_likelihood(theta)):

        def get_log_derivative(_, y, rates=(alpha, beta, gamma, delta)):
            return rates[0] - rates[1] * math.exp(y[1]), rates[3] * math.exp(y[0]) - rates[2]

        logs = solve_with_scipy(get_log_derivative, np.log(rest[:2]), np.arange(21.0))
        expected = stats.lognorm.logpdf(task.observation, rest[2:], scale=np.exp(logs)).sum()
        assert actual.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("rate", ["k * X^2", "-k * 2 + 0 * sqrt(X)"])
def test_a_failed_solve_is_a_failed_simulation(model, rate):
    task = model(make_model({"X": 1}, [f"-> X : {rate}"], "Normal({}, 1)"), [1, 1], times=[0.2, 2])
    theta = torch.tensor([[0.1], [1.0], [0.2]])
    assert task.simulate(theta, seed=0).isnan().tolist() == [[False, False], [True, True], [False, False]]
    assert (task.log_likelihood(theta) == -math.inf).tolist() == [False, True, False]
