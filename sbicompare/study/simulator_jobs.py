"""The jobs that depend on a task's simulator, but not on its observed values: simulations, fits and SBC."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor

from sbicompare.core.errors import InputError, wrap_user_errors
from sbicompare.core.inspection.snapshot import Snapshot
from sbicompare.core.numerics.precision import call_with_precision_fallback
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.diagnostics.regressor import REGRESSOR_SIMULATIONS
from sbicompare.engine.jobs import Job
from sbicompare.inference.calibration import split_sbc_datasets
from sbicompare.inference.method_config import MethodConfig
from sbicompare.inference.view import TaskView
from sbicompare.study import stages
from sbicompare.study.cost import Cost, CostModel
from sbicompare.study.job_graph import JobGraph
from sbicompare.study.trial import try_simulator
from sbicompare.tasks.identity import (
    compute_digest,
    identify_task,
    run_probe,
    verify_simulator,
)
from sbicompare.tasks.task import Task

_SIMULATION_JOB_EDGES = (*range(0, 10_000, 1000), *range(10_000, 100_000, 10_000), *range(100_000, 10**7, 100_000))
_REGRESSOR_SECONDS = 3.0


class SimulatorJobs:
    """The jobs that all of a task's observations share, if they have the same times and missing values."""

    def __init__(self, graph: JobGraph, task: Task, single_observation: bool) -> None:
        self.graph, self.task, self.single_observation = graph, task, single_observation
        trial = self.trial = try_simulator(task, graph.workers, graph.study.time_limit)
        self.identity = identify_task(task, trial.probe)
        self.key, self.costs = self.identity.simulations, CostModel(trial.seconds_per_row)
        self.verify_worker = None if trial.failure else partial(verify_simulator, task, self.key, trial.probe)
        self.probes: Tensor = task.observation[None] if trial.failure else trial.probe.output
        with use_seed(0), wrap_user_errors("The embedding", InputError):
            self.embedding_key = compute_digest(Snapshot(task.embedding and task.embedding()).tree)
        views = [TaskView(task, name) for name in task.summaries]
        self.summaries_key = self._hash_functions(
            task.summaries, lambda: [view.transform(self.probes) for view in views]
        )
        self.method_keys = {method.label: self._hash_method(method) for method in graph.study.methods}
        self._sbc_jobs: dict[tuple[str, int, int], Job] = {}

    def _hash_functions(self, definition: object, function: Callable[[], Any]) -> str:
        """A hash of users' functions of the data, and of what `function` makes them give on the probes."""
        with use_seed(0):
            probe = run_probe(definition, function)
        return compute_digest(probe.hash_definition(definition), probe.output)

    def _hash_method(self, method: MethodConfig) -> str:
        """The simulator, the method, and all that the task gives that method."""
        view = TaskView(self.task, method.summaries)

        def apply_functions() -> list[Any]:
            x = view.transform(self.probes)
            problem = view.make_problem(x.shape[1])
            outputs, valid = [x], problem.layout.fill_missing(x[problem.layout.is_valid(x)])
            with wrap_user_errors("The distance", InputError):
                for distance in (problem.distance, getattr(method.algorithm, "distance", None)):
                    if callable(distance) and len(valid):
                        outputs.append(call_with_precision_fallback(distance, valid, valid[0]))
            return [*outputs, problem.embedding and self.embedding_key]

        definition = method.algorithm, view.summary, self.task.distance
        return compute_digest(self.key, method.ess, self._hash_functions(definition, apply_functions))

    def add_simulating_job(
        self,
        kind: str,
        stage: str,
        label: str,
        seed: int,
        function: Callable[..., Any],
        settings: Any,
        cost: Cost,
        **fields: Any,
    ) -> Job:
        """A job that belongs to no method. Under a time limit, it also gets several times its estimated time."""
        if self.trial.failure:
            function = partial(stages.raise_failure, self.trial.failure)
        limit = self.graph.study.time_limit
        timeout = limit and limit + self.trial.probe.seconds + 5 * cost["seconds"]
        fields |= {"timeout": timeout, "verify_worker": self.verify_worker, **cost}
        return self.graph.add_job(kind, stage, label, seed, function, (self.key, settings), **fields)

    def add_fit(self, method: MethodConfig, budget: int, seed: int) -> Job:
        edges = [*_SIMULATION_JOB_EDGES[: bisect_left(_SIMULATION_JOB_EDGES, budget)], budget]
        parents = tuple(
            self.add_simulating_job(
                *("bank", "simulations", "simulations", seed),
                partial(stages.simulate_rows, self.task, first, end, seed),
                (first, end),
                self.costs.estimate_simulations(end - first),
            )
            for first, end in pairwise(edges)
        )
        return self.graph.add_job(
            *("fit", "fit", method.label, seed),
            partial(stages.train_method, self.task, method, seed),
            self.method_keys[method.label],
            parents=parents,
            stored=method.storable,
            timeout=self.graph.study.time_limit,
            seconds=self.costs.estimate_training_seconds(method, budget),
        )

    def _add_sbc_inputs(self, seed: int) -> tuple[Job, Job]:
        count, regressor_cost = self.graph.study.datasets, self.costs.estimate_simulations(REGRESSOR_SIMULATIONS)
        regressor_cost["seconds"] += _REGRESSOR_SECONDS
        simulate, train = (
            partial(stages.simulate_datasets, self.task, count, seed),
            partial(stages.train_regressor, self.task, seed),
        )
        return (
            self.add_simulating_job(
                "datasets", "simulations", "SBC datasets", seed, simulate, count, self.costs.estimate_simulations(count)
            ),
            self.add_simulating_job(
                "regressor", "simulations", "SBC regressor", seed, train, self.embedding_key, regressor_cost
            ),
        )

    def add_sbc(self, method: MethodConfig, budget: int, seed: int, posterior: Job, method_key: str) -> Job:
        """A method that could not give `posterior` for the only observation is not run again for every dataset."""
        if (run := (method.label, budget, seed)) in self._sbc_jobs:
            return self._sbc_jobs[run]
        label, (datasets, regressor) = f"SBC of {method.label}", self._add_sbc_inputs(seed)
        batches = split_sbc_datasets(method.amortised, self.graph.study.datasets)
        batch_jobs = tuple(
            self.graph.add_job(
                *("sbc_batch", "score", label, seed),
                partial(stages.sample_sbc_batch, self.task, method, budget, batch, seed),
                (method_key, budget, batch.start, batch.stop),
                parents=(datasets, *posterior.parents),
                prerequisite=posterior if self.single_observation and not method.amortised else None,
                timeout=posterior.timeout,
                verify_worker=posterior.verify_worker,
                simulations=posterior.simulations,
                seconds=posterior.seconds * (2 if method.amortised else 0.8),
            )
            for batch in batches
        )
        function = partial(stages.compute_sbc, self.task, batches, seed)
        self._sbc_jobs[run] = self.graph.add_job(
            "sbc", "score", label, seed, function, (), parents=(datasets, regressor), optional_parents=batch_jobs
        )
        return self._sbc_jobs[run]
