"""Diagnostics that run a method on simulated datasets."""

import sys
import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError, InputError, RepeatedNoiseError, UnsupportedError, validate_integer
from sbicompare.core.posterior import Posterior
from sbicompare.core.randomness.seeding import derive_seed, resolve_seed, use_seed
from sbicompare.core.simulator import Simulations
from sbicompare.diagnostics.lc2st import LC2ST, compute_lc2st
from sbicompare.diagnostics.regressor import REGRESSOR_SIMULATIONS, TestQuantityRegressor
from sbicompare.diagnostics.sbc import DRAWS, SBC, compute_sbc
from sbicompare.engine.executors import start_local_workers
from sbicompare.engine.threads import resolve_worker_count, use_single_thread
from sbicompare.inference.exact.run import RunOptions
from sbicompare.inference.fits import Fit, fit
from sbicompare.inference.infer import run_method
from sbicompare.inference.method_config import MethodConfig, configure_method
from sbicompare.inference.view import TaskView
from sbicompare.tasks.loading import get_task
from sbicompare.tasks.simulations import simulate_prior
from sbicompare.tasks.task import Task

DrawsOrReason = Tensor | str
_SBC_ESS = 100
_DATASETS_PER_JOB = 25
_MIN_PARALLEL_SECONDS = 15.0
"""With less work than this, starting processes costs more than it saves."""


def simulate_sbc_datasets(task: Task, count: int, seed: int) -> Simulations:
    """Successful prior simulations, independent of the training simulations and the same for all methods."""
    simulations = simulate_prior(task, count, derive_seed(seed, "sbc"))
    for attempt in range(1, 8):
        if task.layout.is_valid(simulations.x).sum() >= count:
            break
        simulations = simulations.join(simulate_prior(task, len(simulations), derive_seed(seed, "sbc", attempt)))
    return simulations.successes(task.layout, minimum_count=count).take_first(count)


def train_regressor(task: Task, seed: int) -> TestQuantityRegressor:
    """The regression behind the data-dependent test quantities, on simulations of its own."""
    simulations = simulate_prior(task, REGRESSOR_SIMULATIONS, derive_seed(seed, "guide"))
    with use_seed(seed, "guide"), use_single_thread():
        return TestQuantityRegressor(TaskView(task, "raw").make_problem()).fit(simulations)


def _sample_from_fit(fitted: Fit, x: Tensor, draw_count: int, seed: int) -> list[DrawsOrReason]:
    try:
        answers = fitted.sample_posteriors(x, max(10, draw_count + 1), seed)
    except (InputError, InferenceError) as error:
        if len(x) == 1:
            return [str(error)]
        seeds = (derive_seed(seed, index) for index in range(len(x)))
        return [_sample_from_fit(fitted, row[None], draw_count, row_seed)[0] for row, row_seed in zip(x, seeds)]
    return [
        answer.sample(draw_count, derive_seed(seed, index)) if isinstance(answer, Posterior) else str(answer)
        for index, answer in enumerate(answers)
    ]


def _rerun_method(task: Task, method_config: MethodConfig, budget: int, x: Tensor, seed: int) -> DrawsOrReason:
    try:
        posterior = run_method(
            task.observe(x),
            method_config,
            budget,
            _SBC_ESS,
            seed,
            check_outlier=False,
            options=RunOptions(progress=False),
        )
    except UnsupportedError, RepeatedNoiseError:
        raise
    except Exception as error:  # whatever the cause, the dataset is counted as failed
        return f"{type(error).__name__}: {error}"
    return posterior.sample(DRAWS, seed)


def split_sbc_datasets(amortised: bool, dataset_count: int) -> list[slice]:
    """The batch of datasets that each job takes."""
    size = _DATASETS_PER_JOB if amortised else 1
    return [slice(start, min(start + size, dataset_count)) for start in range(0, dataset_count, size)]


@use_single_thread()
def sample_sbc_posteriors(
    task: Task, source: Fit | MethodConfig, budget: int, x: Tensor, batch: slice, seed: int
) -> list[DrawsOrReason]:
    """For each of the datasets `x[batch]`, draws [DRAWS, parameters] or the reason that there are none."""
    if isinstance(source, Fit):
        return _sample_from_fit(source, x[batch], DRAWS, derive_seed(seed, "sbc", batch.start))
    return [_rerun_method(task, source, budget, x[batch.start], derive_seed(seed, "rerun", batch.start))]


def summarise_sbc(
    datasets: Simulations,
    outcomes: list[DrawsOrReason],
    regressor: TestQuantityRegressor,
    seed: int,
    level: float = 0.05,
) -> SBC:
    """Rank the true parameters of `datasets` among their `outcomes`, and test the ranks at `level`."""
    with use_seed(seed, "ranks"):
        return compute_sbc(datasets, outcomes, regressor, level)


