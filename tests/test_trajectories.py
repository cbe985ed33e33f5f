"""Trajectories against exact smoothers: Rauch-Tung-Striebel for linear Gaussian models, forward-backward for jumps."""

import math
from datetime import date

import numpy as np
import pytest
import torch
from scipy import linalg, stats
from torch.distributions import Normal, Uniform

import sbicompare as sc
from sbicompare.core.storage import save_posterior

NOISE_SD = 0.7
AUTOREGRESSION = """
    [groups]
    site = ["north", "south"]
    [priors]
    phi = "Uniform(0, 1)"
    offset = "Normal(0, 1)"
    [covariates]
    file = "forcing.csv"
    forcing = "step"
    [diffusions]
    "level[site]" = { start = "0", drift = "(phi - 1) * level[site] + forcing", sd = "1" }
    [derived]
    memory = "1 / (1 - phi)"
    shifted = "memory + offset"
    total = "sum(level[j] for j in site) + forcing + offset"
    arrivals_per_day = "arrival * gamma_noise(0.5)"
    [initial]
    X = 0
    [transitions]
    arrival = "-> X : 3"
    [observe]
    y = "Normal(level[north] + offset, 0.7)"
    [simulation]
    method = "tau-leap"
    step = 1
"""
SIR = """
    [priors]
    beta = "Uniform(0, 3)"
    [initial]
    S = 7
    I = 1
    R = 0
    [transitions]
    infection = "S -> I : beta * S * I / 8"
    recovery = "I -> R : 0.5 * I"
    [observe]
    {}
"""


def smooth_autoregression(phi, data, forcing=0.0):
    """The mean and variance at each time of x[t] = phi x[t - 1] + forcing[t] + N(0, 1), x[0] = 0, given all data."""
    predicted, filtered, mean, variance = [], [], 0.0, 0.0
    for value, shift in zip(data, np.broadcast_to(forcing, len(data))):
        mean, variance = phi * mean + shift, phi**2 * variance + 1
        predicted.append((mean, variance))
        if not math.isnan(value):
            gain = variance / (variance + NOISE_SD**2)
            mean, variance = mean + gain * (value - mean), (1 - gain) * variance
        filtered.append((mean, variance))
    smoothed = [filtered[-1]]
    for (mean, variance), (next_mean, next_variance) in zip(filtered[-2::-1], predicted[:0:-1]):
        gain, (later_mean, later_variance) = phi * variance / next_variance, smoothed[-1]
        smoothed.append((mean + gain * (later_mean - next_mean), variance + gain**2 * (later_variance - next_variance)))
    return np.array(smoothed[::-1]).T


def make_series(time_count, phi, forcing=0.0):
    """Data with gaps, and an outlier at index 40 that is 3.5 predictive sds from the filter's mean."""
    generator, state, data = np.random.default_rng(0), 0.0, np.empty(time_count)
    for index, shift in enumerate(np.broadcast_to(forcing, time_count)):
        state = phi * state + shift + generator.normal()
        data[index] = state + NOISE_SD * generator.normal()
    data[[5, 6, 40, 70]] = math.nan
    mean, variance = smooth_autoregression(phi, data[:41], np.broadcast_to(forcing, time_count)[:41])[:, -1]
    data[40] = mean + 3.5 * math.sqrt(variance + NOISE_SD**2)
    return data


def assert_standard_normal(scores):
    """`scores` [samples, times] are draws, standardised by the exact mean and sd."""
    standard_error = len(scores) ** -0.5
    assert np.abs(scores.mean(0)).max() < 4.2 * standard_error
    assert np.abs(scores.std(0) - 1).max() < 3.2 * standard_error
    for part in (scores[:, :20], scores):
        assert (np.abs(part) < 1.96).mean() == pytest.approx(0.95, abs=0.012)


