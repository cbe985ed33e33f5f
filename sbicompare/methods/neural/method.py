"""The options and the base class of the neural methods."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from sbicompare.core.errors import InputError, UnsupportedError, require_budget, validate_integer
from sbicompare.core.method import Problem
from sbicompare.core.simulator import Simulations
from sbicompare.methods.neural.ensemble import Ensemble
from sbicompare.methods.neural.estimators.compression import is_compressible
from sbicompare.methods.neural.estimators.sbi_configs import DENSITY_CONFIGS, make_sbi_config


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The options of every neural method.

    Attributes:
        ensemble: The number of networks of the selected config.
        effort: A multiplier of the number of training steps.
        device: Where the networks are trained and run.
    """

    ensemble: int = 3
    effort: float = 1.0
    device: str = "cpu"

    def __post_init__(self) -> None:
        validate_integer("ensemble", self.ensemble, maximum=100)
        if not (isinstance(self.effort, int | float) and 0 < self.effort <= 1000):
            raise InputError(f"effort must be above 0 and at most 1000, not {self.effort!r}.")

    def get_config_options(self) -> dict[str, Any]:
        """Return the options that determine the networks, which an estimator stores in its `config`."""
        return {}


@dataclass(frozen=True, kw_only=True)
class EstimatorOptions(TrainingOptions):
    """The options of a method that can train any of `sbi_config_classes`.

    Attributes:
        estimator: The name of one of sbi's estimators. By default, the package's own are selected by validation loss.
    """

    estimator: str | None = None
    sbi_config_classes: ClassVar[Mapping[str, Any]] = DENSITY_CONFIGS

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.estimator is not None:
            make_sbi_config(self.sbi_config_classes, self.estimator)

    def get_config_options(self) -> dict[str, Any]:
        return super().get_config_options() | ({"estimator": self.estimator} if self.estimator else {})


@dataclass(frozen=True, kw_only=True)
class HybridOptions(TrainingOptions):
    """The options of a method whose networks read the data.

    Attributes:
        likelihood_summaries: Whether they may read a learned likelihood's summaries. summaries="likelihood" sets it.
    """

    likelihood_summaries: bool = False

    def get_config_options(self) -> dict[str, Any]:
        return super().get_config_options() | ({"likelihood_summaries": True} if self.likelihood_summaries else {})


@dataclass(frozen=True, kw_only=True)
class NeuralMethod(TrainingOptions, ABC):
    """An amortised method whose estimator is an `Ensemble`."""

    def check_budget(self, budget: int) -> None:
        """Raise InputError if `budget` is below 100."""
        require_budget(budget, 100, "a neural method")

    @abstractmethod
    def get_ensemble_class(self, config: dict[str, Any]) -> type[Ensemble[Any]]:
        """Return the class of the estimator that `config` describes."""

    def build(self, problem: Problem, config: dict[str, Any]) -> Ensemble[Any]:
        """Return an untrained estimator, for the `config` of a saved one."""
        estimator = self.get_ensemble_class(config)(problem, config, self.device)
        estimator.networks.extend(estimator.build_network(name).to(self.device) for name in config["network_configs"])
        return estimator.eval()

    def fit(self, problem: Problem, simulations: Simulations) -> Ensemble[Any]:
        """Return an estimator trained on `simulations`, of which some may have failed."""
        if self.get_config_options().get("likelihood_summaries") and not is_compressible(problem):
            raise UnsupportedError('summaries="likelihood" needs a series of 20 to 3,000 values, with no embedding.')
        estimator = self.build(problem, {"network_configs": []} | self.get_config_options())
        estimator.fit(simulations, int(self.ensemble), self.effort)
        return estimator.eval()
