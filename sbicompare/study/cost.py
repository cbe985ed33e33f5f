"""What a study is likely to cost. The simulator is timed; methods are estimated from the built-in tasks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from sbicompare.core.formatting import format_duration
from sbicompare.engine.jobs import Job
from sbicompare.inference.method_config import MethodConfig

STAGES = ("simulations", "fit", "posterior", "score")
_METHOD_SECONDS = {"prior": 0.0, "rejection-abc": 3, "smc-abc": 3, "mcmc-abc": 2, "snpe": 120, "snle": 120, "snre": 150}
"""On one core, for 10,000 simulations."""
_DEFAULT_METHOD_SECONDS = 60
_SAMPLING_SECONDS = 2.0


class Cost(TypedDict):
    """A job's estimated simulations, and seconds on one core."""

    simulations: int
    seconds: float


@dataclass(frozen=True)
class CostModel:
    """Estimates the cost of jobs from the measured time of one simulation."""

    seconds_per_simulation: float

    def estimate_simulations(self, row_count: int) -> Cost:
        return Cost(simulations=row_count, seconds=row_count * self.seconds_per_simulation)

    def estimate_training_seconds(self, method: MethodConfig, budget: int) -> float:
        seconds = _METHOD_SECONDS.get(method.registered_name or "", _DEFAULT_METHOD_SECONDS)
        return seconds * getattr(method.algorithm, "effort", 1) * (budget / 10_000) ** 0.75

    def estimate_posterior(self, method: MethodConfig, budget: int) -> Cost:
        """For a simulation-based method, once any fit is trained."""
        if method.amortised:
            return Cost(simulations=0, seconds=_SAMPLING_SECONDS)
        cost = self.estimate_simulations(0 if method.registered_name == "prior" else budget)
        cost["seconds"] += self.estimate_training_seconds(method, budget)
        return cost


def format_wall_time(jobs: Sequence[Job], worker_count: int) -> str:
    """The time that the jobs will take on that many workers."""
    seconds, worker_count = [job.seconds for job in jobs], max(worker_count, 1)
    return f"roughly {format_duration(max(sum(seconds) / worker_count, *seconds, 1))} on {worker_count} workers"


def format_dry_run(jobs: Sequence[Job], unfinished: Sequence[Job], worker_count: int) -> str:
    """A table of the jobs in each stage, and the cost of those that are unfinished."""
    lines = [f"{'stage':12}{'jobs':>8}{'to run':>8}{'simulations':>14}{'core time':>13}"]
    for stage in STAGES:
        total, remaining = sum(job.stage == stage for job in jobs), [job for job in unfinished if job.stage == stage]
        simulations, seconds = sum(job.simulations for job in remaining), sum(job.seconds for job in remaining)
        lines.append(f"{stage:12}{total:8,}{len(remaining):8,}{simulations:14,}{format_duration(seconds):>13}")
    if not unfinished:
        return "\n".join([*lines, "", "Nothing is left to run."])
    seconds_by_label = Counter[str]()
    for job in unfinished:
        seconds_by_label[job.label] += round(job.seconds)
    costliest = ", ".join(f"{label} ({format_duration(seconds)})" for label, seconds in seconds_by_label.most_common(3))
    return "\n".join(
        [*lines, "", f"It will take {format_wall_time(unfinished, worker_count)}. Most goes to: {costliest}."]
    )
