"""Latent trajectories given the data, and their forecasts."""

import warnings
from datetime import date
from typing import Any

import torch

from sbicompare.core.errors import InferenceWarning, InputError, UnsupportedError, validate_integer
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.data.tables import MAX_ROWS
from sbicompare.data.units import convert_time_to_date, extend_times
from sbicompare.inference.draws import read_posterior
from sbicompare.inference.smoothing import LONG_WINDOW, TARGET_COALESCENCE, PathSampler, SmoothedPaths
from sbicompare.results.trajectories import Trajectories
from sbicompare.tasks.loading import get_task
from sbicompare.tasks.task import Task

DEFAULT_SAMPLE_COUNT = 1000
_MAX_FILTER_BYTES = 2**31
_MAX_VALUES = 5 * 10**8
_MAX_MEAN_COALESCENCE = 2 * TARGET_COALESCENCE[LONG_WINDOW]
_MAX_FAILURE_FRACTION = 0.01


class TrajectoryRequest:
    """The checked arguments of `sample_trajectories`, so that a mistake is found before a posterior is computed."""

    def __init__(self, task: Task, horizon: int, sample_count: int, particles: int | None = None) -> None:
        self.task, self.observation = task, task.observation
        self.sample_count = validate_integer("sample_count", sample_count)
        if not task.model.has_smoother:
            raise UnsupportedError(
                f"Task {task.name!r} has no particle filter, so its latent states cannot be conditioned on the data. "
                "Trajectories need a model file or a StateSpace. For simulations from a posterior, use sc.predictive."
            )
        assert task.times is not None
        horizon = validate_integer("horizon", horizon, 0, MAX_ROWS)
        try:
            future_times = extend_times(task.times, horizon, task.start_date, task.time_unit)
        except OverflowError as error:
            raise InputError(f"horizon={horizon:,} ends after the year 9999.") from error
        self.times = (*task.times, *future_times)
        with use_seed(0):
            example_theta = task.insert_fixed(task.prior.sample(1))
            self.smoother = task.model.make_smoother(self.observation, task.layout, future_times, example_theta)
        self.dates = self._compute_dates()
        self.particle_count = None
        if particles is not None:
            storable_count = _MAX_FILTER_BYTES // (self.smoother.particle_bytes * len(task.times))
            self.particle_count = validate_integer("particles", particles, maximum=storable_count)
        if (max_count := _MAX_VALUES // (len(self.times) * len(self.smoother.quantities))) < self.sample_count:
            raise InputError(
                f"sample_count={self.sample_count:,} trajectories of {len(self.smoother.quantities):,} quantities at "
                f"{len(self.times):,} times need over 4 GB. The limit for these is {max_count:,}."
            )

    def _compute_dates(self) -> tuple[date, ...] | None:
        if self.task.start_date is None:
            return None
        try:
            return tuple(convert_time_to_date(time, self.task.start_date, self.task.time_unit) for time in self.times)
        except OverflowError as error:
            raise InputError(f"The horizon ends at time {self.times[-1]:g}, after the year 9999.") from error

    def sample(self, draws: Any, seed: int | None) -> Trajectories:
        """As `sample_trajectories`, with warnings left on the result."""
        posterior = read_posterior(draws, self.task)[0]
        with use_seed(seed, "trajectories"):
            sampler = PathSampler(self.task, self.smoother, posterior, self.particle_count)
            paths = sampler.sample(self.sample_count, len(self.times))
        latent_names = {name for name, kind in self.smoother.quantities if kind != "series"}
        kinds = {
            f"observed {name}" if kind == "series" and name in latent_names else name: kind
            for name, kind in self.smoother.quantities
        }
        return Trajectories(
            kinds=kinds,
            samples=paths.values,
            parameters=paths.theta,
            times=torch.tensor(self.times, dtype=torch.float64),
            dates=self.dates,
            time_description=self.task.time_description,
            observation=self.observation.reshape(len(self.observation), -1),
            particle_counts=None if self.smoother.is_deterministic else paths.particle_counts,
            warnings=_list_warnings(sampler, paths, self.times),
        )


def _list_warnings(sampler: PathSampler, paths: SmoothedPaths, times: tuple[float, ...]) -> list[str]:
    messages, filter_count = [], len(paths.coalescence)
    if paths.failure_count > _MAX_FAILURE_FRACTION * filter_count:
        messages.append(f"{sampler.describe_failures(paths.failure_count, filter_count)} Those draws were left out.")
    coalescence, window = paths.coalescence.mean(0).max(0)
    if coalescence > _MAX_MEAN_COALESCENCE:
        start, end = sampler.windows[int(window)]
        messages.append(
            f"Between times {times[start]:g} and {times[end]:g}, filters of up to {paths.particle_counts.max():,} "
            f"particles kept about {1 / coalescence:.1f} effective ancestors, so the trajectories may follow the data "
            "too loosely there. The data are unlikely under this posterior, or too informative for a bootstrap "
            "filter. Check the model's fit, or set particles higher."
        )
    return messages


def sample_trajectories(
    task: Task | str,
    posterior: Any,
    horizon: int = 0,
    sample_count: int = DEFAULT_SAMPLE_COUNT,
    seed: int | None = None,
    *,
    particles: int | None = None,
) -> Trajectories:
    """Draw theta from `posterior`, then a latent path from p(path | data, theta), and continue it past the data.

    Arguments:
        task: A task from a model file or a `StateSpace`, with an observation, or what `get_task` takes.
        posterior: A `Posterior` or its npz file; a file or a frame of draws, as for `score`; or an array
            [rows, parameters].
        horizon: The number of times after the data, at the spacing of the last two of `task.times`, or in calendar
            months if all are whole months apart.
        sample_count: The number of trajectories.
        particles: The size of each trajectory's own filter. By default it is measured for each draw.

    Raises:
        UnsupportedError: If the task has no filter.
        InputError: If the covariates end before the horizon does.
    """
    trajectories = TrajectoryRequest(get_task(task), horizon, sample_count, particles).sample(posterior, seed)
    for message in trajectories.warnings:
        warnings.warn(message, InferenceWarning, stacklevel=2)
    return trajectories
