"""The exceptions and the warning of the public interface, and checks that raise them."""

import difflib
import importlib
import numbers
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

lazy from sbicompare.core.numerics.default_dtype import use_caller_dtype


class InputError(ValueError):
    """Something that the caller supplied cannot be used."""


class UnsupportedError(InputError):
    """The request is well formed, but this method or diagnostic does not apply to the task."""


class RepeatedNoiseError(InputError):
    """A simulator gives the same noise in every call, or in every row of a batch."""


class DamagedFileError(InputError):
    """A stored file cannot be read."""


class InferenceError(RuntimeError):
    """A run could not give a trustworthy answer."""


class ProcessError(InferenceError):
    """Code crashed, called `sys.exit` or ran past its time limit."""


class InferenceWarning(UserWarning):
    """A run gave a result that may be unreliable."""


@contextmanager
def wrap_user_errors(what: str, kind: type[Exception] = InferenceError) -> Iterator[None]:
    """Run a user's function with their default dtype. Its exception becomes a `kind` that names `what`."""
    try:
        with use_caller_dtype():
            yield
    except InputError, InferenceError:
        raise
    except (Exception, SystemExit) as error:
        raise kind(f"{what} raised {type(error).__name__}: {error}") from error


def make_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    choices = list(known)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices) or 'none'}.")


def validate_integer(name: str, value: object, minimum: int = 1, maximum: int = 10**8) -> int:
    """`value` as an int, which 1e4 can be too. Otherwise raises InputError, naming it `name`."""
    number: Any = value
    if (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and minimum <= number <= maximum
        and number % 1 == 0
    ):
        return int(number)
    raise InputError(f"{name} must be a whole number from {minimum:,} to {maximum:,}, not {value!r}.")


def require_extra(module: str, extra: str, needed_by: str) -> Any:
    """Import `module`, or raise InputError with the command that installs the `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{needed_by} needs the {extra!r} extra. In sbicompare's source directory, run: pip install '.[{extra}]'"
        ) from error


def require_budget(budget: int, minimum: int, method: str) -> None:
    """Raise InputError if `budget` is below the `minimum` that `method` needs."""
    if budget < minimum:
        raise InputError(f"A budget of {budget} is too small for {method}. The smallest workable budget is {minimum}.")
