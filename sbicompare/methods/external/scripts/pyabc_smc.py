"""pyABC's ABC-SMC, with its adaptive distance. `PyABC` describes the callbacks."""

import contextlib
import random
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import pyabc
from scipy import stats

Callback = Callable[..., dict[str, np.ndarray]]


class BudgetExhaustedError(Exception):
    """The next simulation would exceed the budget."""


class SimulationFailedError(Exception):
    """The simulator returned NaN or infinity."""


def compute_scales(*, samples: np.ndarray, **options: Any) -> np.ndarray:
    """Return pyABC's default scale of each column, the MAD, or the sd where that is 0.

    pyABC ignores a statistic whose scale is 0, and the MAD is 0 for any that mostly takes one value.
    """
    scales = stats.median_abs_deviation(samples)
    return np.where(scales > 0, scales, (samples - samples[0]).std(0))


class RejectingSampler(pyabc.SingleCoreSampler):
    """Rejects a proposal whose simulation fails, before it can reach the distance's scale estimates."""

    def sample_until_n_accepted(self, n: int, simulate_one: Callable[[], Any], t: int, **options: Any) -> Any:
        def simulate_until_success() -> Any:
            while True:
                with contextlib.suppress(SimulationFailedError):
                    return simulate_one()

        return super().sample_until_n_accepted(n, simulate_until_success, t, **options)


class RemoteProblem(pyabc.DistributionBase):
    """The parent's prior, as a pyABC distribution, and its simulator."""

    def __init__(self, callback: Callback, z: np.ndarray, x: np.ndarray, remaining_budget: int) -> None:
        self.callback, self.remaining_budget = callback, remaining_budget
        self.names = [f"z{index}" for index in range(z.shape[1])]
        self.prior_simulations = deque(zip(z, x))
        # pyABC also ignores a statistic whose scale is below 1e-8, so it gets them in units of their prior scale.
        successes = x[np.isfinite(x).all(1)]
        scales = compute_scales(samples=successes) if len(successes) else np.zeros(1)
        self.units = np.where(scales > 0, scales, 1.0)
        self.pending_x: np.ndarray | None = None
        self.callback_seconds = 0.0

    def _call_parent(self, name: str, **arrays: Any) -> dict[str, np.ndarray]:
        start_time = time.perf_counter()
        reply = self.callback(name, **arrays)
        self.callback_seconds += time.perf_counter() - start_time
        return reply

    def _to_row(self, parameter: Any) -> np.ndarray:
        return np.array([[parameter[name] for name in self.names]])

    def rvs(self) -> Any:
        """Return a prior draw. pyABC simulates it next, so the draws that already have a simulation come first."""
        if self.prior_simulations:
            z, self.pending_x = self.prior_simulations.popleft()
        else:
            (z,) = self._call_parent("sample_prior", row_count=1)["z"]
        return pyabc.Parameter(dict(zip(self.names, z)))

    def pdf(self, parameter: Any) -> float:
        """Return the prior density."""
        return float(np.exp(self._call_parent("evaluate_prior", z=self._to_row(parameter))["log_prob"][0]))

    def simulate_statistics(self, parameter: Any) -> dict[str, np.ndarray]:
        """Return one simulation, as pyABC's summary statistics."""
        x, self.pending_x = self.pending_x, None
        if x is None:
            if not self.remaining_budget:
                raise BudgetExhaustedError
            self.remaining_budget -= 1
            (x,) = self._call_parent("simulate", z=self._to_row(parameter))["x"]
        if not np.isfinite(x).all():
            raise SimulationFailedError
        return {"x": x / self.units}


def run_smc(
    callback: Callback,
    z: np.ndarray,
    x: np.ndarray,
    observation: np.ndarray,
    particles: int,
    remaining_budget: int,
    seed: int,
) -> dict[str, Any]:
    """Return the last complete generation, and the tolerance of each one. With none, the arrays are empty."""
    np.random.seed(seed)
    random.seed(seed)
    # pyABC records the working directory's commit, which starts git processes and fails with git before 2.42.
    pyabc.storage.history.git_hash = lambda: ""
    start_time = time.perf_counter()
    problem = RemoteProblem(callback, z, x, remaining_budget)
    smc = pyabc.ABCSMC(
        problem.simulate_statistics,
        problem,
        pyabc.AdaptivePNormDistance(p=2, scale_function=compute_scales),
        population_size=particles,
        sampler=RejectingSampler(),
    )
    history = smc.new("sqlite://", {"x": observation / problem.units})  # an in-memory database
    with contextlib.suppress(BudgetExhaustedError):
        smc.run()
    if history.max_t < 0:
        return {"z": [], "weights": [], "tolerances": []}
    frame, weights = history.get_distribution()
    return {
        "z": frame[problem.names].to_numpy(),
        "weights": weights,
        "tolerances": history.get_all_populations().query("t >= 0")["epsilon"].to_numpy(float),
        "package_seconds": time.perf_counter() - start_time - problem.callback_seconds,
    }
