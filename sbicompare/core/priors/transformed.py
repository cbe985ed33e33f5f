"""A torch distribution that is an elementwise bijection of one whose map to a standard normal is known."""

import math

import torch
from torch import Tensor
from torch import distributions as td

from sbicompare.core.priors.blocks import Block


class TransformedBlock(Block):
    """theta = T(base value), as in a Weibull or a log-uniform prior. `transform` works on values of `shape`."""

    def __init__(self, base: Block, transform: td.Transform, shape: torch.Size) -> None:
        self.base, self.transform, self.shape = base, transform, shape
        self.size = self.dimension = base.size
        ends = self._apply_transform(transform, torch.stack([base.low, base.high]))
        self.low, self.high = ends.amin(0), ends.amax(0)
        self._interior = self.low.nextafter(self.high), self.high.nextafter(self.low)

    def _apply_transform(self, transform: td.Transform, values: Tensor) -> Tensor:
        return transform(values.reshape(-1, *self.shape)).reshape(len(values), -1)

    def to_unbounded(self, theta: Tensor) -> Tensor:
        return self.base.to_unbounded(self._apply_transform(self.transform.inv, theta.clamp(*self._interior)))

    def from_unbounded(self, z: Tensor) -> Tensor:
        return self._apply_transform(self.transform, self.base.from_unbounded(z)).clamp(*self._interior)

    def log_prob(self, theta: Tensor) -> Tensor:
        values = self._apply_transform(self.transform.inv, theta)
        jacobian = self.transform.log_abs_det_jacobian(*(each.reshape(-1, *self.shape) for each in (values, theta)))
        log_prob = self.base.log_prob(values) - jacobian.reshape(len(theta), -1).sum(1)
        inside = ((theta >= self.low) & (theta <= self.high)).all(1) & ~log_prob.isnan()
        return log_prob.where(inside, -math.inf)
