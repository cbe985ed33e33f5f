"""The observation distributions and the tau-leap's samplers, against SciPy and exact arithmetic."""

import decimal
import math

import numpy as np
import pytest
import torch
from scipy import special, stats

from sbicompare.models.compartments.backends.cpu import lanes, samplers
from sbicompare.models.compartments.jit import entry_point

MODEL = """
    [priors]
    a = "Uniform(0, 5)"
    [initial]
    X = 10
    [transitions]
    death = "X -> : 0 * X"
    [observe]
    y = "{}"
"""
DRAW_COUNT = 2**19
BINOMIAL, POISSON, GAMMA = range(3)


@entry_point
def fill_pools(kind, out, firsts, seconds, tails, workspace, generator):
    lanes.reset_keys(workspace, generator)
    trials, probabilities = workspace.work[0], workspace.work[1]
    for pool in range(len(out)):
        if kind == GAMMA:
            samplers.sample_unit_gamma(out[pool], firsts[pool], out.shape[1], workspace, generator)
            continue
        lanes.copy_row(trials, firsts[pool], out.shape[1])
        lanes.copy_row(probabilities, seconds[pool], out.shape[1])
        if kind == POISSON:
            samplers.convert_poisson_to_binomial(firsts[pool], trials, probabilities, out.shape[1])
        samplers.sample_binomial(out[pool], trials, probabilities, out.shape[1], workspace, generator)
        for lane in range(out.shape[1]):
            tails[pool, lane] = workspace.keys[lanes.KEY_SCRATCH, lane] * 2.0**-32


def sample(kind, first, second=0.0, count=DRAW_COUNT):
    """Draws, and the first 32 bits of the uniform behind each binomial."""
    out, uniforms, firsts, seconds = np.zeros((4, count))
    firsts[:], seconds[:] = first, second
    workspace = lanes.allocate_workspace(2, samplers.FLOAT32_ROW_COUNT, np.zeros(1, np.uint8))
    pools = (array.reshape(-1, lanes.POOL) for array in (out, firsts, seconds, uniforms))
    fill_pools(kind, *pools, workspace, np.random.default_rng(0))
    return out, uniforms


def assert_good_fit(draws, distribution):
    """A chi-squared test, with bins out to tail probabilities of 2e-5."""
    tails = np.geomspace(2e-5, 0.04, 8)
    edges = np.unique(distribution.ppf([*tails, *np.linspace(0.08, 0.92, 22), *(1 - tails)]))
    expected = len(draws) * np.diff([0, *distribution.cdf(edges), 1])
    observed = np.bincount(np.searchsorted(edges, draws), minlength=len(expected))
    is_large = expected > 5
    assert stats.poisson.sf(observed[~is_large].sum() - 1, expected[~is_large].sum() + 1e-12) > 1e-4
    statistic = ((observed - expected)[is_large] ** 2 / expected[is_large]).sum()
    assert stats.chi2.sf(statistic, max(is_large.sum() - 1, 1)) > 1e-4


@pytest.mark.parametrize("trials", [1, 2, 9, 40, 1000, 10**6, 10**9])
def test_binomial_goodness_of_fit(trials):
    for probability in (1e-9, 3e-6, 0.004, 0.1, 0.5, 0.77, 1 - 1e-8):
        assert_good_fit(sample(BINOMIAL, trials, probability)[0], stats.binom(trials, probability))
    assert (sample(BINOMIAL, trials, 1.0)[0] == trials).all() and not sample(BINOMIAL, trials, 0.0)[0].any()


def test_each_binomial_is_the_exact_quantile_of_its_uniform():
    generator = np.random.default_rng(1)
    trials = np.floor(10 ** (9 * generator.random(DRAW_COUNT) ** 2))
    probabilities = np.minimum(10 ** generator.uniform(-2, 5, DRAW_COUNT) / trials, generator.random(DRAW_COUNT) / 2)
    draws, uniforms = sample(BINOMIAL, trials, probabilities)
    assert (stats.binom.cdf(draws - 1, trials, probabilities) < uniforms + 2.0**-32 + 1e-12).all()
    assert (stats.binom.cdf(draws, trials, probabilities) > uniforms - 1e-12).all()


def test_lanes_and_successive_draws_are_uncorrelated():
    scores = sample(BINOMIAL, 10**6, 0.5)[0].reshape(-1, lanes.POOL) / 500 - 1000
    for products in (scores[1:] * scores[:-1], scores[:, 1:] * scores[:, :-1]):
        assert abs(products.mean()) < 4 / math.sqrt(products.size)
    assert stats.kstest(scores.sum(1) / 16, "norm").pvalue > 0.001


@pytest.mark.parametrize("mean", [1e-9, 1e-4, 0.7, 3.99, 4, 31, 500, 1e6, 1e9])
def test_poisson_goodness_of_fit(mean):
    assert_good_fit(sample(POISSON, mean)[0], stats.poisson(mean))


