"""The parts of pmmh, and long runs of the exact methods."""

import math
import time

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch import distributions as td

import sbicompare as sc
from sbicompare.core.model import Likelihood
from sbicompare.core.numerics.chains import compute_bulk_ess
from sbicompare.core.priors.prior import Prior
from sbicompare.core.progress import report_progress
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.engine.threads import use_threads
from sbicompare.inference.exact import checkpoint, monitor
from sbicompare.methods.exact.particle_count import estimate_variance
from sbicompare.methods.exact.pmmh import PMMH
from sbicompare.methods.exact.pool_kernel import move_through_pool
from sbicompare.methods.exact.target import make_exact_target
from sbicompare.methods.samplers.proposals import PriorProposal


def add_filter_noise(log_likelihood, particles_for_unit_variance):
    """An unbiased log-normal estimate. Also returns the work of each call."""
    work = []

    def evaluate(theta, particles):
        work.append(len(theta) * particles)
        variance = particles_for_unit_variance / particles
        return log_likelihood(theta) + math.sqrt(variance) * torch.randn(len(theta)) - variance / 2

    return Likelihood(evaluate, estimated=True), work


@pytest.mark.parametrize("step_count", [1, 6])
def test_small_pools_converge_to_the_posterior(step_count):
    # Resampling a pool this small, without the current state, would leave the mean far below 1.6.
    prior = Prior({"a": td.Normal(0.0, 1.0)})
    likelihood, _ = add_filter_noise(lambda theta: td.Normal(2.0, 0.5).log_prob(theta[:, 0]), 1)
    target = make_exact_target(prior, likelihood, 4)
    with use_seed(0):
        state = target.evaluate(prior.sample_unbounded(1, 3000))
        for _ in range(240 // step_count):
            move, discarded = move_through_pool(target, state, PriorProposal(prior), step_count)
            state = move.state
    for step in (0, -1):
        draws = prior.from_unbounded(move.path[0, :, step])[:, 0]
        assert stats.kstest(draws, stats.norm(1.6, math.sqrt(0.2)).cdf).pvalue > 0.001
    assert not torch.isin(state.z, discarded.state.z).any()


def test_a_pool_is_nearly_as_efficient_as_importance_sampling():
    # With unit variance, importance sampling keeps 1 / e of its points, and one proposal at a time 0.18.
    prior = Prior({"a": td.Normal(0.0, 1.0)})
    target = make_exact_target(prior, add_filter_noise(lambda theta: 0 * theta[:, 0], 1)[0], 1)
    with use_seed(0):
        move, _ = move_through_pool(target, target.evaluate(prior.sample_unbounded(1, 500)), PriorProposal(prior), 400)
    true_ess = 1 / float(move.path.mean(2).square().mean())
    assert 0.28 < true_ess / (move.log_weights.numel() / 500) < 0.42
    assert compute_bulk_ess(move.path[0, :, :, 0]) / 500 == pytest.approx(true_ess, rel=0.2)


def test_a_thin_curved_ridge_has_the_exact_marginal_and_evidence():
    prior = Prior({"a": td.Uniform(1.0, 80.0), "b": td.Uniform(0.0, 1.0)})
    likelihood, work = add_filter_noise(lambda theta: td.Normal(1.0, 0.02).log_prob(theta.prod(1).log()), 200)
    with use_seed(0):
        posterior = PMMH().sample(prior, likelihood, 2000)

    def compute_density(a):  # b integrates out in closed form
        return math.exp(1 + 0.02**2 / 2) / a * stats.norm.cdf((np.log(a) - 1 - 0.02**2) / 0.02) / 79

    grid = np.linspace(1, 80, 20_000)
    cdf = integrate.cumulative_trapezoid(compute_density(grid), grid, initial=0)
    assert posterior.log_evidence == pytest.approx(math.log(cdf[-1]), abs=0.06)
    assert stats.kstest(posterior.sample(1000, 0)[:, 0], lambda a: np.interp(a, grid, cdf / cdf[-1])).pvalue > 0.001
    assert 130 < posterior.info["particles"] < 400
    assert sum(work) / posterior.info["particles"] < 10 * 2000


def test_variance_estimate_ignores_rare_collapses_and_counts_zeros():
    with use_seed(0):
        estimates = 1.5 * torch.randn(2000, 6, dtype=torch.float64) + 100 * torch.randn(2000, 1)
        uniform = torch.rand(2000, 6)
    assert estimate_variance(estimates) == pytest.approx(2.25, rel=0.06)
    assert estimate_variance(estimates.where(uniform > 0.01, -500.0)) == pytest.approx(2.25, rel=0.15)
    assert estimate_variance(estimates.where(uniform > 0.5, -math.inf)) == pytest.approx(2.25 + math.log(2), rel=0.1)


def make_level_task(data, sd):
    def step(state, theta, start, end):
        return theta[:, 0] + torch.randn(len(theta))

    model = sc.StateSpace(lambda theta: torch.zeros(len(theta)), step, lambda state, theta: td.Normal(state, sd))
    return sc.Task("level", {"level": td.Normal(0.0, 1.0)}, model, data)


@pytest.mark.parametrize(
    ("data", "sd", "cause"),
    [
        ([0.1, -0.3, 0.5, 7.5, 0.2, -0.8], 0.3, "arises at time 4, .* observed 7.5"),
        ([0.1, -0.3, 0.5, -1.0, 0.2, -0.8] * 5, 0.0003, "accumulates over the 30 rows"),
    ],
)
def test_a_hopeless_filter_is_refused_with_the_cause(data, sd, cause):
    with pytest.raises(sc.InferenceError, match=cause):
        sc.reference(make_level_task(data, sd), cache=False)


@pytest.mark.parametrize("edit", [False, True])
def test_an_interrupted_run_resumes_to_the_same_draws(edit, monkeypatch, tmp_path):
    monkeypatch.setenv("SBICOMPARE_CACHE", str(tmp_path))
    task, add_values, computed = make_level_task([0.4, 1.1], 0.5), checkpoint.Checkpoint.add_values, []

    def run_reference(task, max_batches=math.inf):
        def count_batch(self, *arguments):
            add_values(self, *arguments)
            computed.append(arguments[0])
            if len(computed) == max_batches:
                raise KeyboardInterrupt

        computed.clear()
        monkeypatch.setattr(checkpoint.Checkpoint, "add_values", count_batch)
        return sc.infer(task, "pmmh", ess=400, seed=3)

    resumed_task = make_level_task([0.4, 1.1], 0.6) if edit else task
    expected, batch_count = run_reference(resumed_task), len(computed)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)
        run_reference(task, max_batches=4)
    with use_threads(2):
        assert torch.equal(run_reference(resumed_task).draws, expected.draws)
    assert len(computed) == (batch_count if edit else batch_count - 4)
    assert not list((tmp_path / "checkpoints").iterdir())


def test_progress_shows_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(monitor, "FIRST_REPORT_SECONDS", 0.2)
    run = monitor.Monitor("pmmh on flu")
    with run.show_progress():
        report_progress("sampling", 1000)
        run.record_work(300, None)
        run.record_work(100, 50.0)
        while not (output := capsys.readouterr().err):
            time.sleep(0.05)
    assert output.startswith("pmmh on flu: sampling; about 5 min left")
