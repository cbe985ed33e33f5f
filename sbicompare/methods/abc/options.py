"""The options that every ABC method has."""

import math
import numbers
from dataclasses import dataclass

from sbicompare.core.errors import InputError, make_unknown_name_error
from sbicompare.core.method import Distance, Problem

DISTANCES = ("l1", "l2", "mahalanobis")


@dataclass(frozen=True, kw_only=True)
class ABCOptions:
    """The base class of the ABC methods.

    Attributes:
        epsilon: The tolerance on the scaled distance. By default it is chosen from the simulations.
        distance: One of `DISTANCES`, or a function from datasets [n, ...] and the observation to [n].
        learn: Whether to learn summaries by regression. The user's summaries or distance disable it by default.
        adjust: Whether to apply regression adjustment to the accepted draws.
        smooth: Whether to return draws from a normal mixture fitted to the accepted draws.
        textbook: Like `epsilon`, it makes `learn`, `adjust` and `smooth` False by default.
        device: Where the regression is trained.
    """

    epsilon: float | None = None
    distance: str | Distance | None = None
    learn: bool | None = None
    adjust: bool | None = None
    smooth: bool | None = None
    textbook: bool = False
    device: str = "cpu"

    def __post_init__(self) -> None:
        if self.epsilon is not None and not (isinstance(self.epsilon, numbers.Real) and 0 <= self.epsilon <= math.inf):
            raise InputError(f"epsilon must be a number, 0 or more, not {self.epsilon!r}.")
        if not (self.distance is None or callable(self.distance) or self.distance in DISTANCES):
            raise make_unknown_name_error("distance", self.distance, DISTANCES)
        if self.learn and callable(self.distance):
            raise InputError("A distance function takes datasets, not summaries, so it cannot be used with learn=True.")

    def _resolve_flag(self, value: bool | None) -> bool:
        return (not self.textbook and self.epsilon is None) if value is None else value

    @property
    def should_adjust(self) -> bool:
        """`adjust`, with its default resolved."""
        return self._resolve_flag(self.adjust)

    @property
    def should_smooth(self) -> bool:
        """`smooth`, with its default resolved."""
        return self._resolve_flag(self.smooth)

    def should_learn(self, problem: Problem) -> bool:
        """Return `learn`, with its default resolved for `problem`."""
        if self.learn is not None:
            return self.learn
        return self._resolve_flag(None) and not problem.summarised and not callable(self.resolve_distance(problem))

    def resolve_distance(self, problem: Problem) -> str | Distance:
        """Return the option `distance`, or else the problem's unless learn=True, or else "l2"."""
        return self.distance or (None if self.learn else problem.distance) or "l2"

    def uses_embedding(self, problem: Problem) -> bool:
        """Return whether summaries are learned, since only the regression applies the embedding."""
        return self.should_learn(problem)
