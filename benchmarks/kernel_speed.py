"""The compiled model files beside plain scalar loops and SciPy. Run it on an idle machine.

Each part writes tables/kernel_PART.csv. Times are CPU time on one core, the best of several runs that alternate with
the baseline's. The speedup of two threads is in wall time.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scalar_loops
import torch
from model_cases import CHECK_POINTS, get_source, load_task
from scipy import integrate, special, stats

type Row = dict[str, Any]

DIRECTORY = Path(__file__).parent
FIRST_USE_SCRIPT = """
import sys, time
import sbicompare as sc
from sbicompare.tasks.builtin import epidemics
for name in sys.argv[1:]:
    start = time.process_time()
    task = sc.get_task(name)
    theta = task.prior.sample(1, seed=0)
    task.observe(task.simulate(theta, seed=0)[0]).log_likelihood(theta, 16)
    print(time.process_time() - start)
"""
MEMORY_SCRIPT = """
import resource
import sbicompare as sc
task = sc.get_task("seit4l")
for seed in range(100):
    task.simulate(task.prior.sample(100_000, seed), seed)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def time_functions(
    *functions: Callable[[], Any], clock: Callable[[], float] = time.process_time
) -> list[tuple[float, Any]]:
    """The best time of three and the result of each function, after one call that compiles."""
    results, times = [function() for function in functions], [math.inf] * len(functions)
    for _ in range(3):
        for index, function in enumerate(functions):
            start = clock()
            function()
            times[index] = min(times[index], clock() - start)
    return list(zip(times, results))


def compare_threads(function: Callable[[], torch.Tensor]) -> Row:
    def call_with_threads(thread_count: int) -> torch.Tensor:
        torch.set_num_threads(thread_count)
        return function()

    two, one = time_functions(lambda: call_with_threads(2), lambda: call_with_threads(1), clock=time.perf_counter)
    return {"two_threads_speedup": one[0] / two[0], "same_draws": torch.equal(one[1], two[1])}


def average_estimates(log_likelihoods: Any) -> float:
    return special.logsumexp(np.asarray(log_likelihoods), b=1 / len(log_likelihoods))


def measure_exact_model(name: str) -> Row:
    task, loops, point, run_count = load_task(name), getattr(scalar_loops, name)(), np.array(CHECK_POINTS[name]), 10
    data, theta = task.observation.reshape(len(task.observation), -1).numpy(), task.prior.sample(4000, seed=0)
    scalar_filter, our_filter, scalar_simulator, our_simulator = time_functions(
        lambda: [loops.filter(point, data, 256) for _ in range(run_count)],
        lambda: task.log_likelihood(np.tile(point, (run_count, 1)), 256, seed=0),
        lambda: loops.simulate(theta.numpy(), *data.shape),
        lambda: task.simulate(theta, seed=0),
    )
    return {
        "model": name,
        "filter_ms": 1e3 * our_filter[0] / run_count,
        "filter_speedup": scalar_filter[0] / our_filter[0],
        "log_likelihood": average_estimates(our_filter[1]),
        "scalar_log_likelihood": average_estimates(scalar_filter[1]),
        "simulations_per_s": len(theta) / our_simulator[0],
        "simulation_speedup": scalar_simulator[0] / our_simulator[0],
        **compare_threads(lambda: task.log_likelihood(np.tile(point, (40, 1)), 256, seed=0)),
    }


