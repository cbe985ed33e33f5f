"""Amortised fits: trained once, then applied to any number of observations."""

import copy
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sbicompare.core.errors import InputError, UnsupportedError
from sbicompare.core.inspection.snapshot import Snapshot
from sbicompare.core.method import (
    Amortised,
    DensityEstimator,
    Estimator,
    PosteriorOrError,
    PriorAdaptableEstimator,
    unwrap_posterior,
)
from sbicompare.core.numerics.arrays import as_tensor
from sbicompare.core.numerics.precision import call_with_precision_fallback
from sbicompare.core.posterior import Posterior
from sbicompare.core.priors.prior import Prior
from sbicompare.core.randomness.seeding import derive_seed, resolve_seed, use_seed
from sbicompare.core.simulator import Simulations
from sbicompare.data.draws import read_draws
from sbicompare.data.formats.frames import is_frame
from sbicompare.data.formats.sources import is_table
from sbicompare.data.outputs import order_simulator_output
from sbicompare.diagnostics.outliers import KNNOutlierDetector
from sbicompare.inference.method_config import DEFAULT_ESS, MethodConfig, configure_method
from sbicompare.inference.validation import emit_warnings, validate_posterior
from sbicompare.inference.view import TaskView
from sbicompare.learning.feasibility import FeasibleRegion
from sbicompare.tasks.loading import get_task
from sbicompare.tasks.simulations import simulate_prior
from sbicompare.tasks.task import Task
lazy from sbicompare.inference import fit_storage
lazy from sbicompare.methods.neural import to_sbi

_EXAMPLE_COUNT = 2000


