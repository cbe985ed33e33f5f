import math

import numpy as np
import pytest
import torch
from assertions import assert_close
from scipy import stats
from torch import distributions as td

import sbicompare as sc

TIMES = [1.0, 2.0, 3.5, 4.0, 6.0, 7.0, 8.0, 9.0]
WALK = np.array(
    [[np.nan, np.nan], [0.9, 1.4], [2.2, np.nan], [1.6, 2.5], [np.nan, np.nan], [3.9, 3.1], [3.6, 4.4], [4.8, 5.0]]
)


def make_random_walk_task():
    model = sc.StateSpace(
        initial=lambda theta: torch.randn(len(theta)),
        step=lambda x, theta, start, end: (
            x + theta[:, 0] * (end - start) + 0.5 * (end - start) ** 0.5 * torch.randn_like(x)
        ),
        observe=lambda x, theta: td.Normal(x[:, None].expand(-1, 2), 1.0),
    )
    return sc.Task("walk", {"drift": td.Normal(0.0, 1.0)}, model, WALK, times=TIMES)


def compute_kalman_log_likelihood(drift):
    mean, variance, total = 0.0, 1.0, 0.0
    for duration, values in zip(np.diff([0, *TIMES]), WALK):
        mean, variance = mean + drift * duration, variance + 0.25 * duration
        for value in values[~np.isnan(values)]:
            total += stats.norm.logpdf(value, mean, math.sqrt(variance + 1))
            gain = variance / (variance + 1)
            mean, variance = mean + gain * (value - mean), variance * (1 - gain)
    return total


@pytest.mark.parametrize("particles", [10, 500])
def test_torch_filter_matches_kalman(particles):
    runs = 200_000 // particles
    estimates = make_random_walk_task().log_likelihood(torch.full((runs, 1), 0.3), particles, seed=0)
    assert float(estimates.logsumexp(0)) - math.log(runs) == pytest.approx(compute_kalman_log_likelihood(0.3), abs=0.04)


def test_pmmh_matches_kalman_posterior_and_evidence():
    grid = np.linspace(-2, 3, 1001)
    density = np.exp(compute_kalman_log_likelihood(grid)) * stats.norm.pdf(grid)
    mean = np.average(grid, weights=density)
    sd = math.sqrt(np.average((grid - mean) ** 2, weights=density))
    posterior = sc.reference(make_random_walk_task(), ess=3000, cache=False)
    assert posterior.info["method"] == "pmmh" and posterior.ess >= 3000 and posterior.info["r_hat"] <= 1.01
    assert posterior.mean.item() == pytest.approx(mean, abs=0.06 * sd)
    assert posterior.std.item() == pytest.approx(sd, rel=0.05)
    assert posterior.info["log_evidence"] == pytest.approx(math.log(np.trapezoid(density, grid)), abs=0.05)
    assert 0 < posterior.info["log_evidence_error"] < 0.05
    assert posterior.log_evidence == posterior.info["log_evidence"]
    assert posterior.log_evidence_error == posterior.info["log_evidence_error"]


def test_pmmh_on_the_outbreak():
    # The moments are from importance sampling with an independent filter.
    posterior, sd = sc.infer("seit4l-3", "pmmh", ess=1500, seed=0), torch.tensor([0.99, 0.58, 0.043])
    assert ((posterior.mean - torch.tensor([6.50, 2.22, 0.689])).abs() < 0.1 * sd).all()
    assert_close(posterior.std, sd, rtol=0.08, atol=0)


def test_pmmh_matches_a_grid_on_ebola():
    task = sc.get_task("ebola")
    posterior = sc.infer(task, "pmmh", ess=1000, seed=0)
    r0, k = np.linspace(1.6, 2.25, 27), np.linspace(0.01, 1, 34)[:-1] + 0.015
    grid = torch.cartesian_prod(torch.from_numpy(r0), torch.from_numpy(k))
    log_likelihood = task.log_likelihood(grid, 256, seed=0)
    expected = sc.Posterior(task.prior.names, grid, log_likelihood.softmax(0))
    assert ((posterior.mean - expected.mean).abs() < 0.12 * expected.std).all()
    assert_close(posterior.std, expected.std, rtol=0.08, atol=0)
    cell_mass = (r0[1] - r0[0]) * (k[1] - k[0]) / (2 * 0.99)
    assert posterior.log_evidence == pytest.approx(float(log_likelihood.logsumexp(0)) + math.log(cell_mass), abs=0.1)


def test_pmmh_rejects_out_of_distribution_counts():
    task = sc.get_task("seit4l")
    with pytest.raises(sc.InferenceError, match=r"unlike any.*No particle filter"):
        sc.reference(task.observe(100 * task.observation))


