"""Constants with one or two group axes, such as a contact matrix, read from a CSV file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sbicompare.core.errors import InputError
from sbicompare.models.compartments.expressions import normalise_name

MAX_FILE_BYTES = 50_000_000


def read_array(path: Path, axes: Sequence[Sequence[str]]) -> list[Any]:
    """Nested lists of numbers, in the order of the levels.

    The rows are the first axis. A header row and a first column of labels are optional; where present, they must
    be the levels, in any order.

    Arguments:
        path: A comma-separated file.
        axes: The levels of each axis.
    """
    if len(axes) not in (1, 2):
        raise InputError(f"a CSV file supplies one or two groups, not {len(axes)}")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"it is larger than {MAX_FILE_BYTES:,} bytes")
        cells = pd.read_csv(path, header=None, dtype=str, keep_default_na=False, encoding="utf-8-sig").to_numpy()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path.name}: {error}") from error
    shape = [len(levels) for levels in axes]
    if len(axes) == 1 and cells.shape[1] == shape[0] and len(cells) <= 2 < shape[0]:
        cells = cells.T  # a vector written as a row
    header_count, label_count = len(cells) - shape[0], cells.shape[1] - (shape[1] if len(axes) == 2 else 1)
    if header_count not in (0, 1) or label_count not in (0, 1):
        raise InputError(
            f"{path.name} has {len(cells)} rows of {cells.shape[1]} comma-separated cells; expected "
            f"{' x '.join(map(str, shape))} numbers, with or without a header and a column of labels"
        )
    values = cells[header_count:, label_count:]
    if label_count:
        values = values[_match_labels(cells[header_count:, 0], axes[0], f"the first column of {path.name}")]
    if header_count and len(axes) == 2:
        order = _match_labels(cells[0, label_count:], axes[1], f"the header of {path.name}")
        # The unlabelled rows of a square matrix are in the order of its columns.
        values = values[order][:, order] if not label_count and axes[0] == axes[1] else values[:, order]
    elif label_count and len(axes) == 2 and axes[0] == axes[1]:
        values = values[:, _match_labels(cells[:, 0], axes[1], path.name)]
    elif header_count and not label_count and np.isfinite(pd.to_numeric(cells[0, 0], errors="coerce")):
        raise InputError(f"{path.name} has {len(cells)} numbers; expected {shape[0]}")
    numbers = pd.to_numeric(values.ravel(), errors="coerce").astype(np.float64)
    for cell in values.ravel()[~np.isfinite(numbers)][:1]:
        raise InputError(f"{path.name} has the cell {cell!r}, which is not a finite number")
    return numbers.reshape(shape).tolist()


def _match_labels(cells: Sequence[str], levels: Sequence[str], source: str) -> list[int]:
    """The index in `cells` of each level."""
    indices = {normalise_name(cell.strip()): index for index, cell in enumerate(cells)}
    for level in levels:
        if normalise_name(level) not in indices:
            raise InputError(f"{source} lacks the level {level!r}; it has {', '.join(cells[:20])}")
    return [indices[normalise_name(level)] for level in levels]