@pytest.fixture
def autoregression():
    def step(state, theta, start, end):
        return state.mul_(theta[:, 0]).add_(torch.randn_like(state))

    model = sc.StateSpace(lambda theta: 0 * theta[:, 0], step, lambda state, theta: Normal(state, NOISE_SD))
    return sc.Task("autoregression", {"phi": Uniform(0, 1)}, model, make_series(80, 0.8))


def test_state_space_matches_the_kalman_smoother(autoregression):
    posterior = sc.Posterior(["phi"], [[0.8], [0.6], [0.0]], [3, 1, 0])
    trajectories = sc.sample_trajectories(autoregression, posterior, horizon=3, sample_count=300, seed=0)
    phi, data = trajectories.parameters[:, 0].numpy(), [*autoregression.observation.tolist(), *[math.nan] * 3]
    assert trajectories.times.tolist() == list(range(1, 84)) and (phi == 0.8).mean() == 0.75
    exact = {value: smooth_autoregression(value, data) for value in (0.8, 0.6)}
    means, variances = np.stack([exact[value] for value in phi], 1)
    assert_standard_normal((trajectories["state"].numpy() - means) / variances**0.5)
    assert_standard_normal((trajectories["observation"] - trajectories["state"]).numpy() / NOISE_SD)
    assert len(trajectories["state"][:, 0].unique()) == 300


def test_a_small_filter_is_biased_and_warns(autoregression):
    with pytest.warns(sc.InferenceWarning, match="Between times (17|33) and (48|64), filters of up to 32 particles"):
        trajectories = sc.sample_trajectories(autoregression, [[0.8]], sample_count=200, seed=0, particles=32)
    mean, variance = smooth_autoregression(0.8, autoregression.observation.tolist())[:, 40]
    assert (trajectories["state"][:, 40].mean() - mean) / variance**0.5 < -0.3


def test_vector_states_are_named():
    def make_task(state_names):
        model = sc.StateSpace(
            lambda theta: theta * torch.tensor([1.0, 2.0]),
            lambda state, theta, start, end: state + (end - start),
            lambda state, theta: Normal(state, 1.0),
            state_names=state_names,
        )
        return sc.Task("drift", {"a": Normal(0, 1)}, model, [[1, 2], [3, math.nan]], times=[0, 2], columns=["u", "v"])

    trajectories = sc.sample_trajectories(make_task(()), [[1.0]], horizon=1, sample_count=2, seed=0)
    assert trajectories.names == ("u", "v", "state[0]", "state[1]")
    assert trajectories["state"][0].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert sc.sample_trajectories(make_task(("u", "w")), [[1.0]], 0, 1).names == ("observed u", "v", "u", "w")
    with pytest.raises(sc.InputError, match="state_names must be 2 distinct names"):
        sc.sample_trajectories(make_task(("u",)), [[1.0]])


@pytest.fixture
def forced_autoregression(model, tmp_path):
    """The task, with `offset` fixed at 2, and the forcing at times 0 to 203."""
    forcing = np.sin(np.arange(204) / 5).round(3)
    (tmp_path / "forcing.csv").write_text("time,forcing\n" + "".join(f"{t},{x}\n" for t, x in enumerate(forcing)))
    return model(AUTOREGRESSION, make_series(200, 0.8, forcing[:200]) + 2).fix(offset=2), forcing


def test_diffusions_match_the_kalman_smoother(forced_autoregression):
    task, forcing = forced_autoregression
    trajectories = sc.sample_trajectories(task, np.array([[0.8]]), horizon=3, sample_count=200, seed=0)
    data = [*(task.observation - 2).tolist(), *[math.nan] * 3]
    for name, values in (("level[north]", data), ("level[south]", [math.nan] * 203)):
        means, variances = smooth_autoregression(0.8, values, forcing[:-1])
        assert_standard_normal((trajectories[name].numpy() - means) / variances**0.5)
    assert_standard_normal((trajectories["y"] - trajectories["level[north]"] - 2).numpy() / NOISE_SD)
    assert torch.equal(trajectories["arrival"].cumsum(1), trajectories["X"])
    assert torch.equal(trajectories["arrivals_per_day"], trajectories["arrival"])
    assert trajectories["arrival"].mean().item() == pytest.approx(3, abs=0.03)
    assert trajectories["total"].numpy() == pytest.approx(trajectories["level"].sum(2).numpy() + forcing[1:] + 2)
    assert trajectories["shifted"].numpy() == pytest.approx(7)
    with pytest.raises(sc.InputError, match=r"horizon=4. \[covariates\] forcing: .* 0 to 203, .* needs 0 to 204"):
        sc.sample_trajectories(task, [[0.8]], horizon=4)


