"""A simulator's output, when its columns have names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas

from sbicompare.core.errors import InputError
from sbicompare.data.formats.frames import get_named_columns, is_frame
from sbicompare.data.tables import Table, format_names


def order_simulator_output(output: Any, columns: Sequence[str]) -> Any:
    """Put a simulator's named outputs in the order of the task's columns, matching names as the data reader does.

    Arguments:
        output: What the simulator returned. A DataFrame, a Series with text labels, a dictionary of arrays of one
            shape and a structured array are ordered by name. Anything else is returned as it is.
        columns: The task's columns. Other names in the output are left out. Without any, its own order is kept.

    Returns:
        An array [..., len(columns)], without the last axis if there is one column.
    """
    if isinstance(output, pandas.Series | pandas.DataFrame):
        labels = output.index if isinstance(output, pandas.Series) else output.columns
        if not any(isinstance(label, str) for label in labels):
            return output
        for label, count in Counter(labels).items():
            if count > 1:
                raise InputError(f"The simulator's output has {count} columns named {label!r}.")
        output = dict(output.items())
    elif not is_frame(output):
        return output
    arrays: Mapping[str, Any] = get_named_columns(output)
    header = Table(list(arrays), {})
    selected = []
    for name in columns or arrays:
        if (index := header.find_column(name)) is None:
            raise InputError(f"The simulator's output has no column {name!r}. It has {format_names(arrays)}.")
        selected.append(np.asarray(arrays[header.header[index]]))
    if len(shapes := {array.shape for array in selected}) != 1:
        raise InputError(f"The simulator's named outputs must have one shape, but they have {sorted(shapes)}.")
    return selected[0] if len(selected) == 1 else np.stack(selected, -1)
