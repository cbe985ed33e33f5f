"""The truncated normal distribution, which torch lacks."""

import math
from typing import Any

import torch
from scipy import special, stats
from torch import Tensor
from torch.distributions import Distribution, constraints

from sbicompare.core.errors import InputError


class TruncatedNormal(Distribution):
    """Normal(loc, scale), restricted to [low, high], in float64. Its arguments are numbers or tensors."""

    arg_constraints: Any = frozendict()

    def __init__(
        self,
        loc: float | Tensor,
        scale: float | Tensor,
        low: float | Tensor = -math.inf,
        high: float | Tensor = math.inf,
    ) -> None:
        arguments = (torch.as_tensor(each, dtype=torch.float64) for each in (loc, scale, low, high))
        self.loc, self.scale, self.low, self.high = torch.broadcast_tensors(*arguments)
        super().__init__(self.loc.shape, validate_args=False)
        if not (self.loc.isfinite() & self.scale.isfinite() & (self.scale > 0)).all():
            raise InputError(f"{self} needs a finite loc and a positive scale.")
        if not (self.low < self.high).all():
            raise InputError(f"{self} needs low below high. To hold a parameter at one value, use fix().")
        self._standard_bounds = (self.low - self.loc) / self.scale, (self.high - self.loc) / self.scale

    def __repr__(self) -> str:
        if self.batch_shape:
            return f"TruncatedNormal(batch_shape={list(self.batch_shape)})"
        return f"TruncatedNormal({self.loc:g}, {self.scale:g}, low={self.low:g}, high={self.high:g})"

    def _make_frozen(self) -> Any:
        return stats.truncnorm(*(each.numpy() for each in (*self._standard_bounds, self.loc, self.scale)))

    @property
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return torch.as_tensor(self._make_frozen().mean())

    @property
    def variance(self) -> Tensor:
        return torch.as_tensor(self._make_frozen().var())

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """By the inverse CDF in logarithms, which is several times as fast as SciPy's sampler."""
        # The CDF is accurate in the left tail only, so an interval on the right is mirrored.
        sign = 1.0 - 2.0 * (self._standard_bounds[0] > 0)
        lower, upper = torch.special.log_ndtr((sign * torch.stack(self._standard_bounds)).sort(0).values)
        uniform = torch.rand(self._extended_shape(sample_shape), dtype=torch.float64)
        log_cdf = upper + torch.log(uniform + (1 - uniform) * (lower - upper).exp())
        draws = self.loc + sign * self.scale * torch.as_tensor(special.ndtri_exp(log_cdf.numpy()))
        return draws.clamp(self.low, self.high)

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.as_tensor(self._make_frozen().logpdf(value.detach().double().numpy()))
