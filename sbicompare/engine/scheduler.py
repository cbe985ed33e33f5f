"""The order in which jobs run, and the storing of their results."""

import heapq
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from graphlib import TopologicalSorter
from typing import Any

from sbicompare.core.errors import InferenceError, ProcessError
from sbicompare.engine.executors import Workers
from sbicompare.engine.jobs import Job, JobCall, JobResult, encode_error, encode_failure, execute_calls
from sbicompare.engine.pool import RequestOutcome
from sbicompare.engine.store import Store

_POLL_SECONDS = 5.0
Group = list[Job]
"""Jobs that run in one process: one stored job, or an unstored one and its children."""


def find_unfinished_jobs(targets: Sequence[Job], store: Store) -> list[Job]:
    """The jobs that must run to finish `targets`, each after its dependencies."""
    unfinished: dict[str, Job] = {}

    def visit_job(job: Job) -> None:
        if job.key not in unfinished and not store.is_final(job.key):
            for dependency in job.dependencies:
                visit_job(dependency)
            unfinished[job.key] = job

    for job in targets:
        visit_job(job)
    return list(unfinished.values())


def _group_jobs(jobs: Sequence[Job]) -> tuple[dict[str, Group], dict[str, set[str]]]:
    """The groups by the key of their first job, and the groups that each depends on."""
    group_keys = {job.key: next((each.key for each in job.parents if not each.stored), job.key) for job in jobs}
    groups, dependencies = defaultdict[str, Group](list), defaultdict[str, set[str]](set)
    for job in jobs:
        key = group_keys[job.key]
        groups[key].append(job)
        dependencies[key] |= {group_keys.get(each.key, key) for each in job.dependencies} - {key}
    return groups, dependencies


def run_jobs(jobs: Sequence[Job], store: Store, workers: Workers) -> Iterator[Job]:
    """Run the result of `find_unfinished_jobs`, longest chains first. Each job is yielded once it is stored."""
    groups, dependencies = _group_jobs(jobs)
    chain_seconds = {key: sum(job.seconds for job in group) for key, group in groups.items()}
    for key in reversed(list(TopologicalSorter(dependencies).static_order())):
        for dependency in dependencies[key]:
            chain_seconds[dependency] += chain_seconds[key]
    sorter, ready = TopologicalSorter(dependencies), list[tuple[float, str]]()
    running: dict[Future[RequestOutcome], tuple[str, Group]] = {}
    sorter.prepare()
    reported_no_workers = False

    def submit_or_finish(key: str, remaining: Group) -> Iterator[Job]:
        if remaining:
            running[_submit_group(remaining, store, workers)] = key, remaining
        else:
            sorter.done(key)
            yield from groups[key]

    while sorter.is_active():
        for key in sorter.get_ready():
            heapq.heappush(ready, (-chain_seconds[key], key))
        thread_count = workers.count_threads()
        # On a cluster, queued jobs keep the threads busy, and let an adaptive cluster grow.
        while ready and len(running) < (2 * thread_count + 4 if workers.remote else thread_count):
            key = heapq.heappop(ready)[1]
            yield from submit_or_finish(key, _select_runnable(groups[key], store))
        if not thread_count and not reported_no_workers:
            print("\nThe cluster has no workers. Waiting for one; finished jobs are stored.", file=sys.stderr)
        reported_no_workers = not thread_count
        for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
            key, group = running.pop(future)
            yield from submit_or_finish(key, _store_outcome(group, _get_outcome(future), store))


def _get_outcome(future: Future[RequestOutcome]) -> RequestOutcome:
    try:
        return future.result()
    except Exception as error:
        if type(error).__name__ != "KilledWorker":
            raise InferenceError(f"The workers failed ({error!r}). Finished jobs are stored.") from error
        return RequestOutcome([], ProcessError("Every cluster worker that it ran on died."))


def _select_runnable(group: Group, store: Store) -> Group:
    """The group, without jobs that another run has finished or whose requirements have failed."""
    runnable, failures = [], dict[str, dict[str, Any]]()
    for job in group:
        for required in job.requirements:
            header = (
                store.read(required.key, header_only=True).header if required.stored else failures.get(required.key)
            )
            if header and header["status"] != "ok":
                failures[job.key] = header
                _store_result(job, encode_failure(job.seed, header["status"], header["reason"]), store)
                break
        else:
            if not store.refresh_key(job.key):
                runnable.append(job)
    return runnable if any(job.stored for job in runnable) else []


def _submit_group(group: Group, store: Store, workers: Workers) -> Future[RequestOutcome]:
    calls = [
        JobCall(
            job.key,
            job.seed,
            job.function,
            [parent.key for parent in job.parents + job.optional_parents],
            job.stored,
            job.verify_worker if workers.remote else None,
        )
        for job in group
    ]
    inputs = {key: store.read_bytes(key) for key in {key for call in calls for key in call.input_keys} - {group[0].key}}
    return workers.submit(partial(execute_calls, calls, inputs), [job.timeout for job in group])


def _store_outcome(group: Group, outcome: RequestOutcome, store: Store) -> Group:
    """Store the results. An error belongs to the job that was running, so the jobs after it are returned, to run."""
    results = list(outcome.results)
    if outcome.error:
        failed = group[len(results) : len(results) + 1] if results else group
        results += [encode_error(job.seed, outcome.error) for job in failed]
    for job, result in zip(group, results):
        _store_result(job, result, store)
    return [group[0], *group[len(results) :]] if len(results) < len(group) else []


def _store_result(job: Job, result: JobResult, store: Store) -> None:
    if job.stored:
        complete = all(store.is_final(dependency.key) for dependency in job.dependencies if dependency.stored)
        store.write(job.key, result.contents, final=result.status != "failed" and complete)
