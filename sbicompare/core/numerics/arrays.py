"""Users' arrays, of any library and numeric dtype, as tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbicompare.core.errors import InputError


def as_tensor(values: Any, what: str, dtype: torch.dtype = torch.float64) -> Tensor:
    """`values` on the CPU, with NaN where a masked array is masked. `what` names them in an InputError."""
    try:
        if values is None:
            raise TypeError("it is None")
        if values.is_complex() if isinstance(values, Tensor) else np.iscomplexobj(values):
            raise TypeError("it is complex: give the real and imaginary parts as separate values")
        if isinstance(values, Tensor):
            return values.detach().to("cpu", dtype)
        array = np.ma.filled(np.ma.array(values, dtype=np.float64), np.nan)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must be an array of real numbers ({error}).") from error
    return torch.from_numpy(array.copy()).to(dtype)


def compute_principal_axes(values: Tensor) -> tuple[Tensor, Tensor]:
    """The variances of rows [n, d] along their principal axes, smallest first, and those axes as columns."""
    return torch.linalg.eigh(torch.atleast_2d(values.T.cov()))


def standardise_columns(values: Tensor, like: Tensor | None = None) -> Tensor:
    """Columns shifted and scaled by the mean and sd of `like`, or their own. Constant ones become 0."""
    like = values if like is None else like
    spread = like.std(0)
    return (values - like.mean(0)) / spread.where(spread > 0, torch.inf)
