"""The protocols of methods. A class follows one by having its functions: there is nothing to inherit.

Each function runs inside a seeded scope, so it draws from the global generators. `ess` is the number of effective
draws that the caller asks for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn

from sbicompare.core.errors import InferenceError
from sbicompare.core.layout import Layout
from sbicompare.core.model import Likelihood
from sbicompare.core.posterior import Posterior
from sbicompare.core.priors.prior import Prior
from sbicompare.core.simulator import MeteredSimulator, Simulations

Summary = Callable[[Tensor], Any]
Distance = Callable[[Tensor, Tensor], Any]
PosteriorOrError = Posterior | InferenceError

DRAWS_PER_ESS = 5
"""Independent draws are cheap, so methods that make them return this many times `ess`."""


@dataclass(frozen=True)
class Problem:
    """All that a simulation-based method knows of a task: not its name, likelihood or reference.

    Attributes:
        distance: The user's distance from datasets [n, ...] and the observation to [n].
        embedding: Makes a new copy of the user's network from datasets [n, ...] to vectors.
        summarised: Whether datasets have been replaced by the summaries that the user chose.
        has_higher_moments: Whether a set's features include them. Those of a format-1 fit do not.
    """

    prior: Prior
    layout: Layout
    distance: Distance | None = None
    embedding: Callable[[], nn.Module] | None = None
    summarised: bool = False
    has_higher_moments: bool = True


def unwrap_posterior(answer: PosteriorOrError) -> Posterior:
    """The posterior. A failure is raised."""
    if isinstance(answer, InferenceError):
        raise answer
    return answer


class Estimator(Protocol):
    """What an amortised method has learned."""

    def posteriors(self, observations: Tensor, ess: int) -> Sequence[PosteriorOrError]:
        """For each of observations [n, ...], a posterior or the reason that there is none."""


@runtime_checkable
class Amortised(Protocol):
    """Trains once on prior simulations, and then serves any observation."""

    def fit(self, problem: Problem, simulations: Simulations) -> Estimator:
        """Learn from prior simulations, of which some may have failed."""


@runtime_checkable
class Sequential(Protocol):
    """Chooses its simulations for one observation."""

    def run(self, problem: Problem, simulator: MeteredSimulator, observation: Tensor, ess: int) -> Posterior:
        """The posterior of one observation, from at most `simulator.budget` simulations."""


@runtime_checkable
class Exact(Protocol):
    """Uses the likelihood, and has no budget."""

    def sample(self, prior: Prior, likelihood: Likelihood, ess: int) -> Posterior:
        """The posterior, from a likelihood or an unbiased estimate of it."""


Method = Amortised | Sequential | Exact

# The protocols below are optional.


@runtime_checkable
class BudgetCheckingMethod(Protocol):
    """A method with a minimum budget."""

    def check_budget(self, budget: int) -> None:
        """Raise InputError if the budget is too small. It is called before anything is simulated."""


@runtime_checkable
class EmbeddingAwareMethod(Protocol):
    """A method that may ignore a task's embedding."""

    def uses_embedding(self, problem: Problem) -> bool:
        """Whether it would read the data through the problem's embedding. Without this, reports say that it does."""


@runtime_checkable
class StorableEstimator(Estimator, Protocol):
    """An estimator that is a `torch.nn.Module`, whose `config` of JSON values suffices to build it again."""

    config: dict[str, Any]

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> Any: ...

    def eval(self) -> Any: ...


@runtime_checkable
class StorableMethod(Protocol):
    """An amortised method whose fits can be saved, if it is built in."""

    def build(self, problem: Problem, config: dict[str, Any]) -> StorableEstimator:
        """An untrained estimator, into which a saved state can be loaded."""


@runtime_checkable
class PriorAdaptableEstimator(Protocol):
    """An estimator that serves other priors with no new simulations."""

    def check_prior(self, prior: Prior) -> None:
        """Raise InputError if `prior` leaves the region of the training simulations."""

    def posteriors(self, observations: Tensor, ess: int, prior: Prior | None = None) -> Sequence[PosteriorOrError]:
        """Under `prior`, if one is given."""


@runtime_checkable
class DensityEstimator(Protocol):
    """An estimator that evaluates its posterior's density. Unless `is_normalised`, that is up to a constant."""

    is_normalised: bool

    def log_prob(self, theta: Tensor, observation: Tensor) -> Tensor:
        """The log density [n] under the training prior, for theta [n, parameters] where that prior is positive."""
