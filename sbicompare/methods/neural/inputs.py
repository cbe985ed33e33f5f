"""The inputs of networks that are conditional on the data: those of npe, nre, fmpe and npse."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sbicompare.core.method import Problem
from sbicompare.core.simulator import Simulations
from sbicompare.learning.encoder import NetworkInputs, ResidualMLP, build_encoder
from sbicompare.learning.training import count_validation_rows
from sbicompare.methods.neural.ensemble import Ensemble, TrainingData
from sbicompare.methods.neural.estimators.compression import ScoreCompression, is_compressible
from sbicompare.methods.neural.estimators.network_configs import COMPRESSED

_SURROGATES_PER_SIMULATION = 4
_MAX_AUGMENTED_ROWS = 100_000
_MAX_AUGMENTED_VALUES = 10**7


class LearnedInputs(NetworkInputs):
    """The summaries of `ScoreCompression`, if they are enabled and apply, followed by the fixed features."""

    def __init__(self, problem: Problem, likelihood_summaries: bool) -> None:
        super().__init__(problem)
        self.compression = ScoreCompression(problem) if likelihood_summaries and is_compressible(problem) else None
        if self.compression:
            self.width += self.compression.width

    def forward(self, x: Tensor) -> Tensor:
        """Map datasets [n, *shape] to float32 inputs [n, width]."""
        features = super().forward(x)
        return torch.cat([self.compression(x), features], 1) if self.compression else features


class EncoderEnsemble[Network: nn.Module](Ensemble[Network]):
    """An ensemble whose networks encode `LearnedInputs`."""

    def __init__(self, problem: Problem, config: dict[str, Any], device: str) -> None:
        super().__init__(problem, config, device)
        self.inputs = LearnedInputs(problem, config.get("likelihood_summaries", False))

    def prepare_training_data(self, simulations: Simulations, z: Tensor, x: Tensor, effort: float) -> TrainingData:
        """Fit the inputs. With a learned likelihood, also sample surrogate datasets, which cost no simulations.

        Only the config `COMPRESSED` trains on those, so that it is not selected if they are inaccurate.
        """
        compression = self.inputs.calibrate(z, x).compression
        if compression is None:
            return TrainingData(z, self.inputs(x), len(z))
        compression.fit(z, x, effort, self.device)
        data = TrainingData(z, self.inputs(x), len(z))
        max_rows = min(_MAX_AUGMENTED_ROWS, _MAX_AUGMENTED_VALUES // self.problem.layout.observed.numel())
        copy_count = min(round(_SURROGATES_PER_SIMULATION * min(effort, 1)), max_rows // len(z) - 1)
        if copy_count > 0:
            surrogate_z = z[: -count_validation_rows(len(z))].repeat(copy_count, 1)
            data.augmentations[COMPRESSED] = surrogate_z, self.inputs(compression.sample_surrogate(surrogate_z))
        return data

    def filter_config_names(self, config_names: Iterable[str]) -> list[str]:
        """Return `config_names`, without `COMPRESSED` unless there is a learned likelihood."""
        return [name for name in config_names if self.inputs.compression or name != COMPRESSED]

    def build_encoder(self, config_name: str, width: int, depth: int, dropout: float) -> nn.Module:
        """Return a new network from the inputs [n, inputs.width] to [n, width]. See `ResidualMLP`."""
        compression = self.inputs.compression
        if compression and config_name == COMPRESSED:
            select_summaries = nn.ZeroPad1d((0, compression.width - self.inputs.width))
            return nn.Sequential(select_summaries, ResidualMLP(compression.width, width, depth, dropout))
        return build_encoder(self.problem, self.inputs.width, width, depth, dropout)

    def compute_inputs(self, observations: Tensor) -> Tensor:
        """Return the inputs [n, inputs.width] of observations [n, *shape], on the networks' device."""
        return self.inputs(observations).to(self.device)
