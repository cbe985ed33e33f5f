"""The training loop of every method: linear warm-up and decay, keeping the weights of lowest validation loss."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Self

import torch
from torch import Tensor, nn

from sbicompare.core.errors import InferenceError, InputError
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.learning.optimiser import SOAP

_MAX_VALIDATIONS = 12
_MIN_STEPS = 60
_WARMUP_FRACTION, _DECAY_FRACTION = 0.08, 0.92


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The hyperparameters of one call of `train_network`.

    Attributes:
        step_count: The number of optimiser steps.
        batch_size: The number of rows in a batch.
        learning_rate: Its peak value.
        weight_decay: The decoupled weight decay of matrices.
        batch_time_steps: Whether the data are [rows, time steps, ...], and a batch mixes time steps of any rows.
        validation_row_count: How many of the last rows are held out. By default, `count_validation_rows`.
    """

    step_count: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    batch_time_steps: bool = False
    validation_row_count: int | None = None

    @classmethod
    def scale(
        cls, row_count: int, *, step_count: float, batch_size: int, learning_rate: float, weight_decay: float
    ) -> Self:
        """Return the schedule for `row_count` rows, given the hyperparameters for 10,000.

        With r = row_count / 10,000, the steps scale by r^0.5, the batch size by r^0.3 (within 0.4 to 4), and the
        weight decay by r^-0.7 (at most 3).
        """
        ratio = row_count / 10_000
        return cls(
            step_count=max(_MIN_STEPS, round(step_count * ratio**0.5)),
            batch_size=round(batch_size * min(4.0, max(0.4, ratio**0.3))),
            learning_rate=learning_rate,
            weight_decay=weight_decay * min(3.0, ratio**-0.7),
        )

    def compute_learning_rate(self, step: int) -> float:
        """Return the rate at `step`, from 1 to `step_count`. It rises linearly over the first 8%, then falls to 0."""
        progress = step / (self.step_count + 1)
        return self.learning_rate * min(progress / _WARMUP_FRACTION, (1 - progress) / _DECAY_FRACTION)


def count_validation_rows(row_count: int) -> int:
    """Return how many of the last rows are held out from training: a tenth, from 1 to 3,000."""
    return max(1, min(row_count // 10, 3000))


def validate_device(name: str) -> torch.device:
    """Return the torch device called `name`. Raises InputError if it is not available."""
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"The device {name!r} is not available: {error}") from error


@contextmanager
def _flush_denormals() -> Iterator[None]:
    """The weights of inactive units decay to denormal numbers, with which a CPU is many times slower."""
    was_flushing = float(torch.tensor(1e-30) * 1e-10) == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


@_flush_denormals()
def train_network(
    network: nn.Module,
    compute_loss: Callable[..., Tensor],
    data: Sequence[Tensor],
    schedule: Schedule,
    device: str = "cpu",
) -> Tensor:
    """Train `network` in place with SOAP, and leave it in evaluation mode with its best weights.

    Args:
        network: It is moved to `device`.
        compute_loss: Maps a batch of each tensor of `data` to the losses, [batch].
        data: Tensors [rows, ...] in random order. The last rows are the validation set.
        schedule: The hyperparameters.
        device: Where it trains.

    Returns:
        The loss of each validation row, on the CPU.
    """
    network.to(validate_device(device))
    data = [tensor.to(device) for tensor in data]
    training_count = len(data[0]) - (schedule.validation_row_count or count_validation_rows(len(data[0])))
    time_step_count = 1
    if schedule.batch_time_steps:
        time_step_count = data[0].shape[1]
        data, training_count = [tensor.flatten(0, 1) for tensor in data], training_count * time_step_count
    batch_size = min(schedule.batch_size, training_count)
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad and parameter.numel()]
    optimiser = SOAP(parameters, schedule.weight_decay)

    @torch.no_grad()
    def compute_validation_losses() -> Tensor:
        network.eval()
        batches = zip(*(tensor[training_count:].split(max(500, batch_size)) for tensor in data))
        with use_seed(0):  # a stochastic loss is comparable between evaluations only with the same noise
            losses = [compute_loss(*batch) for batch in batches]
        return torch.cat(losses).view(-1, time_step_count).sum(1).nan_to_num(math.inf, math.inf)

    def generate_batch_indices() -> Iterator[Tensor]:
        epoch_size = training_count - training_count % batch_size
        while True:
            yield from torch.randperm(training_count)[:epoch_size].to(device).split(batch_size)

    best_losses, best_state = compute_validation_losses(), copy.deepcopy(network.state_dict())
    # On long series, validation would otherwise process more rows than training does.
    affordable_count = schedule.step_count * batch_size // (len(data[0]) - training_count)
    validation_count = min(_MAX_VALIDATIONS, max(3, affordable_count))
    validation_steps = {schedule.step_count * (index + 1) // validation_count for index in range(validation_count)}
    network.train()
    with torch.enable_grad():
        for step, indices in enumerate(islice(generate_batch_indices(), schedule.step_count), 1):
            compute_loss(*(tensor.index_select(0, indices) for tensor in data)).mean().backward()
            optimiser.step(schedule.compute_learning_rate(step))
            if step in validation_steps:
                losses = compute_validation_losses()
                if losses.mean() < best_losses.mean():
                    best_losses, best_state = losses, copy.deepcopy(network.state_dict())
                network.train()
    if not best_losses.isfinite().all():
        raise InferenceError(f"Training failed: the validation loss was not finite in {schedule.step_count:,} steps.")
    optimiser.release_parameters()
    network.load_state_dict(best_state)
    network.eval()
    return best_losses.cpu()
