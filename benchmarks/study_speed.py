"""A study's scaling over workers, its time to resume, and its driver's memory. Run it on an idle machine."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from harness import Harness, Row
from metering import measure_call, time_call
from torch import Tensor
from torch.distributions import Normal

import sbicompare as sc
from sbicompare.engine.store import STORE_DIRECTORY

NORMAL_TASK = sc.Task("normal", {"a": Normal(0.0, 1.0)}, lambda theta: theta + torch.randn_like(theta), [0.5])
REMAINING_JOB_COUNT = 20


@dataclass(frozen=True)
class ConjugatePosterior:
    """A method that samples the exact posterior of `NORMAL_TASK`, so that a study's cost is all overhead."""

    draw_count: int

    def run(self, problem: sc.Problem, simulator: sc.MeteredSimulator, observation: Tensor, ess: int) -> sc.Posterior:
        """`draw_count` draws from N(observation / 2, 1 / 2)."""
        draws = observation / 2 + 0.5**0.5 * torch.randn(self.draw_count, 1)
        return sc.Posterior(problem.prior.names, draws, ess=self.draw_count)


def measure_scaling(budget: int, seed_count: int) -> Row:
    """The seconds that a study of two ABC methods on the outbreak takes with one worker and with two."""
    study = sc.Study("seit4l", ["rejection-abc", "smc-abc"], budget, seeds=range(seed_count), metrics="predictive")
    seconds = []
    for worker_count in (1, 2):
        with tempfile.TemporaryDirectory() as directory:
            sc.dry_run(study, directory, workers=0)  # compiles and loads the kernel
            seconds.append(time_call(sc.run, study, directory, workers=worker_count, progress=False))
    return {"one_worker_s": seconds[0], "two_workers_s": seconds[1], "speedup": seconds[0] / seconds[1]}


def make_cheap_study(job_count: int) -> sc.Study:
    """A study of `job_count` jobs: a posterior and a predictive check for each seed."""
    return sc.Study(NORMAL_TASK, ConjugatePosterior(50), seeds=range(job_count // 2), metrics="predictive")


def measure_resuming(job_count: int) -> Row:
    """The seconds to resume a study with `REMAINING_JOB_COUNT` jobs, the tables and the report left; then with none."""
    study = make_cheap_study(job_count)
    with tempfile.TemporaryDirectory() as directory:
        sc.run(make_cheap_study(job_count - REMAINING_JOB_COUNT), directory, workers=0, progress=False)
        return {
            "jobs": job_count,
            "nearly_done_s": time_call(sc.run, study, directory, workers=0, progress=False),
            "done_s": time_call(sc.run, study, directory, progress=False),
        }


def measure_storage(posterior_count: int) -> Row:
    """The megabytes that a study stores for `posterior_count` posteriors of 200,000 draws, run by one worker."""
    study = sc.Study(NORMAL_TASK, ConjugatePosterior(200_000), seeds=range(posterior_count), metrics=[])
    with tempfile.TemporaryDirectory() as directory:
        sc.run(study, directory, workers=1, progress=False)
        stored_bytes = sum(path.stat().st_size for path in (Path(directory) / STORE_DIRECTORY).iterdir())
    return {"posteriors": posterior_count, "stored_mb": round(stored_bytes / 1e6)}


def main() -> None:
    """Write the table of each selected part."""
    harness = Harness.from_command_line(__doc__, ("scaling", "resuming", "memory"))
    if "scaling" in harness.parts:
        seed_count = 1 if harness.quick else 10
        harness.write_table("study_scaling", [harness.call_cached(measure_scaling, harness.budget, seed_count)])
    if "resuming" in harness.parts:
        harness.write_table("study_resuming", [harness.call_cached(measure_resuming, 40 if harness.quick else 10_000)])
    if "memory" in harness.parts:
        counts = (3,) if harness.quick else (30, 300)
        rows = [harness.call_cached(measure_call, measure_storage, count) for count in counts]
        harness.write_table("study_memory", rows)


if __name__ == "__main__":
    main()