def sbc(
    task: Task | str,
    method: Any,
    budget: int | None = None,
    datasets: int = 200,
    seed: int | None = None,
    *,
    level: float = 0.05,
    workers: int | None = None,
    **options: Any,
) -> SBC:
    """Simulation-based calibration (Talts et al., arXiv:1804.06788).

    For theta ~ p(theta) and x ~ p(x | theta), the rank of theta among draws from the true posterior of x is uniform.
    An amortised method is trained once. Any other runs again for each dataset, with the full budget; if that will
    take long, the cost is stated on standard error first.

    Arguments:
        task: A task, or what `get_task` takes. It needs no observation.
        method: A name, a method object or a `Fit`.
        budget: The method's number of simulations.
        datasets: The number of simulated datasets, at least 20.
        level: The probability that a calibrated method fails.
        workers: The number of processes: by default one for each core, or 0 to work in this process.
        options: The method's options, as for `sc.method`.
    """
    task, seed, count = get_task(task), resolve_seed(seed), validate_integer("datasets", datasets, 20, 10**5)
    worker_count = resolve_worker_count(workers)
    if not 0.001 <= level < 1:
        raise InputError(f"level must be from 0.001 to 1, not {level!r}.")
    source: Fit | MethodConfig = method if isinstance(method, Fit) else configure_method(method, **options)
    if isinstance(source, Fit) and source.task.prior.names != task.prior.names:
        raise InputError(f"The fit is for {source.task.prior.names}, but the task has {task.prior.names}.")
    budget = source.simulations if isinstance(source, Fit) else source.resolve_budget(budget)
    if isinstance(source, MethodConfig) and source.amortised:
        with use_single_thread():
            source = fit(task, source, budget, seed)
    simulations, batches = simulate_sbc_datasets(task, count, seed), split_sbc_datasets(isinstance(source, Fit), count)
    first, *rest = (
        partial(sample_sbc_posteriors, task, source, budget, simulations.x, batch, seed) for batch in batches
    )
    started, outcomes = time.perf_counter(), first()
    seconds = (time.perf_counter() - started) * len(rest)
    if seconds > _MIN_PARALLEL_SECONDS and isinstance(source, MethodConfig):
        cost = f"{count * budget:,} simulations and " if budget else ""
        cost += f"about {seconds / max(worker_count, 1):,.0f} s"
        print(f"SBC runs {source.label} on {count} datasets: {cost}, judging by the first.", file=sys.stderr)
    parallel = seconds > _MIN_PARALLEL_SECONDS and worker_count > 1
    with start_local_workers(worker_count if parallel else 0) as pool:
        pool.synchronise_modules((task.model.get_definition(), task.summaries, task.distance))
        outcomes += [outcome for batch in pool.map(rest) for outcome in batch]
    return summarise_sbc(simulations, outcomes, train_regressor(task, seed), seed, level)


def lc2st(
    fitted: Fit, observation: Any = None, datasets: int = 2000, seed: int | None = None, device: str = "cpu"
) -> LC2ST:
    """The local classifier two-sample test of a fit at one observation (Linhart et al., NeurIPS 2023).

    It needs no reference.

    Arguments:
        fitted: A result of `sc.fit`.
        observation: What `Fit.posterior` takes; by default, the task's observation.
        datasets: The number of simulated datasets, each of which gets one posterior draw.
        device: Where the classifiers train.
    """
    if not isinstance(fitted, Fit):
        raise UnsupportedError("L-C2ST needs thousands of posteriors, so it takes an amortised fit, from fit().")
    task, seed = fitted.task, resolve_seed(seed)
    x = task.observation if observation is None else fitted.read_observation(observation)
    posterior = fitted.posterior(x, ess=1000, seed=seed)
    count = validate_integer("datasets", datasets, 100, 10**6)
    simulations = simulate_sbc_datasets(task, count, derive_seed(seed, "lc2st"))
    outcomes = _sample_from_fit(fitted, simulations.x, 1, seed)
    succeeded = torch.tensor([isinstance(outcome, Tensor) for outcome in outcomes])
    if succeeded.sum() < count / 2:
        raise InferenceError(f"Most calibration datasets gave no posterior: {outcomes[int(succeeded.byte().argmin())]}")
    draws = torch.cat([outcome for outcome in outcomes if isinstance(outcome, Tensor)])
    regressor, pairs = train_regressor(task, seed), Simulations(simulations.theta[succeeded], simulations.x[succeeded])
    with use_seed(seed, "lc2st"):
        result = compute_lc2st(pairs, draws, x, posterior.sample(1000), regressor, device)
    return replace(result, failed=int((~succeeded).sum()))
