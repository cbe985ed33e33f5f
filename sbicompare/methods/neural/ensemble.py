"""The base class of the neural estimators: model selection by validation loss, and ensembles of the best config."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from sbicompare.core.errors import InferenceError, InputError
from sbicompare.core.method import PosteriorOrError, Problem
from sbicompare.core.priors.prior import Prior
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.core.simulator import Simulations
from sbicompare.learning.training import Schedule, count_validation_rows, train_network

_COST_PENALTY = 0.005
"""The nats of validation loss by which an expensive config must improve on the one before it."""


@dataclass(frozen=True)
class TrainingData:
    """Successful simulations in random order, of which the last rows are the validation set.

    Attributes:
        z: Unbounded parameters, [n, dimension].
        inputs: The datasets as the networks take them, [n, ...].
        simulation_count: How many of the last rows are simulations. Any rows before them are augmentation.
        augmentations: Further training rows (z, inputs), by the name of the config that uses them.
    """

    z: Tensor
    inputs: Tensor
    simulation_count: int
    augmentations: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def augment(self, config_name: str) -> TrainingData:
        """Return the data for one config: its augmentation, if it has one, followed by these rows."""
        if config_name not in self.augmentations:
            return self
        z, inputs = self.augmentations[config_name]
        return TrainingData(torch.cat([z, self.z]), torch.cat([inputs, self.inputs]), self.simulation_count)


@dataclass(frozen=True)
class TrainedNetwork[Network: nn.Module]:
    """A network, the name of its config, and its loss on each validation row."""

    config_name: str
    network: Network
    losses: Tensor


class Ensemble[Network: nn.Module](nn.Module, ABC):
    """A deep ensemble for one problem (Lakshminarayanan, Pritzel and Blundell, NeurIPS 2017).

    Args:
        problem: What the method knows of the task.
        config: JSON values that suffice to build it again without data. "network_configs" names each network's.
        device: Where the networks run.
    """

    weights: Tensor
    """[networks]"""
    training_range: Tensor
    """The minimum and the maximum of the training set's z, [2, dimension]."""
    expensive_config_names: ClassVar[tuple[str, ...]] = ()
    """Each is trained only if the candidate before it is the best so far, apart from the first `ungated_count`."""
    ungated_count: ClassVar[int] = 0
    selection_effort: ClassVar[float] = 1.0
    """The fraction of a full training after which candidates are compared. Less favours those that overfit."""

    def __init__(self, problem: Problem, config: dict[str, Any], device: str) -> None:
        super().__init__()
        self.problem, self.config, self.device = problem, config, device
        self.networks = nn.ModuleList()
        self.register_buffer("weights", torch.ones(len(config["network_configs"])))
        self.register_buffer("training_range", torch.zeros(2, problem.prior.dimension, dtype=torch.float64))

    @abstractmethod
    def prepare_training_data(self, simulations: Simulations, z: Tensor, x: Tensor, effort: float) -> TrainingData:
        """Fit what the networks share. z [n, dimension] and x [n, *shape] are the successful `simulations`."""

    @abstractmethod
    def list_config_names(self) -> Sequence[str]:
        """Return the candidates for these data, in the order of training. Called after `prepare_training_data`."""

    @abstractmethod
    def build_network(self, config_name: str) -> Network:
        """Return an untrained network."""

    @abstractmethod
    def fit_network(self, config_name: str, network: Network, data: TrainingData, effort: float) -> Tensor:
        """Train `network` in place, and return its validation losses. `effort` multiplies the number of steps."""

    @abstractmethod
    def posteriors(self, observations: Tensor, ess: int, prior: Prior | None = None) -> Sequence[PosteriorOrError]:
        """Return a posterior or an error for each of observations [n, *shape], under `prior` if one is given."""

    def get_networks(self) -> list[Network]:
        """Return the trained networks, in the order of `weights`."""
        return cast(list[Network], list(self.networks))

    def minimise_loss(
        self, network: Network, compute_loss: Callable[[Tensor, Tensor], Tensor], data: TrainingData, schedule: Schedule
    ) -> Tensor:
        """Run `train_network` on compute_loss(z, inputs), with the same validation rows for every config."""
        schedule = replace(schedule, validation_row_count=count_validation_rows(data.simulation_count))
        return train_network(network, compute_loss, (data.z, data.inputs), schedule, self.device)

    def fit(self, simulations: Simulations, network_count: int, effort: float) -> None:
        """Select the config of lowest validation loss, and train `network_count` networks of it on `simulations`."""
        successes = simulations.successes(self.problem.layout, minimum_count=30)
        order = torch.randperm(len(successes))
        z = self.problem.prior.to_unbounded(successes.theta[order])
        data = self.prepare_training_data(simulations, z.float(), successes.x[order], effort)
        config_names = self.list_config_names()
        candidates = self._rank_candidates(config_names, data, self.selection_effort * effort)
        best_name = candidates[0].config_name if candidates else config_names[0]
        trained = candidates[:1] if self.selection_effort == 1 else []
        trained += [self._train_new_network(best_name, data, effort) for _ in range(network_count - len(trained))]
        self.networks.extend(each.network for each in trained)
        self.weights = _compute_ensemble_weights(torch.stack([each.losses for each in trained]))
        self.training_range = torch.stack([z.amin(0), z.amax(0)])
        self.config |= {
            "network_configs": [each.config_name for each in trained],
            "row_count": len(z) - count_validation_rows(len(z)),
            "candidate_losses": {each.config_name: float(each.losses.mean()) for each in candidates},
            "validation_losses": [float(each.losses.mean()) for each in trained],
        }

    def _train_new_network(self, config_name: str, data: TrainingData, effort: float) -> TrainedNetwork[Network]:
        network = self.build_network(config_name)
        losses = self.fit_network(config_name, network, data.augment(config_name), effort)
        return TrainedNetwork(config_name, network, losses)

    def _rank_candidates(
        self, config_names: Sequence[str], data: TrainingData, effort: float
    ) -> list[TrainedNetwork[Network]]:
        """Train each config once, unless there is only one. Returns those that succeeded, best first."""
        candidates: list[TrainedNetwork[Network]] = []
        if len(config_names) == 1:
            return candidates
        for index, name in enumerate(config_names):
            previous_is_best = not candidates or candidates[0].config_name == config_names[index - 1]
            if name in self.expensive_config_names[self.ungated_count :] and not previous_is_best:
                break
            with contextlib.suppress(InferenceError):
                candidates.append(self._train_new_network(name, data, effort))
            candidates.sort(key=self._compute_penalised_loss)
        return candidates

    def _compute_penalised_loss(self, candidate: TrainedNetwork[Network]) -> float:
        loss = float(candidate.losses.mean())
        if candidate.config_name in self.expensive_config_names:
            return loss + _COST_PENALTY * (1 + self.expensive_config_names.index(candidate.config_name))
        return loss

    def check_prior(self, prior: Prior) -> None:
        """Raise InputError if `prior` leaves the training prior's support, or over about 1% of it `training_range`."""
        with use_seed(0):
            theta = prior.sample(4000)
        z = self.problem.prior.to_unbounded(theta)
        outside = ((z < self.training_range[0]) | (z > self.training_range[1])).double().mean(0)
        if outside.max() > 0.01 + 5 / self.config["row_count"] or self.problem.prior.log_prob(theta).isinf().any():
            raise InputError(
                f"The new prior leaves the region that the fit was trained on: {outside.max():.1%} of its draws of "
                f"{prior.names[int(outside.argmax())]} lie outside. Train a new fit with it."
            )


def _compute_ensemble_weights(losses: Tensor) -> Tensor:
    """Weight equally the networks of losses [networks, rows] within 0.1 nats and 2 standard errors of the best."""
    excess = losses - losses[losses.mean(1).argmin()]
    included = excess.mean(1) <= 0.1 + 2 * excess.std(1) / excess.shape[1] ** 0.5
    return included / included.sum()
