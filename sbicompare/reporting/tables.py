"""The verdict as tables of text cells, which the terminal and the report both show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sbicompare.diagnostics.c2st import MIN_EFFECTIVE_DRAWS
from sbicompare.diagnostics.lc2st import LC2ST
from sbicompare.results.entry import BASELINE, Entry
from sbicompare.results.findings import Basis
from sbicompare.results.ranking import MethodVerdict
from sbicompare.results.scorecard import Comparison
from sbicompare.results.verdict import Verdict

_EMPTY = "-"
FEW_DRAWS_FOOTNOTE = f"* Fewer than {MIN_EFFECTIVE_DRAWS:,} effective draws, so it has no rank."


@dataclass(frozen=True)
class Table:
    """Cells of text, for any renderer."""

    header: list[str]
    rows: list[list[str]]
    footnote: str = ""


def _make_table(rows: Sequence[dict[str, str]], methods: Sequence[MethodVerdict]) -> Table:
    """Columns that are empty in every row are left out."""
    header = [name for name in rows[0] if any(row[name] != _EMPTY for row in rows)]
    footnote = FEW_DRAWS_FOOTNOTE if any(each.evidence.few_draws for each in methods) else ""
    return Table(header, [[row[name] for name in header] for row in rows], footnote)


def _format_number(value: float | None, specification: str) -> str:
    return _EMPTY if value is None or math.isnan(value) else format(value, specification)


def _format_check(passed: bool) -> str:
    return "pass" if passed else "FAIL"


def _format_rank(method: MethodVerdict) -> str:
    return "*" if method.evidence.few_draws else _format_number(method.rank, "d")


def _format_trust(method: MethodVerdict) -> str:
    if method.method == BASELINE:
        return "baseline"
    if method.trusted:
        return "with caveats" if method.caveats else "yes"
    return "no" if method.reasons else _EMPTY


def _format_c2st(method: MethodVerdict) -> str:
    evidence = method.evidence
    if evidence.c2st is None:
        return _EMPTY
    mark = "*" if evidence.few_draws else ""
    spread = "" if evidence.c2st_sd is None else f" ({evidence.c2st_sd:.3f})"
    return f"{evidence.c2st:.3f}{mark}{spread}"


def _make_ranking_row(label: str, method: MethodVerdict, entry: Entry) -> dict[str, str]:
    evidence, sbc, posterior = method.evidence, entry.sbc, entry.posterior
    return {
        "rank": _format_rank(method),
        "method": label,
        "trusted": _format_trust(method) if posterior else entry.status,
        "C2ST": _format_c2st(method),
        "95% interval": "{:.2f} to {:.2f}".format(*entry.c2st.interval) if entry.c2st else _EMPTY,
        "mean error": _format_number(evidence.mean_error, ".2f"),
        "sd error": _format_number(evidence.sd_error, ".0%"),
        "SBC": _format_check(sbc.passed) if sbc else _EMPTY,
        "90% coverage": f"{min(sbc.coverage(0.9).values()):.0%}" if sbc and len(sbc.ranks) else _EMPTY,
        "contraction": _format_number(evidence.contraction, "z.2f"),
        "L-C2ST": _format_check(entry.lc2st.passed) if isinstance(entry.lc2st, LC2ST) else _EMPTY,
        "simulations": f"{posterior.simulations:,}" if posterior and posterior.seconds else _EMPTY,
        "seconds": _format_number(evidence.seconds or None, ",.1f"),
    }


def make_ranking_table(comparison: Comparison) -> Table:
    """A row for each entry of the comparison, in the verdict's order."""
    methods = comparison.verdict.tasks[0].methods
    rows = [
        _make_ranking_row(comparison.get_label(run.entry), method, run.entry)
        for method in methods
        for run in method.evidence.runs
    ]
    return _make_table(rows, methods)


def _make_overview_row(task: str, method: MethodVerdict) -> dict[str, str]:
    evidence, calibrations = method.evidence, method.evidence.calibrations
    return {
        "task": task,
        "rank": _format_rank(method),
        "method": method.method,
        "budget": _format_number(method.budget, ","),
        "trusted": _format_trust(method),
        "runs ok": f"{sum(entry.status == 'ok' for entry in evidence.entries)} of {len(evidence.runs)}",
        "C2ST (sd)": _format_c2st(method),
        "mean error": _format_number(evidence.mean_error, ".2f"),
        "sd error": _format_number(evidence.sd_error, ".0%"),
        "SBC passes": f"{sum(sbc.passed for sbc in calibrations)} of {len(calibrations)}" if calibrations else _EMPTY,
        "contraction": _format_number(evidence.contraction, "z.2f"),
        "seconds": _format_number(evidence.seconds, ",.1f"),
    }


def make_overview_table(verdict: Verdict) -> Table:
    """A row for each task, method and budget, in the verdict's order, with means over observations and seeds."""
    rows = [_make_overview_row(task.task, method) for task in verdict.tasks for method in task.methods]
    return _make_table(rows, [method for task in verdict.tasks for method in task.methods])


def describe_basis(comparison: Comparison) -> str:
    """What the comparison's ranking rests on, in a sentence or two."""
    reference = comparison.reference
    if reference.posterior is not None:
        itself = f"; it scores {reference.c2st.accuracy:.3f} against itself" if reference.c2st else ""
        return (
            f"Scored against the {reference.method} reference (ESS {reference.posterior.ess:,.0f}{itself}). A C2ST of "
            "0.5 is perfect and 1 is the worst. Errors are those of the worst parameter, in the reference's sds."
        )
    if comparison.verdict.tasks[0].basis is Basis.NONE:
        return f"This comparison has no reference and no SBC, so nothing is ranked. {reference.reason}"
    return (
        f"This comparison has no reference. {reference.reason} "
        "Trusted methods come first, the sharpest (highest contraction) at the top."
    )


def list_notes(comparison: Comparison) -> list[tuple[str, str]]:
    """Every entry's notes, each with the entry's label."""
    entries = [comparison.reference, *comparison.ranked] if comparison.reference.posterior else comparison.ranked
    return [(comparison.get_label(entry), note) for entry in entries for note in entry.notes]
