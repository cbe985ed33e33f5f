"""Simulations, and the simulator that enforces a budget."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError
from sbicompare.core.layout import Layout
from sbicompare.core.priors.prior import Prior
from sbicompare.core.randomness.seeding import resolve_seed

Simulate = Callable[[Tensor, int], Tensor]


@dataclass(frozen=True)
class Simulations:
    """Parameters [n, parameters] and their datasets [n, ...]. Missing values and failures are NaN."""

    theta: Tensor
    x: Tensor
    seconds: float = 0.0

    def __len__(self) -> int:
        return len(self.theta)

    def take_first(self, row_count: int) -> Simulations:
        """The first `row_count` simulations."""
        return Simulations(self.theta[:row_count], self.x[:row_count], self.seconds * row_count / len(self))

    def join(self, *others: Simulations) -> Simulations:
        """These simulations, followed by `others`."""
        parts = (self, *others)
        theta, x = torch.cat([part.theta for part in parts]), torch.cat([part.x for part in parts])
        return Simulations(theta, x, sum(part.seconds for part in parts))

    def successes(self, layout: Layout, minimum_count: int = 1) -> Simulations:
        """The simulations that did not fail, of which there must be `minimum_count`."""
        valid = layout.is_valid(self.x)
        count = int(valid.sum())
        if count == 0:
            raise InferenceError(f"The simulator returned NaN or infinity in all {len(self):,} simulations.")
        if count < minimum_count:
            raise InferenceError(
                f"The simulator returned NaN or infinity in all but {count} of {len(self):,} simulations, "
                f"and {minimum_count} successful ones are needed. Raise the budget or narrow the prior."
            )
        return self if count == len(self) else Simulations(self.theta[valid], self.x[valid], self.seconds)


class MeteredSimulator:
    """All that a sequential method sees of the model. Every row counts against the budget, failed or not.

    Attributes:
        budget, spent: The maximum number of simulations, and the number so far.
    """

    def __init__(
        self, prior: Prior, simulate: Simulate, simulate_prior: Callable[[int], Simulations], budget: int
    ) -> None:
        self._prior, self._simulate, self._simulate_prior = prior, simulate, simulate_prior
        self.budget, self.spent = budget, 0

    @property
    def remaining(self) -> int:
        """The number of simulations that are left."""
        return self.budget - self.spent

    def __call__(self, theta: Tensor) -> Tensor:
        """Datasets [n, ...] for theta [n, parameters]. Raises InferenceError beyond the budget."""
        self._spend_budget(len(theta))
        return self._simulate(theta, resolve_seed(None))

    def from_prior(self, row_count: int) -> Simulations:
        """Prior simulations. A method that asks for these first gets the ones that all methods share."""
        if self.spent:
            theta = self._prior.sample(row_count)
            return Simulations(theta, self(theta))
        self._spend_budget(row_count)
        return self._simulate_prior(row_count)

    def _spend_budget(self, row_count: int) -> None:
        if row_count > self.remaining:
            raise InferenceError(
                f"The method asked for {row_count:,} simulations with {self.remaining:,} of its budget left."
            )
        self.spent += row_count
