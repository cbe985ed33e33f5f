"""The protocols of metrics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from sbicompare.core.layout import Layout
from sbicompare.core.method import Summary
from sbicompare.core.posterior import Posterior


@dataclass(frozen=True)
class MetricInputs:
    """What a score of one posterior is computed from.

    Attributes:
        reference: The reference posterior, if the metric needs one. It is `posterior` when that is scored itself.
        simulate: From theta [n, parameters] and a seed to datasets [n, ...].
        summaries: The task's named functions of datasets.
    """

    posterior: Posterior
    reference: Posterior | None
    seed: int
    observation: Tensor
    layout: Layout
    simulate: Callable[[Tensor, int], Tensor]
    summaries: Mapping[str, Summary]


class Metric[Score](Protocol):
    """Describes one kind of score of a posterior. `METRICS` in the registry lists every instance."""

    @property
    def name(self) -> str:
        """The key of its job in a run's manifest, and the attribute of `Entry` that holds its record."""

    @property
    def title(self) -> str:
        """Its name in sentences."""

    @property
    def record_type(self) -> type[Score]:
        """A dataclass of JSON values and arrays. A field that is added later needs a default."""

    @property
    def needs_reference(self) -> bool:
        """Whether it compares the posterior with the reference posterior."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of its columns in results.csv."""

    def get_values(self, score: Score) -> tuple[Any, ...]:
        """A value for each of `columns`."""

    def get_notes(self, score: Score) -> list[str]:
        """A sentence for each fault that the score shows."""


@runtime_checkable
class PosteriorMetric[Score](Metric[Score], Protocol):
    """A metric of the posterior alone. Studies and `sc.score` compute any such metric with no further code.

    SBC and L-C2ST are not of this kind, as they run the method again.
    """

    @property
    def simulation_count(self) -> int:
        """How many simulations `compute` makes."""

    def compute(self, inputs: MetricInputs) -> Score: ...
