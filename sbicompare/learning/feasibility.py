"""The region of parameters in which a simulator can succeed, learned from its failures."""

from typing import Self

import torch
from torch import Tensor, nn

from sbicompare.core.priors.prior import Prior
from sbicompare.learning.encoder import ResidualMLP
from sbicompare.learning.features import RobustScaler
from sbicompare.learning.training import Schedule, train_network

_WIDTH = 32
_SCHEDULE = Schedule(step_count=300, batch_size=512, learning_rate=2e-2, weight_decay=0.0)
_MIN_CLASS_SIZE = 30
_MAX_ROWS = 50_000
_EXCLUDED_SUCCESSES = 0.002
"""The fraction of successful simulations that the region may leave out."""
_MIN_EXCLUDED_FAILURES = 0.7
"""If the region leaves out a smaller fraction of the failures, failure is random and no parameter is impossible."""


class FeasibleRegion(nn.Module):
    """{theta: logit p(success | theta) >= threshold}, as in Deistler et al., PNAS 119, 2022.

    Density estimators smooth over the boundary of that region, and this restores it.
    """

    threshold: Tensor

    def __init__(self, prior: Prior) -> None:
        super().__init__()
        self.prior, width = prior, len(prior.names) + prior.dimension
        self.scaler = RobustScaler(width)
        self.classifier = nn.Sequential(ResidualMLP(width, _WIDTH, depth=2), nn.Linear(_WIDTH, 1), nn.Flatten(0))
        self.register_buffer("threshold", torch.tensor(0.0))

    def _join_coordinates(self, theta: Tensor) -> Tensor:
        """A boundary may be simple in the parameters or in the unbounded space, so both are inputs."""
        return torch.cat([theta, self.prior.to_unbounded(theta)], 1)

    @classmethod
    def fit(cls, prior: Prior, theta: Tensor, succeeded: Tensor) -> Self | None:
        """Fit to theta [n, parameters] and succeeded [n]. Return None unless a classifier separates the failures."""
        if min(succeeded.sum(), (~succeeded).sum()) < _MIN_CLASS_SIZE:
            return None
        order, region = torch.randperm(len(theta))[:_MAX_ROWS], cls(prior)
        coordinates, succeeded = region._join_coordinates(theta[order]), succeeded[order]
        inputs = region.scaler.calibrate(coordinates)(coordinates)

        def compute_loss(inputs: Tensor, labels: Tensor) -> Tensor:
            return nn.functional.binary_cross_entropy_with_logits(region.classifier(inputs), labels, reduction="none")

        train_network(region.classifier, compute_loss, (inputs, succeeded.float()), _SCHEDULE)
        with torch.no_grad():
            logits = region.classifier(inputs)
        region.threshold = logits[succeeded].quantile(_EXCLUDED_SUCCESSES).clamp(max=0)
        return region if (logits[~succeeded] < region.threshold).double().mean() >= _MIN_EXCLUDED_FAILURES else None

    @torch.no_grad()
    def contains(self, theta: Tensor) -> Tensor:
        """Return whether each row of theta [n, parameters] lies in the region, [n]."""
        return self.classifier(self.scaler(self._join_coordinates(theta))) >= self.threshold
