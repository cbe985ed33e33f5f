"""A test that ranks are uniform, with simultaneous ECDF bands.

Sailynoja, Burkner and Vehtari, Statistics and Computing 32, 2022.
"""

import functools

import numpy as np
from scipy import stats

_REPLICATES = 20_000
_POINTS = 19


class UniformityTest:
    """For `count` values in [0, 1]. Its statistic is the smallest pointwise tail probability of their ECDF."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.grid = np.linspace(0, 1, _POINTS + 2)[1:-1]
        below = np.arange(count + 1)[:, None]
        self._tails = np.minimum(stats.binom.cdf(below, count, self.grid), stats.binom.sf(below - 1, count, self.grid))
        bins = np.random.default_rng(0).multinomial(count, np.full(_POINTS + 1, 1 / (_POINTS + 1)), _REPLICATES)
        self._null = np.sort(self._compute_statistic(bins.cumsum(1)[:, :-1]))

    def _compute_statistic(self, below: np.ndarray) -> np.ndarray:
        return self._tails[below, np.arange(_POINTS)].min(-1)

    def ecdf(self, values: np.ndarray) -> np.ndarray:
        """[quantities, grid] for values [count, quantities]."""
        return (values[:, :, None] <= self.grid).mean(0)

    def p_values(self, values: np.ndarray) -> np.ndarray:
        """[quantities] for values [count, quantities], from the simulated null distribution."""
        statistic = self._compute_statistic(np.rint(self.ecdf(values) * self.count).astype(int))
        simulated = (np.searchsorted(self._null, statistic, side="right") + 1) / (_REPLICATES + 1)
        # Beyond the simulations' resolution, Bonferroni's bound over the grid takes over.
        return np.minimum(simulated, 2 * _POINTS * statistic)

    def band(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Limits that a uniform ECDF leaves, anywhere, with probability `level`."""
        inside = self._tails >= self._null[int(level * _REPLICATES)]
        return inside.argmax(0) / self.count, 1 - inside[::-1].argmax(0) / self.count


get_uniformity_test = functools.lru_cache(maxsize=8)(UniformityTest)
