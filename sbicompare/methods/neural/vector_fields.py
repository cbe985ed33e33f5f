"""Flow matching (Wildberger et al., NeurIPS 2023) and score estimation (Sharrock et al., ICML 2024)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

import torch
from sbi.neural_nets import FlowMatchingConfig, MLPConfig, VPScoreConfig
from sbi.neural_nets.estimators.base import ConditionalVectorFieldEstimator as VectorField
from torch import Tensor

from sbicompare.learning.training import Schedule
from sbicompare.methods.neural.ensemble import Ensemble, TrainingData
from sbicompare.methods.neural.estimators.network_configs import COMPRESSED
from sbicompare.methods.neural.method import HybridOptions, NeuralMethod
from sbicompare.methods.neural.npe import DirectEnsemble

_INTEGRATION_STEPS = 32
_MAX_ANCESTRAL_SIGNAL = 0.7
"""Sampling is ancestral while the diffusion's signal coefficient is at most this."""


def _make_schedule(row_count: int, effort: float) -> Schedule:
    return Schedule.scale(row_count, step_count=3500 * effort, batch_size=256, learning_rate=4e-3, weight_decay=0.2)


class FlowEnsemble(DirectEnsemble[VectorField]):
    """The estimator of `FMPE`."""

    sbi_config_class: ClassVar[type[FlowMatchingConfig | VPScoreConfig]] = FlowMatchingConfig

    def list_config_names(self) -> Sequence[str]:
        """Return the configs, which differ only in their inputs."""
        return self.filter_config_names(["mlp", COMPRESSED])

    def build_network(self, config_name: str) -> VectorField:
        """Return an untrained vector field of sbi's."""
        config = self.sbi_config_class(
            embedding_net=self.build_encoder(config_name, width=64, depth=2, dropout=0.1),
            net=MLPConfig(hidden_features=96, num_layers=3, sinusoidal_max_freq=30.0),
            z_score_input="none",
            z_score_condition="none",
        )
        # sbi sets the noise's scale from its examples. These have mean 0 and sd 1, as z does.
        z = torch.tensor([[-1.0], [0.0], [1.0]]).expand(3, self.problem.prior.dimension)
        return config.build(z, torch.zeros(3, self.inputs.width))

    def fit_network(self, config_name: str, network: VectorField, data: TrainingData, effort: float) -> Tensor:
        """Minimise sbi's flow matching loss."""
        return self.minimise_loss(network, network.loss, data, _make_schedule(len(data.z), effort))

    def sample_network(self, network: VectorField, count: int, inputs: Tensor) -> Tensor:
        """Integrate from noise to z [count, n, dimension], in 32 steps that shorten towards the end."""
        inputs = inputs.repeat(count, 1)
        z = network.mean_base + network.std_base * torch.randn(len(inputs), *network.input_shape).to(inputs)
        times = network.t_min + (network.t_max - network.t_min) * torch.linspace(1, 0, _INTEGRATION_STEPS + 1).square()
        for start, end in pairwise(times.tolist()):
            z = self._integrate_step(network, z, inputs, start, end)
        return z.unflatten(0, (count, -1))

    def _integrate_step(self, network: VectorField, z: Tensor, inputs: Tensor, start: float, end: float) -> Tensor:
        """The midpoint method."""
        midpoint = z + (end - start) / 2 * network.ode_fn(z, inputs, z.new_full((len(z),), start))
        return z + (end - start) * network.ode_fn(midpoint, inputs, z.new_full((len(z),), (start + end) / 2))


class ScoreEnsemble(FlowEnsemble):
    """The estimator of `NPSE`."""

    sbi_config_class = VPScoreConfig

    def fit_network(self, config_name: str, network: VectorField, data: TrainingData, effort: float) -> Tensor:
        """Minimise the denoising score matching loss, with the weights sigma(t)^2 / alpha(t).

        sbi's own weights favour low noise, where the score says least about the posterior's location.
        """
        network.weight_fn = lambda times: (network.std_fn(times) ** 2 / network.mean_t_fn(times)).flatten()
        compute_loss = partial(network.loss, control_variate=False)
        return self.minimise_loss(network, compute_loss, data, _make_schedule(len(data.z), effort))

    def _integrate_step(self, network: VectorField, z: Tensor, inputs: Tensor, start: float, end: float) -> Tensor:
        """Ancestral while noise dominates. That damps the score's errors, which the ODE accumulates into a bias."""
        alpha_start, alpha_end = network.mean_t_fn(z.new_tensor([start, end]))
        if alpha_end > _MAX_ANCESTRAL_SIGNAL:
            return super()._integrate_step(network, z, inputs, start, end)
        beta, score = 1 - (alpha_start / alpha_end) ** 2, network(z, inputs, z.new_full((len(z),), start))
        # Between the exact variances for a point-mass posterior and for one as wide as the prior.
        variance = beta * (0.2 + 0.8 * (1 - alpha_end**2) / (1 - alpha_start**2))
        return (z + beta * score) * alpha_end / alpha_start + variance.sqrt() * torch.randn_like(z)


@dataclass(frozen=True, kw_only=True)
class FMPE(NeuralMethod, HybridOptions):
    """Fits a velocity v(z, t, x) that transports noise to the posterior, and integrates dz/dt = v."""

    ensemble: int = 1

    def get_ensemble_class(self, config: dict[str, Any]) -> type[Ensemble[Any]]:
        return FlowEnsemble


@dataclass(frozen=True, kw_only=True)
class NPSE(NeuralMethod, HybridOptions):
    """Fits the score of the posterior under a variance-preserving diffusion, and reverses that diffusion."""

    ensemble: int = 1

    def get_ensemble_class(self, config: dict[str, Any]) -> type[Ensemble[Any]]:
        return ScoreEnsemble
