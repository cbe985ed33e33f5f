"""Whether an observation lies among the simulations at all."""

import torch
from torch import Tensor

from sbicompare.core.layout import Layout
from sbicompare.learning.features import Features

_MAX_EXAMPLES = 2000
_MIN_EXAMPLES = 100
_MAX_VALUES = 10_000_000
"""Large datasets get fewer examples, which bounds the memory."""
_NEIGHBOURS = 3


class KNNOutlierDetector:
    """Compares an observation's distance to its 3 nearest prior simulations with those simulations' own distances.

    Args:
        layout: The structure of a dataset.
        examples: Successful prior simulations, [n, *layout.shape].
    """

    def __init__(self, layout: Layout, examples: Tensor) -> None:
        count = min(_MAX_EXAMPLES, max(_MIN_EXAMPLES, _MAX_VALUES // layout.observed.numel()))
        self.layout, self.examples = layout, examples[:count].clone()
        self.features = Features(layout).calibrate(self.examples)
        self.points = self.features(self.examples)
        self.null_distances = self._compute_distances(self.points, skip=1)

    def _compute_distances(self, points: Tensor, skip: int) -> Tensor:
        nearest = torch.cdist(points, self.points).topk(min(_NEIGHBOURS + skip, len(self.points)), largest=False)
        return nearest.values[:, skip:].mean(1)

    def compute_p_value(self, observation: Tensor) -> float:
        """The fraction of simulations whose nearest neighbours are at least as distant as the observation's."""
        distance = self._compute_distances(self.features(observation[None]), skip=0)
        return float(((self.null_distances >= distance).sum() + 1) / (len(self.null_distances) + 1))

    def make_warning(self, observation: Tensor) -> str | None:
        """A warning if the observation is far outside the simulations' range, or the most distant of over 100."""
        simulated, value = self.layout.entries(self.examples), self.layout.entries(observation[None])[0]
        low, high = simulated.amin(), simulated.amax()
        if self.layout.structure == "vector":
            low, high = simulated.amin(0), simulated.amax(0)
        # Features compress extreme values and drop constant entries, so the range is tested directly.
        extreme = bool(((value - value.clamp(low, high)).abs() > 5 * (high - low)).any())
        # Data from the model are the most distant with probability 1 / (n + 1), so a small n gives false alarms.
        count = len(self.null_distances)
        if not extreme and (count < _MIN_EXAMPLES or self.compute_p_value(observation) > 1.5 / (count + 1)):
            return None
        return (
            f"The observation is unlike any of {count:,} prior simulations. The model or the prior "
            "may not fit these data, and the posterior should not be trusted."
        )
