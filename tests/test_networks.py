"""The components of the neural methods, each against an analytic result."""

import numpy as np
import pytest
import torch
from assertions import assert_close
from scipy import stats
from torch import distributions as td

import sbicompare as sc
from sbicompare.core.layout import Layout
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.learning.encoder import ResidualMLP
from sbicompare.learning.features import VarianceStabilisingTransform
from sbicompare.learning.optimiser import SOAP
from sbicompare.learning.screening import select_relevant_entries
from sbicompare.learning.training import Schedule, train_network
from sbicompare.methods.neural.estimators.coordinates import UNIFORM_BOUND, Coordinates
from sbicompare.methods.neural.estimators.densities import NormalMixture, PosteriorMixture
from sbicompare.methods.neural.estimators.lag_features import LagFeatures
from sbicompare.methods.neural.estimators.ratio import ContrastiveRatio
from sbicompare.methods.neural.surrogate import SurrogateEnsemble


@pytest.fixture(autouse=True)
def seed_generators():
    with use_seed(0):
        yield


def test_training_solves_an_ill_conditioned_regression():
    mixing = torch.linalg.qr(torch.randn(10, 10))[0] * torch.logspace(0, -2, 10)
    hidden = torch.randn(2000, 10)
    network = torch.nn.Linear(10, 2)

    def compute_loss(x, y):
        return (network(x) - y).square().sum(1)

    # The solution lies along the two axes of least variance, where Adam leaves an error of over 0.5 in as many steps.
    schedule = Schedule(step_count=600, batch_size=200, learning_rate=0.5, weight_decay=0.0)
    assert train_network(network, compute_loss, (hidden @ mixing.T, hidden[:, -2:]), schedule).mean() < 0.02


def test_truncated_mixture_is_normalised_and_matches_its_samples():
    coordinates = Coordinates(sc.Prior({"a": td.Uniform(0.0, 1.0), "b": td.Uniform(-2.0, 5.0)}))
    mixture = PosteriorMixture(coordinates, 1, ResidualMLP(1, 8, 0), 8, 3).requires_grad_(False)
    mixture.net.layer.bias.normal_(0, 0.8)
    axis = UNIFORM_BOUND * (torch.arange(200) + 0.5 - 100) / 100
    grid = torch.cartesian_prod(axis, axis)
    mass = (-mixture.loss(coordinates.to_unbounded(grid), torch.zeros(len(grid), 1))).exp() * (UNIFORM_BOUND / 100) ** 2
    draws = coordinates.to_standardised(mixture.sample((50_000,), torch.zeros(1, 1))[:, 0]).float()
    assert mass.sum() == pytest.approx(1, abs=0.005)
    assert_close(draws.mean(0), mass @ grid, atol=0.015, rtol=0)
    assert_close(draws.T @ draws / len(draws), grid.T * mass @ grid, atol=0.02, rtol=0)


def make_lag_features(observed):
    return LagFeatures(VarianceStabilisingTransform(Layout(observed, "series")), exchangeable=False)


def test_lag_features_with_missing_values_match_a_loop():
    observed, x = torch.rand(140) > 0.3, torch.randn(1, 140).clamp(-1.5, 1.5)
    features = make_lag_features(observed)(x.where(observed, torch.nan))[0][0]
    for step in (0, 2, 64, 139):
        earlier = [(step - index, float(x[0, index])) for index in reversed(range(step)) if observed[index]]
        lagged = [*(value for _, value in earlier), 0, 0, 0][:3]
        averages = [sum(value * np.exp(-lag / tau) / tau for lag, value in earlier) for tau in (1.5, 3, 6, 12, 24)]
        total = sum(value for _, value in earlier) / 140
        assert features[step].tolist() == pytest.approx([*lagged, *averages, total], abs=1e-5)


def test_lag_features_of_many_channels_are_whitened_separately_in_linear_memory():
    observed = torch.ones(6, 200, dtype=torch.bool)
    x = torch.randn(100, 6, 200).cumsum(1) + torch.arange(200)
    all_channels, one_channel = make_lag_features(observed), make_lag_features(observed[:, :1])
    all_channels.calibrate(x)
    one_channel.calibrate(x[..., 7:8])
    assert_close(all_channels(x)[0][..., 7::200], one_channel(x[..., 7:8])[0], atol=1e-3, rtol=0)
    sizes = [sum(tensor.numel() for tensor in module.buffers()) for module in (all_channels, one_channel)]
    assert sizes[0] <= 200 * sizes[1]


def test_untrained_ratio_equals_its_mixture_over_the_prior():
    coordinates = Coordinates(sc.Prior({"w": td.Normal(torch.zeros(3), 1.0)}))
    mixture, x, z = (
        NormalMixture(3, 2, ResidualMLP(2, 8, 0), 8, 2).requires_grad_(False),
        torch.randn(1, 2),
        torch.randn(9, 3),
    )
    mixture.net.layer.bias.normal_(0, 0.5)
    expected = -mixture.loss(z, x.expand(9, -1)) + 0.5 * z.square().sum(1)
    network = ContrastiveRatio(mixture, coordinates, learned_count=4)
    for points in (z, z[None]):
        ratio = network.compute_log_ratio(network.compute_coefficients(x), points)[0].float()
        assert_close(ratio - ratio[0], expected - expected[0], atol=1e-4, rtol=1e-4)


