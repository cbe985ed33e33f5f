"""Latent paths for posterior draws, from filters whose size is measured.

The ancestral path of a filter with N particles has the density p(path | data, theta) E[Z / Z_N | path], where Z_N
estimates the likelihood Z (Andrieu, Doucet and Holenstein, JRSS B 72(3), 2010). To first order, the bias of a mean
is -Cov(Z_N / Z, that mean's estimate), so it scales with the variance that Z_N gains near that time, and not over
the whole series. `Paths.coalescence` estimates that variance.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from sbicompare.core.errors import InferenceError
from sbicompare.core.posterior import Posterior
from sbicompare.core.smoother import MAX_HISTORY_BYTES, Paths, Smoother, Windows
from sbicompare.tasks.task import Task

LONG_WINDOW, _SHORT_WINDOW = 32, 4
"""Numbers of observation times."""
TARGET_COALESCENCE = frozendict({LONG_WINDOW: 0.2, _SHORT_WINDOW: 0.06})
"""By the window's length. The biases from many times partly cancel, so a long window tolerates more than one outlier.
`benchmarks/trajectories.py` measures the bias that these leave."""
_MAX_PILOT_COALESCENCE = 0.75  # nearer to 1, it no longer measures the variance
_MIN_PARTICLES = 128
_CALIBRATION_DRAWS = 8
_CALIBRATION_TOLERANCE = 1.25
"""A window gets more particles only if it needs over this factor."""
_MAX_MEDIAN_RATIO = 3
_MAX_EXTRAPOLATION = 2.0
"""The calibration is repeated if it raises any count by this factor."""
_GROWTH_FACTOR = 3
_MAX_PILOT_SCALE = 32.0
"""It limits the cost of the outlying draws of an approximate posterior."""
_SECONDS_PER_PATH = 0.02
"""A filter that is estimated to cost more supplies several paths."""
_MAX_PATHS_PER_FILTER = 10
_MAX_FILTER_SECONDS = 1.0
_MAX_BATCH_VALUES = 2**22
_BATCH_PARTICLES = 2**17
_MIN_BATCH_FILTERS = 16


class SmoothedPaths(NamedTuple):
    """Paths in random order, and the filters that they came from."""

    theta: Tensor
    """[paths, free parameters]"""
    values: Tensor
    """[paths, times, quantities]"""
    particle_counts: Tensor
    """[filters]: the most at any time."""
    coalescence: Tensor
    """[filters, windows]"""
    failure_count: int
    """The draws that gave no path, and were replaced."""


def _list_windows(time_count: int, length: int) -> Windows:
    """Windows that overlap by half, and cover `time_count` times."""
    last_start = max(time_count - length, 0)
    return [(start, min(start + length, time_count) - 1) for start in (*range(0, last_start, length // 2), last_start)]


def _compute_growth(coalescence: Tensor, length: int) -> Tensor:
    """The factor on the particle count N that would give the target, if coalescence = 1 - exp(-constant / N)."""
    return (-coalescence.clamp(max=0.99)).log1p() / math.log1p(-TARGET_COALESCENCE[length])


class PathSampler:
    """Sizes and runs the filters of one smoother.

    A calibration on a few draws sets the particle count at each time. A pilot filter for each draw then sets a scale on
    those counts. Neither supplies paths, as keeping only the filters with low coalescence would be a bias.

    Arguments:
        task: The task whose model made `smoother`.
        posterior: The source of the parameters.
        particle_count: If given, that of every filter at every time.
    """

    def __init__(self, task: Task, smoother: Smoother, posterior: Posterior, particle_count: int | None) -> None:
        self.task, self.smoother, self.posterior = task, smoother, posterior
        self.base_counts = torch.full((len(task.observation),), particle_count or _MIN_PARTICLES, dtype=torch.float64)
        self.windows = _list_windows(len(self.base_counts), LONG_WINDOW)
        self.max_scale, self.paths_per_filter = 1.0, 1
        if particle_count is None and not smoother.is_deterministic:
            self._calibrate_counts()

    def _run_filters(self, theta: Tensor, scale: float, windows: Windows, path_count: int = 0) -> Paths:
        counts = (scale * self.base_counts).ceil().long().tolist()
        return self.smoother.sample_paths(theta, counts, windows, path_count)

    def _measure_growth(self, theta: Tensor) -> Tensor:
        """[times]: the factor by which to raise `base_counts`, from a filter for each row of theta."""
        lengths = {
            window: length
            for length in (LONG_WINDOW, _SHORT_WINDOW)
            for window in _list_windows(len(self.base_counts), length)
        }
        windows = sorted(lengths, key=lambda window: window[1])
        coalescence = self._run_filters(theta, 1.0, windows).coalescence
        # A minority of draws that fail, or need far more than the rest, are left to their own pilots.
        coalescence = coalescence.minimum(_MAX_MEDIAN_RATIO * coalescence.nanquantile(0.5, 0))
        means = coalescence.nanmean(0).where(coalescence.isnan().sum(0) <= len(theta) / 2, 1.0)
        factors = {length: torch.ones_like(self.base_counts) for length in TARGET_COALESCENCE}
        for (start, end), mean in sorted(zip(windows, means), key=lambda pair: lengths[pair[0]]):
            length, times = lengths[start, end], slice(start, end + 1)
            growth = float(_compute_growth(mean, length))
            # A long window is deferred while one of its times needs many more particles, which may suffice.
            is_deferred = length == LONG_WINDOW and factors[_SHORT_WINDOW][times].max() >= _MAX_EXTRAPOLATION
            if growth > _CALIBRATION_TOLERANCE and not is_deferred:
                factors[length][times].clamp_(min=min(growth, _GROWTH_FACTOR))
        return factors[LONG_WINDOW].maximum(factors[_SHORT_WINDOW])

    def _calibrate_counts(self) -> None:
        """Raise `base_counts` until each window meets its target, or a filter reaches its limit of time or memory."""
        theta = self.task.insert_fixed(self.posterior.sample(_CALIBRATION_DRAWS))
        particle_seconds = float(self.smoother.estimate_particle_cost(theta))
        storable_count = MAX_HISTORY_BYTES / self.smoother.particle_bytes / len(self.base_counts)
        max_mean_count = min(max(_MAX_FILTER_SECONDS / particle_seconds, _MIN_PARTICLES), storable_count)
        self.base_counts.clamp_(max=max_mean_count)
        while (available_count := max_mean_count - self.base_counts.mean()) >= 1:
            factors = self._measure_growth(theta)
            increments = (factors - 1) * self.base_counts
            self.base_counts += increments * (available_count / increments.mean()).clamp(max=1)
            if factors.max() < _MAX_EXTRAPOLATION:
                break
        self.max_scale = max(max_mean_count / float(self.base_counts.mean()), 1.0)
        filter_seconds = particle_seconds * float(self.base_counts.mean())
        self.paths_per_filter = min(math.ceil(filter_seconds / _SECONDS_PER_PATH), _MAX_PATHS_PER_FILTER)

    def _choose_scales(self, theta: Tensor) -> Tensor:
        """The scale [n] of each draw's filter. It is rounded to a power of 2, so that draws can run in batches."""
        max_scale = min(self.max_scale, _MAX_PILOT_SCALE)
        scales, pending = torch.full((len(theta),), max_scale, dtype=torch.float64), torch.arange(len(theta))
        pilot_scale = 1 / _GROWTH_FACTOR
        while len(pending) and _GROWTH_FACTOR * pilot_scale < max_scale:
            coalescence = self._run_filters(theta[pending], pilot_scale, self.windows).coalescence
            coalescence = coalescence.square().mean(1).sqrt()  # the maximum over many windows would be mostly noise
            is_measured = coalescence <= _MAX_PILOT_COALESCENCE
            scales[pending[is_measured]] = pilot_scale * _compute_growth(coalescence[is_measured], LONG_WINDOW)
            pending, pilot_scale = pending[~is_measured], _GROWTH_FACTOR * pilot_scale
        return scales.log2().round().exp2().clamp(1, max_scale)

    def _iterate_filters(self, theta: Tensor, path_size: int) -> Iterator[tuple[Tensor, int, Paths]]:
        """The rows, largest particle count and paths of each batch. A failed filter is repeated at a larger scale."""
        scales, is_pending = self._choose_scales(theta), torch.ones(len(theta), dtype=torch.bool)
        max_batch_size = max(1, _MAX_BATCH_VALUES // (path_size * self.paths_per_filter))
        while is_pending.any():
            scale = float(scales[is_pending].min())
            batch_size = max(_MIN_BATCH_FILTERS, int(_BATCH_PARTICLES / scale / self.base_counts.mean()))
            rows = (is_pending & (scales == scale)).nonzero()[: min(batch_size, max_batch_size), 0]
            paths = self._run_filters(theta[rows], scale, self.windows, self.paths_per_filter)
            is_final = paths.succeeded | (scale >= self.max_scale)
            is_pending[rows], scales[rows] = ~is_final, min(4 * scale, self.max_scale)
            final_paths = Paths(paths.values[is_final], paths.coalescence[is_final])
            yield rows[is_final], math.ceil(scale * self.base_counts.max()), final_paths

    def sample(self, sample_count: int, time_count: int) -> SmoothedPaths:
        """`sample_count` paths of `time_count` times. A draw that gives no path is replaced by another."""
        values = torch.empty(sample_count, time_count, len(self.smoother.quantities), dtype=torch.float64)
        path_theta = torch.empty(sample_count, len(self.posterior.names), dtype=torch.float64)
        free_rows, counts, coalescence, failure_count = torch.randperm(sample_count), [], [], 0
        with tqdm(total=sample_count, unit=" trajectories", delay=5, leave=False, disable=None) as bar:
            while len(free_rows):
                theta = self.posterior.sample(math.ceil(len(free_rows) / self.paths_per_filter))
                for rows, count, paths in self._iterate_filters(self.task.insert_fixed(theta), values[0].numel()):
                    succeeded = paths.succeeded
                    sources = rows[succeeded].repeat_interleave(self.paths_per_filter)[: len(free_rows)]
                    destinations, free_rows = free_rows[: len(sources)], free_rows[len(sources) :]
                    values[destinations] = paths.values[succeeded].flatten(0, 1)[: len(sources)]
                    path_theta[destinations] = theta[sources]
                    counts += [count] * int(succeeded.sum())
                    coalescence.append(paths.coalescence[succeeded])
                    failure_count += int((~succeeded).sum())
                    if failure_count >= max(len(counts), _MIN_BATCH_FILTERS):
                        raise InferenceError(
                            f"{self.describe_failures(failure_count, len(counts))} Check that the posterior belongs "
                            "to this model and these data."
                        )
                    bar.update(len(sources))
        return SmoothedPaths(path_theta, values, torch.tensor(counts), torch.cat(coalescence), failure_count)

    def describe_failures(self, failure_count: int, success_count: int) -> str:
        """A sentence on why some draws gave no path."""
        cause = f"none of {math.ceil(self.max_scale * self.base_counts.max()):,} particles could produce the data"
        cause = "the ODE solver failed" if self.smoother.is_deterministic else cause
        return f"At {failure_count:,} of {failure_count + success_count:,} posterior draws, {cause}."
