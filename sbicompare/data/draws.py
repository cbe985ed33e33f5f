"""Posterior draws from any tool, as a file or a frame."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sbicompare.core.errors import InputError
from sbicompare.data.formats.sources import open_table
from sbicompare.data.numerals import parse_finite_columns
from sbicompare.data.tables import Table, format_names, normalise_name

MIN_DRAWS = 10
"""The fewest rows that `sbicompare infer` writes."""
_WEIGHT = re.compile(r"\.?(sample |importance |particle )?weights?")
_LOG_WEIGHT = re.compile(r"\.?(log|ln)[ .]?(w|wt|weights?)")
_POSSIBLE_WEIGHT = re.compile(r".*weight.*|w|ws|wts?|wgts?|lw|prob(ability)?|multiplicity")


@dataclass(frozen=True)
class Draws:
    """Draws in the source's order of rows."""

    values: np.ndarray
    """float64 [rows, parameters]."""
    weights: np.ndarray | None = None
    """[rows], not normalised."""
    weight_column: str | None = None


def read_draws(source: Any, names: Sequence[str]) -> Draws:
    """Read draws by name, with their weights if there are any.

    A column `weight` or `log_weight` gives the weights. A column such as `w` does so if it sums to 1, and is otherwise
    refused, as it could be another variable.

    Arguments:
        source: A path, a DataFrame, a dictionary of columns or a structured array.
        names: The parameters, in the order of the result's columns.
    """
    with open_table(source, names) as table:
        if table.starts_with_dashes:  # a draw cannot be missing, so these are units
            table = table.select_rows(list(table.rows)[1:])
        values = parse_finite_columns(table, names)
        parameter_indices = set(map(table.find_column, names))
        candidates = [
            name
            for index, name in enumerate(table.header)
            if index not in parameter_indices
            and any(pattern.fullmatch(normalise_name(name)) for pattern in (_LOG_WEIGHT, _POSSIBLE_WEIGHT))
        ]
        if len(candidates) > 1:
            raise InputError(f"columns {format_names(candidates)} could all be weights. Keep one")
        if not candidates:
            return Draws(values)
        return Draws(values, _read_weights(table, candidates[0]), candidates[0])


def _read_weights(table: Table, name: str) -> np.ndarray:
    (weights,) = parse_finite_columns(table, [name]).T
    if _LOG_WEIGHT.fullmatch(normalise_name(name)):
        return np.exp(weights - weights.max())
    if not _WEIGHT.fullmatch(normalise_name(name)) and not math.isclose(weights.sum(), 1, rel_tol=1e-3):
        raise InputError(f"column {name!r} could hold weights. If it does, name it weight; otherwise remove it")
    if weights.min() < 0 or not weights.any():
        raise InputError(f"the weights in column {name!r} must not be negative or all zero")
    return weights


def is_draws_file(path: Path, names: Sequence[str]) -> bool:
    """Whether a file is as `sbicompare infer` writes it: the header `names`, rows of numbers, and nothing else."""
    try:
        with open_table(path, names) as table:
            row_count = len(parse_finite_columns(table, names))
    except InputError:
        return False
    has_only_draws = len(path.read_bytes().splitlines()) == row_count + 1
    header = [name.removeprefix("'") for name in table.header]
    return header == list(names) and row_count >= MIN_DRAWS and has_only_draws
