"""Draws from any source, as a posterior of a task."""

from pathlib import Path
from typing import Any

from sbicompare.core.errors import InputError
from sbicompare.core.posterior import Posterior
from sbicompare.core.storage import load_posterior
from sbicompare.data.draws import read_draws
from sbicompare.data.formats.sources import is_path, is_table
from sbicompare.diagnostics.c2st import get_weighted_rows
from sbicompare.tasks.task import Task


def read_posterior(draws: Any, task: Task) -> tuple[Posterior, str | None]:
    """The posterior that `draws` stands for, and the name of the table's column of weights, if there is one.

    Arguments:
        draws: A `Posterior`, or its npz file; a file or a frame with a column for each parameter, and optionally
            `weight` or `log_weight`; or an array [rows, parameters].
        task: The task whose free parameters they are.
    """
    names = task.prior.names
    if is_path(draws) and Path(draws).suffix.lower() == ".npz":
        draws = load_posterior(draws)
    if isinstance(draws, Posterior):
        if draws.names != names:
            raise InputError(f"The posterior is of {draws.names}, but the task's parameters are {names}.")
        return draws, None
    if not is_table(draws):
        return task.attach_derived(Posterior(names, *get_weighted_rows(draws, "The draws"))), None
    table = read_draws(draws, names)
    return task.attach_derived(Posterior(names, table.values, table.weights)), table.weight_column