@dataclass(repr=False, eq=False)
class Fit:
    """A trained amortised method. `sc.fit` and `sc.load_fit` make one.

    Attributes:
        examples: The first successful prior simulations [n, ...], with which observations are compared.
        region: Where the simulator can succeed, if that is only part of the prior.
        simulations, seconds: The cost of training.
        seed: That of the training, if it is known.
        training_prior: The prior of the training, if `task.prior` has replaced it.
    """

    task: Task
    method: MethodConfig
    estimator: Estimator
    examples: Tensor
    region: FeasibleRegion | None
    simulations: int
    seconds: float
    seed: int | None
    training_prior: Prior | None = None

    def __post_init__(self) -> None:
        self.view = TaskView(self.task, self.method.summaries)
        self._outlier_detector = KNNOutlierDetector(self.task.layout, self.examples)

    def __repr__(self) -> str:
        return f"Fit({self.method.label} on {self.task.name!r}, {self.simulations:,} simulations)"

    def posterior(self, observation: Any = None, ess: int | None = None, seed: int | None = None) -> Posterior:
        """The posterior of one observation: by default the task's, or a tensor, an array, a DataFrame or a file."""
        x = self.task.observation if observation is None else self.read_observation(observation)
        return emit_warnings(self.sample_posteriors(x[None], ess, seed)[0])

    def posteriors(self, observations: Any, ess: int | None = None, seed: int | None = None) -> list[Posterior]:
        """A posterior for each of observations [n, ...], or of a list of what `posterior` takes, as one batch."""
        if isinstance(observations, list | tuple) and observations:
            x = torch.stack([self.read_observation(each) for each in observations])
        elif is_frame(observations) and self.task.layout.columns:
            x = as_tensor(order_simulator_output(observations, self.task.layout.columns), "The observations")
            x = x.reshape(len(x), *self.task.layout.shape) if x[0].numel() == self.task.layout.observed.numel() else x
        else:
            x = as_tensor(observations, "The observations")
        return [emit_warnings(answer) for answer in self.sample_posteriors(x, ess, seed)]

    def read_observation(self, observation: Any) -> Tensor:
        """One dataset in the fit's layout. Files and frames are read as by `Task.observe`."""
        task, layout = self.task, self.task.layout
        if is_table(observation):
            observed = task.observe(observation)
            require_same_values(layout.get_signature(), observed.layout.get_signature())
            if observed.model is not task.model and _snapshot_model(observed) != _snapshot_model(task):
                raise InputError(
                    "The dates of these data change the model, for instance by their weekdays, so the fit does not "
                    "apply to them. Train a new fit."
                )
            observation = observed.observation
        x = as_tensor(observation, "The observation")
        if x.squeeze().shape != layout.observed.squeeze().shape:
            raise InputError(
                f"The observation has shape {list(x.shape)}, but the fit is for {list(layout.shape)}. "
                "For several observations, use posteriors()."
            )
        return x.reshape(layout.shape)

    def _check_observations(self, observations: Tensor) -> None:
        layout = self.task.layout
        if observations.shape[1:] != layout.shape or not len(observations):
            raise InputError(f"Observations must be [n, *{list(layout.shape)}], not {list(observations.shape)}.")
        if (observations.isnan() == layout.observed).any():
            raise InputError("The observation's gaps differ from those that the fit was trained for. Train a new fit.")
        for x in observations:
            layout.check_values(x)

    def sample_posteriors(self, observations: Tensor, ess: int | None, seed: int | None) -> Sequence[PosteriorOrError]:
        """As `posteriors`, but a failure is returned at its index and not raised."""
        started, prior = time.perf_counter(), self.task.prior
        self._check_observations(observations)
        inputs, target_ess = (
            torch.stack([*map(self.view.transform_observation, observations)]),
            self.method.resolve_ess(ess, prior),
        )
        options = {"prior": prior} if self.training_prior else {}
        with use_seed(seed, "posteriors"):
            answers = call_with_precision_fallback(
                lambda x: self.estimator.posteriors(x, target_ess, **options), inputs
            )
        answers = [validate_posterior(answer, prior, self.method.label, self.region) for answer in answers]
        seconds = self.seconds + (time.perf_counter() - started) / len(answers)
        for answer, x in zip(answers, observations):
            if isinstance(answer, Posterior):
                self.task.attach_derived(answer)
                answer.simulations, answer.seconds = self.simulations, seconds
                answer.warnings += filter(None, [self._outlier_detector.make_warning(x)])
        return answers

    def log_prob(self, theta: Any, x: Any = None) -> Tensor:
        """log p(theta | x), [n], in natural units: normalised for `npe`, and up to a constant for `nle` and `nre`.

        Arguments:
            theta: [n, parameters], or a frame with a column for each. The result is -inf where the prior is zero or
                simulations always fail.
            x: One observation, as for `posterior`.
        """
        if not isinstance(self.estimator, DensityEstimator):
            raise UnsupportedError(f"{self.method.label} gives draws but no density. Use npe, nle or nre.")
        x = self.task.observation if x is None else self.read_observation(x)
        self._check_observations(x[None])
        prior = self.task.prior
        theta = torch.atleast_2d(
            as_tensor(read_draws(theta, prior.names).values if is_table(theta) else theta, "theta")
        )
        if theta.ndim != 2 or theta.shape[1] != len(prior.names):
            raise InputError(f"theta must be [rows, {len(prior.names)}], not {list(theta.shape)}.")
        inputs, values = self.view.transform_observation(x), self._compute_log_correction(theta)
        if (possible := values.isfinite()).any():
            values[possible] += self.estimator.log_prob(theta[possible], inputs).nan_to_num(-math.inf, neginf=-math.inf)
        if self.estimator.is_normalised and (self.training_prior or self.region or not prior.is_box):
            with use_seed(0):
                draws = unwrap_posterior(self.estimator.posteriors(inputs[None], DEFAULT_ESS)[0]).draws
            values -= self._compute_log_correction(draws).logsumexp(0) - math.log(len(draws))
        return values

    def _compute_log_correction(self, theta: Tensor) -> Tensor:
        """The log ratio [n] of this fit's posterior to the estimator's, up to a constant."""
        values = self.task.prior.is_possible(theta).double().log()
        if self.training_prior:
            values = self.task.prior.log_prob(theta) - self.training_prior.log_prob(theta)
            values = values.nan_to_num(-math.inf, -math.inf, -math.inf)
        if self.region is not None and (possible := values.isfinite()).any():
            values[possible] += self.region.contains(theta[possible]).double().log()
        return values

    def to_sbi(self) -> Any:
        """One of sbi's posteriors, in natural units, with the task's observation as its default x.

        It is an `MCMCPosterior` for `nle` and `nre`, and otherwise a `DirectPosterior`. It has no gradients.
        """
        return to_sbi.make_sbi_posterior(
            self.task.prior,
            self.task.layout,
            self.log_prob,
            self._sample_for_sbi,
            use_mcmc=isinstance(self.estimator, DensityEstimator) and not self.estimator.is_normalised,
            observation=self.task.observation if self.task.has_observation else None,
        )

    def _sample_for_sbi(self, count: int, x: Tensor) -> Tensor:
        seed = int(torch.randint(2**62, ()))  # from the caller's generator, as sbi's own draws are
        return self.posterior(x, max(10, min(count, DEFAULT_ESS * 25)), seed).sample(count, seed)

    def with_task(self, task: Task) -> Fit:
        """The fit, for the same task with other observed values."""
        changed = copy.copy(self)
        changed.task = task
        return changed

    def with_prior(self, /, **distributions: Any) -> Fit:
        """The fit under other priors, with no new simulations. They must lie within the training's region."""
        if not isinstance(self.estimator, PriorAdaptableEstimator):
            raise UnsupportedError(f"{self.method.label} cannot take a new prior after training.")
        task = self.task.with_prior(**distributions)
        if task.prior.names != self.task.prior.names:
            raise InputError("A parameter that was fixed in training cannot be freed. Train a new fit.")
        self.estimator.check_prior(task.prior)
        return replace(self, task=task, training_prior=self.training_prior or self.task.prior)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit into the directory `path`, as arrays and JSON, for `sc.load_fit`."""
        fit_storage.save_fit(self, path)


def _snapshot_model(task: Task) -> object:
    return Snapshot(task.model.get_definition()).tree


def require_same_values(trained: dict[str, Any], given: dict[str, Any]) -> None:
    """Raise InputError for the first key of `trained` whose value differs in `given`."""
    for key in trained:
        if trained[key] != given[key]:
            raise InputError(
                f"The fit does not match in {key}: it was trained for {trained[key]!s:.80}, not {given[key]!s:.80}."
            )


def simulate_training_set(task: Task, row_count: int, seed: int, first: int = 0) -> Simulations:
    """The prior simulations that every method shares under this seed."""
    return simulate_prior(task, row_count, derive_seed(seed, "bank"), first)


def train_fit(task: Task, method_config: MethodConfig, simulations: Simulations, seed: int) -> Fit:
    """Train an amortised method on `simulate_training_set(task, budget, seed)`."""
    algorithm = method_config.algorithm
    assert isinstance(algorithm, Amortised)
    method_config.check_device()
    started, view = time.perf_counter(), TaskView(task, method_config.summaries)
    examples = simulations.successes(task.layout).x[:_EXAMPLE_COUNT].clone()
    with use_seed(seed, "fit"):
        x = view.transform(simulations.x)
        problem = view.make_problem(x.shape[1])
        estimator = call_with_precision_fallback(
            lambda theta, x: algorithm.fit(problem, Simulations(theta, x, simulations.seconds)), simulations.theta, x
        )
        region = FeasibleRegion.fit(task.prior, simulations.theta, task.layout.is_valid(simulations.x))
    seconds = simulations.seconds + time.perf_counter() - started
    return Fit(task, method_config, estimator, examples, region, len(simulations), seconds, seed)


def fit(task: Task | str, method: Any, budget: int | None = None, seed: int | None = None, **options: Any) -> Fit:
    """Train an amortised method once.

    Arguments:
        task: A task, or what `get_task` takes. It needs no observation.
        method: A name from `sbicompare list`, or a method object.
        budget: The number of prior simulations, 10,000 by default.
        options: The method's options, as for `sc.method`.
    """
    task, method_config, seed = get_task(task), configure_method(method, **options), resolve_seed(seed)
    if not method_config.amortised:
        raise UnsupportedError(
            f"{method_config.label} is not amortised: it runs again for each observation. Use infer."
        )
    TaskView(task, method_config.summaries)  # checks the name of the summaries before anything is simulated
    method_config.check_device()
    return train_fit(task, method_config, simulate_training_set(task, method_config.resolve_budget(budget), seed), seed)
