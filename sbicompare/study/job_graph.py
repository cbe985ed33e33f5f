"""The jobs of a study, by key. A key is a hash of a job's settings and its parents' keys."""

from collections.abc import Callable
from typing import Any

from sbicompare.core.inspection.snapshot import Snapshot
from sbicompare.engine.executors import Workers
from sbicompare.engine.jobs import Job
from sbicompare.inference.exact.run import RunOptions
from sbicompare.results.metrics.registry import METRICS
from sbicompare.study.spec import Study
from sbicompare.tasks.identity import (
    compute_digest,
    hash_package,
)


class JobGraph:
    """What the parts of a plan add their jobs to. `workers` run the trials of users' code.

    Attributes:
        run_options: Those of the exact methods' jobs.
        jobs: Every job, by its key.
        targets: The jobs whose records make the results.
        trajectory_jobs: By key. They are not in `jobs`, as only the best posterior's runs, once the scores are known.
    """

    def __init__(self, study: Study, workers: Workers, run_options: RunOptions) -> None:
        self.study, self.workers, self.runs = study, workers, study.list_runs()
        self.run_options = run_options
        self.metric_keys = {name: compute_digest(Snapshot(metric).tree) for name, metric in METRICS.items()}
        self.jobs: dict[str, Job] = {}
        self.targets: list[Job] = []
        self.trajectory_jobs: dict[str, Job] = {}

    def make_job(
        self, kind: str, stage: str, label: str, seed: int, function: Callable[..., Any], settings: Any, **fields: Any
    ) -> Job:
        """A job whose key is made of `kind`, `settings`, `seed` and its parents. `fields` are Job's."""
        parent_keys = [parent.key for parent in (*fields.get("parents", ()), *fields.get("optional_parents", ()))]
        key = f"{kind}-{compute_digest(hash_package(), settings, seed, parent_keys)}"
        return Job(stage, key, label, seed, function, **fields)

    def add_job(self, *arguments: Any, **fields: Any) -> Job:
        """The job in `jobs` with the key of `make_job(*arguments, **fields)`, which is added if it is new."""
        job = self.make_job(*arguments, **fields)
        return self.jobs.setdefault(job.key, job)

    def add_targets(self, jobs: dict[str, Job]) -> dict[str, str]:
        self.targets += jobs.values()
        return {name: job.key for name, job in jobs.items()}