def test_pmmh_handles_extinction_and_includes_the_jacobian(model):
    text = """
        [priors]
        rate = "Gamma(0.7, 1)"
        [initial]
        X = 3
        [transitions]
        death = "X -> : rate * X"
        [observe]
        alive = "Binomial(X, 1)"
    """
    posterior = sc.infer(model(text, [3, 3, 3, 3]), "pmmh", seed=0)
    assert posterior.draws.min() > 0
    assert stats.kstest(posterior.sample(1000, 0)[:, 0], stats.gamma(0.7, scale=1 / 13).cdf).pvalue > 0.001
    with pytest.raises(
        sc.InferenceError, match=r"Initialisation failed: log_likelihood was -inf at all [\d,]+ prior samples"
    ):
        sc.infer(model(text, [1, 2]), "pmmh", seed=0)


@pytest.mark.parametrize("method", ["pmmh", "tempered-smc"])
def test_likelihood_errors_are_ignored_only_in_the_prior_tails(method):
    def log_likelihood(theta, x):
        return td.Normal(0.0, theta[:, 0], validate_args=True).log_prob(x)

    task = sc.Task("sd", {"sd": td.Normal(6.0, 1.0)}, lambda theta: theta, [6.0], log_likelihood=log_likelihood)
    assert sc.infer(task, method, seed=0, ess=10_000).mean == pytest.approx(6.02, abs=0.04)
    with pytest.raises(sc.InferenceError, match="log-likelihood raised"):
        sc.infer(task.with_prior(sd=td.Normal(1.0, 1.0)), method, seed=0)


@pytest.mark.parametrize("method", ["pmmh", "tempered-smc"])
def test_bimodal_posterior_has_the_exact_mode_weights(method):
    task = sc.Task(
        "square",
        {"a": td.Normal(0.25, 1.0)},
        lambda theta: theta**2 + 0.1 * torch.randn_like(theta),
        [4.0],
        log_likelihood=lambda theta, x: td.Normal(theta[:, 0] ** 2, 0.1).log_prob(x),
    )
    fraction = (sc.infer(task, method, seed=0).sample(4000, 0) > 0).float().mean()
    assert fraction == pytest.approx(1 / (1 + math.exp(-1)), abs=0.03)


def test_tempered_smc_evidence_and_refusals():
    task = sc.get_task("gaussian_linear")
    posterior = sc.infer(task, "tempered-smc", ess=1000, seed=0)
    evidence = td.Normal(0, math.sqrt(0.2)).log_prob(task.observation).sum().item()
    assert posterior.log_evidence == pytest.approx(evidence, abs=0.05)
    assert_close(posterior.mean, task.observation / 2, atol=0.02, rtol=0)
    assert_close(posterior.std, torch.full((10,), math.sqrt(0.05)), atol=0.01, rtol=0)
    with pytest.raises(sc.UnsupportedError, match="Use pmmh"):
        sc.infer("seit4l", "tempered-smc")
    with pytest.raises(sc.InputError, match="no budget"):
        sc.infer(task, "tempered-smc", budget=1000)


def test_a_reference_that_does_not_converge_fails():
    def log_likelihood(theta, x):
        return 30 * torch.sin(1e4 * theta[:, 0]) * torch.sin(1e4 * theta[:, 0] ** 2) + 30 * torch.randn(len(theta))

    task = sc.Task("oscillating", {"a": td.Normal(0.0, 1.0)}, lambda theta: theta, [0.0], log_likelihood=log_likelihood)
    with pytest.raises(sc.InferenceError, match="disagree"):
        sc.reference(task, ess=400)


def test_reference_cache_is_invalidated_when_the_task_changes():
    rows, noise = [], [0.5]

    def log_likelihood(theta, x):
        rows.append(len(theta))
        return td.Normal(theta[:, 0], noise[0]).log_prob(x)

    task = sc.Task(
        "t",
        {"a": td.Normal(0.0, 1.0)},
        lambda theta: theta + torch.randn_like(theta),
        [1.0],
        log_likelihood=log_likelihood,
    )
    first = sc.reference(task)
    rows.clear()
    assert torch.equal(sc.reference(task).draws, first.draws) and sum(rows) < 100
    assert sc.reference(task.observe([-1.0])).mean == pytest.approx(-0.8, abs=0.02)
    assert sc.reference(task.with_prior(a=td.Normal(0.0, 0.5))).mean == pytest.approx(0.5, abs=0.02)
    noise[0] = 1.0
    assert sc.reference(task).mean == pytest.approx(0.5, abs=0.03)
