"""The verdict as sentences, each with the numbers that support it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from sbicompare.diagnostics.c2st import MIN_EFFECTIVE_DRAWS
from sbicompare.results.entry import BASELINE
from sbicompare.results.findings import Finding, FindingKind
from sbicompare.results.ranking import Agreement, Lead, MethodVerdict
from sbicompare.results.verdict import Recommendation, TaskVerdict, Verdict

_MAX_PARAGRAPHS = 40
_AGREEMENT = {
    Agreement.CLOSE: "close to the reference",
    Agreement.DIFFERENT: "clearly different from the reference",
    Agreement.FAR: "far from the reference",
}


def format_advice(verdict: Verdict) -> list[str]:
    """Paragraphs that say which method to use at each budget, which not to trust and why, and which are tied."""
    paragraphs = []
    if verdict.unfinished_count:
        counts = f"{verdict.unfinished_count} of its {verdict.run_count}"
        paragraphs.append(f"This study is unfinished: {counts} posteriors have not run.")
    if len(verdict.tasks) == 1:
        paragraphs += _describe_task(verdict.tasks[0])
    else:
        scope = f"all {len(verdict.tasks)} tasks"
        if verdict.recommended_method is None:
            paragraphs.append(f"No method is trusted on {scope}.")
        else:
            paragraphs.append(f"Of the methods trusted on {scope}, {verdict.recommended_method} ranks best on average.")
        paragraphs += [f"{task.task}. {' '.join(_describe_task(task))}" for task in verdict.tasks]
    if len(paragraphs) > _MAX_PARAGRAPHS:
        return [*paragraphs[:_MAX_PARAGRAPHS], "The table has the rest."]
    return paragraphs


def _join_names(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def _format_seconds(seconds: float | None) -> str:
    return f"{seconds or 0:,.0f} s" if (seconds or 0) >= 10 else f"{seconds or 0:.2g} s"


def _format_scores(method: MethodVerdict) -> str:
    evidence = method.evidence
    if evidence.c2st is None:
        return f"contraction {evidence.contraction:.2f}"
    if evidence.mean_error is None:
        return f"C2ST {evidence.c2st:.2f}"
    return f"C2ST {evidence.c2st:.2f}, mean error {evidence.mean_error:.2f} sd, sd error {evidence.sd_error:.0%}"


def _describe_finding(finding: Finding, method: MethodVerdict) -> str:
    unit = "seeds" if finding.kind is FindingKind.SBC else "runs"
    runs = f" in {finding.count} of {finding.total} {unit}" if finding.total > 1 else ""
    detail = finding.detail.rstrip(".")
    match finding.kind:
        case FindingKind.FAILED:
            return f"it failed{runs} ({detail})"
        case FindingKind.UNSUPPORTED:
            return f"it does not apply{runs} ({detail})"
        case FindingKind.WARNED:
            return f"it warned{runs} ({detail})"
        case FindingKind.FAR_FROM_REFERENCE:
            return f"it is far from the reference ({_format_scores(method)})"
        case FindingKind.WRONG_WIDTH:
            return f"the width of its posterior is wrong by a factor of {finding.value:.1f} in one parameter"
        case FindingKind.FEW_DRAWS:
            return f"it has too few effective draws{runs} ({finding.value:,.0f}; a rank needs {MIN_EFFECTIVE_DRAWS:,})"
        case FindingKind.SBC:
            return f"it fails SBC{runs}: {detail}"
        case FindingKind.LC2ST:
            return f"it fails L-C2ST at the observed data{runs} (p = {finding.value:.2f})"
        case FindingKind.PREDICTIVE:
            return f"its predictions miss the data{runs} ({detail})"


def _describe_findings(findings: Sequence[Finding], method: MethodVerdict) -> str:
    return "; ".join(_describe_finding(finding, method) for finding in findings)


def _describe_task(task: TaskVerdict) -> Iterator[str]:
    only = task.methods[0]
    if len(task.methods) == 1 and only.budget is None and only.evidence.seconds is not None:
        yield _interpret_scores(only)
    elif task.recommendations:
        yield from map(_describe_recommendation, task.recommendations)
    else:
        yield "No method is recommended, as none that uses the data has a C2ST or an SBC result to be ranked by."
    if task.best and len(task.recommendations) > 1:
        budget = f" with {task.best.budget:,} simulations" if task.best.budget else ""
        yield f"Over all budgets, {task.best.method}{budget} is the first choice ({_format_scores(task.best)})."
    if task.trend:
        yield _describe_trend(task.trend)
    if slower := task.slower_than_reference:
        name = next(entry.method for entry in task.references.values() if entry.posterior)
        yield (
            f"The reference, {name}, is exact and was faster: {_format_seconds(task.reference_seconds)}, against "
            f"{_format_seconds(slower.evidence.seconds)} for {slower.method}. For one dataset of this model, prefer it."
        )
    yield from _describe_untrusted(task)
    for name, reference in task.references.items():
        if reference.status == "failed":
            yield f"The reference for {name} failed: {reference.reason}"
    if task.model_misfit:
        checked = any(reference.predictive for reference in task.references.values())
        subject = "Even the reference does not reproduce" if checked else "No posterior reproduces"
        yield f"{subject} the data ({task.model_misfit.describe_misfits()}), so the model itself may not fit them."


def _interpret_scores(method: MethodVerdict) -> str:
    """For draws that are scored on their own, where there is no choice to make."""
    evidence = method.evidence
    if method.agreement is not None:
        text = (
            f"The posterior of {method.method} is {_AGREEMENT[method.agreement]} ({_format_scores(method)}). A "
            f"classifier tells its draws from the reference's {evidence.c2st:.0%} of the time; 50% is a perfect match."
        )
    elif evidence.mean_error is not None:
        text = f"{method.method} has a mean error of {evidence.mean_error:.2f} sd; sd error {evidence.sd_error:.0%}."
    else:
        text = f"Without a reference, the accuracy of {method.method} at these data cannot be scored."
        if all(entry.predictive and not entry.predictive.misfits for entry in evidence.entries):
            text += " Its predictions agree with the data, as those of too wide a posterior also would."
    if method.caveats:
        text += f" Note that {_describe_findings(method.caveats, method)}."
    return text


def _describe_recommendation(recommendation: Recommendation) -> str:
    best = recommendation.best
    scope = f"With {recommendation.budget:,} simulations" if recommendation.budget else "Of the exact methods"
    if best is None:
        return f"{scope}, no method can be trusted."
    if any(lead.difference < 0 for lead in recommendation.leads):
        merit = "it ranks first once failed checks and effective draws are weighed"
    elif best.agreement is None:
        merit = "it gives the sharpest posteriors of the trusted methods"
    else:
        merit = "it comes closest to the reference of the trusted methods"
    seconds = _format_seconds(best.evidence.seconds)
    sentences = [f"{scope}, use {best.method}: {merit} ({_format_scores(best)}; {seconds})."]
    if best.agreement is Agreement.DIFFERENT:
        sentences.append(f"It is still {_AGREEMENT[best.agreement]}: a perfect match has C2ST 0.50 and no errors.")
    if best.caveats:
        sentences.append(f"Note that {_describe_findings(best.caveats, best)}.")
    if recommendation.ties:
        names = _join_names([f"{each.method} ({_format_scores(each)})" for each in recommendation.ties])
        sentences.append(f"Its difference from {names} is within noise.")
    if faster := recommendation.faster_tie:
        sentences.append(f"Of those, {faster.method} takes only {_format_seconds(faster.evidence.seconds)}.")
    if clear := [lead.second for lead in recommendation.leads if lead.difference > 0 and not lead.within_noise]:
        sentences.append(f"Its lead over {clear[0].method} ({_format_scores(clear[0])}) is larger than noise.")
    return " ".join(sentences)


def _describe_trend(trend: Lead) -> str:
    larger, smaller = trend.first, trend.second
    if trend.within_noise:
        conclusion = "The change is within noise, so there is no evidence that a larger budget helps."
    elif trend.difference < 0:
        conclusion = "The larger budget did not help."
    elif larger.agreement is Agreement.CLOSE:
        conclusion = "The gain is larger than noise, and leaves little more to gain."
    else:
        conclusion = "The gain is larger than noise, so a larger budget may help further."
    return (
        f"{larger.method} has {_format_scores(smaller)} with {smaller.budget:,} simulations, and "
        f"{_format_scores(larger)} with {larger.budget:,}. {conclusion}"
    )


def _describe_untrusted(task: TaskVerdict) -> Iterator[str]:
    """One sentence for all the budgets at which a method has the same reasons."""
    several_budgets = len({each.budget for each in task.methods} - {None}) > 1
    budgets = defaultdict[tuple[str, str], list[int | None]](list)
    for method in task.methods:
        if method.reasons and method.method != BASELINE:
            budgets[method.method, _describe_findings(method.reasons, method)].append(method.budget)
    for (name, reasons), method_budgets in budgets.items():
        counts = [f"{budget:,}" for budget in sorted(filter(None, method_budgets))]
        scope = f" with {_join_names(counts)} simulations" if several_budgets and counts else ""
        yield f"Do not trust {name}{scope}: {reasons}."
