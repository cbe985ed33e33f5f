"""Rejection ABC (Pritchard et al., Molecular Biology and Evolution 16, 1999)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sbicompare.core.errors import InferenceError, InputError, require_budget
from sbicompare.core.method import PosteriorOrError, Problem
from sbicompare.core.posterior import Posterior
from sbicompare.core.simulator import Simulations
from sbicompare.methods.abc.distance import SummaryDistance, choose_acceptance_count, find_tolerance
from sbicompare.methods.abc.options import ABCOptions
from sbicompare.methods.abc.refinement import Population, find_adaptive_tolerance, make_abc_posterior


@dataclass(frozen=True, kw_only=True)
class RejectionABC(ABCOptions):
    """Accepts the prior simulations with d(x, x_o) <= epsilon.

    Attributes:
        quantile: In place of `epsilon`, the fraction of the budget to accept. Ties are accepted too.
    """

    quantile: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantile is not None and self.epsilon is not None:
            raise InputError(f"Give epsilon or quantile, not both: they are {self.epsilon!r} and {self.quantile!r}.")
        if self.quantile is not None and not (isinstance(self.quantile, int | float) and 0 < self.quantile <= 1):
            raise InputError(f"quantile must be above 0 and at most 1, not {self.quantile!r}.")

    def check_budget(self, budget: int) -> None:
        """Raise InputError if `budget` is below 100, or if `quantile` would accept fewer than 2 simulations."""
        require_budget(budget, max(100, math.ceil(2 / (self.quantile or 1))), "rejection-abc")

    def build(self, problem: Problem, config: dict[str, Any]) -> RejectionEstimator:
        """Return an estimator with uninitialised buffers, for the `config` of a saved one."""
        return RejectionEstimator(self, problem, config)

    def fit(self, problem: Problem, simulations: Simulations) -> RejectionEstimator:
        """Calibrate the distance on prior `simulations`, and store the summaries of those that succeeded."""
        successes = simulations.successes(problem.layout, minimum_count=20)
        estimator = self.build(problem, {"row_count": len(successes), "budget": len(simulations)})
        estimator.z = problem.prior.to_unbounded(successes.theta)
        estimator.summary_distance.calibrate(estimator.z, successes.x, len(successes), step_count=2000)
        estimator.summaries = estimator.summary_distance.compute_summaries(successes.x)
        estimator.x = successes.x[: len(estimator.x)]
        return estimator


class RejectionEstimator(nn.Module):
    """The stored prior simulations of `RejectionABC`, from which any observation's posterior is selected."""

    z: Tensor
    """[n, dimension]"""
    summaries: Tensor
    """[n, summaries]"""
    x: Tensor
    """[n, *shape] for the user's distance, and otherwise empty."""

    def __init__(self, method: RejectionABC, problem: Problem, config: dict[str, Any]) -> None:
        super().__init__()
        self.method, self.prior, self.config = method, problem.prior, config
        self.summary_distance = SummaryDistance(problem, method)
        row_count, summary_count = config["row_count"], len(self.summary_distance.inverse_scale)
        dataset_count = row_count if callable(self.summary_distance.distance) else 0
        self.register_buffer("z", torch.empty(row_count, self.prior.dimension, dtype=torch.float64))
        self.register_buffer("summaries", torch.empty(row_count, summary_count, dtype=torch.float64))
        self.register_buffer("x", torch.empty(dataset_count, *problem.layout.shape, dtype=torch.float64))

    def posteriors(self, observations: Tensor, ess: int) -> Sequence[PosteriorOrError]:
        """Return a posterior or an error for each of observations [n, *shape]."""
        results: list[PosteriorOrError] = []
        for observation, summaries in zip(observations, self.summary_distance.compute_summaries(observations)):
            try:
                results.append(self._select_posterior(observation, summaries, ess))
            except InferenceError as error:
                results.append(error)
        return results

    def _select_posterior(self, observation: Tensor, observed_summaries: Tensor, ess: int) -> Posterior:
        method, budget = self.method, self.config["budget"]
        offsets = self.summaries - observed_summaries
        distances = self.summary_distance.compute_distances(offsets, self.x, observation)
        population = Population(self.z, offsets, distances, torch.ones_like(distances))
        default_count = choose_acceptance_count(len(self.z), self.prior.dimension)
        if method.epsilon is not None:
            tolerance = method.epsilon
        elif method.quantile is not None:
            tolerance = find_tolerance(distances, round(method.quantile * budget))
        elif method.should_adjust:
            tolerance = find_adaptive_tolerance(population, default_count)
        else:
            tolerance = find_tolerance(distances, default_count)
        accepted = population.select_within(tolerance)
        posterior = make_abc_posterior(self.prior, accepted, method, self.summary_distance.validation_error_ratio, ess)
        posterior.info = {"epsilon": tolerance, "acceptance": len(accepted) / budget}
        return posterior
