"""sbi's estimators behind `estimator=`, and the densities of fits in natural units."""

import pickle

import numpy as np
import pandas
import pytest
import torch
from assertions import assert_close
from sbi.inference import DirectPosterior, MCMCPosterior
from scipy import stats
from torch import distributions as td

import sbicompare as sc
from sbicompare.core.priors.prior import Prior
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.learning.features import VarianceStabilisingTransform
from sbicompare.methods.neural.estimators.coordinates import Coordinates
from sbicompare.methods.neural.estimators.densities import PosteriorMixture

LOCATION = np.linspace(100, 130, 301)[:-1] + 0.05
RATE = np.linspace(0, 8, 201)[:-1] + 0.02
GRID = torch.cartesian_prod(torch.from_numpy(LOCATION), torch.from_numpy(RATE))
CELL_AREA = 0.1 * 0.04
EXACT = stats.truncnorm(-4 / 5, 26 / 5, loc=104, scale=5), stats.gamma(6, scale=1 / 3)
EXACT_DENSITY = torch.from_numpy(np.outer(EXACT[0].pdf(LOCATION), EXACT[1].pdf(RATE))).flatten()


def simulate(theta):
    waiting_time = td.Gamma(3.0, theta[:, 1]).sample()
    return torch.stack([theta[:, 0] + 5 * torch.randn(len(theta)), waiting_time], 1)


@pytest.fixture(scope="module")
def task():
    return sc.Task("bounded", {"location": td.Uniform(100.0, 130.0), "rate": td.Gamma(3.0, 1.0)}, simulate, [104, 2.0])


@pytest.fixture(scope="module")
def npe_fit(task):
    return sc.fit(task, "npe", 3000, seed=0, ensemble=2, effort=0.1)


def compute_total_variation(log_prob):
    return float((log_prob.softmax(0) - EXACT_DENSITY * CELL_AREA).abs().sum() / 2)


@pytest.mark.parametrize(
    ("name", "estimator", "sbi_class"),
    [
        ("npe", "nsf", "NFlowsFlow"),
        ("npe", "mdn", "MixtureDensityEstimator"),
        ("nle", "maf", "NFlowsFlow"),
        ("nre", "resnet", "RatioEstimator"),
    ],
)
def test_sbi_estimators_are_accurate_and_can_be_saved(name, estimator, sbi_class, task, tmp_path):
    fit = sc.fit(task, name, 3000, seed=0, estimator=estimator, ensemble=1, effort=0.2)
    assert sbi_class in {type(module).__name__ for module in fit.estimator.modules()}
    log_prob = fit.log_prob(GRID)
    assert compute_total_variation(log_prob) < 0.16  # the prior's is 0.56
    fit.save(tmp_path)
    loaded = sc.load_fit(tmp_path, task)
    assert torch.equal(loaded.log_prob(GRID[::100]), fit.log_prob(GRID[::100]))
    assert_close(loaded.posterior(ess=1000, seed=0).mean, log_prob.softmax(0) @ GRID, rtol=0.04, atol=0)


def test_npe_density_is_normalised_in_natural_units(npe_fit):
    log_prob = npe_fit.log_prob(GRID, [104, 2.0])
    assert float(log_prob.exp().sum()) * CELL_AREA == pytest.approx(1, abs=0.01)
    assert compute_total_variation(log_prob) < 0.1
    assert npe_fit.log_prob(pandas.DataFrame({"rate": [2.0], "location": [105.0]})) == npe_fit.log_prob([105.0, 2.0])
    assert npe_fit.log_prob([[99.0, 1.0], [104.0, -1.0]]).tolist() == [-torch.inf] * 2
    narrower = npe_fit.with_prior(location=td.Uniform(105.0, 120.0)).log_prob(GRID).exp()
    assert float(narrower.sum()) * CELL_AREA == pytest.approx(1, abs=0.02)
    assert not narrower[GRID[:, 0] < 105].any()


def test_to_sbi_gives_a_direct_posterior_for_npe(npe_fit):
    posterior = pickle.loads(pickle.dumps(npe_fit.to_sbi()))
    assert type(posterior) is DirectPosterior
    torch.manual_seed(0)
    draws = posterior.sample((2000,), show_progress_bars=False)
    assert_close(draws.mean(0), torch.tensor([each.mean() for each in EXACT]), rtol=0, atol=0.5)
    other = torch.tensor([120.0, 1.0])
    assert_close(posterior.log_prob(draws[:9], other[None]), npe_fit.log_prob(draws[:9], other), rtol=0, atol=1e-3)


