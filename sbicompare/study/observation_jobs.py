"""The jobs that depend on an observation: the reference, posteriors and their scores."""

import json
from functools import cached_property, partial
from typing import Any

from sbicompare.core.errors import UnsupportedError
from sbicompare.engine.jobs import Job
from sbicompare.inference.method_config import MethodConfig
from sbicompare.inference.reference import select_exact_method
from sbicompare.results.metrics.protocol import PosteriorMetric
from sbicompare.results.metrics.registry import select_posterior_metrics
from sbicompare.study import stages
from sbicompare.study.cost import Cost
from sbicompare.study.job_graph import JobGraph
from sbicompare.study.simulator_jobs import SimulatorJobs
from sbicompare.study.trial import try_likelihood
from sbicompare.tasks.identity import (
    LIKELIHOOD_PROBES,
    compute_digest,
    hash_observation,
    hash_posterior_inputs,
)
from sbicompare.tasks.task import Task

_PMMH_FILTERS = 25_000
_TEMPERED_SMC_SECONDS = 5.0
_SCORE_SECONDS = 0.8
_TRAJECTORY_COUNT = 400
_TRAJECTORY_SECONDS = 5.0
_MAX_TRAJECTORY_SECONDS = 120.0


class ObservationJobs:
    """The jobs of one observation."""

    def __init__(self, graph: JobGraph, simulator: SimulatorJobs, task: Task) -> None:
        self.graph, self.simulator, self.task, self.study = graph, simulator, task, graph.study
        self.observation_key, self.likelihood_key = hash_observation(task), ""
        self.derived_key = compute_digest(task.model.describe_outputs(parameters_only=True))
        self.reference: Job | None = None
        self.metrics = select_posterior_metrics(self.study.metrics)
        self.needs_reference = any(metric.needs_reference for metric in self.metrics)
        self.exact_cost = Cost(simulations=0, seconds=_TEMPERED_SMC_SECONDS)
        likelihood = task.likelihood
        if likelihood and (self.needs_reference or any(method.exact for method in self.study.methods)):
            probe = try_likelihood(task, graph.workers, self.study.time_limit)
            self.likelihood_key = hash_posterior_inputs(task, probe)
            if likelihood.estimated:
                self.exact_cost["seconds"] = probe.seconds / LIKELIHOOD_PROBES * _PMMH_FILTERS

    def add_jobs(self) -> dict[str, Any]:
        """Add the jobs, and return this observation's part of the manifest."""
        task, layout = self.task, self.task.layout
        return {
            "task": task.name,
            "observation": task.observation_name,
            "model": self.simulator.identity.model,
            "data": json.loads(json.dumps(task.observation.tolist()), parse_constant=lambda _: None),
            "layout": {
                name: getattr(layout, name) for name in ("structure", "values", "times", "columns", "time_description")
            },
            "reference": self._add_reference(),
            "entries": [self._add_entry(*run, seed) for seed in self.study.seeds for run in self.graph.runs],
        }

    def _add_reference(self) -> dict[str, Any]:
        task, published = self.task, self.task.published_reference
        try:
            if not self.needs_reference:
                raise UnsupportedError("C2ST was not asked for.")
            label = "published" if published else select_exact_method(task).label
        except UnsupportedError as error:
            return {"method": "reference", "status": "unsupported", "reason": str(error), "pieces": {}}
        # The reference has no time limit, so it must not call a simulator that may hang, unless it is a filter's.
        unsafe = self.simulator.trial.failure or (self.study.time_limit and label == "tempered-smc")
        self.reference = self.graph.add_job(
            *("reference", "posterior", label, 0),
            partial(stages.compute_reference, task, not unsafe, self.graph.run_options),
            compute_digest(published.draws) if published else (self.likelihood_key, self.derived_key, not unsafe),
            verify_worker=self.simulator.verify_worker,
            seconds=0 if published else self.exact_cost["seconds"],
        )
        metrics = [metric for metric in self.metrics if metric.name == "c2st" or not metric.needs_reference]
        jobs = {"posterior": self.reference} | self._add_scores(metrics, self.reference, 0)
        entry = {"method": label, "given": "the likelihood", "pieces": self.graph.add_targets(jobs)}
        return entry | self._add_trajectory_job(self.reference)

    def _add_trajectory_job(self, posterior: Job) -> dict[str, str]:
        """Add to `trajectory_jobs` if the task has a filter, and return the key as part of a manifest's entry."""
        task, time_limit = self.task, self.study.time_limit
        if not task.model.has_smoother or self.simulator.trial.failure:
            return {}
        job = self.graph.make_job(
            *("trajectories", "score", f"trajectories of {posterior.label}", posterior.seed),
            partial(stages.compute_trajectories, task, _TRAJECTORY_COUNT, posterior.seed),
            self._trajectories_key,
            parents=(posterior,),
            timeout=time_limit and time_limit + _MAX_TRAJECTORY_SECONDS,
            verify_worker=self.simulator.verify_worker,
            seconds=_TRAJECTORY_SECONDS,
        )
        self.graph.trajectory_jobs[job.key] = job
        return {"trajectories": job.key}

    @cached_property
    def _trajectories_key(self) -> str:
        outputs = self.task.model.describe_outputs(parameters_only=False)
        return compute_digest(self.simulator.key, self.observation_key, outputs, self.task.time_description)

    def _add_scores(self, metrics: list[PosteriorMetric[Any]], posterior: Job, seed: int) -> dict[str, Job]:
        jobs = {}
        for metric in metrics:
            parents: tuple[Job, ...] = (posterior,)
            if metric.needs_reference and self.reference is not posterior:
                if self.reference is None:
                    continue
                parents = posterior, self.reference
            names = metric.name, "score", f"{metric.title} of {posterior.label}", seed
            function = partial(stages.compute_score, metric, self.task, seed)
            settings = self.graph.metric_keys[metric.name], self.observation_key, self.simulator.summaries_key
            if metric.simulation_count:
                cost = self.simulator.costs.estimate_simulations(metric.simulation_count)
                jobs[metric.name] = self.simulator.add_simulating_job(*names, function, settings, cost, parents=parents)
            else:
                jobs[metric.name] = self.graph.add_job(
                    *names, function, settings, parents=parents, seconds=_SCORE_SECONDS
                )
        return jobs

    def _add_entry(self, method: MethodConfig, budget: int, seed: int) -> dict[str, Any]:
        graph, simulator, task, study = self.graph, self.simulator, self.task, self.study
        method_key, cost = simulator.method_keys[method.label], self.exact_cost
        if method.exact:
            method_key = compute_digest(method_key, self.likelihood_key)
        else:
            cost = simulator.costs.estimate_posterior(method, budget)
        fits = (simulator.add_fit(method, budget, seed),) if method.amortised else ()
        posterior = graph.add_job(
            *("posterior", "posterior", method.label, seed),
            partial(stages.compute_posterior, task, method, budget, seed, graph.run_options),
            (method_key, budget, self.observation_key, self.derived_key),
            parents=fits,
            timeout=study.time_limit,
            verify_worker=None if fits else simulator.verify_worker,
            **cost,
        )
        jobs = {"posterior": posterior} | self._add_scores(self.metrics, posterior, seed)
        if "sbc" in study.metrics and study.datasets and (study.sbc_exact or not method.exact):
            jobs["sbc"] = simulator.add_sbc(method, budget, seed, posterior, method_key)
        entry = {"method": method.label, "budget": budget or None, "seed": seed, **self._add_trajectory_job(posterior)}
        if "lc2st" in study.metrics and fits:
            jobs["lc2st"] = simulator.add_simulating_job(
                *("lc2st", "score", f"L-C2ST of {method.label}", seed),
                partial(stages.compute_lc2st, task, method, seed),
                self.observation_key,
                Cost(simulations=0, seconds=100 * cost["seconds"]),
                parents=fits,
            )
        elif "lc2st" in study.metrics:
            entry["lc2st"] = "unsupported"
        given, options = method.describe_inputs(task), method.describe_options()
        return entry | {"given": given, "options": options, "pieces": graph.add_targets(jobs)}
