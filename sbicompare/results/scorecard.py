"""The results of a comparison and of a study."""

import functools
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torch import Tensor
lazy import pandas

from sbicompare.core.layout import Layout
from sbicompare.results.entry import BASELINE, Entry
from sbicompare.results.evidence import Run
from sbicompare.results.verdict import Verdict, compute_verdict
lazy from sbicompare.reporting.text import (
    format_comparison,  # reporting imports this module
    format_results,  # reporting imports this module
)

_MAX_DETAILED_TASKS = 12


@dataclass
class Comparison:
    """Every method's posterior and scores, for one task, observation and seed."""

    task: str
    observation_name: str
    seed: int
    layout: Layout
    observation: Tensor
    reference: Entry
    entries: list[Entry]
    versions: dict[str, str]

    def __post_init__(self) -> None:
        self.reference.is_reference = True

    @property
    def runs(self) -> list[Run]:
        return [Run(self.task, self.observation_name, self.seed, entry, self.reference) for entry in self.entries]

    @functools.cached_property
    def verdict(self) -> Verdict:
        """Each method's rank, whether it is trusted and why not, the ties, and the method to use."""
        return compute_verdict(self.runs)

    @property
    def recommended_method(self) -> str | None:
        """The label of the best trusted method, or None if no method is trusted."""
        return self.verdict.recommended_method

    @property
    def ranked(self) -> list[Entry]:
        """The entries in the verdict's order, the best first."""
        return [run.entry for task in self.verdict.tasks for method in task.methods for run in method.evidence.runs]

    @property
    def best_entry(self) -> Entry | None:
        """The reference if it has a posterior, or else the first of `ranked` that has one and uses the data."""
        if self.reference.posterior:
            return self.reference
        return next((entry for entry in self.ranked if entry.posterior and entry.method != BASELINE), None)

    @property
    def failed(self) -> bool:
        """Whether any posterior or score failed."""
        return any(entry.incomplete for entry in (self.reference, *self.entries))

    def get_label(self, entry: Entry) -> str:
        """The entry's method, and its budget if the comparison has several."""
        budgets = {each.budget for each in self.entries} - {None}
        return f"{entry.method} ({entry.budget:,})" if len(budgets) > 1 and entry.budget else entry.method

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of results.csv: the ranked methods, then the reference, scored against itself."""
        entries = self.ranked
        if self.reference.status != "unsupported":
            entries.append(self.reference)
        return [
            {"task": self.task, "method": entry.method, "budget": entry.budget, "observation": self.observation_name}
            | {"seed": self.seed, "reference": entry.is_reference, **entry.get_columns()}
            for entry in entries
        ]

    def __repr__(self) -> str:
        return format_comparison(self)


@dataclass
class Results:
    """A study: one comparison for each task, observation and seed."""

    name: str
    comparisons: list[Comparison]

    @functools.cached_property
    def verdict(self) -> Verdict:
        """The verdict on each task, over all its observations and seeds."""
        if len(self.comparisons) == 1:
            return self.comparisons[0].verdict
        return compute_verdict(run for comparison in self.comparisons for run in comparison.runs)

    @property
    def recommended_method(self) -> str | None:
        """The label of the best method that is trusted on every task, or None if there is none."""
        return self.verdict.recommended_method

    @property
    def detailed_comparisons(self) -> list[Comparison]:
        """Those that a report shows in detail: the first observation and seed of each of the first tasks."""
        return [next(group) for _, group in groupby(self.comparisons, lambda each: each.task)][:_MAX_DETAILED_TASKS]

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of results.csv. A reference serves every seed, and has one row."""
        rows, problems = [], set()
        for comparison in self.comparisons:
            problem = comparison.task, comparison.observation_name
            rows += [row for row in comparison.rows if not (row["reference"] and problem in problems)]
            problems.add(problem)
        return rows

    @property
    def failed(self) -> bool:
        """Whether any posterior or score failed."""
        return any(comparison.failed for comparison in self.comparisons)

    def to_pandas(self) -> Any:
        """`rows` as a DataFrame."""
        return pandas.DataFrame(self.rows)

    def __repr__(self) -> str:
        return format_results(self)
