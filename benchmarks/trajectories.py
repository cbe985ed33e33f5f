"""The CPU time and memory of 1,000 trajectories, and their bias against the exact smoother of a Gaussian model."""

import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from harness import Harness, Row
from metering import measure_call, measure_command
from model_cases import CHECK_POINTS, get_source, load_task
from torch.distributions import Normal, Uniform

import sbicompare as sc
from sbicompare.study.run_directory import write_csv

MODELS = ("lynx-hare", "ebola", "consett", "seit4l", "age_groups", "measles")
TIME_COUNT, OUTLIER_INDEX, PHI, NOISE_SD = 100, 40, 0.8, 0.7


def measure_python(name: str, sample_count: int) -> Row:
    """At the model's check point, after a call that loads the compiled code."""
    task, draws = load_task(name), [CHECK_POINTS[name]]
    with warnings.catch_warnings(action="ignore"):
        sc.sample_trajectories(task, draws, sample_count=1, seed=0, particles=256)
    start = time.process_time()
    counts = sc.sample_trajectories(task, draws, sample_count=sample_count, seed=0).particle_counts
    return {"model": name, "cpu_seconds": time.process_time() - start, "filters": 0 if counts is None else len(counts)}


def measure_forecast_command(name: str, sample_count: int) -> Row:
    """The whole command, with its imports, its table and its chart."""
    task = load_task(name)
    with tempfile.TemporaryDirectory() as directory:
        rows = torch.column_stack([torch.tensor(task.times), task.observation]).tolist()
        write_csv(Path(directory, "data.csv"), ["time", *task.layout.columns], rows)
        write_csv(Path(directory, "draws.csv"), task.prior.names, [CHECK_POINTS[name]])
        command = [sys.executable, "-m", "sbicompare", "forecast", get_source(name), "--posterior", "draws.csv"]
        command += ["--horizon", "0", "--draws", str(sample_count)]
        if not sc.get_task(get_source(name)).has_observation:
            command += ["--data", "data.csv"]
        start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        peak_mb = measure_command(command, directory)[0]["peak_mb"]
    return {"command_cpu_seconds": sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start, "command_mb": peak_mb}


def measure_bias(particles: int | None, sample_count: int) -> Row:
    """An autoregression from 0, whose data have an outlier 3.5 sds from its prediction. Errors are in exact sds."""
    generator, lags = np.random.default_rng(0), np.subtract.outer(*[np.arange(TIME_COUNT)] * 2)
    loadings = np.tril(PHI ** np.abs(lags))
    covariance = loadings @ loadings.T
    data_covariance, innovations = covariance + NOISE_SD**2 * np.eye(TIME_COUNT), generator.normal(size=TIME_COUNT)
    innovations[OUTLIER_INDEX] = 3.5
    data, gain = np.linalg.cholesky(data_covariance) @ innovations, covariance @ np.linalg.inv(data_covariance)
    model = sc.StateSpace(
        initial=lambda theta: 0 * theta[:, 0],
        step=lambda state, theta, start, end: theta[:, 0] * state + torch.randn_like(state),
        observe=lambda state, theta: Normal(state, NOISE_SD),
    )
    with warnings.catch_warnings(action="ignore"):
        task = sc.Task("autoregression", {"phi": Uniform(0, 1)}, model, data)
        states = sc.sample_trajectories(task, [[PHI]], 0, sample_count, seed=0, particles=particles)["state"]
    scores = (states.numpy() - gain @ data) / np.sqrt(np.diag(covariance - gain @ covariance))
    return {
        "particles": particles or "measured",
        "largest_mean_error": np.abs(scores.mean(0)).max(),
        "largest_sd_error": np.abs(scores.std(0) - 1).max(),
        "coverage_95": (np.abs(scores) < 1.96).mean(),
        "standard_error": sample_count**-0.5,
    }


if __name__ == "__main__":
    harness = Harness.from_command_line(__doc__, ["speed", "bias"])
    if "speed" in harness.parts:
        count = 10 if harness.quick else 1000
        rows = [measure_call(measure_python, name, count) | measure_forecast_command(name, count) for name in MODELS]
        harness.write_table("trajectory_speed", rows)
    if "bias" in harness.parts:
        count = 100 if harness.quick else 3000
        harness.write_table("trajectory_bias", [measure_bias(particles, count) for particles in (64, 256, None)])
