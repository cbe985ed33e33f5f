"""A prior as one torch distribution."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

_MOMENT_SAMPLES = 10_000


class TorchPrior(Distribution):
    """The float32 distribution of (theta - centre) / scale. `Prior.to_torch` makes one."""

    arg_constraints: Any = frozendict()

    def __init__(
        self,
        sample: Callable[[int, int | None], Tensor],
        log_prob: Callable[[Tensor], Tensor],
        bounds: Tensor,
        centre: Tensor | float,
        scale: Tensor | float,
    ) -> None:
        super().__init__(event_shape=bounds.shape[1:], validate_args=False)
        self._sample, self._log_prob, self.centre = sample, log_prob, centre
        self.scale = torch.as_tensor(scale, dtype=torch.float64).expand(self.event_shape)
        self._bounds = self.standardise(bounds)
        samples = self.standardise(sample(_MOMENT_SAMPLES, 0))
        self._mean, self._variance = samples.mean(0), samples.var(0)

    def standardise(self, theta: Tensor) -> Tensor:
        """Values of this distribution [..., parameters], for theta in natural units."""
        return ((theta - self.centre) / self.scale).float()

    def to_natural_units(self, value: Tensor) -> Tensor:
        """The inverse of `standardise`, in float64."""
        return self.centre + self.scale * value.detach().double()

    @property
    def mean(self) -> Tensor:
        return self._mean

    @property
    def variance(self) -> Tensor:
        return self._variance

    @property
    def support(self) -> Any:
        parts: list[Any] = []
        for low, high in self._bounds.T.tolist():
            if low > -math.inf:
                parts.append(constraints.interval(low, high) if high < math.inf else constraints.greater_than(low))
            else:
                parts.append(constraints.less_than(high) if high < math.inf else constraints.real)
        return constraints.independent(constraints.cat(parts, -1, [1] * len(parts)), 1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        theta = self._sample(math.prod(sample_shape), int(torch.randint(2**62, ())))
        return self.standardise(theta).reshape(*sample_shape, -1)

    def log_prob(self, value: Tensor) -> Tensor:
        return (self._log_prob(self.to_natural_units(value)) + self.scale.log().sum()).float()