def test_derived_quantities_are_summarised_and_stored(forced_autoregression, tmp_path):
    task = forced_autoregression[0].with_prior(phi=Uniform(0.0, 0.5))
    posterior = sc.infer(task, "prior", seed=0)
    save_posterior(tmp_path / "posterior.npz", posterior)
    summary = sc.load_posterior(tmp_path / "posterior.npz").get_summary()
    assert summary.equals(posterior.get_summary()) and list(summary.index) == ["phi", "memory", "shifted"]
    # memory = 1 / (1 - phi) has the mean 2 log 2 and the second moment 2.
    expected = [2 * math.log(2), (2 - 4 * math.log(2) ** 2) ** 0.5, 1 / 0.9875, 4 / 3, 1 / 0.5125]
    assert summary.loc["memory", ["mean", "sd", "2.5%", "50%", "97.5%"]].tolist() == pytest.approx(expected, abs=0.02)
    assert summary.loc["shifted", "mean"] == pytest.approx(summary.loc["memory", "mean"] + 2)
    weighted = sc.Posterior(["a"], [[0.0], [4.0]], [3, 1]).get_summary()
    assert weighted.loc["a"].tolist() == pytest.approx([1, 3**0.5, 0, 0, 4])


def smooth_sir(beta, likelihoods):
    """The states (S, I) [states, 2], and their probabilities [times, states], by the forward-backward algorithm."""
    states = [(s, i) for s in range(8) for i in range(9 - s)]
    rates = np.zeros((len(states), len(states)))
    for index, (s, i) in enumerate(states):
        for target, rate in (((s - 1, i + 1), beta * s * i / 8), ((s, i - 1), 0.5 * i)):
            if rate:
                rates[index, [states.index(target), index]] += rate, -rate
    transition, states = linalg.expm(rates), np.array(states)
    weights = [np.broadcast_to(likelihood(*states.T), len(states)) for likelihood in likelihoods]
    forward, backward = [(states == (7, 1)).all(1)], [np.ones(len(states))]
    for weight, reversed_weight in zip(weights, weights[::-1]):
        forward.append(forward[-1] @ transition * weight)
        backward.append(transition @ (reversed_weight * backward[-1]))
    joint = np.array(forward[1:]) * np.array(backward[-2::-1])
    return states, joint / joint.sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("observation", "compute_likelihood"),
    [("Binomial(I, 0.8)", lambda y, i: stats.binom.pmf(y, i, 0.8)), ("Exact(I)", lambda y, i: y == i)],
    ids=["binomial", "exact"],
)
def test_jump_process_matches_forward_backward(model, observation, compute_likelihood):
    """The data are far less likely at beta = 0.3 than at 1.2, so that its filters need many more particles."""
    data = [1, math.nan, 4, 4, 2, 2]
    task = model(SIR.format(f'seen = "{observation}"'), data)
    posterior = sc.Posterior(["beta"], [[1.2], [0.3]], [0.8, 0.2])
    trajectories = sc.sample_trajectories(task, posterior, horizon=2, sample_count=1500, seed=0)
    likelihoods = [lambda s, i, y=y: 1 if math.isnan(y) else compute_likelihood(y, i) for y in [*data, *[math.nan] * 2]]
    for beta, sample_count in ((1.2, 1200), (0.3, 300)):
        rows, (states, probabilities) = trajectories.parameters[:, 0] == beta, smooth_sir(beta, likelihoods)
        assert rows.sum() == sample_count
        for name, values in zip("SI", states.T):
            exact_cdf = probabilities @ (values[:, None] <= np.arange(9))
            cdf = (trajectories[name][rows, :, None] <= torch.arange(9)).double().mean(0).numpy()
            assert np.abs(cdf - exact_cdf).max() < 1.7 * sample_count**-0.5
    assert torch.equal(7 - trajectories["infection"].cumsum(1), trajectories["S"])
    assert torch.equal(trajectories["recovery"].cumsum(1), trajectories["R"])
    assert (trajectories["seen"] <= trajectories["I"]).all() and not trajectories.warnings


