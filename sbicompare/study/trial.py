"""The first calls of a task's simulator and likelihood. Users' code runs in a worker, where it can crash or hang."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sbicompare.core.errors import ProcessError
from sbicompare.engine.executors import Workers
from sbicompare.engine.threads import use_single_thread
from sbicompare.tasks.identity import (
    PROBE_SIMULATIONS,
    Probe,
    compute_digest,
    probe_likelihood,
    probe_simulator,
    simulate_probes,
)
from sbicompare.tasks.simulations import simulate_prior
from sbicompare.tasks.task import Task

_MIN_TIMEOUT = 15.0
"""Seconds. A first call may compile or load something."""
_FAST_PROBE_SECONDS = 0.2
_TIMING_ROWS = 100


@dataclass(frozen=True)
class SimulatorTrial:
    """What a simulator did on its probes.

    Attributes:
        reproducible: Whether the same seed gave the same datasets twice.
        failure: If the simulator crashed or timed out, the reason.
    """

    probe: Probe
    reproducible: bool = True
    seconds_per_row: float = 0.0
    failure: str = ""


@use_single_thread()
def _measure_simulator(task: Task) -> SimulatorTrial:
    probe, started = probe_simulator(task), time.perf_counter()
    repeated = simulate_probes(task)
    seconds, row_count = time.perf_counter() - started, PROBE_SIMULATIONS
    if seconds < _FAST_PROBE_SECONDS:  # a few rows of a batched simulator take nearly as long as many
        seconds, row_count = simulate_prior(task, _TIMING_ROWS, 0).seconds, _TIMING_ROWS
    return SimulatorTrial(probe, compute_digest(repeated) == compute_digest(probe.output), seconds / row_count)


def call_isolated[Result](
    workers: Workers, time_limit: float | None, task: Task, function: Callable[[], Result]
) -> Result:
    """The result of a function that runs the task's code. Raises ProcessError if that crashes, exits or times out."""
    timeout = time_limit and max(time_limit, _MIN_TIMEOUT)
    return (workers if task.model.runs_user_code else Workers()).call(function, timeout)


def try_simulator(task: Task, workers: Workers, time_limit: float | None) -> SimulatorTrial:
    """An exception from the simulator is raised. A crash, an exit or a timeout is the trial's `failure`."""
    try:
        return call_isolated(workers, time_limit, task, partial(_measure_simulator, task))
    except ProcessError as error:
        return SimulatorTrial(Probe(), failure=f"The simulator failed in a trial run. {error}")


def try_likelihood(task: Task, workers: Workers, time_limit: float | None) -> Probe:
    """After a crash or a timeout the probe is empty, and the jobs that use the likelihood report the failure."""
    try:
        return call_isolated(workers, time_limit, task, partial(probe_likelihood, task))
    except ProcessError:
        return Probe()