def test_to_sbi_gives_an_mcmc_posterior_for_nre(task):
    fit = sc.fit(task, "nre", 3000, seed=0, ensemble=1, effort=0.1)
    posterior = fit.to_sbi()
    assert type(posterior) is MCMCPosterior
    assert compute_total_variation(posterior.potential(GRID.float()).double()) < 0.1
    with use_seed(0):
        draws = posterior.sample((8,), warmup_steps=6, num_chains=1, init_strategy="proposal", show_progress_bars=False)
    assert 100 < draws[:, 0].min() < draws[:, 0].median() < 112


def test_stock_options_reach_sbi(task):
    options = {"estimator": "mdn", "network": {"num_components": 2}, "training": {"max_num_epochs": 15}}
    fit = sc.fit(task, "npe-stock", 2000, seed=0, **options)
    network = fit.estimator.posterior.posterior_estimator
    assert type(network).__name__ == "MixtureDensityEstimator" and network.net.num_components == 2
    assert float(fit.log_prob(GRID).exp().sum()) * CELL_AREA == pytest.approx(1, abs=0.03)
    ratio = sc.fit(
        task,
        "nre-stock",
        2000,
        seed=0,
        variant="NRE_A",
        estimator="mlp",
        training={"max_num_epochs": 15, "learning_rate": 5e-3},
    )
    assert compute_total_variation(ratio.log_prob(GRID)) < 0.16


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("npe", {"estimator": "resnet"}, "estimator 'resnet'"),
        ("snre", {"estimator": "nsf"}, "estimator 'nsf'"),
        ("nre-stock", {"variant": "NPE_C"}, "variant 'NPE_C'"),
        ("npe-stock", {"network": {"width": 3}}, "width"),
        ("nle-stock", {"training": {"epochs": 3}}, "training keyword 'epochs'"),
    ],
)
def test_unknown_settings_are_refused_before_any_simulation(name, options, message):
    with pytest.raises(sc.InputError, match=message):
        sc.method(name, **options)


def test_likelihood_summaries_are_explicit_and_labelled(task):
    series = sc.get_task("seit4l")
    assert sc.fit(series, "npe", 100, seed=0, ensemble=1, effort=0.01).estimator.inputs.compression is None
    assert sc.method("snre", summaries="likelihood", label="mine").label == "mine (hybrid)"
    with pytest.raises(sc.UnsupportedError, match="needs a series"):
        sc.fit(task, "npe", 100, summaries="likelihood")
    with pytest.raises(sc.UnsupportedError, match="no density"):
        sc.fit(task, "rejection-abc", 300, seed=0, learn=False).log_prob(GRID)


def test_components_of_negligible_weight_give_no_draws():
    prior = Prior({"a": td.Normal(0.0, 1.0)})
    network, condition = PosteriorMixture(Coordinates(prior), 1, torch.nn.Identity(), 1, 3, 2e-3), torch.zeros(1, 1)
    with torch.no_grad(), use_seed(0):
        # Each row is a component's logit (times 10), mean, log precision factor and unused upper entry.
        logits = 10 * torch.tensor([0.989, 0.01, 0.001]).log()
        network.net.layer.bias.copy_(
            torch.column_stack([logits, torch.tensor([0.0, 20, 50]), torch.zeros(3, 2)]).flatten()
        )
        draws = network.sample((50_000,), condition)
        density = network.log_prob(torch.arange(-10, 60, 0.1)[:, None, None], condition).exp()
    assert draws.max() < 30 and (draws > 10).double().mean() == pytest.approx(0.01, rel=0.15)
    assert density.sum() * 0.1 == pytest.approx(1, abs=1e-4) and density[400:].sum() < 1e-6


def test_counts_over_many_orders_of_magnitude_keep_small_values_apart():
    task = sc.Task("rates", {"a": td.Normal(0.0, 5.0)}, lambda theta: torch.poisson(theta.exp()), [3.0])
    transform = VarianceStabilisingTransform(task.layout).calibrate(task.simulate(task.prior.sample(2000, 0), 0))
    counts = torch.tensor([[0.0], [1.0], [4.0], [5000.0]], dtype=torch.float64)
    assert (transform(counts).diff(dim=0) > 0.25).all()
    assert_close(transform.inverse(transform(counts)).round(), counts)


def test_to_sbi_refuses_mcmc_on_a_simplex():
    task = sc.Task(
        "shares", {"w": td.Dirichlet(torch.ones(3))}, lambda theta: theta + torch.randn_like(theta), [0, 0, 1]
    )
    with pytest.raises(sc.UnsupportedError, match="constrain one another"):
        sc.fit(task, "nle", 100, seed=0, estimator="mdn", ensemble=1, effort=0.01).to_sbi()
