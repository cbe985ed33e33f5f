"""The order of the methods on one task, and whether a difference between two of them exceeds noise."""

import enum
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sbicompare.results.entry import BASELINE, Entry
from sbicompare.results.evidence import Evidence, compute_discrepancy
from sbicompare.results.findings import (
    CLOSE_DISCREPANCY,
    MAX_DISCREPANCY,
    Basis,
    Finding,
    FindingKind,
    collect_findings,
    compute_sbc_excess,
)

_SATURATED_LOSS = 0.98
_CHECK_KINDS = (FindingKind.SBC, FindingKind.LC2ST, FindingKind.PREDICTIVE)
_FAILED_CHECK_PENALTY = {Basis.REFERENCE: 0.02, Basis.CALIBRATION: math.log(1.5)}
"""With a reference, it only decides between tied methods. Without, it is an error in width that SBC can just detect."""
_C2ST_SEED_SD = 0.02
"""Typical of the rows at 10,000 simulations in figures/accuracy.csv. It falls to 0 as C2ST approaches 0.5."""
_LOG_WIDTH_SEED_SD = 0.05
_ASSUMED_SD_WEIGHT = 2
"""The degrees of freedom that the assumed sd has when it is pooled with the sd between runs."""


class Agreement(enum.Enum):
    """How near a method is to the reference, by its discrepancy."""

    CLOSE = enum.auto()
    DIFFERENT = enum.auto()
    FAR = enum.auto()


@dataclass(frozen=True)
class MethodVerdict:
    """The judgement of one method at one budget on one task."""

    evidence: Evidence
    findings: tuple[Finding, ...]
    loss: float | None
    """What it is ranked by, the lowest first: the discrepancy, or without a reference the log of its posteriors'
    width relative to the prior's, with a penalty for failed checks. None if it has no score."""
    rank: int | None = None
    """From 1. The baseline has none, nor has a method without a score or with few effective draws."""

    @property
    def method(self) -> str:
        return self.evidence.method

    @property
    def budget(self) -> int | None:
        return self.evidence.budget

    @property
    def reasons(self) -> list[Finding]:
        """The findings for which it is not trusted."""
        return [finding for finding in self.findings if finding.disqualifying]

    @property
    def caveats(self) -> list[Finding]:
        """The other findings."""
        return [finding for finding in self.findings if not finding.disqualifying]

    @property
    def trusted(self) -> bool:
        return self.loss is not None and not self.reasons and self.method != BASELINE

    @property
    def agreement(self) -> Agreement | None:
        if (discrepancy := self.evidence.discrepancy) is None:
            return None
        if discrepancy > MAX_DISCREPANCY:
            return Agreement.FAR
        return Agreement.DIFFERENT if discrepancy > CLOSE_DISCREPANCY else Agreement.CLOSE


@dataclass(frozen=True)
class Lead:
    """The difference between two methods' scores, in runs that are paired by observation and seed."""

    first: MethodVerdict
    second: MethodVerdict
    difference: float
    """The second's mean discrepancy, or log width, minus the first's. It is positive if the first is better."""
    margin: float
    """The half-width of the 95% interval of `difference`."""

    @property
    def within_noise(self) -> bool:
        return abs(self.difference) <= self.margin


def _measure_run(entry: Entry, basis: Basis) -> tuple[float, float] | None:
    """The run's score, the lower the better, and the variance between seeds that is assumed for it."""
    if basis is Basis.REFERENCE and entry.c2st and (discrepancy := compute_discrepancy(entry)) is not None:
        seed_sd = min(_C2ST_SEED_SD, abs(discrepancy - 0.5) / 4)
        standard_error = (entry.c2st.interval[1] - entry.c2st.interval[0]) / 3.92
        return discrepancy, seed_sd**2 + standard_error**2
    if basis is Basis.CALIBRATION and entry.sbc and not math.isnan(entry.sbc.mean_contraction):
        return math.log(max(1 - entry.sbc.mean_contraction, 1e-12)) / 2, _LOG_WIDTH_SEED_SD**2
    return None


def _measure_runs(evidence: Evidence, basis: Basis) -> dict[tuple[str, int], tuple[float, float]]:
    """By observation and seed. Observations share their SBC, so it counts once for each seed."""
    return {
        (run.observation_name if basis is Basis.REFERENCE else "", run.seed): measurement
        for run in evidence.runs
        if (measurement := _measure_run(run.entry, basis))
    }


def measure_lead(first: MethodVerdict, second: MethodVerdict, basis: Basis) -> Lead | None:
    """A paired z test, whose variance pools the assumed and the observed one. None if no runs are paired."""
    first_runs, second_runs = _measure_runs(first.evidence, basis), _measure_runs(second.evidence, basis)
    pairs = [(first_runs[key], second_runs[key]) for key in first_runs if key in second_runs]
    if not pairs:
        return None
    differences = [other[0] - own[0] for own, other in pairs]
    assumed = statistics.fmean(own[1] + other[1] for own, other in pairs)
    sum_of_squares = len(pairs) * statistics.pvariance(differences)
    variance = (_ASSUMED_SD_WEIGHT * assumed + sum_of_squares) / (_ASSUMED_SD_WEIGHT + len(pairs) - 1)
    return Lead(first, second, statistics.fmean(differences), 1.96 * math.sqrt(variance / len(pairs)))


def _judge_method(evidence: Evidence, basis: Basis) -> MethodVerdict:
    findings = tuple(collect_findings(evidence, basis))
    scores = [score for score, _ in _measure_runs(evidence, basis).values()]
    if not scores:
        return MethodVerdict(evidence, findings, None)
    loss = statistics.fmean(scores)
    if basis is Basis.REFERENCE:  # an ECDF deviation d lets a classifier reach an accuracy of (1 + d) / 2
        loss = max(loss, (1 + compute_sbc_excess(evidence)) / 2)
    failed_checks = sum(finding.count / finding.total for finding in findings if finding.kind in _CHECK_KINDS)
    return MethodVerdict(evidence, findings, loss + _FAILED_CHECK_PENALTY[basis] * failed_checks)


def _get_sort_key(verdict: MethodVerdict, basis: Basis) -> tuple[float, ...]:
    evidence = verdict.evidence
    if verdict.loss is None:
        return 1, evidence.seconds is None
    if basis is Basis.REFERENCE:
        loss = min(verdict.loss, _SATURATED_LOSS)
        return 0, evidence.few_draws, not verdict.trusted, loss, evidence.sliced_wasserstein or 0
    return 0, not verdict.trusted, verdict.method == BASELINE, evidence.few_draws, verdict.loss


def rank_methods(methods: Sequence[Evidence], basis: Basis) -> list[MethodVerdict]:
    """Judge the methods of one task, and order them: trusted ones first, and those without a score last."""
    verdicts = sorted((_judge_method(each, basis) for each in methods), key=lambda each: _get_sort_key(each, basis))
    rank = 0
    for index, verdict in enumerate(verdicts):
        if verdict.loss is not None and verdict.method != BASELINE and not verdict.evidence.few_draws:
            rank += 1
            verdicts[index] = replace(verdict, rank=rank)
    return verdicts
