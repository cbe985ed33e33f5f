"""The contract of every registered method, and its accuracy on edge cases."""

import pickle
import random
from functools import partialmethod

import numpy as np
import pytest
import torch
from assertions import assert_close
from sbi.inference import NLE, NPE, NRE, MCMCPosterior
from sbi.samplers.mcmc import SliceSamplerVectorized
from scipy import stats
from torch import distributions as td

import sbicompare as sc
from sbicompare.methods.registry import METHODS

EXACT = ("pmmh", "tempered-smc")
ABC = ("rejection-abc", "smc-abc", "mcmc-abc")
IN_PROCESS = [name for name, (path, _) in METHODS.items() if not path.startswith("external.")]
NATIVE = [name for name in IN_PROCESS if name not in (*EXACT, "prior") and not name.endswith("-stock")]


def make_fast_options(name, effort=0.2):
    """Options that shorten training, which these small problems do not need in full."""
    if name.endswith("-stock"):
        return {"ess": 200}
    if name in (*ABC, *EXACT, "prior", "synthetic-likelihood"):
        return {"ess": 1000}
    return {"ess": 1000, "ensemble": 1, "effort": effort} | ({"rounds": 2} if name.startswith("sn") else {})


def shorten_warm_up(monkeypatch, step_count, **options):
    """sbi's slice sampler gets this many steps to tune its brackets, and as many to warm up."""
    monkeypatch.setattr(
        MCMCPosterior, "sample", partialmethod(MCMCPosterior.sample, warmup_steps=step_count, **options)
    )
    initialise = partialmethod(SliceSamplerVectorized.__init__, tuning=step_count)
    monkeypatch.setattr(SliceSamplerVectorized, "__init__", initialise)


def get_global_state():
    return pickle.dumps(
        (torch.get_rng_state().tolist(), np.random.get_state(), random.getstate(), torch.get_num_threads())
    )


def assert_gaussian(posterior, mean=(0.8, -0.4), sd=(0.2**0.5, 0.2**0.5)):
    assert_close(posterior.mean, torch.tensor(mean), atol=0.13, rtol=0)
    assert_close(posterior.std, torch.tensor(sd), rtol=0.22, atol=0)


@pytest.mark.parametrize("name", IN_PROCESS)
def test_contract(name, gaussian, tmp_path, monkeypatch, capfd):
    rows = []

    def simulator(theta):
        rows.append(len(theta))
        return theta + 0.5 * torch.randn_like(theta)

    task = gaussian if name in EXACT else sc.Task("counted", gaussian.prior, simulator, gaussian.observation)
    if name == "nle-stock":  # nre-stock runs the same slice sampler's full warm-up, on a cheaper network
        shorten_warm_up(monkeypatch, 20)
    monkeypatch.chdir(tmp_path)
    before = get_global_state()
    posterior = sc.infer(task, name, None if name in EXACT else 2150, seed=0, **make_fast_options(name))
    assert get_global_state() == before and not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")
    assert posterior.simulations == sum(rows) <= 2150 and posterior.seconds > 0 and not posterior.warnings
    assert_gaussian(posterior, *([(0.0, 0.0), (1.0, 1.0)] if name == "prior" else []))


@pytest.mark.parametrize("name", IN_PROCESS)
def test_same_seed_gives_the_same_draws(name, gaussian, monkeypatch):
    options = make_fast_options(name, effort=0.01) | {"ess": 20}
    # sbi's training and warm-up would dominate the cost. `test_contract` trains in full.
    shorten_warm_up(monkeypatch, 2, num_chains=2)
    for trainer in (NPE, NLE, NRE):
        monkeypatch.setattr(trainer, "train", partialmethod(trainer.train, max_num_epochs=5))
    first, again = (sc.infer(gaussian, name, None if name in EXACT else 300, 1, **options).draws for _ in range(2))
    assert torch.equal(first, again)


@pytest.mark.parametrize("name", ["npe", "nle", "nre"])
def test_default_settings_match_a_conjugate_posterior(name):
    def simulator(theta):
        return torch.stack([torch.poisson(4 * theta[:, 0]), theta[:, 1] + 0.5 * torch.randn(len(theta))], 1)

    task = sc.Task("conjugate", {"rate": td.Gamma(3.0, 1.0), "level": td.Uniform(0.0, 3.0)}, simulator, [9.0, 0.4])
    posterior = sc.infer(task, name, 1000, seed=0)
    assert not posterior.warnings
    marginals = stats.gamma(3 + 9, scale=1 / (1 + 4)), stats.truncnorm(-0.8, 5.2, loc=0.4, scale=0.5)
    for draws, expected in zip(posterior.sample(4000, 0).T.numpy(), marginals):
        assert stats.kstest(draws, expected.cdf).statistic < 0.1
        assert draws.std() == pytest.approx(expected.std(), rel=0.15)


