import math
import random

import arviz
import numpy as np
import pytest
import torch
from assertions import assert_close
from scipy import stats
from torch import distributions as td

import sbicompare as sc
from sbicompare.core.numerics.chains import compute_bulk_ess, compute_r_hat
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.core.storage import save_posterior
from sbicompare.tasks.simulations import simulate_prior

SCALARS = {
    "normal": (td.Normal(1.0, 2.0), stats.norm(1, 2)),
    "uniform": (td.Uniform(-1, 3), stats.uniform(-1, 4)),
    "beta": (td.Beta(2.0, 5.0), stats.beta(2, 5)),
    "gamma": (td.Gamma(3.0, 2.0), stats.gamma(3, scale=0.5)),
    "lognormal": (td.LogNormal(0.5, 0.7), stats.lognorm(0.7, scale=math.exp(0.5))),
    "truncated": (sc.TruncatedNormal(3, 2, low=1), stats.truncnorm(-1, np.inf, 3, 2)),
    "far tail": (sc.TruncatedNormal(0, 1, low=9, high=10), stats.truncnorm(9, 10)),
    "weibull": (td.Weibull(2.0, 1.5), stats.weibull_min(1.5, scale=2)),
    "log-uniform": (
        td.TransformedDistribution(td.Uniform(0.0, 2.0), td.ExpTransform()),
        stats.loguniform(1, math.e**2),
    ),
    "scipy": (stats.skewnorm(4), stats.skewnorm(4)),
}


@pytest.mark.parametrize("name", SCALARS)
def test_prior_matches_scipy(name):
    distribution, truth = SCALARS[name]
    prior = sc.Prior({"p": distribution})
    theta = prior.sample(4000, seed=0)
    assert stats.kstest(theta[:, 0], truth.cdf).pvalue > 0.001
    np.testing.assert_allclose(prior.log_prob(theta), truth.logpdf(theta[:, 0]), atol=1e-3)
    np.testing.assert_allclose(prior.from_unbounded(prior.to_unbounded(theta)), theta, rtol=1e-4, atol=1e-5)
    # The density of z, with its Jacobian, must carry the same mass below each point.
    z = torch.linspace(-12, 12, 4001, dtype=torch.float64)[:, None]
    mass = torch.cumulative_trapezoid(prior.log_prob_unbounded(z).exp(), z[:, 0])
    np.testing.assert_allclose(mass, truth.cdf(prior.from_unbounded(z)[1:, 0]), atol=2e-3)


def test_extreme_points_stay_inside_the_support():
    prior = sc.Prior({"rate": td.Beta(0.5, 0.5), "size": td.Gamma(0.3, 1.0)})
    theta = prior.from_unbounded(torch.tensor([[-60.0, -60.0], [60.0, 60.0]]))
    assert prior.log_prob(theta).isfinite().all()
    assert prior.log_prob(torch.tensor([[1.5, 1.0]])) == -math.inf


def test_multivariate_entries():
    covariance = torch.tensor([[1.0, 0.8], [0.8, 2.0]])
    prior = sc.Prior({"m": td.MultivariateNormal(torch.ones(2), covariance), "w": stats.dirichlet([2, 3, 5])})
    assert (prior.names, prior.dimension) == (("m_1", "m_2", "w_1", "w_2", "w_3"), 4)
    theta = prior.sample(20_000, seed=0)
    assert_close(theta[:, :2].T.cov(), covariance, atol=0.05, rtol=0)
    assert_close(theta[:, 2:].mean(0), torch.tensor([0.2, 0.3, 0.5]), atol=0.01, rtol=0)
    assert_close(prior.from_unbounded(prior.to_unbounded(theta)), theta, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("distribution", "cause"),
    [
        (td.Uniform(5, 1, validate_args=False), "lower bound is above"),
        (td.Uniform(2, 2, validate_args=False), r"fix\(\)"),
        (td.Normal(0, -1, validate_args=False), "scale"),
        (stats.uniform(2, 0), r"fix\(\)"),
        (td.Poisson(3.0), "not continuous"),
        (0.5, r"fix\(\)"),
    ],
)
def test_bad_prior_names_the_parameter(distribution, cause):
    with pytest.raises(sc.InputError, match=f"'rate'.*{cause}"):
        sc.Prior({"rate": distribution})


def test_use_seed_is_reproducible_and_restores_state():
    def draw():
        return torch.rand(1).item(), np.random.rand(), random.random()

    with use_seed(5):
        expected = draw(), draw()
    with use_seed(5):
        first = draw()
        with use_seed(1):
            draw()
        assert (first, draw()) == expected


def test_smaller_budget_is_a_prefix_of_a_larger_one(gaussian):
    small, large = simulate_prior(gaussian, 500, 0), simulate_prior(gaussian, 3000, 0)
    assert torch.equal(small.x, large.x[:500]) and torch.equal(small.theta, large.theta[:500])
    assert len(large.x.unique(dim=0)) == 3000


def test_weighted_posterior():
    posterior = sc.Posterior(["a"], [[0.0], [1.0], [2.0], [1.0], [9.0]], [1, 1, 2, 4, 0])
    assert posterior.mean.item() == pytest.approx(9 / 8)
    assert posterior.std.item() == pytest.approx(math.sqrt(13 / 8 - 81 / 64))
    assert posterior.ess == pytest.approx(64 / 30)
    assert posterior.sample(8, seed=0)[:, 0].long().bincount().tolist() == [1, 5, 2]


def test_sample_minimises_duplicates():
    posterior = sc.Posterior(["a"], torch.arange(100.0).repeat(3)[:, None])
    assert len(posterior.sample(100, seed=0).unique()) == 100


def test_exports_and_round_trip(tmp_path):
    posterior = sc.Posterior(["a", "b"], torch.arange(400.0).reshape(200, 2), chains=4, info={"r_hat": 1.0})
    assert posterior.to_arviz().posterior["b"].values[1, 0] == 101
    assert list(posterior.to_pandas(10).columns) == ["a", "b"]
    save_posterior(tmp_path / "p.npz", posterior)
    loaded = sc.load_posterior(tmp_path / "p.npz")
    assert torch.equal(loaded.draws, posterior.draws)
    assert (loaded.names, loaded.ess, loaded.chains, loaded.info) == (("a", "b"), posterior.ess, 4, {"r_hat": 1.0})


@pytest.mark.parametrize(("shift", "stretch"), [(0, 1), (0.5, 1), (0, 3)])
def test_r_hat_and_ess_match_arviz(shift, stretch):
    noise = np.random.default_rng(0).standard_t(3, (4, 2000))
    chains = np.zeros_like(noise)
    for step in range(1, 2000):
        chains[:, step] = 0.8 * chains[:, step - 1] + noise[:, step]
    chains[0] = shift + stretch * chains[0]
    assert compute_r_hat(torch.tensor(chains)).item() == pytest.approx(arviz.rhat(chains), abs=1e-3)
    assert compute_bulk_ess(torch.tensor(chains)).item() == pytest.approx(arviz.ess(chains), rel=0.03)
