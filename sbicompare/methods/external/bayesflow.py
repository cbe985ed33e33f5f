"""BayesFlow, in its own environment."""

from dataclasses import dataclass
from typing import Any

from sbicompare.core.errors import validate_integer
from sbicompare.methods.external.adapter import SCRIPT_DIRECTORY
from sbicompare.methods.external.amortised import ExternalNPE


@dataclass(frozen=True)
class BayesFlow(ExternalNPE):
    """BayesFlow's basic workflow with its default coupling flow (Radev et al., 2020, arXiv:2003.06281).

    Args:
        epochs: The number of passes over the simulations.
        python: The interpreter of an environment that has BayesFlow and a Keras backend.
    """

    epochs: int = 30

    package = "bayesflow"
    script = SCRIPT_DIRECTORY / "bayesflow_npe.py"
    requirements = "'bayesflow>=2.1,<2.2' jax"

    def __post_init__(self) -> None:
        object.__setattr__(self, "epochs", validate_integer("epochs", self.epochs, 1, 10**5))
        super().__post_init__()

    def get_training_options(self) -> dict[str, Any]:
        """Return the further arguments of the script's `train_network`."""
        return {"epochs": self.epochs}
