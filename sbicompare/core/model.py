"""What a task needs from a model: a simulator and, perhaps, a likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

from torch import Tensor

from sbicompare.core.layout import Layout, Values
from sbicompare.core.smoother import Smoother


@dataclass(frozen=True)
class Likelihood:
    """The log-likelihood of one observation: (theta [n, parameters], particles) -> float64 [n].

    If it is `estimated`, its exponential is an unbiased estimate from that many particles.
    """

    evaluate: Callable[[Tensor, int], Tensor]
    estimated: bool


class Model(ABC):
    """The base of every kind of model. Its theta has all parameters, the fixed ones included."""

    columns: tuple[str, ...] = ()
    values: tuple[Values, ...] = ()
    start_date: date | None = None
    time_unit: str | None = None
    """The unit of model time, if the model declares one: "day", "week" or "year"."""
    data_options: Mapping[str, Any] = frozendict()
    """Defaults for the keywords of `Task.observe`, from a model file's [data] section."""
    runs_user_code = False
    """Whether it could crash or hang the process, so that a study first tries it in a worker."""
    follows_times = False
    """Whether it simulates a series at whatever times the data have."""
    has_smoother = False
    """Whether it implements `make_smoother`."""
    counts_events = False
    """Whether a value is a total since the time before."""

    def get_definition(self, likelihood: bool = False) -> object:
        """The code and the constants that the simulator, or the likelihood, is made of."""
        return self

    def warm_up(self) -> None:  # noqa: B027
        """Load or compile whatever is needed once, so that no method is charged for it."""

    def with_names(self, names: tuple[str, ...]) -> Model:
        """The model, knowing its parameters' names for its error messages."""
        return self

    def with_columns(self, columns: tuple[str, ...]) -> Model:
        """The model, giving its channels in this order if it names them itself."""
        return self

    def with_start_date(self, day_one: date) -> Model:
        """The model for data whose time 1 is this date."""
        return self

    @abstractmethod
    def simulate(self, theta: Tensor, times: tuple[float, ...] | None, seed: int, first: int) -> Tensor:
        """Datasets [n, ...] for theta [n, parameters], which are the rows from `first` of the seed's stream."""

    def make_likelihood(self, observation: Tensor, times: tuple[float, ...] | None) -> Likelihood | None:
        """The likelihood of a float64 observation, whose gaps are NaN."""
        return None

    def make_smoother(
        self, observation: Tensor, layout: Layout, future_times: tuple[float, ...], example_theta: Tensor
    ) -> Smoother:
        """The sampler of latent paths at `layout.times` and then `future_times`, if it `has_smoother`.

        `example_theta` [1, parameters] lets a model find the shape of its state.
        """
        raise NotImplementedError

    def compute_derived(self, theta: Tensor) -> dict[str, Tensor]:
        """The values [n] of each derived quantity that depends on theta [n, parameters] alone."""
        return {}

    def describe_outputs(self, parameters_only: bool) -> object:
        """What is reported beyond `get_definition`, such as unused derived quantities, as JSON values and arrays.

        With `parameters_only`, only what `compute_derived` depends on.
        """
        return None
