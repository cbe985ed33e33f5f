"""Every metric, by name."""

from collections.abc import Collection
from typing import Any

from sbicompare.results.metrics.c2st import C2STMetric
from sbicompare.results.metrics.errors import ErrorsMetric
from sbicompare.results.metrics.lc2st import LC2STMetric
from sbicompare.results.metrics.predictive import PredictiveMetric
from sbicompare.results.metrics.protocol import Metric, PosteriorMetric
from sbicompare.results.metrics.sbc import SBCMetric

_REGISTERED: tuple[Metric[Any], ...] = (
    C2STMetric(),
    ErrorsMetric(),
    SBCMetric(),
    PredictiveMetric(),
    LC2STMetric(),
)
METRICS = {metric.name: metric for metric in _REGISTERED}


def select_posterior_metrics(names: Collection[str]) -> list[PosteriorMetric[Any]]:
    """Those of the named metrics that score a posterior alone. The verdict reads "errors" beside "c2st"."""
    names = {*names, "errors"} if "c2st" in names else names
    return [metric for name, metric in METRICS.items() if name in names and isinstance(metric, PosteriorMetric)]
