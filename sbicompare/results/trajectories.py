"""Latent trajectories and forecasts, and the quantiles of them that tables and charts show."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import pandas

from sbicompare.core.errors import make_unknown_name_error
from sbicompare.core.numerics.weights import compute_quantiles
from sbicompare.core.smoother import QuantityKind

TABLE_LEVELS = (0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975)
BAND_LEVELS = (0.025, 0.25, 0.5, 0.75, 0.975)
TABLE_COLUMNS = ("quantity", "kind", "time", "date", "horizon", "quantile", "value")
_SHOWN_NAMES = 12


@dataclass(frozen=True)
class TrajectoryBands:
    """What a fan chart shows. A run directory stores these fields.

    Attributes:
        names, kinds: Those of each quantity. The series come first.
        quantiles: [BAND_LEVELS, times, quantities].
        dates: In ISO format, or empty.
        observation: [data times, series], with NaN for missing values.
    """

    names: tuple[str, ...]
    kinds: tuple[QuantityKind, ...]
    quantiles: np.ndarray
    times: np.ndarray
    dates: tuple[str, ...]
    time_description: str | None
    observation: np.ndarray
    warnings: tuple[str, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Trajectories:
    """Joint draws of a model's quantities over time. `trajectories[name]` is a Tensor [samples, times].

    A name without its indices, such as "I" for "I[child]" and "I[adult]", gives [samples, times, components].
    A series holds new observations of the latent path, and a transition its count since the previous time.

    Attributes:
        kinds: The kind of each quantity, by name. A series with a latent quantity's name is "observed NAME".
        samples: [samples, times, quantities].
        parameters: The posterior draw of each trajectory, [samples, free parameters].
        times: The data's times, then the forecast's.
        dates: The date of each time, or None if the task has no dates.
        time_description: As `Task.time_description`.
        observation: [data times, series].
        particle_counts: The size of each filter that was used, [filters]; None for an ODE.
        warnings: Reasons why the result may be unreliable.
    """

    kinds: Mapping[str, QuantityKind]
    samples: Tensor
    parameters: Tensor
    times: Tensor
    dates: tuple[date, ...] | None
    time_description: str | None
    observation: Tensor
    particle_counts: Tensor | None
    warnings: list[str]

    @property
    def names(self) -> tuple[str, ...]:
        """The quantities, in the order of the last axis of `samples`."""
        return tuple(self.kinds)

    @property
    def horizon(self) -> int:
        """The number of times after the data."""
        return len(self.times) - len(self.observation)

    def __iter__(self) -> Iterator[str]:
        return iter(self.kinds)

    def __getitem__(self, name: str) -> Tensor:
        if name in self.kinds:
            return self.samples[:, :, self.names.index(name)]
        if indices := [index for index, each in enumerate(self.kinds) if each.startswith(f"{name}[")]:
            return self.samples[:, :, indices]
        raise make_unknown_name_error("quantity", name, self.kinds)

    def quantile(self, name: str, levels: Any) -> Tensor:
        """One quantity's quantiles at each time, [*levels.shape, times], for `levels` from 0 to 1."""
        return compute_quantiles(self[name], levels)

    def _compute_all_quantiles(self, levels: Sequence[float]) -> np.ndarray:
        """[levels, times, quantities]. Quantities are sorted one at a time, to bound the memory."""
        return torch.stack([compute_quantiles(each, levels) for each in self.samples.unbind(2)], 2).numpy()

    def get_bands(self) -> TrajectoryBands:
        """The median and the central 50% and 95% intervals of every quantity, for `plots.plot_trajectory`."""
        return TrajectoryBands(
            names=self.names,
            kinds=tuple(self.kinds.values()),
            quantiles=self._compute_all_quantiles(BAND_LEVELS),
            times=self.times.numpy(),
            dates=tuple(map(date.isoformat, self.dates or ())),
            time_description=self.time_description,
            observation=self.observation.numpy(),
            warnings=tuple(self.warnings),
        )

    def get_summary(self, levels: Sequence[float] | float = TABLE_LEVELS) -> Any:
        """A DataFrame with `TABLE_COLUMNS`, and a row for each quantity, time and level.

        `horizon` counts rows from the last of the data, which is 0. Without dates, there is no `date` column.
        """
        levels = np.ravel(levels).tolist()
        quantiles = self._compute_all_quantiles(levels).T
        quantity_indices, time_indices, level_indices = np.indices(quantiles.shape).reshape(3, -1)
        columns = (
            np.array(self.names, object)[quantity_indices],
            np.array(list(self.kinds.values()), object)[quantity_indices],
            self.times.numpy()[time_indices],
            np.array(self.dates, object)[time_indices] if self.dates else None,
            time_indices + 1 - len(self.observation),
            np.array(levels)[level_indices],
            quantiles.ravel(),
        )
        return pandas.DataFrame({name: column for name, column in zip(TABLE_COLUMNS, columns) if column is not None})

    def __repr__(self) -> str:
        unit = f" ({self.time_description})" if self.time_description else ""
        lines = [
            f"{len(self.samples):,} trajectories at times {self.times[0]:.10g} to {self.times[-1]:.10g}{unit}, "
            f"of which {self.horizon:,} follow the data"
        ]
        for kind in dict.fromkeys(self.kinds.values()):
            names = [name for name in self.kinds if self.kinds[name] == kind]
            others = f" and {len(names) - _SHOWN_NAMES:,} more" if len(names) > _SHOWN_NAMES else ""
            lines.append(f"{kind:13}{', '.join(names[:_SHOWN_NAMES])}{others}")
        if (counts := self.particle_counts) is not None:
            lines.append(f"{'filters':13}{len(counts):,}, of {counts.min():,} to {counts.max():,} particles")
        return "\n".join(lines + [f"Warning: {warning}" for warning in self.warnings])
