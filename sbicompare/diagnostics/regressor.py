"""A regression of parameters on data, trained on separate simulations, that gives data-dependent test quantities.

It needs no likelihood and need not be accurate: any fixed function of parameters and data is a valid test
quantity (Modrak et al., Bayesian Analysis, 2023). The better it is, the more powerful the tests.
"""

import torch
from torch import Tensor, nn

from sbicompare.core.method import Problem
from sbicompare.core.numerics.arrays import compute_principal_axes
from sbicompare.core.simulator import Simulations
from sbicompare.learning.regression import Regression

REGRESSOR_SIMULATIONS = 3000


class TestQuantityRegressor(nn.Module):
    """Predicts the mean and sd of the unbounded parameters, and their pairwise products, from a dataset."""

    whitening: Tensor
    product_spread: Tensor

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.prior, self.layout, self.regression = problem.prior, problem.layout, Regression(problem)
        self.register_buffer("whitening", torch.eye(self.prior.dimension, dtype=torch.float64))
        self.register_buffer("product_spread", torch.ones(self.regression.pairs.shape[1], dtype=torch.float64))

    def fit(self, simulations: Simulations) -> TestQuantityRegressor:
        """Train on the successful prior `simulations`, and return self."""
        successes = simulations.successes(self.layout, minimum_count=30)
        z = self.prior.to_unbounded(successes.theta)
        self.regression.fit(z, successes.x, step_count=600)
        variances, axes = compute_principal_axes(self.compute_residuals(successes.theta[:, None], successes.x)[:, 0])
        self.product_spread = self.regression.compute_product_errors(z[:, None], successes.x).abs().mean((0, 1))
        self.whitening = axes * variances.clamp(min=1e-8).rsqrt() @ axes.T
        return self

    def compute_product_error(self, theta: Tensor, x: Tensor) -> Tensor:
        """The norm [n, draws] of the errors in the predicted products, for theta [n, draws, parameters] and x [n, ...].

        It is informative where the data determine a parameter's magnitude but not its sign, so the mean is 0.
        """
        errors = self.regression.compute_product_errors(self.prior.to_unbounded(theta), x)
        return (errors / self.product_spread).norm(dim=2)

    def compute_residuals(self, theta: Tensor, x: Tensor) -> Tensor:
        """The whitened differences between theta [n, draws, parameters] and the predictions from x [n, ...]."""
        mean, sd = self.regression.predict_moments(x)
        return (self.prior.to_unbounded(theta) - mean[:, None]) / sd[:, None] @ self.whitening
