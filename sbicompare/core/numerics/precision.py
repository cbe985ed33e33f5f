"""Users' functions get float64 tensors, unless they can take only float32."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sbicompare.core.errors import InputError

_DTYPE_MESSAGE = re.compile(r"dtype|double|float(32|64)", re.IGNORECASE)
_MAX_RELATIVE_ERROR = 0.01


def is_dtype_error(error: BaseException) -> bool:
    """Whether it looks like a mix of float64 with float32, as when theta meets a float32 matrix or network."""
    return _DTYPE_MESSAGE.search(str(error)) is not None


def round_to_float32(values: Tensor) -> Tensor:
    """`values` [n, ...] in float32. Raises InputError if rounding is not small beside the spread of the rows."""
    rounded = values.float()
    if values.ndim > 1 and len(values) > 1:
        spread, error = values.amax(0) - values.amin(0), (rounded - values).abs().amax(0)
        if (coarse := (spread > 0) & (error > _MAX_RELATIVE_ERROR * spread)).any():
            raise InputError(
                f"A function accepts only float32, which cannot resolve values near {values[0][coarse][0]:.10g} that "
                f"span {spread[coarse][0]:.3g}. Convert its weights and constants to float64."
            )
    return rounded


def call_with_precision_fallback(function: Callable[..., Any], *arguments: Tensor) -> Any:
    """`function` on copies of float64 `arguments` or, if it raises a dtype error, on float32 ones."""
    try:
        return function(*(argument.to(torch.float64, copy=True) for argument in arguments))
    except Exception as error:
        if not is_dtype_error(error):
            raise
    return function(*(round_to_float32(argument).clone() for argument in arguments))
