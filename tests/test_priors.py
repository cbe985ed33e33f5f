"""Priors beyond the common ones, and parameters that need float64."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as td
from torch.distributions import constraints
from toy import DATA, FAST_ABC, MEAN, SD, assert_toy_posterior, make_toy, simulate_toy

import sbicompare as sc

QUICK = {"ensemble": 1, "effort": 0.2, "ess": 1000}
JULIAN_DATE = 2459000.3


class OrderedPair(td.Distribution):
    """Uniform on low < high in the unit square, with a density that is not normalised."""

    support = constraints.independent(constraints.unit_interval, 1)

    def __init__(self):
        super().__init__(event_shape=(2,), validate_args=False)

    def sample(self, sample_shape=()):
        return torch.rand(*sample_shape, 2).sort(-1).values

    def log_prob(self, value):
        return torch.where(value[..., 0] < value[..., 1], 0.0, -math.inf)


class Inconsistent(td.Distribution):
    def __init__(self, sampled, evaluated, support=constraints.real):
        super().__init__(validate_args=False)
        self.sampled, self.evaluated, self._support = sampled, evaluated, support

    @property
    def support(self):
        return self._support

    def sample(self, sample_shape=()):
        return self.sampled.sample(sample_shape)

    def log_prob(self, value):
        return self.evaluated.log_prob(value)


def make_mixture(components):
    return td.MixtureSameFamily(td.Categorical(torch.tensor([0.3, 0.7])), components)


@pytest.mark.parametrize(
    ("distribution", "cdf"),
    [
        (td.Kumaraswamy(2.0, 5.0), lambda x: 1 - (1 - x**2) ** 5),
        (
            make_mixture(td.Normal(torch.tensor([-2.0, 2.0]), 0.5)),
            lambda x: 0.3 * stats.norm.cdf(x, -2, 0.5) + 0.7 * stats.norm.cdf(x, 2, 0.5),
        ),
        (
            make_mixture(td.Gamma(torch.tensor([2.0, 9.0]), 1.0)),
            lambda x: 0.3 * stats.gamma.cdf(x, 2) + 0.7 * stats.gamma.cdf(x, 9),
        ),
        (td.Uniform(torch.tensor(0), torch.tensor(5)), stats.uniform(0, 5).cdf),
        (stats.Normal(mu=1, sigma=2), stats.norm(1, 2).cdf),
        (stats.truncate(stats.Normal(), lb=0), stats.halfnorm.cdf),
        (stats.multivariate_t([1.0], [[4.0]], df=5), stats.t(5, 1, 2).cdf),
    ],
    ids=["kumaraswamy", "normal mixture", "gamma mixture", "integer bounds", "Normal", "truncate", "multivariate_t"],
)
def test_posterior_matches_quadrature(distribution, cdf):
    prior = sc.Prior({"a": distribution})
    theta = prior.sample(4000, seed=0)[:, 0].numpy()
    assert stats.kstest(theta, cdf).pvalue > 0.001
    edges, (observed, noise_sd) = (
        np.linspace(theta.min(), theta.max(), 2001),
        (np.quantile(theta, 0.6), theta.std() / 2),
    )
    centres = (edges[1:] + edges[:-1]) / 2
    weights = np.diff(cdf(edges)) * stats.norm.pdf(observed, centres, noise_sd)
    task = sc.Task("t", prior, lambda theta: theta + noise_sd * torch.randn_like(theta), [observed])
    posterior = sc.infer(task, "smc-abc", 8000, seed=0, learn=False)
    assert posterior.mean.item() == pytest.approx(np.average(centres, weights=weights), abs=0.2 * noise_sd)


def test_discrete_scipy_distribution_is_refused():
    with pytest.raises(sc.InputError, match="not a continuous"):
        sc.Prior({"a": stats.Binomial(n=10, p=0.3)})


@pytest.mark.parametrize(
    ("distribution", "message"),
    [
        (Inconsistent(td.Normal(0.0, 1.0), td.Normal(0.0, 1.3)), "different distributions"),
        (Inconsistent(td.Normal(0.0, 1.0), td.Normal(0.3, 1.0)), "different distributions"),
        (Inconsistent(td.HalfNormal(1.0), td.Normal(0.0, 1.0)), "different distributions"),
        (Inconsistent(td.Normal(1.0, 1.0), td.Normal(1.0, 1.0), constraints.positive), "outside its declared support"),
        (td.Normal(JULIAN_DATE, 0.05), "too coarse"),
    ],
)
def test_inconsistent_prior_is_refused(distribution, message):
    with pytest.raises(sc.InputError, match=message):
        sc.Prior({"a": distribution})


def test_dependent_prior_maps_to_a_standard_normal():
    prior = sc.Prior({"low": td.Uniform(0.0, 1.0), "high": lambda low: td.Uniform(low, 1.0)})
    theta = prior.sample(4000, seed=0)
    low, high = theta.T
    assert stats.kstest((high - low) / (1 - low), "uniform").pvalue > 0.001
    np.testing.assert_allclose(prior.to_unbounded(theta)[:, 1], stats.norm.ppf((high - low) / (1 - low)), atol=1e-6)
    np.testing.assert_allclose(prior.from_unbounded(prior.to_unbounded(theta)), theta, atol=1e-9)
    assert prior.log_prob([[0.5, 0.7], [0.5, 0.2], [2.0, 0.5]]).tolist() == [
        pytest.approx(math.log(2)),
        *[-math.inf] * 2,
    ]
    fixed = sc.Task("t", prior, lambda theta: theta).fix(low=0.8)
    assert stats.kstest(fixed.prior.sample(1000, seed=0)[:, 0], stats.uniform(0.8, 0.2).cdf).pvalue > 0.001
    with pytest.raises(sc.InputError, match=r"'high'.*depends on 'lo'"):
        sc.Prior({"low": td.Uniform(0.0, 1.0), "high": lambda lo: td.Uniform(lo, 1.0)})


def simulate_pair(theta):
    return theta + 0.15 * torch.randn_like(theta)


def assert_pair_posterior(posterior):
    """Observed at (0.5, 0.5), high - low is nearly half-normal with scale 0.15 sqrt(2), and has sd 0.13."""
    assert posterior.mean.diff().item() == pytest.approx(0.3 / math.sqrt(math.pi), abs=0.06)


@pytest.mark.parametrize(
    "method", ["rejection-abc", "smc-abc", "mcmc-abc", "npe", "nle", "nre", "snle", "tempered-smc"]
)
def test_joint_prior_gives_no_impossible_draw(method):
    def require_order(theta):
        assert (theta[:, 0] < theta[:, 1]).all()
        return theta

    def log_likelihood(theta, x):
        return td.Normal(require_order(theta), 0.15).log_prob(x).sum(1)

    task = sc.Task(
        "t",
        {"p": OrderedPair()},
        lambda theta: simulate_pair(require_order(theta)),
        [0.5, 0.5],
        log_likelihood=log_likelihood,
    )
    options = QUICK if method in ("npe", "nle", "nre", "snle") else {"ess": 1000}
    posterior = sc.infer(task, method, None if method == "tempered-smc" else 3000, seed=0, **options)
    require_order(posterior.draws)
    assert_pair_posterior(posterior)
    if method == "tempered-smc":
        assert posterior.log_evidence == pytest.approx(0, abs=0.1)  # half the mass, at a density of 2


@pytest.mark.parametrize("method", ["rejection-abc", "smc-abc", "npe", "nle", "nre"])
def test_region_where_simulations_fail_is_excluded(method, tmp_path):
    def simulate(theta):
        return simulate_pair(theta).where(theta[:, :1] < theta[:, 1:], math.nan)

    task = sc.Task("t", dict.fromkeys(("low", "high"), td.Uniform(0.0, 1.0)), simulate, [0.5, 0.5])
    if method == "npe":
        sc.fit(task, method, 3000, seed=0, **QUICK).save(tmp_path)
        posterior = sc.load_fit(tmp_path, task).posterior(seed=0)
    else:
        posterior = sc.infer(task, method, 3000, seed=0, **QUICK if method.startswith("n") else {})
    assert posterior.weights[posterior.draws.diff()[:, 0] < 0].sum() < 0.02
    assert_pair_posterior(posterior)


def test_trials_padded_with_nan_are_refused():
    def simulate(rate):
        return torch.randn(len(rate), 40).where(torch.arange(40) < torch.poisson(rate), math.nan)

    task = sc.Task("t", {"rate": td.Uniform(1.0, 20.0)}, simulate, [0.1] * 4 + [math.nan] * 36, structure="set")
    with pytest.raises(sc.InputError, match="padded"):
        sc.infer(task, "npe", 1000, seed=0)


def test_new_prior_that_leaves_few_effective_draws_is_refused():
    fit = sc.fit(make_toy(), "npe", 1000, seed=0, ensemble=1, effort=0.1)
    with pytest.raises(sc.InferenceError, match=r"leaves \d+ effective draws"):
        fit.with_prior(mu=td.Normal(-1.2, 0.1)).posterior(seed=0)


@pytest.mark.parametrize("method", ["rejection-abc", "smc-abc", "npe", "nle", "nre", "npe-stock", "tempered-smc"])
def test_julian_date_keeps_its_precision(method):
    task = sc.Task(
        "t",
        {"t0": stats.norm(JULIAN_DATE, 0.05)},
        lambda theta: theta + 0.05 * np.random.randn(len(theta), 5),
        JULIAN_DATE + 0.05 * np.array(DATA),
        numpy=True,
        log_likelihood=lambda theta, x: stats.norm.logpdf(x, theta, 0.05).sum(1),
    )
    options = QUICK if method in ("npe", "nle", "nre") else {"ess": 1000}
    budget = 20_000 if method == "smc-abc" else 3000
    posterior = sc.infer(task, method, None if method == "tempered-smc" else budget, seed=0, **options)
    assert_toy_posterior(posterior, JULIAN_DATE, 0.05)
    assert "2459000.3" in repr(posterior)


def test_fixed_value_keeps_its_precision():
    task = sc.Task("t", dict.fromkeys("ab", td.Normal(0.0, 1.0)), lambda theta: theta).fix(b=2459000.37)
    assert task.simulate([[0.0]])[0, 1] == 2459000.37


@pytest.mark.parametrize("method", ["rejection-abc", "npe", "nle"])
def test_values_beyond_the_range_of_float32(method):
    task = sc.Task(
        "t", {"a": stats.loguniform(1e36, 1e44)}, lambda theta: theta * torch.randn_like(theta).exp(), [1e40]
    )
    logs = sc.infer(task, method, 3000, seed=0, **QUICK if method[0] == "n" else {}).sample(2000, 0).log()
    assert (logs.mean(), logs.std()) == pytest.approx((math.log(1e40), 1), abs=0.2)


def test_large_counts_have_an_exact_reference():
    counts = torch.tensor(np.random.default_rng(0).poisson(1e6, 30), dtype=torch.float64)
    prior, sd = {"rate": td.Uniform(9.9e5, 1.01e6)}, math.sqrt(1e6 / 30)
    grid = np.linspace(9.9e5, 1.01e6, 20_001)
    log_evidence = np.logaddexp.reduce(stats.poisson.logpmf(counts.numpy()[:, None], grid).sum(0)) - math.log(len(grid))
    function = sc.Task(
        "t",
        prior,
        lambda theta: torch.poisson(theta.expand(-1, 30)),
        counts,
        log_likelihood=lambda theta, x: td.Poisson(theta).log_prob(x).sum(1),
    )
    posterior = sc.reference(function, ess=1000, cache=False)
    assert posterior.std.item() == pytest.approx(sd, rel=0.05)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.05)
    model = sc.StateSpace(lambda theta: theta[:, 0].float(), lambda x, *_: x, lambda x, _: td.Poisson(x))
    estimate = sc.Task("t", prior, model, counts).log_likelihood([[1e6]], 4).item()
    assert estimate == pytest.approx(stats.poisson.logpmf(counts, 1e6).sum(), abs=1e-5)


def test_functions_with_float32_weights_keep_working():
    weights = torch.ones(1, 5)
    task = make_toy(
        lambda theta: theta @ weights + torch.randn(len(theta), 5),
        log_likelihood=lambda theta, x: td.Normal(theta @ weights, 1.0).log_prob(x).sum(1),
        summaries=lambda x: x @ weights.T,
    )
    assert_toy_posterior(sc.infer(task, "rejection-abc", 5000, seed=0))
    assert_toy_posterior(sc.reference(task, ess=400, cache=False))
    with pytest.raises(sc.InputError, match="only float32"):
        task.with_prior(mu=stats.norm(JULIAN_DATE, 0.05)).simulate(JULIAN_DATE + 0.05 * torch.randn(50, 1).double())


def test_float64_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        task = make_toy(log_likelihood=lambda theta, x: td.Normal(theta, 1.0).log_prob(x).sum(1))
        methods = ["rejection-abc", *(sc.method(name, **QUICK) for name in ("npe", "nle", "nre"))]
        result = sc.compare(task, methods, 3000, datasets=20, workers=0, progress=False)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert not result.failed
    for entry in result.entries:
        assert_toy_posterior(entry.posterior)


def test_complex_output_is_refused():
    task = sc.Task("t", dict.fromkeys("ab", td.Normal(0.0, 1.0)), lambda theta: theta[:, 0] + 1j * theta[:, 1], [0.5])
    with pytest.raises(sc.InputError, match="complex"):
        sc.infer(task, FAST_ABC, 200)


def test_state_space_skips_the_empty_step_at_time_0():
    def step(x, theta, start, end):
        return x + td.Normal(theta[:, 0] * (end - start), (end - start) ** 0.5).sample()

    model = sc.StateSpace(lambda theta: torch.zeros(len(theta)), step, lambda x, theta: td.Normal(x, 1.0))
    task = sc.Task("t", {"drift": td.Normal(0.0, 1.0)}, model, [0.3, 1.0, 2.0], times=[0, 1, 2])
    expected = stats.multivariate_normal([0, 1, 2], [[1, 0, 0], [0, 2, 1], [0, 1, 3]]).logpdf([0.3, 1, 2])
    assert task.log_likelihood([[1.0]], 50_000, seed=0).item() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("method", ["npe-stock", "nre-stock"])
def test_stock_methods_use_the_embedding(method):
    class Constant(torch.nn.Module):
        def forward(self, x):
            return 0 * x[:, :1]

    posterior = sc.infer(make_toy(embedding=Constant), method, 1000, seed=0, ess=400)
    assert posterior.std.item() > 2 * SD and abs(posterior.mean.item()) < MEAN - 0.2


def test_stock_method_with_a_half_cauchy_prior():
    task = sc.Task("t", {"a": td.HalfCauchy(1.0)}, lambda theta: simulate_toy(theta.log()), DATA)
    logs = sc.infer(task, "npe-stock", 500, seed=0, ess=400).draws.log()
    assert logs.isfinite().all() and logs.median() == pytest.approx(0.55, abs=0.5)
