"""Neural ratio estimation, with a contrastive loss (Durkan, Murray and Papamakarios, ICML 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from sbi.neural_nets.ratio_estimators import RatioEstimator
from torch import Tensor

from sbicompare.core.priors.blocks import compute_standard_normal_log_prob
from sbicompare.learning.training import Schedule
from sbicompare.methods.neural.ensemble import Ensemble, TrainingData
from sbicompare.methods.neural.estimators.coordinates import Coordinates
from sbicompare.methods.neural.estimators.densities import NormalMixture
from sbicompare.methods.neural.estimators.network_configs import (
    EXPENSIVE_POSTERIOR_CONFIGS,
    POSTERIOR_CONFIGS,
    SBI,
    SBI_NETWORK_CONFIG,
)
from sbicompare.methods.neural.estimators.ratio import ContrastiveRatio
from sbicompare.methods.neural.estimators.sbi_configs import CLASSIFIER_CONFIGS, build_sbi_estimator
from sbicompare.methods.neural.inputs import EncoderEnsemble
from sbicompare.methods.neural.method import EstimatorOptions, HybridOptions, NeuralMethod
from sbicompare.methods.neural.surrogate import SurrogateEnsemble
from sbicompare.methods.samplers.moves import BatchLogLikelihood

_LEARNED_TERMS = 12
_NEGATIVE_COUNT = 15


class NormalRatioEnsemble[Network: RatioEstimator](EncoderEnsemble[Network], SurrogateEnsemble[Network]):
    """Networks that estimate log p(z | x) - log N(z; 0, I)."""

    def compute_log_correction(self, z: Tensor) -> Tensor:
        """Return log N(z; 0, I) - log p(z). It is 0 for most priors, which are standard normal in z."""
        return compute_standard_normal_log_prob(z) - self.problem.prior.log_prob_unbounded(z)


def _compute_log_ratios(network: RatioEstimator, z: Tensor, embedded: Tensor) -> Tensor:
    """Return [n, points], for z [n, points, dimension] and the embedded datasets [n, width]."""
    pairs = torch.cat([network.embedding_net_theta(z), embedded[:, None].expand(-1, z.shape[1], -1)], 2)
    return network.net(pairs.flatten(0, 1)).view(z.shape[:2])


class SbiRatioEnsemble(NormalRatioEnsemble[RatioEstimator]):
    """The estimator of `NRE` with the option `estimator`."""

    def list_config_names(self) -> Sequence[str]:
        """Return the one config."""
        return [SBI]

    def build_network(self, config_name: str) -> RatioEstimator:
        """Return sbi's untrained classifier, with our encoder as its embedding of the data."""
        config, widths = SBI_NETWORK_CONFIG, (self.problem.prior.dimension, self.inputs.width)
        encoder = self.build_encoder(config_name, config.width, config.depth, config.dropout)
        return build_sbi_estimator(CLASSIFIER_CONFIGS, self.config["estimator"], *widths, embedding_net_x=encoder)

    def fit_network(self, config_name: str, network: RatioEstimator, data: TrainingData, effort: float) -> Tensor:
        """Minimise the cross-entropy of identifying each row's z among draws from N(0, I)."""

        def compute_loss(z: Tensor, inputs: Tensor) -> Tensor:
            candidates = torch.cat([z[:, None], torch.randn(len(z), _NEGATIVE_COUNT, z.shape[1], device=z.device)], 1)
            return -_compute_log_ratios(network, candidates, network.embedding_net_x(inputs)).log_softmax(1)[:, 0]

        return self.minimise_loss(network, compute_loss, data, SBI_NETWORK_CONFIG.make_schedule(len(data.z), effort))

    def bind_observations(self, network: RatioEstimator, observations: Tensor) -> BatchLogLikelihood:
        """Return the network's log ratio for observations [n, *shape]."""
        embedded = network.embedding_net_x(self.compute_inputs(observations))
        return lambda z, indices: _compute_log_ratios(network, z, embedded[indices])


class RatioEnsemble(NormalRatioEnsemble[ContrastiveRatio]):
    """The default estimator of `NRE`."""

    expensive_config_names = EXPENSIVE_POSTERIOR_CONFIGS

    def list_config_names(self) -> Sequence[str]:
        """Return the applicable keys of `POSTERIOR_CONFIGS`."""
        return self.filter_config_names(POSTERIOR_CONFIGS)

    def build_network(self, config_name: str) -> ContrastiveRatio:
        """Return an untrained ratio. The linear config has no learned terms."""
        config, coordinates = POSTERIOR_CONFIGS[config_name], Coordinates(self.problem.prior)
        encoder = self.build_encoder(config_name, config.width, config.depth, config.dropout)
        mixture = NormalMixture(coordinates.dimension, self.inputs.width, encoder, config.width, config.component_count)
        return ContrastiveRatio(mixture, coordinates, learned_count=_LEARNED_TERMS if config.depth else 0)

    def fit_network(self, config_name: str, network: ContrastiveRatio, data: TrainingData, effort: float) -> Tensor:
        """Pretrain the mixture by maximum likelihood, then minimise the contrastive loss.

        The contrastive loss alone converges slowly on a narrow or curved ridge.
        """
        config, row_count = POSTERIOR_CONFIGS[config_name], len(data.z)
        self.minimise_loss(network, network.compute_mixture_loss, data, config.make_schedule(row_count, 0.8 * effort))
        schedule = Schedule.scale(
            row_count,
            step_count=250 * effort,
            batch_size=200,
            learning_rate=config.learning_rate / (1 + 2 * config.depth),
            weight_decay=config.weight_decay,
        )
        return self.minimise_loss(network, network.loss, data, schedule)

    def bind_observations(self, network: ContrastiveRatio, observations: Tensor) -> BatchLogLikelihood:
        """Return the network's log ratio for observations [n, *shape]."""
        coefficients = network.compute_coefficients(self.compute_inputs(observations))
        return lambda z, indices: network.compute_log_ratio(coefficients[indices], z)

    def sample_initial_points(self, observations: Tensor, count: int) -> Tensor:
        """Return draws [n, count, dimension] from the mixture of the network of highest weight."""
        network = self.get_networks()[int(self.weights.argmax())]
        return network.sample_mixture(count, self.compute_inputs(observations)).transpose(0, 1).cpu()


@dataclass(frozen=True, kw_only=True)
class NRE(NeuralMethod, EstimatorOptions, HybridOptions):
    """Fits r(z, x) = log p(x | z) / p(x), and samples p(z) exp(r) by MCMC.

    The negative samples are new draws, which cost no simulations. They include parameters whose simulations would
    fail, so the ratio needs no correction for failures.
    """

    sbi_config_classes = CLASSIFIER_CONFIGS

    def get_ensemble_class(self, config: dict[str, Any]) -> type[Ensemble[Any]]:
        return SbiRatioEnsemble if "estimator" in config else RatioEnsemble
