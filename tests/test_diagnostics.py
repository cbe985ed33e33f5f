import math

import numpy as np
import pytest
import torch
from scipy import signal, stats
from torch import distributions as td

import sbicompare as sc
from sbicompare.diagnostics.outliers import KNNOutlierDetector
from sbicompare.diagnostics.uniformity import get_uniformity_test
from sbicompare.inference import calibration

COVARIANCE = torch.full((3, 3), 0.9) + 0.1 * torch.eye(3)
NOISE = td.MultivariateNormal(torch.zeros(3), COVARIANCE * 0.3)
POSTERIOR = (torch.eye(3) + NOISE.precision_matrix).inverse()


def sample_normals(seed, rows=5000, columns=3):
    return np.random.default_rng(seed).standard_normal((rows, columns))


def sample_same_distribution(kind, seed):
    draws = sample_normals(seed, 10_000)
    if kind == "repeated":
        return np.random.default_rng(seed).permutation(draws[:2000].repeat(5, 0))
    if kind == "chain":
        return signal.lfilter([math.sqrt(1 - 0.95**2)], [1, -0.95], draws, axis=0)
    if kind == "weighted":  # importance draws from a wider, shifted normal
        draws = 0.5 + 1.5 * draws
        return sc.Posterior(
            "abc", draws, np.exp((stats.norm.logpdf(draws) - stats.norm.logpdf(draws, 0.5, 1.5)).sum(1))
        )
    return draws


@pytest.mark.parametrize(
    ("kind", "ess"), [("independent", 10_000), ("repeated", 2000), ("chain", 256), ("weighted", 4600)]
)
def test_c2st_of_one_distribution(kind, ess):
    result = sc.c2st(sample_same_distribution(kind, 0), sample_same_distribution(kind, 1))
    assert result.accuracy == pytest.approx(0.5, abs=0.03) and result.self_accuracy == pytest.approx(0.5, abs=0.05)
    assert result.p_value > 0.01 and result.interval[0] < 0.5 < result.interval[1]
    assert result.ess[1] == pytest.approx(ess, rel=0.35) and result.enough_draws == (kind != "chain")


def test_c2st_of_rows_sorted_by_value_or_by_mode():
    first, second = sample_normals(0), sample_normals(1)
    assert sc.c2st(first, np.unique(second, axis=0), against_itself=False).accuracy == pytest.approx(0.5, abs=0.02)
    first[::2] += 6
    second[:2500] += 6
    assert sc.c2st(first, second, against_itself=False).accuracy == pytest.approx(0.5, abs=0.03)


def test_c2st_of_a_sample_against_itself():
    assert sc.c2st(sample_normals(0), sample_normals(0)[::-1], against_itself=False).accuracy == pytest.approx(
        0.5, abs=0.01
    )


@pytest.mark.parametrize(("shift", "scale", "best"), [(0.3, 1, 0.5596), (1, 1, 0.6915), (0, 1.5, 0.5968)])
def test_c2st_is_near_the_bayes_accuracy(shift, scale, best):
    other = sample_normals(1, 10_000, 6)
    other[:, 0] = shift + scale * other[:, 0]
    result = sc.c2st(1e4 + sample_normals(0, 10_000, 6), 1e4 + other, against_itself=False)
    assert result.accuracy == pytest.approx(best, abs=0.015) and result.p_value < 1e-6


def test_c2st_uses_weights_and_matches_names():
    draws = sample_normals(1)
    tilted = sc.Posterior("abc", draws, np.exp(draws[:, 0]))  # a shift of one sd
    assert sc.c2st(sample_normals(0), tilted, against_itself=False).accuracy == pytest.approx(0.69, abs=0.03)
    first, second = (
        sc.Posterior("abc", sample_normals(0) + 5 * np.eye(3)[0]),
        sc.Posterior("cba", draws + 5 * np.eye(3)[2]),
    )
    assert sc.c2st(first, second, against_itself=False).accuracy < 0.53
    assert sc.c2st(first.to_pandas(), second.to_pandas(), against_itself=False).accuracy < 0.53
    with pytest.raises(sc.InputError, match="3 and 2 parameters"):
        sc.c2st(draws, draws[:, :2])


def test_errors():
    result = sc.errors(
        sc.Posterior("abc", 2 * sample_normals(0)), sc.Posterior("abc", 2 * sample_normals(1) + [6, 0, 0])
    )
    assert result.mean_error == pytest.approx(3, abs=0.1) and result.sd_error < 0.05
    assert result.sliced_wasserstein == pytest.approx(3 / math.sqrt(3), rel=0.1)


def test_width_factor_is_symmetric_and_ignores_the_sd_of_heavy_tails():
    reference = sc.Posterior("abc", sample_normals(0))
    for scale in (3, 1 / 3):
        result = sc.errors(reference, sc.Posterior("abc", sample_normals(1) * [1, scale, 1]))
        assert result.width_factor == pytest.approx(3, rel=0.05)
    first, second = (sc.Posterior("a", np.random.default_rng(seed).standard_cauchy((20_000, 1))) for seed in (0, 1))
    result = sc.errors(first, second)
    assert result.sd_error > 0.3 and result.width_factor < 1.05


