"""One posterior and its scores."""

from dataclasses import dataclass, field
from typing import Any

from sbicompare.core.posterior import Posterior
from sbicompare.diagnostics.c2st import C2ST, MIN_EFFECTIVE_DRAWS
from sbicompare.diagnostics.distances import Errors
from sbicompare.diagnostics.lc2st import LC2ST
from sbicompare.diagnostics.predictive import Predictive
from sbicompare.diagnostics.sbc import SBC
from sbicompare.results.metrics.registry import METRICS
from sbicompare.results.trajectories import TrajectoryBands

UNFINISHED = "The study stopped before it ran. Run it again to finish."
"""The `reason` of an entry whose posterior has not been computed."""
BASELINE = "prior"
"""The method that ignores the data. It is scored, but never ranked or recommended."""
_COLUMN_ORDER = (
    *("status", "reason", *METRICS["c2st"].columns, "few_draws", *METRICS["errors"].columns, *METRICS["sbc"].columns),
    *("lc2st_p", "ess", "simulations", "seconds", "given", "warnings", "predictive_misfits", "notes"),
)
"""The columns of any further metric follow these."""


@dataclass
class Entry:
    """One posterior and its scores, or the reason that there is none.

    Each metric's record is the attribute of that metric's name. Text in its place, such as "unsupported", says why
    there is no record.
    """

    method: str
    budget: int | None = None
    given: str = "the data"
    options: str = ""
    status: str = "ok"
    reason: str = ""
    posterior: Posterior | None = None
    c2st: C2ST | None = None
    errors: Errors | None = None
    sbc: SBC | None = None
    predictive: Predictive | None = None
    lc2st: LC2ST | str | None = None
    trajectories: TrajectoryBands | str | None = None
    """Only a comparison's `best_entry` has them. They are not a score, and text says why they failed."""
    remarks: list[str] = field(default_factory=list)
    incomplete: bool = False
    """Whether the posterior, a score or a part of one failed."""
    is_reference: bool = False
    """Set by `Comparison`. A reference's C2ST is that of one half against the other."""

    @property
    def effective_draws(self) -> float | None:
        """The smaller of the ESS that the method reports and the ESS that C2ST measured in its draws."""
        if self.posterior is None:
            return None
        if self.c2st is None or self.is_reference:
            return self.posterior.ess
        return min(self.posterior.ess, self.c2st.ess[1])

    @property
    def few_draws(self) -> bool:
        """Whether `effective_draws` is below `MIN_EFFECTIVE_DRAWS`."""
        return self.effective_draws is not None and self.effective_draws < MIN_EFFECTIVE_DRAWS

    @property
    def notes(self) -> list[str]:
        """A sentence for each warning, remark and failed check."""
        if self.posterior is None:
            return [f"{self.status}: {self.reason}"]
        notes = [*self.posterior.warnings, *self.remarks]
        if self.few_draws:
            notes.append(f"Only {self.effective_draws:,.0f} effective draws; a rank needs {MIN_EFFECTIVE_DRAWS:,}.")
        for name, metric in METRICS.items():
            if isinstance(score := getattr(self, name, None), metric.record_type):
                notes += metric.get_notes(score)
        return notes

    def get_columns(self) -> dict[str, Any]:
        """Its columns of results.csv. What was not measured is None."""
        columns: dict[str, Any] = dict.fromkeys(_COLUMN_ORDER)
        columns |= {"status": self.status, "reason": self.reason, "given": self.given, "notes": ""}
        if self.posterior is not None:
            columns |= {name: getattr(self.posterior, name) for name in ("ess", "simulations", "seconds")}
            columns["few_draws"] = self.few_draws
            columns["warnings"] = " ".join(self.posterior.warnings)
            columns["notes"] = " ".join(self.notes)
        for name, metric in METRICS.items():
            if isinstance(score := getattr(self, name, None), metric.record_type):
                columns |= zip(metric.columns, metric.get_values(score), strict=True)
            else:
                columns |= dict.fromkeys(metric.columns, score)
        return columns
