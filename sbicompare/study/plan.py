"""A study as jobs in four stages: simulations, fits, posteriors and scores."""

from functools import partial
from pathlib import Path
from typing import Any

from sbicompare.core.inspection.snapshot import Snapshot
from sbicompare.core.storage import FORMAT
from sbicompare.engine.executors import Workers
from sbicompare.engine.jobs import Job
from sbicompare.inference.exact.run import DEFAULT_RUN_OPTIONS, RunOptions
from sbicompare.inference.view import TaskView
from sbicompare.results.scorecard import Results
from sbicompare.study.job_graph import JobGraph
from sbicompare.study.observation_jobs import ObservationJobs
from sbicompare.study.simulator_jobs import SimulatorJobs
from sbicompare.study.spec import Study
from sbicompare.study.trial import call_isolated
from sbicompare.tasks.identity import (
    compute_digest,
    hash_layout,
)
from sbicompare.tasks.simulations import check_memory_limit
from sbicompare.tasks.task import Task


class Plan(JobGraph):
    """Every mistake in the study is found here, before any job runs.

    Attributes:
        manifest: The contents of run.json, which say which jobs make each row of the results.
        irreproducible: The names of the tasks whose simulators ignore the seed.
        input_files: The data files that the tasks read.
    """

    def __init__(
        self, study: Study, workers: Workers | None = None, run_options: RunOptions = DEFAULT_RUN_OPTIONS
    ) -> None:
        super().__init__(study, workers or Workers(), run_options)
        self.irreproducible: list[str] = []
        self.input_files: set[Path] = set()
        self.manifest: dict[str, Any] = {"format": FORMAT, "name": study.name, "problems": []}
        for tasks in study.load_observed_tasks(partial(call_isolated, self.workers, study.time_limit)):
            self._add_tasks(tasks)

    def select_trajectory_jobs(self, results: Results) -> list[Job]:
        """The job of the best posterior of each comparison that the report shows in detail."""
        problems = {(problem["task"], problem["observation"]): problem for problem in self.manifest["problems"]}
        keys = []
        for comparison in results.detailed_comparisons:
            problem = problems[comparison.task, comparison.observation_name]
            descriptions = [
                problem["reference"],
                *(each for each in problem["entries"] if each["seed"] == comparison.seed),
            ]
            for entry, description in zip((comparison.reference, *comparison.entries), descriptions, strict=True):
                if entry is comparison.best_entry and "trajectories" in description:
                    keys.append(description["trajectories"])
        return [self.trajectory_jobs[key] for key in keys]

    def _add_tasks(self, tasks: list[Task]) -> None:
        """`tasks` are copies of one task, with different observations."""
        first, methods = tasks[0], self.study.methods
        if first.model.runs_user_code or not all(method.registered_name for method in methods):
            definitions = first.model.get_definition(), first.model.get_definition(likelihood=True)
            self.workers.synchronise_modules((definitions, first.summaries, first.distance, methods))
        simulators: dict[str, SimulatorJobs] = {}
        for task in tasks:
            for method in methods:
                TaskView(task, method.summaries).transform_observation(task.observation)
                method.resolve_ess(None, task.prior)
            check_memory_limit(task, max(budget for _, budget in self.runs))
            # Data can change the model too, as dates set its weekdays.
            model = None if task.model is first.model else Snapshot(task.model.get_definition()).tree
            if (variant := compute_digest(hash_layout(task), model)) not in simulators:
                simulators[variant] = SimulatorJobs(self, task, single_observation=len(tasks) == 1)
                trial = simulators[variant].trial
                self.input_files.update(Path(file).resolve() for file in trial.probe.files)
                if not trial.reproducible:
                    self.irreproducible.append(task.name)
            self.input_files.update(filter(None, [task.observation_path]))
            self.manifest["problems"].append(ObservationJobs(self, simulators[variant], task).add_jobs())
