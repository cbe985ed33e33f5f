import math

import numpy as np
import pytest
import torch
from assertions import assert_close
from scipy import stats
from torch import distributions as td

import sbicompare as sc
from sbicompare.methods.abc.synthetic_likelihood import compute_synthetic_log_likelihood


@pytest.mark.parametrize("shrinkage", [0.0, 0.4, 1.0])
def test_density_matches_scipy_and_counts_failures(shrinkage):
    rng = np.random.default_rng(0)
    offsets = rng.normal(size=(12, 3)) @ rng.normal(size=(3, 3)) + 0.5
    covariance = np.cov(offsets.T)
    covariance = (1 - shrinkage) * covariance + shrinkage * np.diag(covariance.diagonal())
    expected = stats.multivariate_normal(offsets.mean(0), covariance).logpdf(np.zeros(3)) + math.log(12 / 16)
    with_failures = torch.from_numpy(np.concatenate([offsets, np.full((4, 3), np.nan)]))
    points = torch.stack([with_failures, torch.full_like(with_failures, math.nan)])
    assert compute_synthetic_log_likelihood(points, shrinkage).tolist() == pytest.approx([expected, -math.inf])


def test_posterior_of_correlated_summaries_under_a_wide_prior():
    factor = torch.tensor([[0.3, 0.0], [0.28, 0.1]], dtype=torch.float64)

    def simulate(theta):
        return theta + torch.randn_like(theta) @ factor.T

    prior = {"a": td.Uniform(-20.0, 20.0), "b": td.Uniform(-20.0, 20.0)}
    task = sc.Task("normal", prior, simulate, [3.0, -8.0], summaries=lambda x: x)
    posterior = sc.infer(task, "synthetic-likelihood", 20_000, seed=0)
    assert posterior.simulations <= 20_000 and posterior.ess > 200
    assert_close(posterior.mean, task.observation, atol=0.06, rtol=0)
    assert_close(posterior.std, factor.norm(dim=1), rtol=0.15, atol=0)
    assert torch.corrcoef(posterior.draws.T)[0, 1] == pytest.approx(0.94, abs=0.04)
