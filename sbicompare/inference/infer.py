"""The three kinds of method, behind one `infer`."""

import time
from typing import Any

import torch
from torch import Tensor

from sbicompare.core.method import Sequential, unwrap_posterior
from sbicompare.core.numerics.precision import is_dtype_error, round_to_float32
from sbicompare.core.posterior import Posterior
from sbicompare.core.randomness.seeding import resolve_seed, use_seed
from sbicompare.core.simulator import MeteredSimulator, Simulations
from sbicompare.inference.exact.run import DEFAULT_RUN_OPTIONS, RunOptions, run_exact_method
from sbicompare.inference.fits import Fit, simulate_training_set, train_fit
from sbicompare.inference.method_config import MethodConfig, configure_method
from sbicompare.inference.validation import emit_warnings, find_outlier_warnings, validate_posterior
from sbicompare.inference.view import TaskView
from sbicompare.learning.feasibility import FeasibleRegion
from sbicompare.tasks.loading import get_task
from sbicompare.tasks.simulations import check_memory_limit
from sbicompare.tasks.task import Task


def infer(
    task: Task | str,
    method: Any,
    budget: int | None = None,
    seed: int | None = None,
    ess: int | None = None,
    **options: Any,
) -> Posterior:
    """The posterior of the task's observation.

    Arguments:
        task: A task, or what `get_task` takes.
        method: A name from `sbicompare list`, or a method object.
        budget: The maximum number of simulations, 10,000 by default. An exact method has none.
        ess: The number of effective draws to aim for, 4,000 by default.
        options: The method's options, as for `sc.method`.
    """
    task, method_config, seed = get_task(task), configure_method(method, **options), resolve_seed(seed)
    return emit_warnings(run_method(task, method_config, method_config.resolve_budget(budget), ess, seed))


def run_method(
    task: Task,
    method_config: MethodConfig,
    budget: int,
    ess: int | None,
    seed: int,
    check_outlier: bool = True,
    options: RunOptions = DEFAULT_RUN_OPTIONS,
) -> Posterior:
    """As `infer`, with warnings left on the posterior.

    `check_outlier` compares the observation with simulations. `options` apply to an exact method.
    """
    method_config.check_device()
    view, ess = TaskView(task, method_config.summaries), method_config.resolve_ess(ess, task.prior)
    observation = view.transform_observation(task.observation)
    check_memory_limit(task, budget)
    if method_config.amortised:
        return sample_fit(train_fit(task, method_config, simulate_training_set(task, budget, seed), seed), ess, seed)
    task.model.warm_up()
    if method_config.exact:
        return run_exact_method(task, method_config, ess, seed, check_outlier, options)
    return _run_sequential(view, method_config, observation, budget, ess, seed, check_outlier)


def sample_fit(fit: Fit, ess: int | None, seed: int) -> Posterior:
    """The posterior of the fit's own observation."""
    return unwrap_posterior(fit.sample_posteriors(fit.task.observation[None], ess, seed)[0])


class _SimulationLog:
    """Supplies a sequential method's simulations, and records where they succeeded."""

    def __init__(self, view: TaskView, shape: torch.Size, seed: int) -> None:
        self.view, self.shape, self.seed = view, shape, seed
        self.prior_simulations: Simulations | None = None
        self.theta, self.succeeded = list[Tensor](), list[Tensor]()

    def _record_batch(self, theta: Tensor, x: Tensor) -> Tensor:
        self.theta.append(theta.clone())
        self.succeeded.append(self.view.task.layout.is_valid(x))
        return self.view.transform(x.clone())

    def simulate_prior(self, row_count: int) -> Simulations:
        simulations = self.prior_simulations = simulate_training_set(self.view.task, row_count, self.seed)
        return Simulations(simulations.theta.clone(), self._record_batch(simulations.theta, simulations.x))

    def simulate(self, theta: Tensor, seed: int) -> Tensor:
        """Where a joint prior has no density, the simulator need not work, so it is not called."""
        task, theta = self.view.task, torch.as_tensor(theta, dtype=torch.float64)
        if task.prior.is_box:
            return self._record_batch(theta, task.simulate_with_gaps(theta, seed))
        possible, x = task.prior.is_possible(theta), theta.new_full((len(theta), *self.shape), torch.nan)
        if possible.any():
            x[possible] = self._record_batch(theta[possible], task.simulate_with_gaps(theta[possible], seed))
        return x


def _run_sequential(
    view: TaskView,
    method_config: MethodConfig,
    observation: Tensor,
    budget: int,
    ess: int,
    seed: int,
    check_outlier: bool,
) -> Posterior:
    assert isinstance(method_config.algorithm, Sequential)
    task, started, problem = view.task, time.perf_counter(), view.make_problem(len(observation))
    log = _SimulationLog(view, observation.shape, seed)
    simulator = MeteredSimulator(task.prior, log.simulate, log.simulate_prior, budget)
    with use_seed(seed, "run"):
        try:
            result = method_config.algorithm.run(problem, simulator, observation, ess)
        except RuntimeError as error:
            if log.theta or not is_dtype_error(error):  # it cannot start again once it has spent some of its budget
                raise
            result = method_config.algorithm.run(problem, simulator, round_to_float32(observation), ess)
        region = FeasibleRegion.fit(task.prior, torch.cat(log.theta), torch.cat(log.succeeded)) if log.theta else None
    posterior = unwrap_posterior(validate_posterior(result, task.prior, method_config.label, region))
    task.attach_derived(posterior)
    posterior.simulations, posterior.seconds = sum(map(len, log.theta)), time.perf_counter() - started
    if check_outlier and log.prior_simulations:
        posterior.warnings += find_outlier_warnings(task, log.prior_simulations)
    return posterior
