"""Many small classifiers trained at once, each stopped at its own best held-out loss."""

import copy
import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]


class Classifiers(nn.Module):
    """`count` perceptrons from [count, rows, inputs] to logits [count, rows].

    A further `linear` columns, after the inputs, go straight to the logit.
    """

    def __init__(self, count: int, inputs: int, width: int, depth: int = 2, linear: int = 0) -> None:
        super().__init__()
        shapes = list(pairwise([inputs, *[width] * depth, 1]))
        self.weights = nn.ParameterList(torch.randn(count, a, b) / math.sqrt(a) for a, b in shapes)
        self.biases = nn.ParameterList(0.5 * torch.randn(count, 1, b) for _, b in shapes)
        self.slopes = nn.Parameter(torch.zeros(count, 1, linear))
        with torch.no_grad():
            self.weights[-1].zero_()
            self.biases[-1].zero_()

    def forward(self, rows: Tensor) -> Tensor:
        rows, extra = rows.tensor_split([self.weights[0].shape[1]], 2)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases)):
            rows = torch.baddbmm(bias, rows.relu() if layer else rows, weight)
        return rows[..., 0] + (extra * self.slopes).sum(2)


def compute_log_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The binary cross-entropy of each logit, against `labels` broadcast to the same shape."""
    return nn.functional.binary_cross_entropy_with_logits(logits, labels.expand_as(logits), reduction="none")


def train_classifiers(
    model: Classifiers,
    sample_batch: Callable[[], Batch],
    compute_validation_loss: Callable[[Classifiers], Tensor],
    steps_per_check: int,
    max_checks: int,
    early_stopping_checks: int,
    learning_rate: float = 1e-2,
) -> Classifiers:
    """Train with Adam, and return each classifier's averaged weights at its lowest_losses validation loss.

    Args:
        model: The classifiers, which are trained in place.
        sample_batch: Returns inputs [count, rows, inputs] and labels [count, rows].
        compute_validation_loss: Returns each classifier's loss, [count].
        steps_per_check: Optimiser steps between evaluations of the validation loss.
        max_checks: The maximum number of evaluations.
        early_stopping_checks: Training stops after this many evaluations without improvement, plus a quarter of
            those before the last improvement.
        learning_rate: Adam's step size.
    """
    optimiser = torch.optim.Adam(model.parameters(), learning_rate, betas=(0.9, 0.99), fused=True)
    average, best = (copy.deepcopy(model).requires_grad_(False) for _ in range(2))
    parameters, averages = list(model.parameters()), list(average.parameters())
    lowest_losses = torch.full((len(parameters[0]),), math.inf, device=parameters[0].device)
    best_mean_loss, last_improvement, step = math.inf, 0, 0
    for check in range(max_checks):
        for _ in range(steps_per_check):
            rows, labels = sample_batch()
            with torch.enable_grad():
                optimiser.zero_grad()
                compute_log_loss(model(rows), labels).mean(1).sum().backward()
            optimiser.step()
            step += 1
            for mean, parameter in zip(averages, parameters):
                mean.lerp_(parameter.detach(), 5 / (step + 4))
        losses = compute_validation_loss(average)
        better, lowest_losses = losses < lowest_losses, torch.minimum(losses, lowest_losses)
        for best_parameter, mean in zip(best.parameters(), averages):
            best_parameter[better] = mean[better]
        if (current := float(lowest_losses.mean())) < best_mean_loss - 5e-4:
            best_mean_loss, last_improvement = current, check
        if check - last_improvement >= early_stopping_checks + last_improvement // 4:
            break
    return best
