"""Errors that still rank methods when C2ST has saturated near 1. All are in the reference's sds."""

from dataclasses import dataclass

import torch

from sbicompare.core.posterior import Posterior
from sbicompare.core.randomness.seeding import use_seed

_DRAWS = 4000
_DIRECTIONS = 200


@dataclass(frozen=True)
class Errors:
    """A posterior's errors against the reference."""

    mean_error: float
    """The largest |mean - the reference's| / the reference's sd, over parameters."""
    sd_error: float
    """The largest |sd / the reference's - 1|."""
    sliced_wasserstein: float
    """The 2-Wasserstein distance along a direction, as a root mean square over random directions."""
    width_ratio: float | None = None
    """The ratio of sd to the reference's that is furthest from 1, on a log scale. Where the reference's tails are too
    heavy for a stable sd, it is the ratio of the 95% intervals."""

    @property
    def width_factor(self) -> float:
        """The factor, 1 or more, by which the worst parameter is too wide or too narrow."""
        if self.width_ratio is None:
            return 1 + self.sd_error
        return max(self.width_ratio, 1 / max(self.width_ratio, 1e-300))


def _compute_width_ratio(reference: Posterior, posterior: Posterior) -> float:
    reference_width, width = (each.quantile([0.025, 0.975]).diff(dim=0)[0] for each in (reference, posterior))
    heavy_tailed = (reference_width > 0) & (reference.std > reference_width / 2)  # a normal's sd is width / 3.92
    ratios = torch.where(heavy_tailed, width / reference_width, posterior.std / reference.std).nan_to_num(1.0)
    return float(ratios[ratios.log().abs().argmax()])


def errors(reference: Posterior, posterior: Posterior, seed: int | None = 0) -> Errors:
    """Errors in the mean and sd, and the sliced Wasserstein distance over 200 random directions.

    Args:
        reference: The exact posterior, whose sds are the unit.
        posterior: The posterior under test, with the same parameters in the same order.
        seed: For the directions, and the 4,000 draws of each posterior that are projected on them.
    """
    scale = reference.std
    with use_seed(seed, "distances"):
        directions = torch.nn.functional.normalize(torch.randn(len(scale), _DIRECTIONS).double(), dim=0)
        first, second = (
            ((each.sample(_DRAWS) - reference.mean) / scale @ directions).sort(0).values
            for each in (reference, posterior)
        )
    return Errors(
        mean_error=float(((posterior.mean - reference.mean) / scale).abs().max()),
        sd_error=float((posterior.std / scale - 1).abs().max()),
        sliced_wasserstein=float((first - second).square().mean().sqrt()),
        width_ratio=_compute_width_ratio(reference, posterior),
    )