@pytest.mark.parametrize("name", NATIVE)
def test_failed_simulations_are_evidence(name):
    def simulator(theta):
        return torch.randn_like(theta).where(torch.rand_like(theta) < theta, torch.nan)

    task = sc.Task("failing", {"p": td.Uniform(0.0, 1.0)}, simulator, [0.1])
    assert sc.infer(task, name, 5000, seed=0, **make_fast_options(name, 0.1)).mean == pytest.approx(2 / 3, abs=0.05)


@pytest.mark.parametrize("name", ["rejection-abc", "smc-abc", "npe", "snle", "nre-stock"])
def test_simulator_that_always_fails_gives_an_error(name):
    task = sc.Task("broken", {"p": td.Uniform(0.0, 1.0)}, lambda theta: theta * torch.nan, [0.1])
    with pytest.raises(sc.InferenceError, match="NaN or infinity in all"):
        sc.infer(task, name, 1000, seed=0)


@pytest.mark.parametrize("name", ["rejection-abc", "smc-abc", "npe", "nle", "nre", "tempered-smc"])
def test_missing_values_are_marginalised(name, gaussian):
    posterior = sc.infer(
        gaussian.observe([1.0, np.nan]), name, None if name in EXACT else 4000, seed=0, **make_fast_options(name, 0.4)
    )
    assert_gaussian(posterior, (0.8, 0.0), (0.2**0.5, 1.0))


def test_stock_methods_refuse_missing_values(gaussian):
    with pytest.raises(sc.UnsupportedError, match="missing values"):
        sc.infer(gaussian.observe([1.0, np.nan]), "npe-stock", 200)


def make_binomial_task(trials=10):
    return sc.Task(
        "coin", {"p": td.Uniform(0.0, 1.0)}, lambda theta: td.Binomial(trials, theta).sample(), [7], values="counts"
    )


@pytest.mark.parametrize("name", ABC)
def test_exact_matching_is_exact(name):
    posterior = sc.infer(make_binomial_task(), name, 60_000, seed=0, epsilon=0)
    assert posterior.info["epsilon"] == 0
    assert stats.kstest(posterior.sample(2000, 0)[:, 0], stats.beta(8, 4).cdf).pvalue > 0.001


def test_nle_learns_an_underdispersed_count():
    posterior = sc.infer(make_binomial_task(), "nle", 5000, seed=0, **make_fast_options("nle"))
    assert posterior.mean == pytest.approx(8 / 12, abs=0.02) and posterior.std == pytest.approx(
        stats.beta(8, 4).std(), rel=0.1
    )


@pytest.mark.parametrize("name", ["npe", "nle"])
@pytest.mark.parametrize("structure", ["series", "set"])
def test_mixed_channels_with_missing_values(name, structure):
    def simulator(theta):
        rate, level = theta[:, None].expand(-1, 8, -1).unbind(2)
        return torch.stack([torch.poisson(rate), level + torch.randn_like(level)], 2)

    data = torch.tensor([[4, 3, np.nan, 6, 2, 5, 3, 4], [np.nan, 0.9, 1.2, -0.3, 0.4, 1.9, 0.1, 0.6]]).T
    prior = {"rate": td.Gamma(3.0, 1.0), "level": td.Normal(0.0, 1.0)}
    task = sc.Task("mixed", prior, simulator, data, structure=structure, values=("counts", "real"))
    posterior = sc.infer(task, name, 4000, seed=0, **make_fast_options(name))
    assert_close(posterior.mean, torch.tensor([30 / 8, 4.8 / 8]), atol=0.17, rtol=0)
    assert_close(posterior.std, torch.tensor([30**0.5 / 8, 8**-0.5]), rtol=0.2, atol=0)


@pytest.mark.parametrize("name", ["rejection-abc", "smc-abc", "npe", "nle", "nre"])
def test_both_modes_are_found(name):
    task = sc.Task(
        "square", {"a": td.Uniform(-2.0, 2.0)}, lambda theta: theta**2 + 0.2 * torch.randn_like(theta), [2.0]
    )
    draws = sc.infer(task, name, 4000, seed=0, **make_fast_options(name, 0.3)).sample(2000, 0)
    assert (draws > 0).float().mean() == pytest.approx(0.5, abs=0.15)
    assert ((draws.abs() - 2**0.5).abs() < 0.25).float().mean() > 0.93


@pytest.mark.parametrize("name", ["snpe", "snle", "snre"])
def test_posterior_at_the_prior_boundary(name):
    task = sc.Task("edge", {"a": td.Uniform(0.0, 1.0)}, lambda theta: theta + 0.05 * torch.randn_like(theta), [1.0])
    posterior = sc.infer(task, name, 2000, seed=0, **make_fast_options(name))
    assert posterior.draws.max() < 1 and posterior.mean == pytest.approx(1 - 0.05 * (2 / np.pi) ** 0.5, abs=0.012)


