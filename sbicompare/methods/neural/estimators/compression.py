"""Summaries of a series from a learned likelihood (score compression: Alsing and Wandelt, MNRAS 476, 2018).

A network on a whole series gets one training example from each simulation, but an autoregressive likelihood gets one
from each step. So its mode and curvature are better summaries than the same simulations could train directly.
"""

import copy
from typing import cast

import torch
from torch import Tensor, nn

from sbicompare.core.method import Problem
from sbicompare.learning.features import RobustScaler, VarianceStabilisingTransform
from sbicompare.learning.regression import Regression
from sbicompare.methods.neural.estimators.autoregressive import MAX_VALUES, SELECTION_EFFORT, AutoregressiveLikelihood
from sbicompare.methods.neural.estimators.coordinates import Coordinates
from sbicompare.methods.neural.estimators.lag_features import LagFeatures

_MIN_STEPS = 20
_NEWTON_STEPS = 3
_VALUES_PER_BATCH = 8000
_MAX_CORRELATED_DIMENSION = 11


def is_compressible(problem: Problem) -> bool:
    """Return whether the data are a series of at least 20 steps and at most 3,000 values, with no embedding."""
    layout = problem.layout
    is_long_series = layout.structure == "series" and layout.shape[0] >= _MIN_STEPS
    return is_long_series and layout.observed.numel() <= MAX_VALUES and problem.embedding is None


class ScoreCompression(nn.Module):
    """Summarises a series by a Laplace approximation to its posterior under a learned likelihood.

    From a regression's estimate, it takes 3 steps z <- z + 0.7 C (sum_t s_t - z), where s_t is the score of step t
    and C = (sum_t s_t s_t^T + 1.5 I)^-1. The summaries are z, its initial value, the last step, and the log sds and
    correlations of C.

    Attributes:
        width: The number of summaries.
    """

    selected_index: Tensor
    """Which of `likelihoods` had the lower validation loss."""

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.layout, dimension = problem.layout, problem.prior.dimension
        self.regression = Regression(problem)
        self.lag_features = LagFeatures(VarianceStabilisingTransform(problem.layout), exchangeable=False)
        coordinates = Coordinates(problem.prior)
        self.likelihoods = nn.ModuleList(
            AutoregressiveLikelihood(self.lag_features, coordinates, per_step) for per_step in (False, True)
        )
        self.register_buffer("selected_index", torch.tensor(0))
        correlated_dimension = dimension if dimension <= _MAX_CORRELATED_DIMENSION else 0
        self.pairs = torch.triu_indices(correlated_dimension, correlated_dimension, 1)
        self.width = 4 * dimension + self.pairs.shape[1]
        self.scaler = RobustScaler(self.width)

    def _get_likelihood(self, index: int | Tensor) -> AutoregressiveLikelihood:
        return cast(AutoregressiveLikelihood, self.likelihoods[int(index)])

    def fit(self, z: Tensor, x: Tensor, effort: float, device: str) -> None:
        """Train the regression and the likelihood on z [n, dimension] and x [n, *shape]. It ends on the CPU."""
        self.regression.fit(z, x, 400 * effort, device)
        self.lag_features.calibrate(x)
        x = self.layout.fill_missing(x)
        losses = [
            copy.deepcopy(self._get_likelihood(index)).fit(z, x, SELECTION_EFFORT * effort, device).mean()
            for index in range(len(self.likelihoods))
        ]
        self.selected_index = torch.stack(losses).argmin()
        self._get_likelihood(self.selected_index).fit(z, x, effort, device)
        self.cpu()
        self.scaler.calibrate(self._compute_unscaled(x[:1000]))

    def sample_surrogate(self, z: Tensor) -> Tensor:
        """Return a dataset from the learned likelihood for each row of z [n, dimension]: [n, *shape]."""
        likelihood = self._get_likelihood(self.selected_index)
        batches = z.split(max(1, 20 * _VALUES_PER_BATCH // self.layout.observed.numel()))
        return torch.cat([likelihood.sample((), batch) for batch in batches]).view(-1, *self.layout.shape)

    def forward(self, x: Tensor) -> Tensor:
        """Map datasets [n, *shape] to standardised summaries [n, width]."""
        return self.scaler(self._compute_unscaled(x)).nan_to_num(0.0)

    def _compute_unscaled(self, x: Tensor) -> Tensor:
        batches = x.split(max(1, _VALUES_PER_BATCH // self.layout.observed.numel()))
        return torch.cat([self._compress_batch(batch) for batch in batches])

    @torch.no_grad()
    def _compress_batch(self, x: Tensor) -> Tensor:
        likelihood = self._get_likelihood(self.selected_index)
        preprocessed, z = likelihood.preprocess(self.layout.fill_missing(x)), self.regression.predict_moments(x)[0]
        initial_z, identity = z, torch.eye(z.shape[1], dtype=torch.float64)
        for _ in range(_NEWTON_STEPS):
            with torch.enable_grad():
                z_per_step = z[:, None].repeat(1, self.layout.shape[0], 1).requires_grad_()
                (scores,) = torch.autograd.grad(likelihood.evaluate_steps(z_per_step, *preprocessed).sum(), z_per_step)
            scores = scores.nan_to_num(0.0).clamp(-1e4, 1e4).double()
            covariance = (scores.mT @ scores + 1.5 * identity).inverse().float()
            step = (covariance @ (scores.sum(1).float() - z)[..., None])[..., 0]
            z = z + 0.7 * step
        sd = covariance.diagonal(dim1=1, dim2=2).sqrt()
        correlations = (covariance / sd[:, None] / sd[:, :, None])[:, self.pairs[0], self.pairs[1]]
        return torch.cat([z, initial_z, step, sd.log(), correlations], 1)
