"""Errors in the means and sds, against the reference."""

from typing import Any

from sbicompare.diagnostics.distances import Errors, errors
from sbicompare.results.metrics.protocol import MetricInputs


class ErrorsMetric:
    """Distances in units of the reference's sds."""

    name = "errors"
    title = "errors"
    record_type = Errors
    needs_reference = True
    columns = ("mean_error", "sd_error", "sliced_wasserstein")
    simulation_count = 0

    def compute(self, inputs: MetricInputs) -> Errors:
        assert inputs.reference is not None
        return errors(inputs.reference, inputs.posterior, inputs.seed)

    def get_values(self, score: Errors) -> tuple[Any, ...]:
        return score.mean_error, score.sd_error, score.sliced_wasserstein

    def get_notes(self, score: Errors) -> list[str]:
        return []
