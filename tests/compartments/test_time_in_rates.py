"""Rates that depend on time, against closed forms, quadrature and the master equation."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import sbicompare as sc
from sbicompare.models.compartments.backends.cpu import lowering

MODEL = """
    [priors]
    t0 = "Uniform(0, 30)"
    [initial]
    X = {size}
    [transitions]
    event = "{transition}"
    [observe]
    y = "{observation}"
    [simulation]
    {method}
"""
METHODS = {"exact": "", "tau-leap": 'method = "tau-leap"\nstep = 3', "ode": 'method = "ode"'}
COVARIATES = '\n[covariates]\nfile = "covariates.csv"\nterm = "step"\nhumidity = "linear"\ntested = "step"'


@pytest.fixture(params=["generated", "interpreted"])
def either_exact_kernel(request, monkeypatch):
    if request.param == "interpreted":
        monkeypatch.setattr(lowering, "_MAX_KERNEL_SIZE", 0)


def make_births(rate, method, scale=1, observation="Exact(X)"):
    return MODEL.format(size=0, transition=f"-> X : {scale} * ({rate})", observation=observation, method=method)


def assert_poisson_means(counts, means):
    assert (abs(counts.sum(0).numpy() - len(counts) * means) <= 4 * np.sqrt(len(counts) * means) + 1e-6).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("rate", "integral"),
    [
        ("1 - 0.7 * (t >= t0)", lambda t0: t0 + 0.3 * (28 - t0)),
        ("floor(t / 7) + 0 * t0", lambda t0: 42),
        ("(t - t0) % 7 < 5", lambda t0: 20),
        ("1000 * (abs(t - t0) < 0.005)", lambda t0: 10),
        ("sin(pi * t / 3.5 + t0) > 0.5", lambda t0: 28 / 3),
        ("floor(t) == 11", lambda t0: 1),
    ],
    ids=["threshold", "floor", "weekdays", "pulse", "sine", "day"],
)
def test_jumps_are_located_whatever_the_rows(model, method, rate, integral):
    scale, starts = 20 if method == "exact" else 1e6, [11.0, 14.0, 17.3]
    for times in ([28], [7, 14, 21, 28]):
        task = model(make_births(rate, METHODS[method], scale), np.zeros(len(times)), times=times)
        totals = task.simulate(torch.tensor(starts * 100)[:, None], seed=0)[:, -1].reshape(100, 3)
        assert_poisson_means(totals, scale * np.array([integral(t0) for t0 in starts]))


@pytest.mark.parametrize(
    "rate",
    [
        "1 + sin(t + t0)",
        "1 - cos(2 * (t - 2459000.3))",
        "max(0, cos(t))^2",
        "exp(-((t - t0) / 0.05)^2) * 100",
        "t % 3 + tanh(t - t0) + 1",
        "1 / (1 + (t - t0)^2) + sqrt(t) / (t + 1) + log(1 + t)",
    ],
)
@pytest.mark.usefixtures("either_exact_kernel")
def test_smooth_rates_are_simulated_exactly(model, rate):
    names = {name: getattr(math, name) for name in ("sin", "cos", "exp", "tanh", "sqrt", "log")} | {"t0": 4.0}
    function = eval(f"lambda t: {rate.replace('^', '**')}", names)
    means = [5 * integrate.quad(function, 0, end, points=[3, 4, 6], limit=200)[0] for end in (7, 9)]
    counts = model(make_births(rate, "", 5), [0, 0], times=[7, 9]).simulate(torch.full((5000, 1), 4.0), seed=0)
    assert_poisson_means(counts, np.array(means))
    assert counts[:, 0].var() == pytest.approx(means[0], rel=0.08)


@pytest.mark.parametrize(
    ("rate", "method"),
    [
        ("0.3 * X * (1 - 0.7 * (t >= t0))", "exact"),
        ("0.3 * X * (1 - 0.7 * (t >= t0))", "tau-leap"),
        ("0.2 * X * (1 + 0.9 * cos(2 * t))", "exact"),
        ("0.3 * max(X - 3 * (t > t0), 0)", "exact"),
        ("0.5 * X * (t > 5 - X / 2)", "exact"),
    ],
)
@pytest.mark.usefixtures("either_exact_kernel")
def test_filter_matches_the_master_equation(model, rate, method):
    function = eval(f"lambda t, X: {rate}", {"cos": np.cos, "max": np.maximum, "t0": 1.7})
    sizes, expected = np.arange(9), np.eye(9)[8]

    def get_derivative(t, probabilities):
        flow = function(t, sizes) * probabilities
        return np.append(flow[1:], 0) - flow

    for span, value in (((0, 3), 3), ((3, 6), 1)):
        expected = integrate.solve_ivp(get_derivative, span, expected, rtol=1e-9, atol=1e-12, max_step=0.05).y[:, -1]
        expected = expected * stats.binom.pmf(value, sizes, 0.8)
    text = MODEL.format(size=8, transition=f"X -> : {rate}", observation="Binomial(X, 0.8)", method=METHODS[method])
    estimate = model(text, [3, 1], times=[3, 6]).log_likelihood([[1.7]], particles=200_000, seed=0)
    assert estimate.item() == pytest.approx(math.log(expected.sum()), abs=0.02)


def test_a_tau_leap_reads_its_rates_at_the_start_of_a_step(model):
    counts = model(make_births("t", METHODS["tau-leap"], 1e6), [0], times=[9]).simulate(torch.ones(50, 1), seed=0)
    assert_poisson_means(counts, np.array([1e6 * 3 * (0 + 3 + 6)]))


def test_a_tau_leap_stops_at_a_jump_that_depends_on_the_state(model):
    text = MODEL.format(
        size=4, transition="-> : 1e6 * (t > X + t0)", observation="Exact(event)", method=METHODS["tau-leap"]
    )
    assert_poisson_means(model(text, [0], times=[9]).simulate(torch.full((50, 1), 0.4), seed=0), np.array([4.6e6]))


@pytest.mark.parametrize("method", METHODS)
def test_a_date_in_a_rate(model, method):
    text = make_births("t > 2014-10-12", METHODS[method], 100) + "\n[data]\nstart = 2014-10-01"
    assert_poisson_means(model(text, [0], times=[20]).simulate(torch.ones(100, 1), seed=0), np.array([800.0]))


@pytest.mark.parametrize("method", METHODS)
def test_covariates(model, tmp_path, method):
    (tmp_path / "covariates.csv").write_text("time,term,humidity,tested\n0,1,0,9\n2.5,0,5,9\n4,3,2,7\n9,1,2,5\n")

    def simulate(rate, observation="Exact(X)", times=(4, 9)):
        task = model(make_births(rate, METHODS[method], 100, observation) + COVARIATES, [0, 0], times=times)
        return task.simulate(torch.ones(200, 1), seed=0)

    assert_poisson_means(simulate("term"), np.array([250.0, 1750]))
    assert_poisson_means(simulate("humidity > 3"), np.array([200.0, 200]))
    if method != "tau-leap":
        assert_poisson_means(simulate("humidity"), np.array([1150.0, 2150]))
    assert simulate("1", "Exact(tested + humidity)", (3, 4))[0].tolist() == [13, 9]
    with pytest.raises(sc.InputError, match=r"\[covariates\] term: its rows cover times 0 to 9, .* needs 0 to 10"):
        simulate("term", times=(4, 10))


@pytest.mark.usefixtures("either_exact_kernel")
def test_a_rate_that_turns_negative_between_rows_is_reported(model):
    with pytest.raises(sc.InputError, match=r"event: its rate is negative in \[0, 9\]"):
        model(make_births("5 - t", ""), [0], times=[9]).simulate(torch.ones(4, 1), seed=0)
