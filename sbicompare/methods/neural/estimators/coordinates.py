"""The coordinates in which networks receive parameters."""

import math

import torch
from torch import Tensor, nn

from sbicompare.core.priors.prior import Prior

UNIFORM_BOUND = math.sqrt(3)
"""A uniform distribution with mean 0 and variance 1 lies within plus and minus this."""


class Coordinates(nn.Module):
    """Maps unbounded parameters z to standardised ones u.

    u_i = sqrt(3) erf(z_i / sqrt(2)) where the prior is uniform, and u_i = z_i elsewhere. So u_i is linear in a
    uniform parameter, in which a likelihood is usually simplest, whereas z_i is not.

    Attributes:
        dimension: That of z and u.
        width: The number of output columns of `forward`.
    """

    is_uniform: Tensor
    """[dimension]"""

    def __init__(self, prior: Prior) -> None:
        super().__init__()
        self.register_buffer("is_uniform", prior.uniform.clone(), persistent=False)
        self.any_uniform = bool(self.is_uniform.any())
        self.dimension, self.width = prior.dimension, prior.dimension + int(self.is_uniform.sum())

    def to_standardised(self, z: Tensor) -> Tensor:
        """Map z [..., dimension] to u."""
        return (UNIFORM_BOUND * (z / math.sqrt(2)).erf()).where(self.is_uniform, z) if self.any_uniform else z

    def to_unbounded(self, u: Tensor) -> Tensor:
        """Map u [..., dimension] to z."""
        clamped = (u / UNIFORM_BOUND).clamp(-1 + 1e-12, 1 - 1e-12)
        return (math.sqrt(2) * clamped.erfinv()).where(self.is_uniform, u)

    def forward(self, z: Tensor) -> Tensor:
        """Return u, followed by the entries of z that differ from it: [..., width]."""
        return torch.cat([self.to_standardised(z), z[..., self.is_uniform]], -1) if self.any_uniform else z