@pytest.mark.parametrize("shape", [0.001, 0.02, 0.355, 0.999, 1, 2.5, 40, 1e4, 1e9])
def test_gamma_goodness_of_fit(shape):
    draws, distribution = sample(GAMMA, shape)[0], stats.gamma(shape, scale=1 / shape)
    if shape < 0.3:  # draws below 1e-30 are not resolved, so compare the rest, and their number
        is_resolved = draws > 1e-30
        assert stats.binomtest(int(is_resolved.sum()), len(draws), distribution.sf(1e-30)).pvalue > 1e-4
        draws, distribution = distribution.sf(draws[is_resolved]) / distribution.sf(1e-30), stats.uniform()
    assert_good_fit(draws, distribution)


@pytest.mark.parametrize(
    ("text", "expected", "value"),
    [
        ("Poisson(3 * X)", stats.poisson(30), 25),
        ("Poisson(0.3 * X)", stats.poisson(3), 2),
        ("NegativeBinomial(X, size=3.5)", stats.nbinom(3.5, 3.5 / 13.5), 7),
        ("NegativeBinomial(X, size=0.2)", stats.nbinom(0.2, 0.2 / 10.2), 0),
        ("Binomial(100 * X, 0.7)", stats.binom(1000, 0.7), 690),
        ("Binomial(X, 0.9)", stats.binom(10, 0.9), 10),
        ("Normal(X, 2)", stats.norm(10, 2), 8.5),
        ("LogNormal(log(X), 0.5)", stats.lognorm(0.5, scale=10), 8.5),
        (
            "DiscreteNormal(X / 5, 3)",
            stats.rv_discrete(values=(range(40), np.diff([0, *stats.norm(2, 3).cdf(np.arange(40) + 0.5)]))).freeze(),
            0,
        ),
        ("Exact(X + 1)", stats.randint(11, 12), 11),
    ],
)
def test_observation_distributions(model, text, expected, value):
    task = model(MODEL.format(text), [value])
    log_density = expected.logpmf(value) if hasattr(expected.dist, "pmf") else expected.logpdf(value)
    assert task.log_likelihood([[0.0]], seed=0).item() == pytest.approx(log_density, abs=1e-11)
    points = expected.ppf([0.05, 0.3, 0.5, 0.7, 0.95])
    draws = task.simulate(torch.zeros(40_000, 1), seed=0).numpy()
    np.testing.assert_allclose((draws <= points).mean(0), expected.cdf(points), atol=0.01)


def test_a_negative_binomial_with_a_huge_size_is_poisson(model):
    data = [18, 22, 25, 17, 19, 21, 20, 16]
    task, sizes = (
        model(MODEL.format("NegativeBinomial(20, a)"), data),
        np.append(np.logspace(13, 18, 200), [1e300, np.inf]),
    )
    np.testing.assert_allclose(
        task.log_likelihood(sizes[:, None], 1, seed=0), stats.poisson(20).logpmf(data).sum(), rtol=1e-11
    )


def compute_log_factorial(n):
    """Stirling's series in decimal arithmetic, for a huge n, without the constant log(2 pi) / 2."""
    n = decimal.Decimal(n)
    return (n + decimal.Decimal("0.5")) * n.ln() - n + 1 / (12 * n)


@pytest.mark.parametrize("text", ["Poisson(1e13)", "Binomial(4e13, 0.25)", "NegativeBinomial(1e13, 3e13)"])
def test_densities_are_accurate_at_huge_counts(model, text):
    value, mean, number = 10**13 + 5_000_000, 10**13, decimal.Decimal
    with decimal.localcontext(prec=50):
        expected, log_p, log_q = -compute_log_factorial(value), number("0.25").ln(), number("0.75").ln()
        if text.startswith("Poisson"):
            expected += value * number(mean).ln() - mean
        else:
            trials, failures = (
                (4 * mean, 4 * mean - value) if text.startswith("Binomial") else (value + 3 * mean - 1, 3 * mean)
            )
            expected += (
                compute_log_factorial(trials) - compute_log_factorial(trials - value) + value * log_p + failures * log_q
            )
    actual = model(MODEL.format(text), [value]).log_likelihood([[0.0]], 1, seed=0).item()
    assert actual == pytest.approx(float(expected) - math.log(2 * math.pi) / 2, abs=1e-8)


@pytest.mark.parametrize(("mean", "value"), [(3, 4), (3, 60), (3, 500), (500, 3), (500, 0)])
def test_discrete_normal_is_accurate_in_its_tails(model, mean, value):
    distance = abs(value - mean) / 2
    inner, outer = special.log_ndtr([0.25 - distance, -0.25 - distance if value else -np.inf])
    actual = model(MODEL.format(f"DiscreteNormal({mean}, 2)"), [value]).log_likelihood([[0.0]], 1, seed=0).item()
    assert actual == pytest.approx(inner + math.log(-math.expm1(outer - inner)), rel=1e-10)
