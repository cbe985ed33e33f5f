"""The candidate mixture density networks, among which an ensemble selects by validation loss.

The values are empirical defaults, chosen on simulated data. They follow no formula, and are the same for every task.
"""

from dataclasses import dataclass

from sbicompare.learning.training import Schedule


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """A `ResidualMLP` with a mixture head, and its `Schedule` for 10,000 simulations."""

    width: int
    depth: int
    component_count: int
    dropout: float = 0.0
    step_count: int
    batch_size: int
    learning_rate: float
    weight_decay: float

    def make_schedule(self, row_count: int, effort: float) -> Schedule:
        """Return the schedule for `row_count` rows, with the number of steps multiplied by `effort`."""
        return Schedule.scale(
            row_count,
            step_count=self.step_count * effort,
            batch_size=self.batch_size,
            learning_rate=self.learning_rate,
            weight_decay=self.weight_decay,
        )


COMPRESSED = "compressed"
"""The name of the config whose only inputs are the summaries of `ScoreCompression`."""

POSTERIOR_CONFIGS = frozendict(
    {
        "linear": NetworkConfig(
            width=64, depth=0, component_count=1, step_count=500, batch_size=400, learning_rate=5e-3, weight_decay=0.3
        ),
        COMPRESSED: NetworkConfig(
            width=48,
            depth=2,
            component_count=3,
            dropout=0.05,
            step_count=1000,
            batch_size=300,
            learning_rate=5e-3,
            weight_decay=0.3,
        ),
        "small": NetworkConfig(
            width=64,
            depth=2,
            component_count=3,
            dropout=0.1,
            step_count=1000,
            batch_size=300,
            learning_rate=5e-3,
            weight_decay=0.5,
        ),
        "deep": NetworkConfig(
            width=48,
            depth=6,
            component_count=10,
            step_count=3000,
            batch_size=256,
            learning_rate=1e-2,
            weight_decay=0.05,
        ),
        "deep with dropout": NetworkConfig(
            width=48,
            depth=4,
            component_count=10,
            dropout=0.1,
            step_count=3500,
            batch_size=256,
            learning_rate=1e-2,
            weight_decay=0.05,
        ),
    }
)
"""For q(z | x), in npe and nre."""

EXPENSIVE_POSTERIOR_CONFIGS = ("deep", "deep with dropout")

JOINT_LIKELIHOOD_CONFIGS = frozendict(
    {
        "linear": NetworkConfig(
            width=64, depth=0, component_count=1, step_count=2000, batch_size=400, learning_rate=6e-3, weight_decay=0.05
        ),
        "nonlinear": NetworkConfig(
            width=64, depth=2, component_count=1, step_count=1500, batch_size=300, learning_rate=6e-3, weight_decay=0.3
        ),
        "mixture": NetworkConfig(
            width=48, depth=4, component_count=8, step_count=2500, batch_size=256, learning_rate=1e-2, weight_decay=0.05
        ),
    }
)
"""For q(x | z) of a small dataset, in nle."""

SBI = "sbi"
SBI_NETWORK_CONFIG = NetworkConfig(
    width=64,
    depth=2,
    component_count=0,
    dropout=0.05,
    step_count=1200,
    batch_size=256,
    learning_rate=1e-2,
    weight_decay=0.05,
)
"""The encoder and the schedule of an estimator from one of sbi's config classes, which replaces the mixture head."""
