"""Neural posterior estimation by an external package. A fit is plain arrays, so no process outlives a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError, require_budget
from sbicompare.core.method import DRAWS_PER_ESS, PosteriorOrError, Problem
from sbicompare.core.posterior import Posterior
from sbicompare.core.simulator import Simulations
from sbicompare.methods.external.adapter import ExternalMethod
from sbicompare.methods.external.scripts.worker import Arrays

_MIN_BUDGET = 100
_MIN_SUCCESSES = 30


@dataclass(frozen=True)
class Standardiser:
    """Centres and scales in float64, so that float32 keeps the variation of data with a large offset or scale."""

    mean: Tensor
    scale: Tensor

    @classmethod
    def from_examples(cls, x: Tensor) -> Standardiser:
        """Estimate the mean and sd of each column of x [n, entries]. A constant column is only centred."""
        scale, mean = torch.std_mean(x.double(), dim=0)
        return cls(mean, scale.where(scale > 0, 1.0))

    def __call__(self, x: Tensor) -> np.ndarray:
        return ((x.double() - self.mean) / self.scale).float().numpy()


@dataclass(frozen=True, kw_only=True)
class ExternalNPE(ExternalMethod):
    """Learns q(z | x) by maximum likelihood on prior simulations, where z is the prior's unbounded space.

    That needs no prior density, so it is right for any prior. Failed simulations are dropped, which conditions on
    success. The script defines two functions, whose arrays are float32:

    - `train_network(callback, z [n, dimension], x [n, entries], seed, **options)` returns the weights.
    - `sample_posteriors(callback, x [m, entries], dimension, draw_count, seed, **weights)` returns
      z [m, draw_count, dimension].
    """

    def get_training_options(self) -> dict[str, Any]:
        """Return the further arguments of the script's `train_network`."""
        return {}

    def check_budget(self, budget: int) -> None:
        """Raise InputError if `budget` is too small to train a network, or the package is not installed."""
        require_budget(budget, _MIN_BUDGET, "a neural method")
        super().check_budget(budget)

    def fit(self, problem: Problem, simulations: Simulations) -> ExternalFit:
        """Train the package's network on the observed entries of the successful `simulations`."""
        self.check_problem(problem)
        successes = simulations.successes(problem.layout, _MIN_SUCCESSES)
        x = problem.layout.entries(successes.x)
        standardise = Standardiser.from_examples(x)
        arguments = {"z": problem.prior.to_unbounded(successes.theta).float().numpy(), "x": standardise(x)}
        weights = self.call_function("train_network", arguments | self.get_training_options())
        return ExternalFit(self, problem, standardise, weights)


@dataclass(frozen=True)
class ExternalFit:
    """The weights that an external package trained."""

    method: ExternalNPE
    problem: Problem
    standardise: Standardiser
    weights: Arrays

    def posteriors(self, observations: Tensor, ess: int) -> Sequence[PosteriorOrError]:
        """Return a posterior of at least `ess` draws, or an error, for each of `observations` [n, ...].

        One child process serves all of the observations.
        """
        arguments = {
            "x": self.standardise(self.problem.layout.entries(observations)),
            "dimension": self.problem.prior.dimension,
            "draw_count": DRAWS_PER_ESS * ess,
        }
        try:
            draws = self.method.call_function("sample_posteriors", arguments | self.weights)["z"]
        except InferenceError as error:
            return [error] * len(observations)  # raising it would make SBC start a process for each dataset
        return [self._make_posterior(torch.from_numpy(z).double(), ess) for z in draws]

    def _make_posterior(self, z: Tensor, ess: int) -> PosteriorOrError:
        prior, finite = self.problem.prior, z[z.isfinite().all(1)]
        # A flow also puts mass where a constrained prior has none.
        accepted = finite[prior.log_prob_unbounded(finite).isfinite()] if len(finite) else finite
        if len(accepted) < ess:
            return InferenceError(
                f"Only {len(accepted):,} of {self.method.package}'s {len(z):,} draws are finite and inside the "
                f"prior's support, and ess={ess:,} are needed. Raise the budget, or check the observation."
            )
        return Posterior(prior.names, prior.from_unbounded(accepted), info=self.method.describe_package())
