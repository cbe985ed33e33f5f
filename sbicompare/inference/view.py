"""A task as a simulation-based method sees it: whole datasets, or the summaries that the user chose."""

import math

import torch
from torch import Tensor

from sbicompare.core.errors import InputError, make_unknown_name_error, wrap_user_errors
from sbicompare.core.layout import Layout
from sbicompare.core.method import Problem, Summary
from sbicompare.core.numerics.arrays import as_tensor
from sbicompare.core.numerics.precision import call_with_precision_fallback
from sbicompare.tasks.task import Task


class TaskView:
    """`summaries` is a function, a name that the task offers, or "raw". By default it is the task's own choice."""

    def __init__(self, task: Task, summaries: str | Summary | None = None) -> None:
        self.task, self._summary_count = task, 1
        if summaries is None:
            summaries = "default" if "default" in task.summaries else "raw"
        if not callable(summaries) and summaries != "raw" and summaries not in task.summaries:
            raise make_unknown_name_error("summaries", summaries, ["raw", *task.summaries])
        self.name = "custom" if callable(summaries) else summaries
        self.summary = summaries if callable(summaries) else task.summaries.get(summaries)

    def transform(self, x: Tensor) -> Tensor:
        """Datasets [n, ...] as they are, or their summaries [n, k]. Those of a failed simulation are NaN."""
        if self.summary is None:
            return x
        layout = self.task.layout
        valid = layout.is_valid(x)
        if not valid.any():
            return x.new_full((len(x), self._summary_count), math.nan)
        datasets = layout.fill_missing(x[valid])
        with wrap_user_errors("The summaries", InputError):
            values = as_tensor(call_with_precision_fallback(self.summary, datasets), "The summaries")
        if values.shape[:1] != datasets.shape[:1]:
            raise InputError(f"The summaries of {len(datasets)} datasets have shape {list(values.shape)}.")
        self._summary_count = values[0].numel()
        return x.new_full((len(x), self._summary_count), math.nan).index_put((valid,), values.reshape(len(values), -1))

    def transform_observation(self, x: Tensor) -> Tensor:
        """As `transform`, for one dataset, whose summaries must be finite."""
        transformed = self.transform(x[None])[0]
        if self.summary and not transformed.isfinite().all():
            raise InputError(f"The observation's summaries are not all finite: {transformed.tolist()}.")
        return transformed

    def make_problem(self, summary_count: int = 0) -> Problem:
        task = self.task
        if self.summary is None:
            return Problem(task.prior, task.layout, task.distance, task.embedding)
        distance = task.distance if self.name == "default" else None
        return Problem(task.prior, Layout(torch.ones(summary_count, dtype=torch.bool)), distance, summarised=True)