def test_screening_drops_noise_and_keeps_covariates_and_weak_signals():
    z, covariate, noise = torch.randn(4000, 2), torch.randn(4000, 1), td.Cauchy(0.0, 1.0).sample((4000, 20))
    signal = torch.cat([z[:, :1] + z[:, 1:] * covariate, z[:, 1:].abs() * torch.randn(4000, 1), covariate], 1)
    assert select_relevant_entries(z, torch.cat([signal, noise], 1)).tolist() == [True] * 3 + [False] * 20
    assert select_relevant_entries(z, torch.cat([signal, 0.02 * z[:, :1] + torch.randn(4000, 400)], 1)).all()


@pytest.mark.parametrize("name", ["npe", "nle"])
def test_noise_entries_are_ignored_after_reloading(name, gaussian, tmp_path):
    def simulator(theta):
        return torch.cat([torch.randn(len(theta), 40), theta + 0.5 * torch.randn_like(theta)], 1)

    task = sc.Task("noisy", gaussian.prior, simulator, [*torch.randn(40), 1.0, -0.5])
    sc.fit(task, name, 4000, seed=0, ensemble=1, effort=0.3).save(tmp_path)
    posterior = sc.load_fit(tmp_path, task).posterior(ess=1000, seed=0)
    assert_close(posterior.mean, torch.tensor([0.8, -0.4]), atol=0.07, rtol=0)


def test_nre_under_a_transformed_prior():
    task = sc.Task("t", {"a": td.Weibull(1.0, 1.0)}, lambda theta: theta + 2 * torch.randn_like(theta), [0.0])
    posterior = sc.infer(task, "nre", 4000, seed=0, ess=2000, ensemble=1, effort=0.4)
    expected = stats.truncnorm(2, np.inf, loc=-4, scale=2)
    assert (posterior.mean, posterior.std) == pytest.approx((expected.mean(), expected.std()), abs=0.1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["rejection-abc", "npe", "nle", "nre", "fmpe"])
def test_a_fit_saved_on_a_gpu_loads_on_a_cpu(name, gaussian, tmp_path):
    sc.fit(gaussian, name, 3000, seed=0, device="cuda").save(tmp_path)
    assert_close(sc.load_fit(tmp_path, gaussian).posterior(seed=0).mean, torch.tensor([0.8, -0.4]), atol=0.13, rtol=0)


def test_saved_fit_is_device_independent(gaussian, tmp_path):
    sc.fit(gaussian, "npe", 200, seed=0, ensemble=1, effort=0.01, device="cpu:0").save(tmp_path)
    with np.load(tmp_path / "fit.npz", allow_pickle=False) as file:
        assert b"cpu:0" not in file["header"].tobytes() and all(file[name].dtype.kind in "fiub" for name in file)


class NarrowModeEnsemble(SurrogateEnsemble):
    list_config_names = build_network = fit_network = prepare_training_data = None

    def bind_observations(self, network, observations):
        def compute_log_likelihood(z, indices):
            differences = (z - 0.5).diff(dim=-1) / 0.004
            narrow = 22 - 0.5 * (differences.square().sum(-1) + ((z[..., 0] - 0.5) / 0.1).square())
            return torch.logaddexp(narrow, -(z - 0.5).square().sum(-1) * 2)

        return compute_log_likelihood

    def compute_log_correction(self, z):
        return 0.0

    def sample_initial_points(self, observations, count):
        shape = len(observations), count
        return 0.5 + 0.1 * torch.randn(*shape, 1) + 0.006 * torch.randn(*shape, 3)


def test_narrow_mode_inside_a_wide_one_is_sampled():
    prior = sc.Prior({"a": td.Normal(torch.zeros(3), 1.0)})
    ensemble = NarrowModeEnsemble(sc.Problem(prior, None), {"network_configs": [None]}, "cpu")
    ensemble.networks.append(torch.nn.Identity())
    ensemble.training_range = torch.tensor([[-5.0], [5.0]])
    # Tempering finds the mode with all, some or none of the chains.
    for posterior in ensemble.posteriors(torch.zeros(6, 1), 2000):
        assert not posterior.warnings and posterior.draws.diff(dim=1).std() == pytest.approx(0.004, rel=0.1)


def test_surrogate_samples_match_the_simulator():
    def simulator(theta):
        counts = [torch.poisson(3 * theta[:, 0])]
        for _ in range(5):
            counts.append(torch.poisson(theta[:, 0] + counts[-1] / 2))
        return torch.stack(counts, 1)

    task = sc.Task("chain", {"a": td.Gamma(4.0, 1.0)}, simulator, [9, 8, 7, np.nan, 8, 8], structure="series")
    (likelihood,) = sc.fit(task, "nle", 4000, seed=0, ensemble=1, effort=0.2).estimator.networks
    theta, observed = torch.full((4000, 1), 4.0), task.layout.observed
    expected = simulator(theta)[:, observed]
    surrogate = likelihood.sample((), task.prior.to_unbounded(theta).float())[:, observed]
    assert_close(surrogate.mean(0), expected.mean(0), rtol=0.05, atol=0)
    assert_close(surrogate.T.cov(), expected.T.cov(), atol=1.8, rtol=0)


