"""SOAP against torch's AdamW and Muon: validation loss at equal CPU time, on three of the methods' own networks.

Each optimiser runs in the same training loop, with the same initial weights, batches, gradient clipping and weight
decay, at several multiples of the default learning rate. A short run first measures its cost per step, from which
its number of steps is set. That sweep takes about 4 CPU-minutes, and writes tables/optimisers.csv.

`--full-length` then trains for as long as the methods do by default, from two seeds: SOAP at its default rate, and
AdamW for the same time at its two best rates of the sweep. It writes tables/optimisers_full_length.csv.
"""

import argparse
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas
import torch
from torch import nn

import sbicompare as sc
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.core.simulator import Simulations
from sbicompare.learning import training
from sbicompare.learning.optimiser import SOAP
from sbicompare.methods.neural.ensemble import Ensemble, TrainingData

TABLE_PATH = Path(__file__).parent / "tables" / "optimisers.csv"
CPU_SECONDS = 5.0
SIMULATION_COUNT = 10_000
RATE_FACTORS = (0.1, 0.3, 1.0, 3.0)
CALIBRATION_EFFORT = 0.1
# The task, the method and the name of its network config.
PROBLEMS = (("slcp", "npe", "deep"), ("two_moons", "nle", "mixture"), ("seit4l", "nle", "autoregressive"))


class ScaledSOAP(SOAP):
    def __init__(self, parameters: Sequence[nn.Parameter], weight_decay: float, rate_factor: float) -> None:
        super().__init__(parameters, weight_decay)
        self.rate_factor = rate_factor

    def step(self, learning_rate: float) -> None:
        super().step(self.rate_factor * learning_rate)


class TorchOptimiser:
    """AdamW, or Muon on the matrices and AdamW on the rest, with the interface of `SOAP`."""

    def __init__(self, parameters: Sequence[nn.Parameter], weight_decay: float, rate_factor: float, muon: bool) -> None:
        self.parameters, self.rate_factor = parameters, rate_factor
        matrices = [parameter for parameter in parameters if parameter.ndim == 2]
        groups = [{"params": [parameter for parameter in parameters if parameter.ndim != 2], "weight_decay": 0.0}]
        self.optimisers: list[torch.optim.Optimizer] = []
        if muon:
            self.optimisers.append(
                torch.optim.Muon(matrices, weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw")
            )
        else:
            groups.append({"params": matrices, "weight_decay": weight_decay})
        self.optimisers.append(torch.optim.AdamW(groups, betas=(0.93, 0.99), fused=True))  # SOAP's betas

    def step(self, learning_rate: float) -> None:
        is_finite = nn.utils.clip_grad_norm_(self.parameters, 2.0, foreach=True).isfinite()
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = self.rate_factor * learning_rate
            if is_finite:
                optimiser.step()
            optimiser.zero_grad()

    def release_parameters(self) -> None:
        pass


OPTIMISERS = {
    "SOAP": ScaledSOAP,
    "AdamW": partial(TorchOptimiser, muon=False),
    "Muon": partial(TorchOptimiser, muon=True),
}


def prepare_problem(task_name: str, method_name: str) -> tuple[Ensemble[Any], TrainingData]:
    task = sc.get_task(task_name)
    theta = task.prior.sample(SIMULATION_COUNT, seed=0)
    x = task.simulate(theta, seed=0)
    with use_seed(0):
        estimator = sc.method(method_name).algorithm.build(sc.Problem(task.prior, task.layout), {"network_configs": []})
        z = task.prior.to_unbounded(theta).float()
        return estimator, estimator.prepare_training_data(Simulations(theta, x), z, x, effort=1.0)


def time_training(
    estimator: Ensemble[Any],
    data: TrainingData,
    config_name: str,
    optimiser: str,
    rate_factor: float,
    effort: float,
    seed: int = 0,
) -> dict[str, float]:
    with use_seed(seed), patch.object(training, "SOAP", partial(OPTIMISERS[optimiser], rate_factor=rate_factor)):
        started = time.process_time()
        losses = estimator.fit_network(config_name, estimator.build_network(config_name), data, effort)
    return {"effort": effort, "cpu_seconds": time.process_time() - started, "validation_loss": float(losses.mean())}


def compare_optimisers(task_name: str, method_name: str, config_name: str) -> list[dict[str, Any]]:
    measure, rows = partial(time_training, *prepare_problem(task_name, method_name), config_name), []
    for optimiser in OPTIMISERS:
        measure(optimiser, 1.0, effort=0.01)  # a warm-up, which loads torch's lazy imports
        result = measure(optimiser, 1.0, CALIBRATION_EFFORT)
        # A run has a fixed cost too, so each run's effort is corrected by the time of the previous one.
        result = measure(optimiser, 1.0, result["effort"] * CPU_SECONDS / result["cpu_seconds"] / 2)
        for rate_factor in RATE_FACTORS:
            result = measure(optimiser, rate_factor, result["effort"] * CPU_SECONDS / result["cpu_seconds"])
            labels = {"task": task_name, "method": method_name, "network": config_name, "optimiser": optimiser}
            rows.append(labels | {"rate_factor": rate_factor} | result)
            print(rows[-1], flush=True)
    return rows


def compare_at_full_length(task_name: str, method_name: str, config_name: str) -> list[dict[str, Any]]:
    measure, rows = partial(time_training, *prepare_problem(task_name, method_name), config_name), []
    sweep = pandas.read_csv(TABLE_PATH).query("task == @task_name")
    efforts_per_second = (sweep.effort / sweep.cpu_seconds).groupby(sweep.optimiser).mean()
    best_rates = sweep.query("optimiser == 'AdamW'").nsmallest(2, "validation_loss").rate_factor
    for seed in (0, 1):
        for optimiser, rate_factor in (("SOAP", 1.0), *(("AdamW", rate) for rate in best_rates)):
            result = measure(optimiser, rate_factor, efforts_per_second[optimiser] / efforts_per_second["SOAP"], seed)
            labels = {"task": task_name, "method": method_name, "network": config_name, "optimiser": optimiser}
            rows.append(labels | {"rate_factor": rate_factor, "seed": seed} | result)
            print(rows[-1], flush=True)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full-length", action="store_true", help="train for the methods' default number of steps")
    compare, path = compare_optimisers, TABLE_PATH
    if parser.parse_args().full_length:
        compare, path = compare_at_full_length, TABLE_PATH.with_stem("optimisers_full_length")
    torch.set_num_threads(1)
    pandas.DataFrame([row for problem in PROBLEMS for row in compare(*problem)]).round(3).to_csv(path, index=False)
