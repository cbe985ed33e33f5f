"""Estimates of the marginal likelihood of the data."""

import math
from dataclasses import dataclass
from typing import Self

from torch import Tensor


@dataclass(frozen=True)
class LogEvidence:
    """An estimate of log p(x), with its standard error."""

    value: float
    standard_error: float

    @classmethod
    def from_importance_weights(cls, log_weights: Tensor) -> Self:
        """Return log mean(w) and its delta-method error, from the log weights [n] of independent proposals."""
        count = len(log_weights)
        relative_error = float(log_weights.softmax(0).std()) * math.sqrt(count)
        return cls(float(log_weights.logsumexp(0)) - math.log(count), relative_error)

    @classmethod
    def from_runs(cls, log_evidences: Tensor) -> Self:
        """Return the logarithm of the mean evidence, from the estimates [runs] of independent runs."""
        count = len(log_evidences)
        return cls(float(log_evidences.logsumexp(0)) - math.log(count), float(log_evidences.std()) / math.sqrt(count))
