import tracemalloc

import numpy as np
import pytest
import torch
from torch import distributions as td

import sbicompare as sc
from sbicompare.core.layout import Layout
from sbicompare.diagnostics.outliers import KNNOutlierDetector
from sbicompare.diagnostics.predictive import Predictive, compute_predictive_check


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def find_misfits(x, observation, structure, summaries=None):
    layout = Layout(~observation.isnan(), structure)
    return compute_predictive_check(layout, x.double(), observation.double(), summaries or {}).misfits


@pytest.mark.parametrize(
    ("structure", "simulate"),
    [
        ("vector", lambda n: torch.randn(n, 120)),
        ("series", lambda n: torch.poisson(5 * torch.rand(n, 1, 1).expand(n, 12, 3))),
        ("set", lambda n: torch.randn(n, 20, 2).exp()),
    ],
)
def test_false_alarm_rate_of_exchangeable_data(structure, simulate):
    alarms = [bool(find_misfits(simulate(199), simulate(1)[0], structure)) for _ in range(300)]
    assert 0.02 <= np.mean(alarms) <= 0.08


def test_exact_two_moons_posterior_has_no_misfit():
    """The simulator is centre(theta) + noise, so a posterior draw is the inverse of centre at x - noise."""
    task, alarms = sc.get_task("two_moons"), []
    for seed in range(60):
        x = task.simulate(task.prior.sample(1, seed), seed)[0]
        noise = task.simulate(torch.zeros(4000, 2), seed + 100)
        magnitude, difference = (2**0.5 * (x - noise) * torch.tensor([-1, 1])).T
        total = magnitude * torch.randn(4000).sign()
        theta = torch.stack([total - difference, total + difference], 1) / 2
        posterior = sc.Posterior(task.prior.names, theta[(magnitude >= 0) & (theta.abs() < 1).all(1)])
        alarms.append(bool(sc.predictive(task.observe(x), posterior, seed).misfits))
    assert np.mean(alarms) <= 0.05


@pytest.mark.parametrize("structure", ["vector", "series", "set"])
def test_noise_free_data_are_no_misfit(structure):
    curve = torch.ones(30, 2) if structure == "set" else torch.linspace(0, 3, 30)[:, None] * torch.tensor([1, 2])
    noise = td.MultivariateNormal(torch.zeros(2), torch.tensor([[1, 0.9], [0.9, 1]])).sample((1000, 30))
    x = curve * (1 + 0.02 * torch.randn(1000, 1, 1)) + 0.3 * noise
    summaries = {"roughness": lambda x: x.diff(dim=1).abs().mean(1)}
    assert not find_misfits(x, curve, structure, summaries)
    curve[7, 1] += 100
    assert find_misfits(x, curve, structure, summaries)


def test_impossible_counts_are_a_misfit_with_many_statistics():
    x = td.Binomial(500, torch.rand(1000, 1, 1) / 10).sample((20, 3))[..., 0, 0].permute(2, 0, 1)
    assert "mean of 3" in find_misfits(x, torch.full((20, 3), 99_999.0), "series")


@pytest.mark.parametrize(("structure", "shape"), [("series", (5, 13)), ("set", (1, 13)), ("series", (2, 150))])
def test_shift_of_the_last_channel_is_a_misfit(structure, shape):
    observation = torch.randn(shape)
    observation[:, -1] += 1000
    assert find_misfits(torch.randn(300, *shape), observation, structure)[0].endswith(f" of {shape[1]}")


def test_heavy_tailed_entries_do_not_hide_a_shifted_one():
    x = td.Cauchy(0.0, 1.0).sample((1001, 100))
    x[:, 0] = torch.randn(1001)
    x[-1, 0] = 20
    assert "largest deviation" in find_misfits(x[:-1], x[-1], "vector")


@pytest.mark.parametrize("structure", ["vector", "series", "set"])
def test_single_value(structure):
    assert find_misfits(torch.randn(1000, 1), torch.tensor([50.0]), structure)
    assert not find_misfits(torch.randn(1000, 1), torch.tensor([0.5]), structure)


def test_dependence_between_channels():
    x = torch.stack([(0.4 * torch.randn(1001, 60)).exp(), (torch.rand(1001, 60) < 1 / 3).float()], 2)
    x[-1, :, 1] = (x[-1, :, 0].argsort().argsort() < 20).float()
    assert find_misfits(x[:-1], x[-1], "set") == ["dependence of 1 and 2"]


def test_violated_correlation_in_a_vector():
    x = torch.randn(1000, 1) + 0.1 * torch.randn(1000, 2)
    assert find_misfits(x, torch.tensor([1.0, -1.0]), "vector") == ["joint deviation"]


def test_rounding_order_and_missing_entries_are_no_misfit():
    design = torch.linspace(0.1, 2, 30, dtype=torch.float64)
    x = torch.stack([design.float().expand(1000, -1), design.float() + torch.randn(1000, 30)], 2)
    observation = torch.stack([design, design + torch.randn(30)], 1)
    assert not find_misfits(x, observation.flip(0), "set")
    observation[3, 1] = x[:, 3, 1] = torch.nan
    assert not find_misfits(x, observation, "series")


def test_sorted_series_is_a_misfit_and_bands_have_the_predictive_width():
    data = torch.randn(40)
    prior = {"a": td.Normal(0.0, 1.0)}
    task = sc.Task("level", prior, lambda theta: theta + torch.randn(len(theta), 40), data, structure="series")
    posterior = sc.Posterior("a", data.mean() + torch.randn(1000, 1) / 40**0.5)
    original, ordered = (sc.predictive(each, posterior, seed=0) for each in (task, task.observe(data.sort().values)))
    assert not original.misfits and ordered.misfits == ["autocovariance"]
    width = (original.bands[4] - original.bands[0]).mean()
    assert width == pytest.approx(2 * 1.96 * (1 + 1 / 40) ** 0.5, rel=0.03)


def test_record_without_adjusted_p_values_uses_bonferroni():
    assert Predictive(np.empty((5, 1)), {"mean": 0.03, "sd": 0.02}).misfits == ["sd"]


def test_memory_is_bounded_for_a_long_series():
    x = torch.randn(300, 100_000, dtype=torch.float64)
    layout = Layout(torch.ones(100_000, dtype=torch.bool), "series")
    tracemalloc.start()
    compute_predictive_check(layout, x[1:], x[0], {})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200e6 < x.nbytes
    assert len(KNNOutlierDetector(layout, x).examples) == 100
