"""A likelihood that models all values of a small dataset with one mixture density."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sbicompare.learning.features import VarianceStabilisingTransform
from sbicompare.methods.neural.estimators.densities import NormalMixture


class JointLikelihood(nn.Module):
    """q(x | z) = density(transform(x) | z), up to a factor in x alone, over the observed values."""

    def __init__(self, transform: VarianceStabilisingTransform, density: NormalMixture) -> None:
        super().__init__()
        self.transform, self.density = transform, density

    def preprocess(self, x: Tensor) -> list[Tensor]:
        """Return the transformed observed values [n, values] of datasets [n, ...], as a list of one."""
        return [self.transform(self.transform.to_grid(x))[:, self.transform.observed]]

    def compute_log_likelihood(self, preprocessed: Sequence[Tensor], z: Tensor) -> Tensor:
        """Return log q(x | z), [n, points], for `preprocess` of n datasets and z [n, points, dimension]."""
        return -self.density.loss(preprocessed[0].repeat_interleave(z.shape[1], 0), z.flatten(0, 1)).view(z.shape[:2])

    def loss(self, x: Tensor, z: Tensor) -> Tensor:
        """Return -log q(x | z), [n], for x [n, ...] and z [n, dimension].

        Integers are dequantised uniformly over their bins, since a density of them would be unbounded (Theis, van
        den Oord and Bethge, ICLR 2016).
        """
        transform, grid = self.transform, self.transform.to_grid(x)
        if not transform.is_integer.any():
            return self.density.loss(self.preprocess(x)[0], z)
        lower, upper = transform(grid - 0.5), transform(grid + 0.5)
        values = lower.lerp(upper, torch.rand_like(lower)).where(transform.is_integer, transform(grid))
        log_widths = (upper - lower).clamp(min=1e-12).log().where(transform.is_integer, 0.0)
        return self.density.loss(values[:, transform.observed], z) - log_widths[:, transform.observed].sum(1)
