"""pyABC, in its own environment."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError, require_budget, validate_integer
from sbicompare.core.method import Problem
from sbicompare.core.posterior import Posterior
from sbicompare.core.simulator import MeteredSimulator
from sbicompare.methods.abc.distance import SummaryDistance
from sbicompare.methods.abc.options import ABCOptions
from sbicompare.methods.external.adapter import SCRIPT_DIRECTORY, ExternalMethod
from sbicompare.methods.external.process import Callbacks
from sbicompare.methods.external.scripts.worker import Arrays

_MIN_SIMULATIONS_PER_PARTICLE = 4
"""One calibrates the distance, and the first generation takes two on average, as it accepts half of its proposals."""


@dataclass(frozen=True)
class PyABC(ExternalMethod):
    """pyABC's ABC-SMC with its adaptive Euclidean distance (Klinger et al., 2018, Bioinformatics 34, 3591).

    It works in the prior's unbounded space. The prior's sampler and density and the simulator stay in this process,
    and the script calls them back. The result is the last generation that the budget let it complete.

    Args:
        particles: The population size of each generation.
        python: The interpreter of an environment that has pyABC.
    """

    particles: int = 200

    package = "pyabc"
    script = SCRIPT_DIRECTORY / "pyabc_smc.py"
    requirements = "'pyabc>=0.13,<0.14'"

    def __post_init__(self) -> None:
        object.__setattr__(self, "particles", validate_integer("particles", self.particles, 10, 10**6))
        super().__post_init__()

    def check_budget(self, budget: int) -> None:
        """Raise InputError if `budget` is too small for one generation, or the package is not installed."""
        require_budget(budget, _MIN_SIMULATIONS_PER_PARTICLE * self.particles, f"pyabc with particles={self.particles}")
        super().check_budget(budget)

    def run(self, problem: Problem, simulator: MeteredSimulator, observation: Tensor, ess: int) -> Posterior:
        """Return `particles` weighted draws for `observation`, whatever `ess` is."""
        self.check_problem(problem)
        prior, callbacks = problem.prior, _ProblemCallbacks(problem, simulator, observation)
        # The shared prior simulations calibrate the distance, and let `infer` check that the data are no outlier.
        prior_simulations = simulator.from_prior(self.particles)
        arguments = {
            "z": prior.to_unbounded(prior_simulations.theta).numpy(),
            "x": callbacks.compute_statistics(prior_simulations.x),
            "observation": np.zeros(1) if problem.distance else callbacks.compute_statistics(observation[None])[0],
            "particles": self.particles,
            "remaining_budget": simulator.remaining,
        }
        functions: Callbacks = {
            "sample_prior": callbacks.sample_prior,
            "evaluate_prior": callbacks.evaluate_prior,
            "simulate": callbacks.simulate_statistics,
        }
        result = self.call_function("run_smc", arguments, functions)
        if not len(result["z"]):
            raise InferenceError(
                f"pyabc completed no generation of particles={self.particles} in {simulator.spent:,} simulations, of "
                f"which {callbacks.failure_count:,} returned NaN or infinity. Raise the budget or lower particles."
            )
        info = self.describe_package() | {
            "tolerances": result["tolerances"].tolist(),
            "package_seconds": result["package_seconds"],
        }
        return Posterior(prior.names, prior.from_unbounded(torch.from_numpy(result["z"])), result["weights"], info=info)


class _ProblemCallbacks:
    """The prior and the simulator, as functions of z [n, dimension]."""

    def __init__(self, problem: Problem, simulator: MeteredSimulator, observation: Tensor) -> None:
        self.problem, self.simulator, self.observation = problem, simulator, observation
        self.summary_distance = SummaryDistance(problem, ABCOptions(textbook=True)) if problem.distance else None
        self.failure_count = 0

    def sample_prior(self, row_count: int) -> Arrays:
        return {"z": self.problem.prior.sample_unbounded(row_count).numpy()}

    def evaluate_prior(self, z: np.ndarray) -> Arrays:
        return {"log_prob": self.problem.prior.log_prob_unbounded(torch.from_numpy(z)).numpy()}

    def simulate_statistics(self, z: np.ndarray) -> Arrays:
        return {"x": self.compute_statistics(self.simulator(self.problem.prior.from_unbounded(torch.from_numpy(z))))}

    def compute_statistics(self, x: Tensor) -> np.ndarray:
        """The observed entries of datasets [n, ...] or, if the task has a distance, that alone: [n, 1]."""
        self.failure_count += int((~self.problem.layout.is_valid(x)).sum())
        if self.summary_distance is None:
            return self.problem.layout.entries(x).double().numpy()
        _, distances = self.summary_distance.compare(x, self.observation)
        return distances[:, None].numpy()
