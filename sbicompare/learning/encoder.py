"""Trainable encoders of datasets: the user's embedding network, or a residual network on fixed features."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from sbicompare.core.errors import InputError
from sbicompare.core.method import Problem
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.learning.features import Features
from sbicompare.learning.screening import select_relevant_entries

_SCALING_ROWS = 200
_MAX_LOST_DIGITS = 2.0


class NetworkInputs(nn.Module):
    """The fixed preprocessing of datasets, which is computed once before training.

    It gives their `Features` or, if the problem has an embedding, their flattened values with 0 where missing. Those
    are standardised only if the embedding cannot resolve them as they are, since it may expect the data's own units.

    Attributes:
        width: The number of output columns.
    """

    centre_and_scale: Tensor

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem, self.layout = problem, problem.layout
        self.features = None if problem.embedding else Features(problem.layout, problem.has_higher_moments)
        if problem.embedding:
            self.register_buffer("centre_and_scale", torch.tensor([0.0, 1.0], dtype=torch.float64))
        self.width = self.features.width if self.features else problem.layout.observed.numel()

    def calibrate(self, z: Tensor, x: Tensor) -> Self:
        """Fit the scales to simulations z [n, dimension] and x [n, *shape], and zero a vector's irrelevant entries."""
        if self.features:
            self.features.calibrate(x)
            if self.layout.structure == "vector":
                inverse_scale = self.features.transform.scaler.inverse_scale
                inverse_scale[self.layout.observed.flatten()] *= select_relevant_entries(z, self.layout.entries(x))
        else:
            self._choose_scaling(x[:_SCALING_ROWS])
        return self

    @torch.no_grad()
    def _choose_scaling(self, x: Tensor) -> None:
        with use_seed(0):
            embedding = build_embedding(self.problem)[0]

        def count_lost_digits() -> float:
            """How far the embedding's outputs are from varying by 1 about 0, in powers of 10."""
            outputs = embedding(NetworkInputs.forward(self, x)).double()
            sd, magnitude = outputs.std(0).max(), outputs.abs().mean(0).max()
            return float(torch.maximum(sd.log10().abs(), (magnitude / sd).log10()).nan_to_num(math.inf, math.inf))

        if (unscaled_digits := count_lost_digits()) > _MAX_LOST_DIGITS and (values := self.layout.entries(x)).std() > 0:
            unscaled, self.centre_and_scale = self.centre_and_scale, torch.stack([values.mean(), values.std()]).double()
            if count_lost_digits() > unscaled_digits - 1:
                self.centre_and_scale = unscaled

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if self.problem.embedding:  # format 1 has no scaling
            state_dict.setdefault(f"{prefix}centre_and_scale", self.centre_and_scale)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def forward(self, x: Tensor) -> Tensor:
        """Map datasets [n, *shape] to float32 inputs [n, width]."""
        if self.features:
            return self.features(x)
        centre, scale = self.centre_and_scale.tolist()
        return self.layout.fill_missing((x - centre) / scale).flatten(1).float()


class ResidualMLP(nn.Module):
    """A linear layer, then blocks h <- h + W2 dropout(silu(W1 h)) (He et al., CVPR 2016).

    The skip connections make every linear function of the input easy to represent.

    Args:
        input_width: The number of input columns.
        width: The number of hidden and of output columns.
        depth: The number of blocks. With 0, the network is linear.
        dropout: The dropout probability.
    """

    def __init__(self, input_width: int, width: int, depth: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.input_layer = nn.Linear(input_width, width)
        self.hidden_layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.output_layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.dropout = nn.Dropout(dropout)

    def forward(self, values: Tensor) -> Tensor:
        """Map [..., input_width] to [..., width]."""
        hidden = self.input_layer(values)
        for hidden_layer, output_layer in zip(self.hidden_layers, self.output_layers):
            hidden = hidden + output_layer(self.dropout(nn.functional.silu(hidden_layer(hidden))))
        return hidden


class UserEmbedding(nn.Sequential):
    """The task's embedding, between layers that restore the datasets' shape and flatten its output."""


def build_embedding(problem: Problem) -> tuple[nn.Module, int]:
    """Return a new float32 copy of the task's embedding, on flattened datasets [n, values], and its output width."""
    assert problem.embedding is not None
    embedding = UserEmbedding(nn.Unflatten(1, problem.layout.shape), problem.embedding().float(), nn.Flatten())
    try:
        with torch.no_grad():
            width = embedding.eval()(torch.zeros(2, problem.layout.observed.numel())).shape[1]
    except Exception as error:
        raise InputError(f"The embedding cannot read datasets [n, *{problem.layout.shape}]: {error}") from error
    return embedding, width


def build_encoder(problem: Problem, input_width: int, width: int, depth: int, dropout: float = 0.0) -> nn.Module:
    """Return a new network from the output [n, input_width] of `NetworkInputs` to [n, width].

    It is the problem's embedding, if there is one, followed by `ResidualMLP(..., width, depth, dropout)`.
    """
    if problem.embedding is None:
        return ResidualMLP(input_width, width, depth, dropout)
    embedding, embedding_width = build_embedding(problem)
    return nn.Sequential(embedding, ResidualMLP(embedding_width, width, depth, dropout))
