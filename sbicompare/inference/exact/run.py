"""One run of an exact method on a task."""

import contextlib
import itertools
import math
import time
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError, UnsupportedError
from sbicompare.core.method import Exact, unwrap_posterior
from sbicompare.core.model import Likelihood
from sbicompare.core.posterior import Posterior
from sbicompare.core.randomness.seeding import derive_seed, use_seed
from sbicompare.engine.threads import use_threads
from sbicompare.inference.exact.checkpoint import Checkpoint, hash_call
from sbicompare.inference.exact.filter_variance import check_filter_variance, explain_filter_variance
from sbicompare.inference.exact.monitor import Monitor
from sbicompare.inference.method_config import MethodConfig
from sbicompare.inference.validation import find_outlier_warnings, validate_posterior
from sbicompare.methods.exact.particle_count import FilterVarianceError
from sbicompare.tasks.simulations import simulate_prior
from sbicompare.tasks.task import Task

_OUTLIER_CHECK_SIMULATIONS = 1000
_MAX_OUTLIER_CHECK_VALUES = 10**7
_PARTICLES_PER_BATCH, _MIN_BATCH_ROWS, _MAX_BATCH_ROWS = 2**18, 128, 8192
"""Checkpoints and progress advance by batches. Their sizes do not depend on the machine, since each has a seed."""
_LONG_RUN_SECONDS = 60.0


class RunOptions(NamedTuple):
    """How an exact method runs. None of these changes its draws.

    Attributes:
        cache: Whether to resume from, and save to, the user's cache.
        progress: Whether a long run prints its progress.
        thread_count: A model file's filters use at least this many threads once the run has lasted a minute.
    """

    cache: bool = True
    progress: bool = True
    thread_count: int = 1


DEFAULT_RUN_OPTIONS = RunOptions()


class _CheckpointedLikelihood:
    """Evaluates a likelihood in separately seeded batches, which it records in a checkpoint and a monitor."""

    def __init__(
        self, likelihood: Likelihood, seed: int, checkpoint: Checkpoint | None, monitor: Monitor, thread_count: int
    ) -> None:
        self.likelihood, self.checkpoint, self.monitor = likelihood, checkpoint, monitor
        self._seeds = (derive_seed(seed, "batch", index) for index in itertools.count())
        self._started = time.perf_counter()
        self._thread_counts = torch.get_num_threads(), max(torch.get_num_threads(), thread_count)

    def evaluate_batches(self, theta: Tensor, particle_count: int) -> Tensor:
        max_rows = min(max(_PARTICLES_PER_BATCH // particle_count, _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)
        batches = theta.tensor_split(max(1, math.ceil(len(theta) / max_rows)))
        return torch.cat([self._evaluate_batch(batch, particle_count) for batch in batches])

    def _evaluate_batch(self, theta: Tensor, particle_count: int) -> Tensor:
        seed, started = next(self._seeds), time.perf_counter()
        call_hash, work = hash_call(theta, particle_count, seed), len(theta) * particle_count
        if self.checkpoint and call_hash in self.checkpoint.values:
            self.monitor.record_work(work, None)
            return self.checkpoint.values[call_hash]
        with use_seed(seed), use_threads(self._thread_counts[started - self._started > _LONG_RUN_SECONDS]):
            values = self.likelihood.evaluate(theta, particle_count)
        self.monitor.record_work(work, time.perf_counter() - started)
        if self.checkpoint:
            self.checkpoint.add_values(call_hash, theta, values)
        return values


def run_exact_method(
    task: Task, method_config: MethodConfig, ess: int, seed: int, check_outlier: bool, options: RunOptions
) -> Posterior:
    """Return the posterior, with any warnings on it. `check_outlier` compares the observation with simulations."""
    assert isinstance(method_config.algorithm, Exact)
    if (likelihood := task.likelihood) is None:
        raise UnsupportedError(f"{method_config.label} needs a likelihood, and task {task.name!r} has none.")
    warnings = _check_observation(task, likelihood, seed) if check_outlier else []
    started, monitor = time.perf_counter(), Monitor(f"{method_config.label} on {task.name}")
    checkpoint = Checkpoint(task, method_config.label, ess, seed) if options.cache else None
    thread_count = 1 if task.model.runs_user_code else options.thread_count
    checkpointed = _CheckpointedLikelihood(likelihood, seed, checkpoint, monitor, thread_count)
    with (
        monitor.show_progress() if options.progress else contextlib.nullcontext(),
        # Sums in torch depend on the thread count, so a run could not resume on a machine with other cores.
        use_threads(1 if likelihood.estimated else torch.get_num_threads()),
        use_seed(seed, "run"),
    ):
        try:
            result = method_config.algorithm.sample(
                task.prior, replace(likelihood, evaluate=checkpointed.evaluate_batches), ess
            )
        except FilterVarianceError as error:
            raise InferenceError(f"{error} {explain_filter_variance(task, error.theta)}") from None
    posterior = task.attach_derived(unwrap_posterior(validate_posterior(result, task.prior, method_config.label)))
    posterior.seconds = time.perf_counter() - started
    if checkpoint:
        posterior.seconds += checkpoint.restored_seconds
        checkpoint.remove_file()
    posterior.warnings += warnings
    return posterior


def _check_observation(task: Task, likelihood: Likelihood, seed: int) -> list[str]:
    count = min(_OUTLIER_CHECK_SIMULATIONS, max(100, _MAX_OUTLIER_CHECK_VALUES // task.observation.numel()))
    simulations = simulate_prior(task, count, derive_seed(seed, "check"))
    warnings = find_outlier_warnings(task, simulations)
    if warnings and likelihood.estimated:
        check_filter_variance(task, simulations.theta, warnings[0])
    return warnings
