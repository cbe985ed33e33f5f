"""Neural likelihood estimation (Papamakarios, Sterratt and Murray, AISTATS 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sbicompare.core.errors import UnsupportedError
from sbicompare.core.layout import Layout
from sbicompare.core.method import Problem
from sbicompare.core.simulator import Simulations
from sbicompare.learning.encoder import ResidualMLP
from sbicompare.learning.features import VarianceStabilisingTransform
from sbicompare.learning.regression import Regression
from sbicompare.learning.screening import select_relevant_entries
from sbicompare.learning.training import Schedule, train_network
from sbicompare.methods.neural.ensemble import Ensemble, TrainingData
from sbicompare.methods.neural.estimators.autoregressive import MAX_VALUES, SELECTION_EFFORT, AutoregressiveLikelihood
from sbicompare.methods.neural.estimators.coordinates import Coordinates
from sbicompare.methods.neural.estimators.densities import NormalMixture
from sbicompare.methods.neural.estimators.joint import JointLikelihood
from sbicompare.methods.neural.estimators.lag_features import LagFeatures
from sbicompare.methods.neural.estimators.network_configs import JOINT_LIKELIHOOD_CONFIGS, SBI, SBI_NETWORK_CONFIG
from sbicompare.methods.neural.estimators.sbi_configs import DENSITY_CONFIGS, build_sbi_estimator
from sbicompare.methods.neural.method import EstimatorOptions, NeuralMethod
from sbicompare.methods.neural.surrogate import SurrogateEnsemble
from sbicompare.methods.samplers.moves import BatchLogLikelihood

type LikelihoodNetwork = AutoregressiveLikelihood | JointLikelihood

_MAX_JOINT_VALUES = 24
_JOINT_CONFIGS = JOINT_LIKELIHOOD_CONFIGS | {SBI: SBI_NETWORK_CONFIG}
_AUTOREGRESSIVE, _PER_STEP = "autoregressive", "autoregressive per step"


class LikelihoodEnsemble(SurrogateEnsemble[LikelihoodNetwork]):
    """The estimator of `NLE`: q(x | z, success) q(success | z), since a failed simulation is evidence against its z.

    x is the dataset, the entries in config["selected_entries"] or, if the problem has an embedding, learned summaries.
    """

    any_failed: Tensor
    selection_effort = SELECTION_EFFORT

    def __init__(self, problem: Problem, config: dict[str, Any], device: str) -> None:
        super().__init__(problem, config, device)
        self.coordinates = Coordinates(problem.prior)
        # The density of an image or a graph cannot be learned from a typical budget, but that of its summaries can.
        self.regression = Regression(problem) if problem.embedding else None
        self.success_classifier = nn.Sequential(
            nn.Linear(self.coordinates.dimension, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1)
        )
        self.register_buffer("any_failed", torch.tensor(False))
        self._build_lag_features()

    def _build_lag_features(self) -> None:
        layout, entries = self.problem.layout, self.config.get("selected_entries")
        if self.regression:
            layout = Layout(torch.ones(self.coordinates.dimension, dtype=torch.bool))
        elif entries:
            kinds = layout.values if len(layout.values) == 1 else ()
            layout = replace(layout, observed=torch.ones(len(entries), dtype=torch.bool), values=kinds, columns=())
        value_count = layout.observed.numel()
        if value_count > MAX_VALUES:
            raise UnsupportedError(
                f"nle models at most {MAX_VALUES:,} values, and the data have {value_count:,}. "
                "Give it summaries or an embedding."
            )
        self.modelled_layout = layout
        self.lag_features = LagFeatures(VarianceStabilisingTransform(layout), exchangeable=layout.structure == "set")
        self.points_per_batch = max(8, 6000 // value_count) * (1 if self.device == "cpu" else 500)

    def _select_modelled_values(self, x: Tensor) -> Tensor:
        layout, entries = self.problem.layout, self.config.get("selected_entries")
        if self.regression:
            return self.regression(x)
        return layout.entries(x)[:, entries] if entries else layout.fill_missing(x).flatten(1)

    def prepare_training_data(self, simulations: Simulations, z: Tensor, x: Tensor, effort: float) -> TrainingData:
        """Fit q(success | z), any summaries or selection of entries, and the lag features."""
        if len(z) < len(simulations):
            self._fit_success_classifier(simulations)
        if self.regression:
            # Summaries overfit their own training set, so the likelihood is trained on the other half.
            half = len(z) // 2
            self.regression.fit(z[:half], x[:half], step_count=1500, device=self.device)
            z, x = z[half:], x[half:]
        elif self.modelled_layout.structure == "vector":
            selected = select_relevant_entries(z, self.modelled_layout.entries(x))
            if not selected.all():
                self.config["selected_entries"] = selected.nonzero()[:, 0].tolist()
                self._build_lag_features()
        x = self._select_modelled_values(x)
        self.lag_features.calibrate(x)
        return TrainingData(z, x, len(z))

    def _fit_success_classifier(self, simulations: Simulations) -> None:
        def compute_loss(z: Tensor, succeeded: Tensor) -> Tensor:
            logits = self.success_classifier(z)[:, 0]
            return nn.functional.binary_cross_entropy_with_logits(logits, succeeded, reduction="none")

        order = torch.randperm(len(simulations))
        z, succeeded = self.problem.prior.to_unbounded(simulations.theta), self.problem.layout.is_valid(simulations.x)
        schedule = Schedule.scale(len(z), step_count=400, batch_size=400, learning_rate=1e-2, weight_decay=0.1)
        train_network(self.success_classifier, compute_loss, (z[order].float(), succeeded[order].float()), schedule)
        self.any_failed.fill_(True)

    def list_config_names(self) -> Sequence[str]:
        """Return the autoregressive configs and, for at most 24 values that are not all integers, the joint ones."""
        if "estimator" in self.config:
            return [SBI]
        layout, names = self.modelled_layout, [_AUTOREGRESSIVE]
        if layout.structure == "series":
            names.append(_PER_STEP)
        all_integers = self.lag_features.transform.is_integer.all()
        if layout.observed.sum() <= _MAX_JOINT_VALUES and layout.structure != "set" and not all_integers:
            names += JOINT_LIKELIHOOD_CONFIGS
        return names

    def build_network(self, config_name: str) -> LikelihoodNetwork:
        """Return an untrained likelihood, which shares this ensemble's transform and lag features."""
        coordinates = self.coordinates
        if config_name not in _JOINT_CONFIGS:
            return AutoregressiveLikelihood(self.lag_features, coordinates, per_step=config_name == _PER_STEP)
        config, value_count = _JOINT_CONFIGS[config_name], int(self.modelled_layout.observed.sum())
        encoder = nn.Sequential(coordinates, ResidualMLP(coordinates.width, config.width, config.depth))
        widths = value_count, coordinates.dimension
        if config_name == SBI:
            density = build_sbi_estimator(DENSITY_CONFIGS, self.config["estimator"], *widths, embedding_net=encoder)
        else:
            density = NormalMixture(*widths, encoder, config.width, config.component_count)
        return JointLikelihood(self.lag_features.transform, density)

    def fit_network(self, config_name: str, network: LikelihoodNetwork, data: TrainingData, effort: float) -> Tensor:
        """Minimise -log q(x | z)."""
        if isinstance(network, AutoregressiveLikelihood):
            return network.fit(data.z, data.inputs, effort, self.device)
        schedule = _JOINT_CONFIGS[config_name].make_schedule(len(data.z), effort)
        return self.minimise_loss(network, lambda z, x: network.loss(x, z), data, schedule)

    def bind_observations(self, network: LikelihoodNetwork, observations: Tensor) -> BatchLogLikelihood:
        """Return the network's log q(x | z, success) for observations [n, *shape]."""
        preprocessed = network.preprocess(self._select_modelled_values(observations).to(self.device))
        return lambda z, indices: network.compute_log_likelihood([tensor[indices] for tensor in preprocessed], z)

    def compute_log_correction(self, z: Tensor) -> Tensor | float:
        """Return log q(success | z), or 0 if no simulation failed."""
        return nn.functional.logsigmoid(self.success_classifier(z)[..., 0]) if self.any_failed else 0.0


@dataclass(frozen=True, kw_only=True)
class NLE(NeuralMethod, EstimatorOptions):
    """Fits q(x | z) by minimising -E log q(x | z) over simulations, and samples p(z) q(x_o | z) by MCMC."""

    def get_ensemble_class(self, config: dict[str, Any]) -> type[Ensemble[Any]]:
        return LikelihoodEnsemble