def test_uniformity_band_is_simultaneous():
    test, ranks = get_uniformity_test(100), np.random.default_rng(1).random((100, 4000))
    lower, upper = test.band(0.05)
    curves = test.ecdf(ranks)
    assert ((curves < lower - 1e-9) | (curves > upper + 1e-9)).any(1).mean() == pytest.approx(0.05, abs=0.012)
    assert (test.p_values(ranks) <= 0.05).mean() == pytest.approx(0.05, abs=0.012)


def make_correlated_task():
    prior = dict.fromkeys("abc", td.Normal(0.0, 1.0))
    return sc.Task("correlated", prior, lambda theta: theta + NOISE.sample((len(theta),)), [0.5, -0.2, 0.1])


@pytest.fixture(scope="module", autouse=True)
def share_regressors():
    """SBC's regressor depends on the task and the seed alone, so tests of one task share it."""
    regressors, train_regressor = {}, calibration.train_regressor

    def get_regressor(task, seed):
        if (task.name, seed) not in regressors:
            regressors[task.name, seed] = train_regressor(task, seed)
        return regressors[task.name, seed]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibration, "train_regressor", get_regressor)
        yield


class Distorted:
    """The exact posterior, changed in one way."""

    def __init__(self, scale=1.0, bias=0.0, independent=False, failing=0.0):
        covariance = POSTERIOR.diag().diag() if independent else POSTERIOR
        self.noise = td.MultivariateNormal(bias * POSTERIOR.diag().sqrt(), scale**2 * covariance)
        self.failing = failing

    def fit(self, problem, simulations):
        return self

    def posteriors(self, observations, ess):
        return [
            sc.Posterior("abc", mean + self.noise.sample((ess,)))
            if torch.rand(()) >= self.failing
            else sc.InferenceError("lost")
            for mean in observations @ NOISE.precision_matrix @ POSTERIOR
        ]


def test_sbc_passes_the_exact_posterior():
    result = sc.sbc(make_correlated_task(), Distorted(), 100, datasets=600, seed=0)
    assert result.passed and result.verdict == "calibrated"
    assert list(result.coverage(0.9).values()) == pytest.approx([0.9] * 3, abs=0.04)
    assert result.contraction["a"] == pytest.approx(1 - POSTERIOR[0, 0].item(), abs=0.02)
    assert stats.kstest(result.tarp, "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    ("method", "verdict"),
    [
        ("prior", "ignoring the data"),
        (Distorted(scale=0.7), "too narrow (a, b, c)"),
        (Distorted(scale=1.5), "too wide (a, b, c)"),
        (Distorted(bias=0.4), "biased high (a, b, c)"),
        (Distorted(independent=True), "fit to data"),
    ],
)
def test_sbc_classifies_the_miscalibration(method, verdict):
    result = sc.sbc(make_correlated_task(), method, 100, datasets=200, seed=0, workers=1)
    assert not result.passed and verdict in result.verdict
    if method == "prior":
        assert stats.kstest(result.tarp, "uniform").pvalue < 1e-6


def test_sbc_rejects_the_prior_when_posterior_means_are_constant():
    task = sc.Task("square", {"a": td.Normal(0.0, 1.0)}, lambda theta: theta**2 + 0.2 * torch.randn_like(theta))
    assert not sc.sbc(task, "prior", datasets=200, seed=0, workers=1).passed


def test_contraction_under_a_heavy_tailed_prior():
    task = sc.Task("scale", {"s": td.HalfCauchy(1.0)}, lambda theta: theta.log() + torch.randn_like(theta))
    assert sc.sbc(task, "prior", datasets=100, seed=0, workers=1).contraction["s"] == pytest.approx(0, abs=0.06)


def test_sbc_counts_failed_datasets():
    result = sc.sbc(make_correlated_task(), Distorted(failing=0.1), 100, datasets=200, seed=0)
    assert result.datasets == 200 and 12 <= result.failures["lost"] == result.failed <= 30
    assert not result.passed and f"{result.failed} of 200 datasets failed" in result.verdict


def test_sbc_reruns_a_sequential_method(gaussian):
    assert sc.sbc(gaussian, "smc-abc", 2000, datasets=60, seed=0, workers=1, learn=False).passed


def test_lc2st():
    exact, biased = (
        sc.lc2st(sc.fit(make_correlated_task(), method, 100, seed=0), seed=0)
        for method in (Distorted(), Distorted(bias=0.4))
    )
    assert exact.passed and biased.p_value <= 0.02
    with pytest.raises(sc.UnsupportedError, match="amortised"):
        sc.lc2st("smc-abc")


@pytest.mark.parametrize("example_count", [10, 1000])
def test_outlier_detector_has_few_false_alarms(example_count, gaussian):
    alarms = []
    for seed in range(10):  # the rate varies between sets of examples, around 1 / (n + 1)
        x = gaussian.simulate(gaussian.prior.sample(example_count + 200, seed=seed), seed=seed)
        detector = KNNOutlierDetector(gaussian.layout, x[:example_count])
        alarms += [detector.make_warning(dataset) is not None for dataset in x[example_count:]]
        assert "unlike any" in detector.make_warning(x[0] + 400)
    assert np.mean(alarms) < 0.01