def measure_tau_leap_model(name: str) -> Row:
    task, point, particle_count = load_task(name), np.array(CHECK_POINTS[name]), 4096
    data, theta = task.observation.reshape(len(task.observation), -1).numpy(), task.prior.sample(1000, seed=0)
    step_count, run_count = round(task.times[-1] / task.model.expanded.step), 8 if name in ("consett", "ebola") else 2

    def run_filters(particle_count: int = particle_count) -> torch.Tensor:
        return task.log_likelihood(np.tile(point, (run_count, 1)), particle_count, seed=0)

    functions = [run_filters, lambda: task.simulate(theta, seed=0)]
    if scalar_filter := getattr(scalar_loops, f"run_{name}_filter", None):
        functions.append(lambda: scalar_filter(point, data, particle_count // 4, np.random.default_rng(0)))
    filters, simulator, *scalar = time_functions(*functions)
    row = {
        "model": name,
        "ns_per_particle_step": 1e9 * filters[0] / (run_count * particle_count * step_count),
        "log_likelihood": average_estimates(filters[1]),
        "simulations_per_s": len(theta) / simulator[0],
        **compare_threads(lambda: run_filters(512 if name == "measles" else particle_count)),
    }
    if scalar:
        row |= {"filter_speedup": 4 * run_count * scalar[0][0] / filters[0], "scalar_log_likelihood": scalar[0][1]}
    return row


def get_lynx_hare_derivative(y: np.ndarray, _: float, theta: list[float]) -> tuple[float, ...]:
    return (theta[0] - theta[1] * y[1]) * y[0], (theta[3] * y[0] - theta[2]) * y[1]


def get_robertson_derivative(y: np.ndarray, _: float, theta: list[float]) -> tuple[float, ...]:
    slow, fast, catalysed = theta[0] * y[0], 3e7 * y[1] * y[1], 1e4 * y[1] * y[2]
    return catalysed - slow, slow - fast - catalysed, fast


def measure_ode_model(name: str) -> Row:
    """Within 10% of the check point. SciPy's LSODA has the same tolerances, and the fixed steps a similar error."""
    task, is_stiff = load_task(name), name == "robertson"
    theta = np.array(CHECK_POINTS[name]) * np.random.default_rng(0).uniform(0.9, 1.1, (2048, len(CHECK_POINTS[name])))
    derivative, times = get_robertson_derivative if is_stiff else get_lynx_hare_derivative, sorted({0, *task.times})

    def solve_with_scipy(row: list[float]) -> np.ndarray:
        return integrate.odeint(derivative, [1, 0, 0] if is_stiff else row[4:6], times, (row,), rtol=1e-8, atol=1e-12)

    functions = [lambda: task.log_likelihood(theta), lambda: [solve_with_scipy(row) for row in theta[:64].tolist()]]
    if not is_stiff:
        functions.append(lambda: scalar_loops.solve_lynx_hare(theta, 50))
    ours, scipy, *scalar = time_functions(*functions)
    row = {
        "model": name,
        "us_per_likelihood": 1e6 * ours[0] / len(theta),
        "speedup_over_scipy": 32 * scipy[0] / ours[0],
    }
    return row | {"speedup_over_scalar_rk4": scalar[0][0] / ours[0] if scalar else math.nan}


def run_script(script: str, *arguments: str, **variables: str) -> list[float]:
    command, environment = [sys.executable, "-c", script, *arguments], os.environ | variables
    return list(map(float, subprocess.check_output(command, env=environment, text=True).split()))


def measure_compilation() -> Iterator[Row]:
    """Seconds to a first simulation and likelihood, for one model after another, with an empty cache and a full one."""
    names = ["seit4l", "predator_prey", "seasonal_sirs", "ebola", "age_groups", "lynx-hare", "robertson"]
    with tempfile.TemporaryDirectory() as cache:
        caches = {"NUMBA_CACHE_DIR": cache, "SBICOMPARE_CACHE": cache}
        cold, warm = (run_script(FIRST_USE_SCRIPT, *map(get_source, names), **caches) for _ in range(2))
    for name, cold_seconds, warm_seconds in zip(names, cold, warm):
        yield {"model": name, "empty_cache_seconds": cold_seconds, "full_cache_seconds": warm_seconds}


def measure_particles_package() -> Iterator[Row]:
    """The bootstrap filter of the `particles` package, around the scalar loop."""
    import particles

    task, loops, point = load_task("seit4l"), scalar_loops.seit4l(), np.array(CHECK_POINTS["seit4l"])
    data, simulate_day, key = task.observation.numpy(), loops.day, np.ones(1, np.uint64)

    @scalar_loops.compiled
    def advance(states: np.ndarray, index: int, key: np.ndarray) -> np.ndarray:
        for state in states:
            simulate_day(state, point, index, key)
        return states

    class Outbreak(particles.FeynmanKac):
        def M0(self, count: int) -> np.ndarray:
            return self.M(0, np.tile(loops.start, (count, 1)))

        def M(self, index: int, states: np.ndarray) -> np.ndarray:
            return advance(states.copy(), index, key)

        def logG(self, index: int, _: Any, states: np.ndarray) -> np.ndarray:
            return stats.poisson.logpmf(data[index], point[5] * states[:, -1])

    theirs, ours = time_functions(
        lambda: [particles.SMC(fk=Outbreak(len(data)), N=256).run() for _ in range(20)],
        lambda: task.log_likelihood(np.tile(point, (20, 1)), 256),
    )
    yield {"particles_package_ms": 50 * theirs[0], "filter_ms": 50 * ours[0], "speedup": theirs[0] / ours[0]}


PARTS: dict[str, Callable[[], Iterator[Row]]] = {
    "exact": lambda: map(measure_exact_model, ["seit4l", "predator_prey", "seasonal_sirs"]),
    "tau_leap": lambda: map(measure_tau_leap_model, ["consett", "ebola", "measles", "age_groups"]),
    "ode": lambda: map(measure_ode_model, ["lynx-hare", "robertson"]),
    "compilation": measure_compilation,
    "memory": lambda: iter([{"simulations": 10**7, "peak_mb": run_script(MEMORY_SCRIPT)[0]}]),
    "peer": measure_particles_package,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["exact", "tau_leap", "ode", "compilation"])
    parser.add_argument("--out", type=Path, default=DIRECTORY / "tables", help="the directory for the tables")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        table = pd.DataFrame(PARTS[part]())
        table.to_csv(arguments.out / f"kernel_{part}.csv", index=False, float_format="%.6g")
        print(table.to_string(index=False, float_format="{:.6g}".format), end="\n\n", flush=True)
