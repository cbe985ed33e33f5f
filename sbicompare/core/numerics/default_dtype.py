"""The package's own code runs with torch's default dtype at float32, and users' code with the one that they set."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import torch

_caller_dtype = ContextVar[torch.dtype | None]("caller_dtype", default=None)


def get_caller_dtype() -> torch.dtype:
    """The default dtype outside the package's scopes."""
    return _caller_dtype.get() or torch.get_default_dtype()


@contextmanager
def use_default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Set torch's default dtype within the block."""
    previous, token = torch.get_default_dtype(), _caller_dtype.set(get_caller_dtype())
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
        _caller_dtype.reset(token)


def use_caller_dtype() -> AbstractContextManager[None]:
    """Restore the caller's default dtype within the block."""
    return use_default_dtype(get_caller_dtype())
