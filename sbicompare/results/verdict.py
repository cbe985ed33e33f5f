"""The verdict: every decision about a comparison or a study. Tables, advice, figures and the report render it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from sbicompare.diagnostics.predictive import Predictive
from sbicompare.results.entry import BASELINE, UNFINISHED, Entry
from sbicompare.results.evidence import Evidence, Run, compute_mean
from sbicompare.results.findings import Basis, exceeds_chance
from sbicompare.results.ranking import Lead, MethodVerdict, measure_lead, rank_methods

_MIN_SPEEDUP = 3
_MIN_SECONDS_SAVED = 5.0


@dataclass(frozen=True)
class Recommendation:
    """The choice among the methods that share one budget. Exact methods have the budget None."""

    budget: int | None
    best: MethodVerdict | None
    """None if no method is trusted."""
    leads: tuple[Lead, ...] = ()
    """Of `best` over each other trusted method, in rank order."""
    faster_tie: MethodVerdict | None = None
    """A method within noise of `best` that takes under a third of its time."""

    @property
    def ties(self) -> list[MethodVerdict]:
        """The trusted methods that are within noise of `best`."""
        return [lead.second for lead in self.leads if lead.within_noise]


@dataclass(frozen=True)
class TaskVerdict:
    """The verdict on one task, over its observations and seeds."""

    task: str
    basis: Basis
    methods: tuple[MethodVerdict, ...]
    """Every method at every budget, the best first."""
    recommendations: tuple[Recommendation, ...]
    """One for each budget at which a method was scored, in increasing order."""
    trend: Lead | None
    """Of the first method in `methods` at its largest budget, over itself at the next largest."""
    references: dict[str, Entry]
    """By the observation's name."""
    reference_seconds: float | None
    """The mean time that a reference took. A published one was not computed here, and has none."""
    slower_than_reference: MethodVerdict | None
    """The first simulation-based method in `methods`, if it took longer than the reference."""
    model_misfit: Predictive | None
    """A failed predictive check of the reference or, if it has none, one that every method fails."""

    @property
    def best(self) -> MethodVerdict | None:
        """The best trusted method, over all budgets."""
        return next((each for each in self.methods if each.trusted), None)


@dataclass(frozen=True)
class Verdict:
    """Which methods to trust and which to use, task by task."""

    tasks: tuple[TaskVerdict, ...]
    recommended_method: str | None
    """The label of the best trusted method; None if there is none. With several tasks, the method with the best
    mean position among those that are trusted on all of them."""
    run_count: int
    unfinished_count: int


def compute_verdict(runs: Iterable[Run]) -> Verdict:
    """Judge the runs of a comparison or a study."""
    by_task = defaultdict[str, list[Run]](list)
    for run in runs:
        by_task[run.task].append(run)
    tasks = tuple(_judge_task(task, task_runs) for task, task_runs in by_task.items())
    reasons = [run.entry.reason for task_runs in by_task.values() for run in task_runs]
    return Verdict(tasks, _select_method(tasks), len(reasons), reasons.count(UNFINISHED))


def _select_method(tasks: tuple[TaskVerdict, ...]) -> str | None:
    positions = defaultdict[str, list[int]](list)
    for task in tasks:
        for position, method in enumerate(dict.fromkeys(each.method for each in task.methods if each.trusted)):
            positions[method].append(position)
    candidates = [method for method in positions if len(positions[method]) == len(tasks)]
    return min(candidates, key=lambda method: statistics.fmean(positions[method]), default=None)


def _judge_task(task: str, runs: list[Run]) -> TaskVerdict:
    references = {run.observation_name: run.reference for run in runs}
    if any(reference.posterior for reference in references.values()):
        basis = Basis.REFERENCE
    else:
        basis = Basis.CALIBRATION if any(run.entry.sbc for run in runs) else Basis.NONE
    groups = defaultdict[tuple[str, int | None], list[Run]](list)
    for run in runs:
        groups[run.entry.method, run.entry.budget].append(run)
    methods = rank_methods([Evidence(*key, tuple(group)) for key, group in groups.items()], basis)
    scored = [each for each in methods if each.loss is not None and each.method != BASELINE]
    budgets = sorted({each.budget for each in scored}, key=lambda budget: budget or math.inf)
    reference_seconds = compute_mean(each.posterior.seconds or None for each in references.values() if each.posterior)
    return TaskVerdict(
        task=task,
        basis=basis,
        methods=tuple(methods),
        recommendations=tuple(_recommend_method(scored, budget, basis) for budget in budgets),
        trend=_measure_trend(scored, basis),
        references=references,
        reference_seconds=reference_seconds,
        slower_than_reference=_find_slower_method(scored, reference_seconds),
        model_misfit=_find_model_misfit(references, runs),
    )


def _recommend_method(methods: list[MethodVerdict], budget: int | None, basis: Basis) -> Recommendation:
    trusted = [each for each in methods if each.budget == budget and each.trusted]
    if not trusted:
        return Recommendation(budget, None)
    best, *others = trusted
    leads = tuple(lead for other in others if (lead := measure_lead(best, other, basis)))
    seconds = best.evidence.seconds or 0.0
    limit = min(seconds / _MIN_SPEEDUP, seconds - _MIN_SECONDS_SAVED)
    faster = [lead.second for lead in leads if lead.within_noise and (lead.second.evidence.seconds or 0.0) < limit]
    return Recommendation(budget, best, leads, min(faster, key=lambda each: each.evidence.seconds or 0.0, default=None))


def _measure_trend(methods: list[MethodVerdict], basis: Basis) -> Lead | None:
    budgeted = [each for each in methods if each.budget]
    series = sorted((each for each in budgeted if each.method == budgeted[0].method), key=lambda each: each.budget or 0)
    return measure_lead(series[-1], series[-2], basis) if len(series) > 1 else None


def _find_slower_method(methods: list[MethodVerdict], reference_seconds: float | None) -> MethodVerdict | None:
    first = next((each for each in methods if each.budget), None)
    return first if first and reference_seconds and reference_seconds < (first.evidence.seconds or 0.0) else None


def _find_model_misfit(references: dict[str, Entry], runs: list[Run]) -> Predictive | None:
    checks = {name: [entry.predictive] for name, entry in references.items() if entry.predictive}
    for run in runs:
        if run.entry.predictive and not run.reference.predictive and run.entry.method != BASELINE:
            checks.setdefault(run.observation_name, []).append(run.entry.predictive)
    failures = [group[0] for group in checks.values() if all(check.misfits for check in group)]
    return failures[0] if failures and exceeds_chance(len(failures), len(checks)) else None
