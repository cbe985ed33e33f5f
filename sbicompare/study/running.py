"""Running a study. A comparison is a study of one task."""

import os
import sys
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from sbicompare.core.errors import DamagedFileError, InferenceWarning, InputError
from sbicompare.engine.executors import Workers, connect_dask_workers, start_local_workers
from sbicompare.engine.jobs import Job
from sbicompare.engine.scheduler import find_unfinished_jobs, run_jobs
from sbicompare.engine.store import Store
from sbicompare.engine.threads import resolve_worker_count
from sbicompare.inference.exact.run import RunOptions
from sbicompare.methods.registry import COMPARED_BY_DEFAULT
from sbicompare.models.user_code import SEEDING_ADVICE
from sbicompare.results.scorecard import Comparison, Results
from sbicompare.study.cost import format_dry_run, format_wall_time
from sbicompare.study.plan import Plan
from sbicompare.study.results import read_results
from sbicompare.study.run_directory import RunDirectory, open_run, prepare_directory
from sbicompare.study.spec import DEFAULT_DATASETS, DEFAULT_METRICS, Study, read_study

Location = str | os.PathLike[str]
_MAX_JOBS_IN_MEMORY = 200
"""With more results than this, draws are read from the directory when they are used."""


def _load_study(study: Study | Location) -> Study:
    if not isinstance(study, Study | str | os.PathLike):
        raise InputError(f"A study is a Study or the path of a TOML file, not {study!r}.")
    return study if isinstance(study, Study) else read_study(study)


def dry_run(study: Study | Location, out: Location, *, workers: int | None = None) -> str:
    """A table of the work that `run` would do in the directory `out`, and its likely cost. Nothing is written."""
    worker_count = resolve_worker_count(workers)
    with start_local_workers(worker_count) as local_workers:
        plan = Plan(_load_study(study), local_workers)
    return format_dry_run(list(plan.jobs.values()), find_unfinished_jobs(plan.targets, Store(Path(out))), worker_count)


def run(
    study: Study | Location,
    out: Location | None = None,
    *,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = True,
    pieces_only: bool = False,
) -> Results:
    """Compute whatever the directory `out` lacks, and write the results and the report there.

    Arguments:
        study: A `Study`, or the path of a study file.
        out: The run directory. Without one, nothing is kept.
        workers: The number of processes: by default one for each core, or 0 to work in this process.
        scheduler: The address of a Dask scheduler, or a cluster, to use in place of local processes.
        progress: Whether to show progress on standard error.
        pieces_only: If True, only the jobs' results are stored, so that many studies can share a directory.
    """
    if scheduler is not None and workers is not None:
        raise InputError("Give workers or a scheduler, not both.")
    study, worker_count = _load_study(study), resolve_worker_count(workers)
    if study.time_limit and not worker_count:
        raise InputError("A time limit needs at least one worker process, which can be stopped.")
    with ExitStack() as stack:
        executor = stack.enter_context(start_local_workers(worker_count))
        plan = Plan(
            study, executor, RunOptions(progress=progress, thread_count=worker_count if scheduler is None else 1)
        )
        if plan.irreproducible:
            _warn_irreproducible(plan.irreproducible[0], needs_workers=bool(scheduler is not None or study.time_limit))
            executor, worker_count = Workers(), 0
        path = prepare_directory(Path(out or stack.enter_context(tempfile.TemporaryDirectory())))
        directory = RunDirectory(path, plan.manifest, plan.input_files) if out and not pieces_only else None
        if directory:
            directory.start_run()
        store, lazy = Store(path), out is not None and len(plan.targets) > _MAX_JOBS_IN_MEMORY

        def finish_jobs(targets: list[Job], work: str | None = None) -> bool:
            """Run what `targets` still need, and return whether that was anything."""
            nonlocal executor
            if jobs := find_unfinished_jobs(targets, store):
                if scheduler is not None and not executor.remote:
                    executor = stack.enter_context(connect_dask_workers(scheduler))
                _run_with_progress(jobs, store, executor, progress, work)
            return bool(jobs)

        while True:
            with suppress(DamagedFileError):  # the damaged result has been removed, so the next pass computes it
                finish_jobs(plan.targets)
                results = read_results(plan.manifest, store, lazy)
                if directory:
                    if finish_jobs(plan.select_trajectory_jobs(results), "latent trajectories"):
                        results = read_results(plan.manifest, store, lazy)
                    directory.write_outputs(store, results)
                return results


def _warn_irreproducible(task_name: str, needs_workers: bool) -> None:
    """Workers would each start a hidden generator from the same state, and so draw the same noise."""
    problem = f"The simulator of {task_name!r} ignores the seed"
    if needs_workers:
        raise InputError(f"{problem}, so it cannot run in workers. {SEEDING_ADVICE}")
    message = f"{problem}, so it runs in this process, and cannot resume. {SEEDING_ADVICE}"
    warnings.warn(message, InferenceWarning, stacklevel=3)


def _run_with_progress(jobs: list[Job], store: Store, workers: Workers, progress: bool, work: str | None) -> None:
    if progress:
        work = work or f"{sum(job.simulations for job in jobs):,} simulations"
        duration = "" if workers.remote else f", {format_wall_time(jobs, workers.count_threads())}"
        print(f"To run: {work}{duration}.", file=sys.stderr)
    with tqdm(total=len(jobs), unit=" jobs", disable=not progress, mininterval=2, smoothing=0) as bar:
        for job in run_jobs(jobs, store, workers):
            bar.set_postfix_str(job.label, refresh=False)
            bar.update()


def load_run(folder: Location) -> Results:
    """The results in a run directory, finished or not. Nothing is computed, and the tasks are not needed."""
    return read_results(*open_run(Path(folder)))


def report(folder: Location) -> Results:
    """Write a run directory's tables and report again, from its stored results."""
    manifest, store = open_run(Path(folder))
    results = read_results(manifest, store)
    RunDirectory(Path(folder), manifest).write_outputs(store, results, force=True)
    return results


def compare(
    task: Any,
    methods: Sequence[Any] = COMPARED_BY_DEFAULT,
    budgets: Sequence[int | None] | int | None = None,
    out: Location | None = None,
    seed: int | None = 0,
    *,
    datasets: int = DEFAULT_DATASETS,
    lc2st: bool = False,
    sbc_exact: bool = False,
    time_limit: float | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Comparison:
    """Run every method at every budget on one task, score them, and write the results and the report into `out`.

    Arguments:
        task: A task with an observation, or what `get_task` takes.
        methods: Names, or method objects.
        budgets: Numbers of simulations, 10,000 by default.
        datasets: The number of SBC datasets, or 0 for no SBC.
        lc2st: Whether to test amortised methods at the observation by L-C2ST.
        sbc_exact: Whether SBC includes the exact methods.
        time_limit: Seconds for each job of a method.
        out, workers, progress: As for `run`.
    """
    metrics = (*DEFAULT_METRICS, "lc2st") if lc2st else DEFAULT_METRICS
    study = Study([task], methods, budgets, None, [seed], metrics, datasets, sbc_exact, time_limit)
    return run(study, out, workers=workers, progress=progress).comparisons[0]