def test_smc_abc_weights_and_history(gaussian):
    posterior = sc.infer(gaussian, "smc-abc", 40_000, seed=0, textbook=True, particles=2000)
    assert_close(posterior.mean, torch.tensor([0.8, -0.4]), atol=0.05, rtol=0)
    # Accepting a disc of radius r blurs the data by a variance of r^2 / 4.
    noise = 0.25 + 1.25 * posterior.info["epsilon"] ** 2 / 4
    assert_close(posterior.std, torch.full((2,), (noise / (1 + noise)) ** 0.5), rtol=0.07, atol=0)
    tolerances = [generation["epsilon"] for generation in posterior.info["history"]]
    assert len(tolerances) > 3 and tolerances == sorted(tolerances, reverse=True)


def test_budget_error_names_the_minimum(gaussian):
    with pytest.raises(sc.InputError, match="smallest workable budget is 2000"):
        sc.infer(gaussian, "smc-abc", 1999, particles=500)
    assert sc.infer(gaussian, "smc-abc", 2000, seed=0, particles=500, textbook=True).simulations == 2000


@pytest.mark.parametrize("distance", ["l1", "l2", "mahalanobis"])
def test_summaries_are_scaled_and_constant_ones_ignored(gaussian, distance):
    def summaries(x):
        return torch.column_stack([1e4 * x[:, 0], x[:, 1], torch.ones(len(x))])

    posterior = sc.infer(
        gaussian, "rejection-abc", 20_000, 0, summaries=summaries, distance=distance, quantile=0.02, textbook=True
    )
    assert len(posterior.draws) == 400
    assert_gaussian(posterior)


@pytest.mark.parametrize("name", ABC)
def test_a_distance_that_is_sometimes_nan(name, gaussian):
    def distance(x, observation):
        return (x - observation).norm(dim=1).where(torch.rand(len(x)) < 0.7, torch.nan)

    posterior = sc.infer(gaussian, name, 10_000, seed=0, distance=distance)
    assert 0 < posterior.info["epsilon"] < np.inf
    assert_gaussian(posterior)


@pytest.mark.parametrize("name", ["rejection-abc", "npe", "nle"])
def test_an_embedding_reads_images(name):
    def simulator(theta):
        return theta[:, :, None, None] + 3 * torch.randn(len(theta), 1, 6, 6)

    embedding = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), torch.nn.AdaptiveAvgPool2d(1))
    untrained = embedding[0].weight.clone()
    observation = 1 + 3 * (torch.arange(36.0) % 2 * 2 - 1).reshape(1, 6, 6)
    task = sc.Task("image", {"a": td.Normal(0.0, 1.0)}, simulator, observation, embedding=embedding)
    assert_gaussian(sc.infer(task, name, 3000, seed=0, **make_fast_options(name)), (0.8,), (0.2**0.5,))
    assert torch.equal(embedding[0].weight, untrained)


@pytest.mark.parametrize("name", ["rejection-abc", "smc-abc", "npe", "tempered-smc"])
def test_outlying_observation_gives_a_warning(name, gaussian):
    task = gaussian.observe([400.0, 0.0] if name not in EXACT else [30.0, 0.0])
    with pytest.warns(sc.InferenceWarning, match="unlike any"):
        posterior = sc.infer(task, name, None if name in EXACT else 1000, seed=0, **make_fast_options(name, 0.02))
    assert "unlike any" in repr(posterior)


class OverBudgetMethod:
    def run(self, problem, simulator, observation, ess):
        simulator(problem.prior.sample(simulator.budget + 1))


def test_the_budget_is_enforced(gaussian):
    with pytest.raises(sc.InferenceError, match="101 simulations with 100"):
        sc.infer(gaussian, OverBudgetMethod(), 100)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "smc_abc"}, "Did you mean 'smc-abc'"),
        ({"method": "npe", "epochs": 3}, "Unknown option"),
        ({"method": "npe", "budget": 1e12}, "budget must be"),
        ({"method": "npe", "budget": 5}, "smallest workable budget is 100"),
        ({"method": "npe", "summaries": "basic"}, "Unknown summaries"),
        ({"method": "rejection-abc", "epsilon": -1}, "epsilon must be"),
        ({"method": object()}, "A method is"),
    ],
)
def test_invalid_arguments(gaussian, arguments, message):
    with pytest.raises(sc.InputError, match=message):
        sc.infer(gaussian, **arguments)


def test_snpe_resolves_a_posterior_far_narrower_than_the_prior():
    task = sc.Task(
        "wide", {"mu": td.Uniform(-500.0, 500.0)}, lambda theta: theta + 0.5 * torch.randn_like(theta), [3.0]
    )
    posterior = sc.infer(task, "snpe", 3000, seed=0, ensemble=1, effort=0.1, ess=1000)
    assert posterior.mean.item() == pytest.approx(3, abs=0.2) and posterior.std.item() == pytest.approx(0.5, rel=0.25)
