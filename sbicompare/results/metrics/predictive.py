"""The posterior predictive check."""

from typing import Any

from sbicompare.core.randomness.seeding import derive_seed
from sbicompare.core.simulator import Simulations
from sbicompare.diagnostics.predictive import PREDICTIVE_DRAWS, Predictive, compute_predictive_check
from sbicompare.results.metrics.protocol import MetricInputs


class PredictiveMetric:
    """The statistics of the data that simulations from the posterior do not reproduce."""

    name = "predictive"
    title = "predictive check"
    record_type = Predictive
    needs_reference = False
    columns = ("predictive_misfits",)
    simulation_count = PREDICTIVE_DRAWS

    def compute(self, inputs: MetricInputs) -> Predictive:
        seed = derive_seed(inputs.seed, "predictive")
        theta = inputs.posterior.sample(PREDICTIVE_DRAWS, seed)
        x = Simulations(theta, inputs.simulate(theta, seed)).successes(inputs.layout).x
        return compute_predictive_check(inputs.layout, x, inputs.observation, inputs.summaries)

    def get_values(self, score: Predictive) -> tuple[Any, ...]:
        return (", ".join(score.misfits),)

    def get_notes(self, score: Predictive) -> list[str]:
        return [f"Its predictions miss the data in: {score.describe_misfits()}."] if score.misfits else []
