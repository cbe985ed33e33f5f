"""Tasks that no default was tuned on, from tiny to ten times the usual size."""

import time
from pathlib import Path

import torch
from torch import Tensor
from torch.distributions import Gamma, Normal, Poisson

import sbicompare as sc

MODEL_DIRECTORY = Path(__file__).parent / "models"
SECONDS_PER_SLOW_CALL = 0.05


def _observe_simulation(task: sc.Task, theta: list[float]) -> sc.Task:
    return task.observe(task.simulate([theta], seed=0)[0])


def make_one_parameter() -> sc.Task:
    """The rate of eight Poisson counts."""

    def compute_log_likelihood(rate: Tensor, x: Tensor) -> Tensor:
        return Poisson(rate).log_prob(x).sum(1)

    def simulate(rate: Tensor) -> Tensor:
        return torch.poisson(rate.expand(-1, 8))

    task = sc.Task("rate", {"rate": Gamma(2.0, 0.5)}, simulate, log_likelihood=compute_log_likelihood, values="counts")
    return _observe_simulation(task, [5.0])


def make_thirty_parameters() -> sc.Task:
    """A linear regression with 30 slopes, on 60 points."""
    design = torch.randn(30, 60, generator=torch.Generator().manual_seed(0), dtype=torch.float32).double() / 4
    task = sc.Task(
        "regression",
        {"slope": Normal(torch.zeros(30), 1.0)},
        lambda theta: Normal(theta @ design, 1.0).sample(),
        log_likelihood=lambda theta, x: Normal(theta @ design, 1.0).log_prob(x).sum(1),
    )
    return _observe_simulation(task, task.prior.sample(1, seed=0)[0].tolist())


def make_six_hundred_days() -> sc.Task:
    """A seasonal SIRS model with 600 daily counts."""
    task = sc.get_task(MODEL_DIRECTORY / "seasonal_sirs.toml").observe(torch.zeros(600))
    return _observe_simulation(task, [0.9, 0.2, 0.5])


def make_million_people() -> sc.Task:
    """An epidemic in a population of a million, simulated by tau-leaping."""
    return _observe_simulation(sc.get_task(MODEL_DIRECTORY / "city.toml"), [2.0, 3.0, 0.3])


def make_slow_simulator() -> sc.Task:
    """Two normal means, with an unbatched simulator that takes `SECONDS_PER_SLOW_CALL`."""

    def simulate(theta: Tensor) -> Tensor:
        time.sleep(SECONDS_PER_SLOW_CALL)
        return theta + 0.3 * torch.randn(2)

    return sc.Task("slow", {"mean": Normal(torch.zeros(2), 1.0)}, simulate, [0.5, -1.0], batched=False)


TASK_FACTORIES = {
    "one_parameter": make_one_parameter,
    "thirty_parameters": make_thirty_parameters,
    "six_hundred_days": make_six_hundred_days,
    "million_people": make_million_people,
    "slow_simulator": make_slow_simulator,
}
"""By the name that the tables use."""
