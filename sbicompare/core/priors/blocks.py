"""One entry of a prior: a distribution, and its map to an unbounded space.

Wherever the distribution allows it, the map makes the prior a standard normal.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch import distributions as td

from sbicompare.core.errors import InputError

_MAX_NORMAL_SCORE = 37.0  # the normal tail underflows beyond this


def compute_standard_normal_log_prob(z: Tensor) -> Tensor:
    """log N(z; 0, I) for z [..., dimension], as [...]."""
    return -0.5 * (z.square().sum(-1) + z.shape[-1] * math.log(2 * math.pi))


class Block(ABC):
    """Maps float64 values [n, size] to and from the unbounded space [n, dimension]."""

    size: int
    dimension: int
    low: Tensor
    high: Tensor
    """Bounds [size] on each value, which may be infinite."""
    uniform = False
    covers_range = True
    """Whether the density is known to be positive at the image of every unbounded point."""

    @abstractmethod
    def to_unbounded(self, theta: Tensor) -> Tensor: ...

    @abstractmethod
    def from_unbounded(self, z: Tensor) -> Tensor: ...

    @abstractmethod
    def log_prob(self, theta: Tensor) -> Tensor: ...

    def log_prob_unbounded(self, z: Tensor) -> Tensor:
        return compute_standard_normal_log_prob(z)

    def sample(self, row_count: int) -> Tensor:
        return self.from_unbounded(torch.randn(row_count, self.dimension, dtype=torch.float64))


class GaussianBlock(Block):
    """theta = mean + factor z, for a lower-triangular `factor` [size, size]."""

    def __init__(self, mean: Tensor, factor: Tensor) -> None:
        self.mean, self.factor = mean.detach().double(), factor.detach().double()
        self.size = self.dimension = len(mean)
        self.low, self.high = torch.full_like(self.mean, -math.inf), torch.full_like(self.mean, math.inf)

    def to_unbounded(self, theta: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.factor, (theta - self.mean).T, upper=False).T

    def from_unbounded(self, z: Tensor) -> Tensor:
        return self.mean + z @ self.factor.T

    def log_prob(self, theta: Tensor) -> Tensor:
        return compute_standard_normal_log_prob(self.to_unbounded(theta)) - self.factor.diagonal().log().sum()


@dataclass(frozen=True)
class Marginals:
    """The functions of independent univariate distributions, on NumPy arrays, under SciPy's names."""

    cdf: Callable[[np.ndarray], np.ndarray]
    sf: Callable[[np.ndarray], np.ndarray]
    ppf: Callable[[np.ndarray], np.ndarray]
    isf: Callable[[np.ndarray], np.ndarray]
    logpdf: Callable[[np.ndarray], np.ndarray]
    support: tuple[Any, Any]
    uniform: bool = False

    @classmethod
    def from_frozen(cls, frozen: Any) -> Self:
        """From a frozen `scipy.stats.rv_continuous`, such as `stats.norm(0, 1)`."""
        uniform = frozen.dist.name == "uniform"
        return cls(frozen.cdf, frozen.sf, frozen.ppf, frozen.isf, frozen.logpdf, frozen.support(), uniform)


class QuantileBlock(Block):
    """z = Phi^-1(F(theta)) for each value. Each tail is computed from its own end, for accuracy.

    `sampler` is the same distribution in torch, which draws faster than a quantile function does.
    """

    def __init__(self, marginals: Marginals, sampler: td.Distribution | None = None) -> None:
        self.marginals, self.sampler, self.uniform = marginals, sampler, marginals.uniform
        bounds = (torch.tensor(np.atleast_1d(bound), dtype=torch.float64) for bound in marginals.support)
        self.low, self.high = torch.broadcast_tensors(*bounds)
        if not (self.low < self.high).all():
            raise InputError("its arguments are invalid. To hold a parameter at one value, use fix()")
        self._interior = self.low.nextafter(self.high), self.high.nextafter(self.low)
        self.size = self.dimension = self.low.shape[-1]

    def to_unbounded(self, theta: Tensor) -> Tensor:
        below, above = self.marginals.cdf(theta.numpy()), self.marginals.sf(theta.numpy())
        z = np.copysign(special.ndtri(np.minimum(below, above)), below - above)
        return torch.from_numpy(z).clamp(-_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE)

    def from_unbounded(self, z: Tensor) -> Tensor:
        tail = special.ndtr(-z.abs().clamp(max=_MAX_NORMAL_SCORE).numpy())
        # At z = 6, 1 - tail still has seven digits of the tail; only beyond that is the second call needed.
        theta = self.marginals.ppf(np.where(z.numpy() < 0, tail, 1 - tail))
        if (z > 6).any():
            theta = np.where(z.numpy() > 6, self.marginals.isf(tail), theta)
        return torch.from_numpy(theta).clamp(*self._interior)

    def log_prob(self, theta: Tensor) -> Tensor:
        return torch.from_numpy(self.marginals.logpdf(theta.numpy())).sum(-1)

    def sample(self, row_count: int) -> Tensor:
        if self.sampler is None:
            return super().sample(row_count)
        return self.sampler.sample((row_count,)).reshape(row_count, -1).double().clamp(*self._interior)
