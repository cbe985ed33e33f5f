"""Published models at their check points. The expected values are pomp 6.4's, and matrix exponentials' for Eyam."""

import math

import pytest
import torch

import sbicompare as sc

EYAM = """
    [priors]
    alpha = "Uniform(0, 10)"
    beta = "Uniform(0, 1)"
    [initial]
    S = 254
    I = 7
    [transitions]
    infection = "S -> I : beta * S * I"
    removal = "I -> : alpha * I"
    [observe]
    S = "Exact(S)"
    I = "Exact(I)"
"""


def estimate_log_likelihood(task, theta, particle_count, run_count):
    estimates = task.log_likelihood(torch.tensor([theta] * run_count, dtype=torch.float64), particle_count, seed=0)
    return estimates.logsumexp(0).item() - math.log(run_count)


@pytest.mark.parametrize(
    ("name", "theta", "expected", "tolerance"),
    [("consett", [3.62925, 2, 0.055694, 0.612564, 10], -104.38, 0.1), ("ebola", [1.9045, 0.2362], -88.15, 0.05)],
)
def test_likelihood_at_the_check_point(name, theta, expected, tolerance):
    assert estimate_log_likelihood(sc.get_task(name), theta, 4096, 16) == pytest.approx(expected, abs=tolerance)


def test_measles_likelihood_over_the_first_156_weeks():
    task = sc.get_task("measles")
    task = task.observe(task.observation[:156], times=task.times[:156])
    assert estimate_log_likelihood(task, [56.8, 0.554, 0.488], 4096, 2) == pytest.approx(-873.9, abs=1.5)


def test_eyam_likelihood(model):
    data = [[254, 7], [235, 14], [201, 22], [153, 29], [121, 20], [110, 8], [97, 8], [83, 0]]
    task = model(EYAM, data, times=[0, 0.5, 1, 1.5, 2, 2.5, 3, 4])
    assert task.layout.values == ("counts", "counts")
    assert estimate_log_likelihood(task, [3.204, 0.0196], 2**19, 2) == pytest.approx(-40.518, abs=0.1)
