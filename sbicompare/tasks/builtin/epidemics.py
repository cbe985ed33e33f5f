"""Tasks from model files, the built-in ones included."""

import copy
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Exponential, Uniform

from sbicompare.core.errors import InputError
from sbicompare.core.model import Model
from sbicompare.core.randomness.seeding import derive_seed, split_seed_blocks
from sbicompare.data.tables import MAX_ROWS
from sbicompare.models.compartments.model import CompartmentModel
from sbicompare.models.compartments.parser import Entry, ObservationSyntax, parse_model_file
from sbicompare.tasks.task import Task

FILES = Path(__file__).parent / "files"
_FIRST_WAVE_DAYS = 20
_SATURDAY = 5


def basic_summaries(x: Tensor) -> Tensor:
    """For each series: its total, its peak, the row of the peak, and its total after row 20."""
    x = x.reshape(*x.shape[:2], -1)
    return torch.cat([x.sum(1), x.amax(1), x.argmax(1) + 1.0, x[:, _FIRST_WAVE_DAYS:].sum(1)], 1)


def load_model_file(path: Path) -> Task:
    """The task of a model file, with the data that its [data] section names, if any."""
    file = parse_model_file(path)
    if (file.time_count or 0) > MAX_ROWS:
        raise InputError(f"Model file {path.name}: [data] days: the limit is {MAX_ROWS:,}.")
    times = range(1, file.time_count + 1) if file.time_count else None
    model = CompartmentModel(file)
    task = Task(path.stem, model.priors, model, times=times, summaries={"basic": basic_summaries})
    return task.observe(file.data_file) if file.data_file else task


def load_builtin_file(name: str) -> Task:
    """The built-in task whose model file has this name."""
    return load_model_file(FILES / f"{name}.toml")


class Surveillance(Model):
    """SEIT4L seen through late reports and weekends, with transmission that falls as reports rise.

    The compartment model runs a day at a time. A Poisson count cannot be delayed case by case, so here each onset
    is reported with probability rho.
    """

    follows_times = counts_events = True
    columns, values = ("cases",), ("counts",)

    def __init__(self) -> None:
        file = parse_model_file(FILES / "seit4l.toml")
        reported = Entry("observe", "cases", "cases", (), ObservationSyntax("Binomial", ("onset", "rho")))
        self.epidemic = CompartmentModel(replace(file, sections=file.sections | {"observe": [reported]}))
        self.first_weekday = date(1971, 8, 13).weekday()

    def get_definition(self, likelihood: bool = False) -> object:
        return self.epidemic.get_definition(), self.first_weekday

    def warm_up(self) -> None:
        self.epidemic.warm_up()

    def with_start_date(self, day_one: date) -> Model:
        model = copy.copy(self)
        model.first_weekday = day_one.weekday()
        return model

    def simulate(self, theta: Tensor, times: tuple[float, ...] | None, seed: int, first: int) -> Tensor:
        if not times or times[0] < 1 or not all(time.is_integer() for time in times):
            raise InputError("The surveillance model reports on whole days, from day 1.")
        days = int(times[-1])
        daily = np.concatenate(
            [
                self._simulate_daily(theta[rows], days, derive_seed(seed, first + rows.start))
                for rows in split_seed_blocks(len(theta), first)
            ]
        )
        totals = daily.cumsum(1)[:, [int(time) - 1 for time in times]]
        return torch.from_numpy(np.diff(totals, prepend=0)).double()

    def _simulate_daily(self, theta: Tensor, days: int, seed: int) -> np.ndarray:
        generator, population = np.random.default_rng(seed), self.epidemic.constants["N"]
        delay, weekend, response = theta[:, -3:].double().numpy().T
        today = theta[:, :-3].clone()
        sizes, reports = self.epidemic.compute_initial_states(today), np.zeros((len(theta), days), np.int64)
        waiting, held = np.zeros((2, len(theta)), np.int64)
        for day in range(days):
            recent = reports[:, max(0, day - 7) : day].sum(1)
            today[:, 0] = theta[:, 0] / torch.from_numpy(1 + response * recent / population)
            new = self.epidemic.advance(today, sizes, np.array([day, day + 1.0]), derive_seed(seed, day))
            # A geometric delay has no memory: every waiting report is equally likely to fall due.
            waiting += new.flatten().long().numpy()
            due = generator.binomial(waiting, 1 / (1 + delay))
            waiting -= due
            if (self.first_weekday + day) % 7 >= _SATURDAY:
                moved = generator.binomial(due, weekend)
                reports[:, day], held = due - moved, held + moved
            else:
                reports[:, day], held = due + held, np.zeros_like(held)
        return reports


def build_surveillance_task(name: str) -> Task:
    """The 1971 outbreak under `Surveillance`, with priors for its three reporting parameters."""
    model = Surveillance()
    reporting = {"delay": Uniform(0.0, 3.0), "weekend": Uniform(0.0, 1.0), "response": Exponential(1.0)}
    prior = model.epidemic.priors | reporting
    return Task(name, prior, model, FILES / "tristan.csv", summaries={"basic": basic_summaries})
