"""What `sample_trajectories` needs from a model: latent paths that are conditioned on the data."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

type QuantityKind = Literal["series", "compartment", "diffusion", "state", "transition", "derived"]
type Windows = Sequence[tuple[int, int]]
"""The first and last index of runs of the data's times, in order of the last. One of them ends with the data."""

MAX_HISTORY_BYTES = 2**29
"""For the particles that one filter stores."""


class Smoother(Protocol):
    """Samples p(latent path | observation, theta), by tracing the ancestors of a bootstrap filter's particle.

    Every theta is [n, parameters], with the fixed parameters included. Random numbers come from `use_seed`'s scope.
    """

    quantities: tuple[tuple[str, QuantityKind], ...]
    """The name and the kind of each value of a path. A series may have the name of a quantity of another kind."""
    is_deterministic: bool
    """Whether theta determines the latent path, so that no filter runs."""
    particle_bytes: int
    """The memory that a filter keeps for one particle at one time."""

    def estimate_particle_cost(self, theta: Tensor) -> float:
        """The approximate CPU seconds for one particle to cross the data. It is not timed, so it is reproducible."""

    def sample_paths(self, theta: Tensor, particle_counts: Sequence[int], windows: Windows, path_count: int) -> Paths:
        """Run a filter for each row, and draw `path_count` paths from it. With 0, only coalescence is measured.

        `particle_counts` has the number of particles at each of the data's times.
        """


class Paths(NamedTuple):
    """The result of `Smoother.sample_paths`.

    Attributes:
        values: float64 [n, path_count, times, quantities], over the data's times and then the future times.
        coalescence: [n, windows]: the probability that two particles at the end of a window have the same ancestor
            at its start. It estimates the relative variance that the window adds to the likelihood estimate (Chan
            and Lai, Annals of Statistics 41(6), 2013). It is NaN once every particle has zero weight.
    """

    values: Tensor
    coalescence: Tensor

    @property
    def succeeded(self) -> Tensor:
        """[n]: False where the filter or the ODE solver failed. Those rows' values are arbitrary."""
        return self.coalescence[:, -1].isfinite()
