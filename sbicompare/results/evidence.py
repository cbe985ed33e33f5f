"""The measurements of one method at one budget, pooled over observations and seeds."""

import functools
import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sbicompare.diagnostics.sbc import SBC
from sbicompare.results.entry import UNFINISHED, Entry

_NORMAL = statistics.NormalDist()


@dataclass(frozen=True)
class Run:
    """An entry, with the problem that it answers."""

    task: str
    observation_name: str
    seed: int
    entry: Entry
    reference: Entry


def compute_mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are neither None nor NaN, or None if there are none."""
    measured = [value for value in values if value is not None and not math.isnan(value)]
    return statistics.fmean(measured) if measured else None


def compute_discrepancy(entry: Entry) -> float | None:
    """The highest accuracy against the reference that C2ST or the errors in mean and sd imply; None without C2ST.

    An error counts as the accuracy of the best classifier between two normal distributions that differ by it,
    1 - overlap / 2. This exposes errors in the tails, to which a trained classifier is insensitive.
    """
    if entry.c2st is None:
        return None
    accuracies = [entry.c2st.accuracy]
    if entry.errors and math.isfinite(entry.errors.mean_error):
        accuracies.append(_NORMAL.cdf(entry.errors.mean_error / 2))
        accuracies.append(1 - _NORMAL.overlap(statistics.NormalDist(0, min(entry.errors.width_factor, 1e6))) / 2)
    return max(accuracies)


@dataclass(frozen=True)
class Evidence:
    """The runs of one method at one budget on one task. Each number is a mean over runs, or None if unmeasured."""

    method: str
    budget: int | None
    runs: tuple[Run, ...]

    @functools.cached_property
    def entries(self) -> list[Entry]:
        """The entries of the runs that have finished, successfully or not."""
        return [run.entry for run in self.runs if run.entry.reason != UNFINISHED]

    @functools.cached_property
    def calibrations(self) -> list[SBC]:
        """One SBC result for each seed, as observations share theirs."""
        return list({run.seed: run.entry.sbc for run in self.runs if run.entry.sbc}.values())

    def _compute_mean(self, measure: Callable[[Entry], float | None]) -> float | None:
        return compute_mean(map(measure, self.entries))

    @property
    def c2st(self) -> float | None:
        return self._compute_mean(lambda entry: entry.c2st.accuracy if entry.c2st else None)

    @property
    def c2st_sd(self) -> float | None:
        """The sd between runs."""
        accuracies = [entry.c2st.accuracy for entry in self.entries if entry.c2st]
        return statistics.stdev(accuracies) if len(accuracies) > 1 else None

    @property
    def discrepancy(self) -> float | None:
        return self._compute_mean(compute_discrepancy)

    @property
    def mean_error(self) -> float | None:
        return self._compute_mean(lambda entry: entry.errors.mean_error if entry.errors else None)

    @property
    def sd_error(self) -> float | None:
        return self._compute_mean(lambda entry: entry.errors.sd_error if entry.errors else None)

    @property
    def width_factor(self) -> float | None:
        return self._compute_mean(lambda entry: entry.errors.width_factor if entry.errors else None)

    @property
    def sliced_wasserstein(self) -> float | None:
        return self._compute_mean(lambda entry: entry.errors.sliced_wasserstein if entry.errors else None)

    @property
    def contraction(self) -> float | None:
        return compute_mean(sbc.mean_contraction for sbc in self.calibrations)

    @property
    def seconds(self) -> float | None:
        return self._compute_mean(lambda entry: entry.posterior.seconds if entry.posterior else None)

    @property
    def few_draws(self) -> bool:
        """Whether any run has few effective draws."""
        return any(entry.few_draws for entry in self.entries)
