"""A script for the external adapter that needs only NumPy. tests/test_external.py runs it in a child process."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

print("importing")


def train_network(callback, z, x, seed):
    """Linear regression with Gaussian residuals, which is exact for a linear Gaussian task."""
    design = np.column_stack([x, np.ones(len(x))])
    coefficients = np.linalg.lstsq(design, z)[0]
    return {"coefficients": coefficients, "sd": (z - design @ coefficients).std(0)}


def sample_posteriors(callback, x, dimension, draw_count, seed, coefficients, sd):
    noise = np.random.default_rng(seed).normal(size=(len(x), draw_count, dimension))
    return {"z": (np.column_stack([x, np.ones(len(x))]) @ coefficients)[:, None] + sd * noise}


def run_smc(callback, z, x, observation, particles, remaining_budget, seed):
    """One generation of importance-sampling ABC, with the proposal N(0, 1.5^2)."""
    os.write(1, b"native output\n")
    z = np.random.default_rng(seed).normal(0, 1.5, (remaining_budget, z.shape[1]))
    distances = np.linalg.norm(callback("simulate", z=z)["x"] - observation, axis=1)
    indices = np.argsort(distances)[:particles]
    z = z[indices[np.isfinite(distances[indices])]]
    if not len(z):
        return {"z": z}
    log_weights = callback("evaluate_prior", z=z)["log_prob"] + 0.5 * np.square(z / 1.5).sum(1)
    return {"z": z, "weights": np.exp(log_weights), "tolerances": distances[indices[-1:]], "package_seconds": 0.0}


def describe_interpreter(callback, seed):
    return {"path": sys.path, "prefix": sys.prefix}


def exceed_budget(callback, z, remaining_budget, **arguments):
    callback("simulate", z=np.zeros((remaining_budget + 1, z.shape[1])))


def raise_error(callback, **arguments):
    print("progress " * 100_000, file=sys.stderr)
    raise ValueError("singular matrix")


def kill_process(callback, **arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def exit_early(callback, **arguments):
    sys.exit(0)


def return_object(callback, **arguments):
    return {"value": np.array([{}])}


def sleep_forever(callback, pid_file, **arguments):
    Path(f"{pid_file}.partial").write_text(str(os.getpid()))
    os.rename(f"{pid_file}.partial", pid_file)
    time.sleep(120)
