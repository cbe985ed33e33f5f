"""The classifier two-sample test against the reference."""

from typing import Any

from sbicompare.core.posterior import Posterior
from sbicompare.diagnostics.c2st import C2ST, c2st
from sbicompare.results.metrics.protocol import MetricInputs


class C2STMetric:
    """The accuracy of a classifier that tells the posterior from the reference."""

    name = "c2st"
    title = "C2ST"
    record_type = C2ST
    needs_reference = True
    columns = ("c2st", "c2st_low", "c2st_high", "c2st_p")
    simulation_count = 0

    def compute(self, inputs: MetricInputs) -> C2ST:
        """The reference's own score is that of one half of its draws against the other."""
        first, second = inputs.reference, inputs.posterior
        if first is second:
            halves = zip(second.draws.chunk(2), second.weights.chunk(2))
            first, second = (Posterior(inputs.posterior.names, *half) for half in halves)
        return c2st(first, second, inputs.seed, against_itself=False)

    def get_values(self, score: C2ST) -> tuple[Any, ...]:
        return score.accuracy, *score.interval, score.p_value

    def get_notes(self, score: C2ST) -> list[str]:
        return []
