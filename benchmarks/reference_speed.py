"""The time that `sc.reference` takes, tuning included and compilation excluded. Run it on an idle machine."""

import time
from collections.abc import Iterator

from harness import QUICK_ESS, Harness, Row
from model_cases import load_task

import sbicompare as sc
from sbicompare.engine.threads import use_threads

MEASLES_WEEKS = 156
MIN_SIMULATED_CASES = 50


def load_case(name: str, dataset_seed: int | None) -> sc.Task:
    """The task with its own data, or with the first prior simulation from `dataset_seed` that has an outbreak."""
    task = load_task(name)
    if name == "measles":
        return task.observe(task.observation[:MEASLES_WEEKS], times=(task.times or ())[:MEASLES_WEEKS])
    if dataset_seed is None:
        return task
    x = task.simulate(task.prior.sample(200, dataset_seed), dataset_seed)
    return task.observe(x[x.flatten(1).sum(1) >= MIN_SIMULATED_CASES][0])


def time_reference(name: str, dataset_seed: int | None, seed: int, ess: int, thread_count: int = 1) -> Row:
    """Wall and CPU seconds to `ess` effective draws."""
    task = load_case(name, dataset_seed)
    task.model.warm_up()
    task.log_likelihood(task.prior.sample(1, seed=0), particles=16)
    started, started_cpu = time.perf_counter(), time.process_time()
    with use_threads(thread_count):
        posterior = sc.reference(task, ess, seed, cache=False)
    return {
        "task": name,
        "data": "own" if dataset_seed is None else f"simulated {dataset_seed}",
        "seed": seed,
        "threads": thread_count,
        "method": posterior.info["method"],
        "particles": posterior.info["particles"],
        "ess": posterior.ess,
        "log_evidence": posterior.log_evidence,
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - started_cpu,
    }


def list_cases(harness: Harness, part: str) -> Iterator[tuple[str, int | None, int, int, int]]:
    """The arguments of `time_reference`."""
    ess = QUICK_ESS if harness.quick else 4000
    if part == "published":
        yield from ((name, None, seed, ess, 1) for name in ("seit4l", "consett") for seed in harness.seeds)
        yield from ((name, None, 0, ess, 1) for name in ("ebola", "lynx-hare"))
    elif part == "simulated":
        yield from ((name, seed, 0, ess, 1) for name in ("seit4l", "consett") for seed in harness.seeds)
        yield from ((name, None, 0, ess, 1) for name in ("predator_prey", "seasonal_sirs"))
    elif not harness.quick:
        yield "measles", None, 0, 1000, 2


def main() -> None:
    """Write the table of each selected part."""
    harness = Harness.from_command_line(__doc__, ("published", "simulated", "measles"))
    for part in harness.parts:
        if rows := [harness.call_cached(time_reference, *case) for case in list_cases(harness, part)]:
            harness.write_table(f"reference_{part}", rows)


if __name__ == "__main__":
    main()
