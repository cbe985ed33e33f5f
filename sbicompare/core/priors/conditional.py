"""Entries of a prior that depend on earlier ones."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from sbicompare.core.errors import InputError, wrap_user_errors
from sbicompare.core.priors.blocks import Marginals, QuantileBlock
from sbicompare.core.priors.conversion import SCIPY_EQUIVALENTS, unwrap_independent


@dataclass(frozen=True)
class Conditional:
    """A distribution given earlier entries. Its map to a standard normal goes through the conditional CDF.

    `function` takes the values of `parents` as float64 tensors, [n] or [n, size] each, and returns a torch
    distribution with batch shape [n] or [n, size].
    """

    parents: tuple[str, ...]
    function: Callable[..., Any]

    @classmethod
    def from_function(cls, function: Callable[..., Any]) -> Self:
        """The parents are the function's arguments that have no default, as in `lambda low: Uniform(low, 1)`."""
        parameters = inspect.signature(function).parameters.values()
        return cls(tuple(each.name for each in parameters if each.default is each.empty), function)

    def make_block(self, parent_values: Sequence[Tensor], row_count: int) -> QuantileBlock:
        """The block of `row_count` rows, given each parent's values [row_count, size]."""
        with wrap_user_errors("its function", InputError):
            distribution = unwrap_independent(self.function(*(each.squeeze(1).clone() for each in parent_values)))
        if type(distribution) not in SCIPY_EQUIVALENTS:
            choices = ", ".join(kind.__name__ for kind in SCIPY_EQUIVALENTS)
            raise InputError(f"its function returned a {type(distribution).__name__}, and not one of {choices}")
        if distribution.batch_shape[:1] not in ((), (row_count,)):
            raise InputError(f"its function returned batch shape {list(distribution.batch_shape)} for {row_count} rows")
        names, make_frozen = SCIPY_EQUIVALENTS[type(distribution)]
        arguments = (torch.atleast_1d(getattr(distribution, name).detach().double()) for name in names)
        columns = (each.reshape(len(each), -1).expand(row_count, -1).numpy() for each in arguments)
        return QuantileBlock(Marginals.from_frozen(make_frozen(*columns)))