def test_draws_that_cannot_produce_the_data(model, monkeypatch):
    monkeypatch.setattr("sbicompare.inference.smoothing._MAX_FILTER_SECONDS", 1e-3)
    task = model(SIR.format('seen = "Exact(I)"'), [2, 3])
    with pytest.warns(sc.InferenceWarning, match="posterior draws, none of .* particles could produce the data"):
        trajectories = sc.sample_trajectories(task, [[1.5], [1.5], [1.5], [0.0]], sample_count=40, seed=0)
    assert (trajectories.parameters == 1.5).all() and (trajectories["I"] == torch.tensor([2, 3])).all()
    with pytest.raises(sc.InferenceError, match="Check that the posterior belongs"):
        sc.sample_trajectories(task, [[0.0]], seed=0)


def test_ode_trajectories_and_dates(model):
    text = """
        [priors]
        rate = "Uniform(0, 1)"
        [initial]
        A = 100
        B = 0
        [transitions]
        decay = "A -> B : rate * A"
        [observe]
        A = "Normal(A, 2)"
        [simulation]
        method = "ode"
        [data]
        unit = "week"
    """
    task = model(text, {"date": ["2024-02-15", "2024-02-22"], "A": [60, 40]})
    trajectories = sc.sample_trajectories(task, {"rate": [0.2, 0.5]}, horizon=2, sample_count=500, seed=0)
    expected = 100 * torch.exp(-trajectories.parameters * torch.arange(5))
    assert trajectories["A"].numpy() == pytest.approx(expected[:, 1:].numpy(), rel=1e-6)
    assert trajectories["decay"].numpy() == pytest.approx(-expected.diff().numpy(), rel=1e-6)
    assert (trajectories["A"] + trajectories["B"]).numpy() == pytest.approx(100)
    assert (trajectories["observed A"] - trajectories["A"]).std().item() == pytest.approx(2, abs=0.1)
    assert trajectories.dates[1:] == (date(2024, 2, 22), date(2024, 2, 29), date(2024, 3, 7))
    assert trajectories.quantile("A", [0.1, 0.9])[:, 0].tolist() == pytest.approx(100 * np.exp([-0.5, -0.2]))


def test_seeds_and_threads():
    def sample(seed):
        return sc.sample_trajectories("ebola", [[1.9, 0.24]], horizon=1, sample_count=70, seed=seed).samples

    first = sample(0)
    try:
        torch.set_num_threads(2)
        assert torch.equal(first, sample(0)) and not torch.equal(first, sample(1))
    finally:
        torch.set_num_threads(1)


def test_refusals(gaussian):
    for task in (gaussian, sc.get_task("seit4l-surveillance")):
        with pytest.raises(sc.UnsupportedError, match="has no particle filter"):
            sc.sample_trajectories(task, task.prior.sample(5, seed=0))
    for options, message in (
        ({"horizon": -1}, "horizon must be"),
        ({"sample_count": 10**8}, "over 4 GB"),
        ({"particles": 10**9}, "particles must be"),
        ({"posterior": sc.Posterior(["k", "R0"], [[0.2, 2]])}, "the task's parameters are"),
    ):
        with pytest.raises(sc.InputError, match=message):
            sc.sample_trajectories("ebola", **{"posterior": [[1.9, 0.24]]} | options)