def test_likelihood_summaries_match_the_posterior_of_an_autoregressive_series():
    """x_t = slope x_{t-1} + drift + N(0, 1) is a linear regression, so its posterior is normal."""

    def simulator(theta):
        values = [torch.zeros(len(theta))]
        for _ in range(24):
            values.append(theta[:, 0] * values[-1] + theta[:, 1] + torch.randn(len(theta)))
        return torch.stack(values[1:], 1)

    prior_sd = torch.tensor([0.25, 1.0], dtype=torch.float64)
    prior = {"slope": td.Normal(0.0, 0.25), "drift": td.Normal(0.0, 1.0)}
    task = sc.Task("autoregressive", prior, simulator, torch.zeros(24), structure="series")
    x = task.simulate(task.prior.sample(50, seed=1), seed=1)
    predictors = torch.stack([torch.nn.functional.pad(x[:, :-1], (1, 0)), torch.ones_like(x)], 2)
    covariance = (predictors.mT @ predictors + (prior_sd**-2).diag()).inverse()
    mean, sd = (covariance @ predictors.mT @ x[..., None])[..., 0], covariance.diagonal(dim1=1, dim2=2).sqrt()

    def compute_rms_error(estimates):
        return ((estimates - mean) / sd).square().mean().sqrt()

    fit = sc.fit(task, "npe", 1000, seed=0, ensemble=1, effort=0.4, summaries="likelihood")
    assert fit.estimator.config["network_configs"] == ["compressed"] and fit.method.label == "npe (hybrid)"
    # The summaries start with the mode of z, then the regression's estimate from which it was found.
    compression = fit.estimator.inputs.compression
    summaries = compression(x) / compression.scaler.inverse_scale + compression.scaler.centre
    mode_error, initial_error = (compute_rms_error(z * prior_sd) for z in summaries[:, :4].chunk(2, 1))
    posteriors = fit.posteriors(x, ess=500, seed=0)
    sd_ratios = torch.stack([posterior.std for posterior in posteriors]) / sd
    assert mode_error < min(0.3, initial_error)
    assert compute_rms_error(torch.stack([posterior.mean for posterior in posteriors])) < 0.3
    assert_close(sd_ratios.mean(0), torch.ones(2), atol=0.12, rtol=0)


@pytest.mark.parametrize(("offset", "unit", "gain"), [(0, 1e-21, 1), (1e6, 1, 1), (0, 1e-21, 1e21)])
def test_an_embedding_resolves_data_in_any_units(offset, unit, gain):
    template = (torch.arange(16) / 2).sin().double()

    class Embedding(torch.nn.Linear):
        def forward(self, x):
            return super().forward(gain * x)

    def simulate(theta):
        return offset + unit * (theta * template + 0.5 * torch.randn(len(theta), 16))

    observation = offset + unit * 0.7 * template
    task = sc.Task("units", {"a": td.Normal(0.0, 1.0)}, simulate, observation, embedding=lambda: Embedding(16, 4))
    posterior = sc.infer(task, "rejection-abc", 2000, seed=0, ess=500)
    precision = 1 + 4 * float(template.square().sum())
    assert posterior.mean.item() == pytest.approx(0.7 * (precision - 1) / precision, abs=0.08)
    assert posterior.std.item() == pytest.approx(precision**-0.5, rel=0.25)


def test_the_optimiser_trains_complex_weights():
    weights = torch.nn.ParameterList([torch.zeros(3), torch.zeros(2, 2, dtype=torch.cfloat), torch.zeros(1, 3)])
    expected = [torch.tensor([1.0, 2, 3]), torch.tensor([[1 + 2j, -1j], [0.5, 2 - 1j]]), torch.tensor([[-1.0, 0, 1]])]
    optimiser = SOAP(list(weights), 0.0)
    for step in range(300):
        sum((each - value).abs().square().sum() for each, value in zip(weights, expected)).backward()
        optimiser.step(0.1 * (1 - step / 300))
    assert all((each - value).abs().max() < 0.02 for each, value in zip(weights, expected))


def test_set_features_keep_a_curved_relation_between_channels():
    covariate = torch.linspace(-2, 2, 30).double()
    curve = covariate.square() - covariate.square().mean()

    def simulate(theta):
        return torch.stack([covariate.expand(len(theta), -1), theta * curve + torch.randn(len(theta), 30)], 2)

    task = sc.Task("curve", {"b": td.Normal(0.0, 1.0)}, simulate, structure="set")
    x = task.simulate([[0.7]], seed=1)[0]
    posterior, precision = sc.infer(task.observe(x), "rejection-abc", 3000, seed=0, ess=500), 1 + curve.square().sum()
    assert posterior.mean.item() == pytest.approx(float(x[:, 1] @ curve / precision), abs=0.07)
    assert posterior.std.item() == pytest.approx(float(precision**-0.5), rel=0.25)
