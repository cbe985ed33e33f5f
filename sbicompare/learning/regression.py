"""Summaries learned by regressing parameters on data (Fearnhead and Prangle, JRSS B 74, 2012)."""

from typing import Self

import torch
from torch import Tensor, nn

from sbicompare.core.method import Problem
from sbicompare.core.numerics.arrays import compute_principal_axes
from sbicompare.learning.encoder import NetworkInputs, build_encoder
from sbicompare.learning.training import Schedule, count_validation_rows, train_network

_WIDTH = 64
_MAX_TRAINING_ROWS = 200_000
_MAX_EVALUATION_ROWS = 20_000
_PREDICTION_BATCH_SIZE = 10_000
_MAX_PAIRED_DIMENSION = 8
"""With more dimensions, only squares are predicted, and no products of different parameters."""
_MIN_EXPLAINED_VARIANCE = 0.03
"""The fraction of a direction's variance that its predicted mean must explain to become a summary."""


class Regression(nn.Module):
    """Predicts the mean and sd of each unbounded parameter z_i, and the products z_i z_j, from a dataset.

    The loss is the normal negative log-likelihood of z, plus 0.3 times the Huber loss of the products. The summaries
    are the predicted means. Where a direction's mean is uninformative, as between symmetric modes, a linear
    combination of predicted products replaces it.

    Attributes:
        pairs: The indices i and j of the products, [2, products].
    """

    centre: Tensor
    scale: Tensor
    projection: Tensor
    """From the means and products to the summaries, [dimension + products, dimension]."""
    validation_error_ratio: Tensor
    """The mean absolute standardised error on validation rows over that on training rows, at least 1: [dimension]."""

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        dimension = self.dimension = problem.prior.dimension
        if dimension <= _MAX_PAIRED_DIMENSION:
            self.pairs = torch.triu_indices(dimension, dimension)
        else:
            self.pairs = torch.arange(dimension).expand(2, dimension)
        self.inputs = NetworkInputs(problem)
        product_count = self.pairs.shape[1]
        self.network = nn.Sequential(
            build_encoder(problem, self.inputs.width, _WIDTH, depth=2), nn.Linear(_WIDTH, 2 * dimension + product_count)
        )
        self.register_buffer("centre", torch.zeros(dimension))
        self.register_buffer("scale", torch.ones(dimension))
        self.register_buffer("projection", torch.zeros(dimension + product_count, dimension))
        self.register_buffer("validation_error_ratio", torch.ones(dimension))
        self.is_calibrated = False

    def _predict_moments(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_sd, products = self.network(inputs).tensor_split([self.dimension, 2 * self.dimension], 1)
        return mean, 6 * (log_sd / 6).tanh(), products

    def _compute_loss(self, z: Tensor, inputs: Tensor) -> Tensor:
        mean, log_sd, products = self._predict_moments(inputs)
        errors = nn.functional.smooth_l1_loss(products, z[:, self.pairs[0]] * z[:, self.pairs[1]], reduction="none")
        return (0.5 * ((z - mean) / log_sd.exp()).square() + log_sd).mean(1) + 0.3 * errors.mean(1)

    def fit(self, z: Tensor, x: Tensor, step_count: float, device: str = "cpu") -> Self:
        """Train on successful simulations. A further call continues from the current weights and scales.

        Args:
            z: Unbounded parameters, [n, dimension].
            x: Datasets, [n, *shape].
            step_count: The number of optimiser steps for n = 10,000, which `Schedule.scale` adapts to n.
            device: Where it trains. It ends on the CPU.
        """
        if not self.is_calibrated:
            self.inputs.calibrate(z, x)
            self.centre, self.scale, self.is_calibrated = z.mean(0).float(), z.std(0).float(), True
        order = torch.randperm(len(z))[:_MAX_TRAINING_ROWS]
        z, inputs = (z[order].float() - self.centre) / self.scale, self.inputs(x[order])
        schedule = Schedule.scale(len(z), step_count=step_count, batch_size=256, learning_rate=8e-3, weight_decay=0.2)
        train_network(self.network, self._compute_loss, (z, inputs), schedule, device)
        self.network.cpu()
        with torch.no_grad():
            z, (mean, log_sd, products) = (
                z[-_MAX_EVALUATION_ROWS:],
                self._predict_moments(inputs[-_MAX_EVALUATION_ROWS:]),
            )
        errors, split = ((z - mean) / log_sd.exp()).abs(), len(z) - count_validation_rows(len(inputs))
        ratio = errors[split:].mean() / errors[:split].mean()
        self.validation_error_ratio = ratio.clamp(min=1).expand(self.dimension).clone()
        self.projection = _compute_projection(mean.double(), products.double(), z.double().var(0)).float()
        return self

    @torch.no_grad()
    def predict_moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the sd of z, each [n, dimension], for datasets [n, *shape]."""
        mean, log_sd, _ = self._predict_moments(self.inputs(x))
        return self.centre + self.scale * mean, self.scale * log_sd.exp()

    @torch.no_grad()
    def compute_product_errors(self, z: Tensor, x: Tensor) -> Tensor:
        """Return the products of z [n, draws, dimension] minus those predicted from x: [n, draws, products]."""
        z = (z - self.centre) / self.scale
        return z[..., self.pairs[0]] * z[..., self.pairs[1]] - self._predict_moments(self.inputs(x))[2][:, None]

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        """Map datasets [n, *shape] to summaries [n, dimension]."""
        predictions = (self._predict_moments(self.inputs(batch)) for batch in x.split(_PREDICTION_BATCH_SIZE))
        return torch.cat([torch.cat([mean, products], 1) @ self.projection for mean, _, products in predictions])


def _compute_leading_axes(values: Tensor) -> tuple[Tensor, Tensor]:
    variances, axes = compute_principal_axes(values)
    return variances.flip(0), axes.flip(1)


def _compute_projection(means: Tensor, products: Tensor, variances: Tensor) -> Tensor:
    """Return [dimension + products, dimension], with a column of zeros for each uninformative summary."""
    dimension = means.shape[1]
    explained, mean_axes = _compute_leading_axes(means / variances.sqrt())
    mean_count = int((explained > _MIN_EXPLAINED_VARIANCE).sum())
    projection = torch.zeros(dimension + products.shape[1], dimension, dtype=means.dtype)
    if mean_count == dimension:
        return projection + torch.eye(*projection.shape)
    projection[:dimension, :mean_count] = mean_axes[:, :mean_count] / variances.sqrt()[:, None]
    # Products add information only beyond a quadratic function of the selected means.
    linear = torch.cat([means.new_ones(len(means), 1), means @ projection[:dimension, :mean_count]], 1)
    if mean_count <= _MAX_PAIRED_DIMENSION:
        quadratic = (linear[:, :, None] * linear[:, None]).flatten(1)
    else:
        quadratic = torch.cat([linear, linear**2], 1)
    residuals = products - quadratic @ torch.linalg.lstsq(quadratic, products, driver="gelsd").solution
    residual_variances, product_axes = _compute_leading_axes(residuals)
    product_count = min(dimension - mean_count, int((residual_variances > _MIN_EXPLAINED_VARIANCE).sum()))
    projection[dimension:, mean_count : mean_count + product_count] = product_axes[:, :product_count]
    if mean_count + product_count == 0:
        projection[:dimension, 0] = mean_axes[:, 0]
    return projection
