"""The rules that turn a method's measurements into reasons not to trust it. docs/diagnostics.md states them."""

import enum
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from scipy import stats

from sbicompare.diagnostics.lc2st import LC2ST
from sbicompare.diagnostics.sbc import MAX_FAILED_FRACTION
from sbicompare.results.evidence import Evidence

LEVEL = 0.05
"""The false alarm rate of each check."""
CLOSE_DISCREPANCY = 0.6
MAX_DISCREPANCY = 0.85
MAX_WIDTH_FACTOR = 2.0
_MIN_USABLE_DRAWS = 100
_CLEAR_SBC_LEVEL = 0.01
_MIN_SBC_DEVIATION = 0.05
"""The ECDF deviation from a bias of 0.13 sd, or from an sd that is wrong by a factor of 1.2."""
_LARGE_SBC_EXCESS = 0.1


class Basis(enum.Enum):
    """What the methods of a task are ranked by."""

    REFERENCE = enum.auto()
    CALIBRATION = enum.auto()
    NONE = enum.auto()


class FindingKind(enum.Enum):
    """Each kind's docstring says what the finding's `value` and `detail` hold."""

    FAILED = enum.auto()
    """The error message."""
    UNSUPPORTED = enum.auto()
    """Why the method does not apply."""
    WARNED = enum.auto()
    """The warning."""
    FAR_FROM_REFERENCE = enum.auto()
    """The discrepancy."""
    WRONG_WIDTH = enum.auto()
    """The factor by which the worst parameter's width is wrong."""
    FEW_DRAWS = enum.auto()
    """The lowest number of effective draws."""
    SBC = enum.auto()
    """The lowest p-value, and that run's diagnosis with the size of the failure."""
    LC2ST = enum.auto()
    """The lowest p-value."""
    PREDICTIVE = enum.auto()
    """The statistics that miss the data."""


@dataclass(frozen=True)
class Finding:
    """One fault of a method, seen in `count` of `total` runs (of seeds, for SBC)."""

    kind: FindingKind
    disqualifying: bool
    """Whether the method is not trusted because of it. Otherwise it is a caveat."""
    count: int = 1
    total: int = 1
    value: float | None = None
    detail: str = ""


def exceeds_chance(failure_count: int, total: int) -> bool:
    """Whether a correct method fails this many of `total` checks with a probability of at most `LEVEL`."""
    return bool(stats.binom.sf(failure_count - 1, total, LEVEL) <= LEVEL + 1e-9)


def collect_findings(evidence: Evidence, basis: Basis) -> list[Finding]:
    """Every fault in the method's runs, the most basic first."""
    rules = (_check_completion, _check_reference, _check_draws, _check_sbc, _check_lc2st, _check_predictions)
    return [finding for rule in rules for finding in rule(evidence, basis)]


def _check_completion(evidence: Evidence, basis: Basis) -> Iterator[Finding]:
    total = len(evidence.entries)
    for status, kind in (("failed", FindingKind.FAILED), ("unsupported", FindingKind.UNSUPPORTED)):
        if reasons := [entry.reason for entry in evidence.entries if entry.status == status]:
            yield Finding(kind, True, len(reasons), total, detail=reasons[0])
    if warned := [entry.posterior for entry in evidence.entries if entry.posterior and entry.posterior.warnings]:
        yield Finding(FindingKind.WARNED, True, len(warned), total, detail=" ".join(warned[0].warnings))


def _check_reference(evidence: Evidence, basis: Basis) -> Iterator[Finding]:
    if (discrepancy := evidence.discrepancy) is not None and discrepancy > MAX_DISCREPANCY:
        yield Finding(FindingKind.FAR_FROM_REFERENCE, True, value=discrepancy)
    if (factor := evidence.width_factor) is not None and factor > MAX_WIDTH_FACTOR:
        yield Finding(FindingKind.WRONG_WIDTH, True, value=factor)


def _check_draws(evidence: Evidence, basis: Basis) -> Iterator[Finding]:
    """Few draws bias C2ST towards 0.5. SBC needs only 99 draws of each posterior, so it stays valid."""
    if sizes := [entry.effective_draws or 0.0 for entry in evidence.entries if entry.few_draws]:
        disqualifying = basis is Basis.REFERENCE or min(sizes) < _MIN_USABLE_DRAWS
        yield Finding(FindingKind.FEW_DRAWS, disqualifying, len(sizes), len(evidence.entries), min(sizes))


def compute_sbc_excess(evidence: Evidence) -> float:
    """The mean over seeds of `SBC.excess_deviation`: 0 if SBC passes or was not run, and at most 1."""
    return statistics.fmean([sbc.excess_deviation for sbc in evidence.calibrations] or [0.0])


def _check_sbc(evidence: Evidence, basis: Basis) -> Iterator[Finding]:
    calibrations = evidence.calibrations
    failures = [sbc for sbc in calibrations if not sbc.passed]
    if not failures:
        return
    worst = max(failures, key=lambda sbc: sbc.excess_deviation)
    if (discrepancy := evidence.discrepancy) is not None:
        # The reference tests the posterior at these data directly, and SBC only on average over the prior.
        disqualifying = discrepancy > CLOSE_DISCREPANCY and compute_sbc_excess(evidence) >= _LARGE_SBC_EXCESS
    else:
        repeated = len(failures) > 1 and exceeds_chance(len(failures), len(calibrations))
        significant = repeated or worst.p_value * len(calibrations) <= _CLEAR_SBC_LEVEL
        incomplete = any(sbc.failed > MAX_FAILED_FRACTION * sbc.datasets for sbc in failures)
        disqualifying = incomplete or (significant and worst.largest_deviation >= _MIN_SBC_DEVIATION)
    detail = worst.describe_failure()
    yield Finding(FindingKind.SBC, disqualifying, len(failures), len(calibrations), worst.p_value, detail)


def _check_lc2st(evidence: Evidence, basis: Basis) -> Iterator[Finding]:
    tests = [entry.lc2st for entry in evidence.entries if isinstance(entry.lc2st, LC2ST)]
    if p_values := [test.p_value for test in tests if not test.passed]:
        disqualifying = evidence.discrepancy is None and exceeds_chance(len(p_values), len(tests))
        yield Finding(FindingKind.LC2ST, disqualifying, len(p_values), len(tests), min(p_values))


def _check_predictions(evidence: Evidence, basis: Basis) -> Iterator[Finding]:
    """A misfit that the reference shares is a fault of the model, and not of the method."""
    checks = [
        run.entry.predictive
        for run in evidence.runs
        if run.entry.predictive and not (run.reference.predictive and run.reference.predictive.misfits)
    ]
    if failures := [check for check in checks if check.misfits]:
        disqualifying = evidence.discrepancy is None and exceeds_chance(len(failures), len(checks))
        detail = failures[0].describe_misfits()
        yield Finding(FindingKind.PREDICTIVE, disqualifying, len(failures), len(checks), detail=detail)
