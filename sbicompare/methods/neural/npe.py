"""Neural posterior estimation (Papamakarios and Murray, NeurIPS 2016)."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from sbi.neural_nets.estimators.base import ConditionalDensityEstimator
from torch import Tensor, nn

from sbicompare.core.errors import InferenceError
from sbicompare.core.method import DRAWS_PER_ESS, PosteriorOrError
from sbicompare.core.numerics.weights import compute_kish_ess, resample_systematic
from sbicompare.core.posterior import Posterior
from sbicompare.core.priors.prior import Prior
from sbicompare.methods.neural.ensemble import Ensemble, TrainingData
from sbicompare.methods.neural.estimators.coordinates import Coordinates
from sbicompare.methods.neural.estimators.densities import PosteriorMixture
from sbicompare.methods.neural.estimators.network_configs import (
    EXPENSIVE_POSTERIOR_CONFIGS,
    POSTERIOR_CONFIGS,
    SBI,
    SBI_NETWORK_CONFIG,
)
from sbicompare.methods.neural.estimators.sbi_configs import DENSITY_CONFIGS, build_sbi_estimator
from sbicompare.methods.neural.inputs import EncoderEnsemble
from sbicompare.methods.neural.method import EstimatorOptions, HybridOptions, NeuralMethod

_DRAWS_PER_BATCH = 50_000
_MIN_REWEIGHTED_ESS = 200
_MAX_REFIT_ROWS = 10_000
_MIN_COMPONENT_WEIGHT = 2e-3


class DirectEnsemble[Network: nn.Module](EncoderEnsemble[Network]):
    """A mixture of networks that each sample q(z | x) directly."""

    @abstractmethod
    def sample_network(self, network: Network, count: int, inputs: Tensor) -> Tensor:
        """Return draws of z, [count, n, dimension], for inputs [n, width]."""

    @torch.no_grad()
    def posteriors(self, observations: Tensor, ess: int, prior: Prior | None = None) -> Sequence[PosteriorOrError]:
        """Return 5 * `ess` draws for each of observations [n, *shape], weighted by `prior` over the training prior."""
        draw_count, networks = DRAWS_PER_ESS * ess, self.get_networks()
        counts = resample_systematic(self.weights, draw_count).bincount(minlength=len(networks)).tolist()
        results: list[PosteriorOrError] = []
        for inputs in self.compute_inputs(observations).split(max(1, _DRAWS_PER_BATCH // draw_count)):
            z = torch.cat([self.sample_network(each, count, inputs) for each, count in zip(networks, counts) if count])
            for theta in self.problem.prior.from_unbounded(z.cpu()[torch.randperm(draw_count)].transpose(0, 1)):
                try:
                    results.append(self._make_posterior(theta, prior))
                except InferenceError as error:
                    results.append(error)
        return results

    def _make_posterior(self, theta: Tensor, prior: Prior | None) -> Posterior:
        training_prior = self.problem.prior
        if prior is None:
            return Posterior(training_prior.names, theta, ess=len(theta))
        log_weights = prior.log_prob(theta) - training_prior.log_prob(theta)
        weights = log_weights.nan_to_num(-torch.inf, -torch.inf, -torch.inf).softmax(0)
        ess = float(compute_kish_ess(weights).nan_to_num(0.0))
        if ess < min(_MIN_REWEIGHTED_ESS, len(theta) / 10):
            raise InferenceError(
                f"Reweighting to the new prior leaves {ess:.0f} effective draws of {len(theta):,}. Train a new fit "
                "with that prior, or use nle or nre, which need no reweighting."
            )
        return Posterior(training_prior.names, theta, weights)


class DensityEnsemble[Network: ConditionalDensityEstimator](DirectEnsemble[Network]):
    """A mixture of networks that follow sbi's interface of a density q(z | inputs)."""

    is_normalised = True

    def sample_network(self, network: Network, count: int, inputs: Tensor) -> Tensor:
        """Return exact draws from the density, [count, n, dimension]."""
        return network.sample(torch.Size([count]), inputs).double()

    @torch.no_grad()
    def log_prob(self, theta: Tensor, observation: Tensor) -> Tensor:
        """Return log q(theta | observation), [n], in natural units, for theta [n, parameters] of positive prior."""
        prior, inputs = self.problem.prior, self.compute_inputs(observation[None])
        z = prior.to_unbounded(theta)
        batches = z.float().to(self.device)[:, None].split(_DRAWS_PER_BATCH // 10)
        terms = [torch.cat([each.log_prob(batch, inputs) for batch in batches]) for each in self.get_networks()]
        log_density = (torch.cat(terms, 1).cpu().double() + self.weights.log()).logsumexp(1)
        return log_density + prior.log_prob(theta) - prior.log_prob_unbounded(z)


class SbiPosteriorEnsemble(DensityEnsemble[ConditionalDensityEstimator]):
    """The estimator of `NPE` with the option `estimator`."""

    def list_config_names(self) -> Sequence[str]:
        """Return the one config."""
        return [SBI]

    def build_network(self, config_name: str) -> ConditionalDensityEstimator:
        """Return sbi's untrained density, with our encoder as its embedding."""
        config, widths = SBI_NETWORK_CONFIG, (self.problem.prior.dimension, self.inputs.width)
        encoder = self.build_encoder(config_name, config.width, config.depth, config.dropout)
        return build_sbi_estimator(DENSITY_CONFIGS, self.config["estimator"], *widths, embedding_net=encoder)

    def fit_network(
        self, config_name: str, network: ConditionalDensityEstimator, data: TrainingData, effort: float
    ) -> Tensor:
        """Minimise -log q(z | x)."""
        return self.minimise_loss(network, network.loss, data, SBI_NETWORK_CONFIG.make_schedule(len(data.z), effort))


class PosteriorEnsemble(DensityEnsemble[PosteriorMixture]):
    """The default estimator of `NPE`."""

    expensive_config_names = EXPENSIVE_POSTERIOR_CONFIGS
    ungated_count = 1

    def list_config_names(self) -> Sequence[str]:
        """Return the applicable keys of `POSTERIOR_CONFIGS`."""
        return self.filter_config_names(POSTERIOR_CONFIGS)

    def build_network(self, config_name: str) -> PosteriorMixture:
        """Return an untrained mixture density network."""
        config = POSTERIOR_CONFIGS[config_name]
        encoder = self.build_encoder(config_name, config.width, config.depth, config.dropout)
        coordinates = Coordinates(self.problem.prior)
        min_weight = self.config.get("min_component_weight", 0.0)
        return PosteriorMixture(
            coordinates, self.inputs.width, encoder, config.width, config.component_count, min_weight
        )

    def fit_network(self, config_name: str, network: PosteriorMixture, data: TrainingData, effort: float) -> Tensor:
        """Minimise -log q(z | x), then refit the components' weights on simulations alone."""
        schedule = POSTERIOR_CONFIGS[config_name].make_schedule(len(data.z), effort)
        losses = self.minimise_loss(network, network.loss, data, schedule)
        row_count = min(_MAX_REFIT_ROWS, data.simulation_count)
        network.refit_weights(data.z[-row_count:].to(self.device), data.inputs[-row_count:].to(self.device))
        return losses


@dataclass(frozen=True, kw_only=True)
class NPE(NeuralMethod, EstimatorOptions, HybridOptions):
    """Fits q(z | x) by minimising -E log q(z | x) over prior simulations, and samples it directly."""

    def get_config_options(self) -> dict[str, Any]:
        return super().get_config_options() | {"min_component_weight": _MIN_COMPONENT_WEIGHT}

    def get_ensemble_class(self, config: dict[str, Any]) -> type[Ensemble[Any]]:
        return SbiPosteriorEnsemble if "estimator" in config else PosteriorEnsemble
