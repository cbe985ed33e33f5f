"""The parent's side of `scripts/worker.py`: starting another interpreter, answering it and stopping it."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch

from sbicompare.core.errors import InferenceError, InputError
from sbicompare.methods.external.scripts import worker
from sbicompare.methods.external.scripts.worker import Arrays

Callbacks = Mapping[str, Callable[..., Mapping[str, Any]]]
"""By name, the functions that a script may call. Each takes arrays as keyword arguments, and returns arrays."""

_VERSION_PROGRAM = "import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))"
_VERSION_TIMEOUT_SECONDS = 60
_EXIT_TIMEOUT_SECONDS = 5
_STDERR_TAIL_BYTES = 2000


def _make_child_environment() -> dict[str, str]:
    """The parent's variables, without those that configure the parent's interpreter, such as PYTHONPATH."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("PYTHON") or name in ("PYTHONNOUSERSITE", "PYTHONUSERBASE")
    }
    return inherited | {
        "PYTHONSAFEPATH": "1",  # neither the script's directory nor the working directory is on sys.path
        "PYTHONHASHSEED": "0",
        "PYTHONIOENCODING": "utf-8",
        "PYTHONUNBUFFERED": "1",
        "MPLBACKEND": "agg",  # Jupyter sets a backend that the child's environment may lack
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }


def read_package_version(python: str, package: str) -> str:
    """Return the version of `package` in the environment of the interpreter `python`, without importing it.

    Raises:
        InputError: The interpreter cannot be started, or the package is not installed.
    """
    try:
        completed = subprocess.run(
            [python, "-c", _VERSION_PROGRAM, package],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=_make_child_environment(),
            timeout=_VERSION_TIMEOUT_SECONDS,
        )
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise InputError(f"Cannot run the interpreter python={python!r}: {error}.") from error
    if "PackageNotFoundError" in completed.stderr:
        raise InputError(f"{package} is not installed for python={python!r}.")
    if completed.returncode or not completed.stdout.strip():
        stderr = completed.stderr[-_STDERR_TAIL_BYTES:].strip()
        raise InputError(f"python={python!r} is not a working Python interpreter. Its standard error: {stderr!r}.")
    return completed.stdout.split()[-1]


def call_script(
    python: str, script: Path, package: str, function_name: str, arguments: Mapping[str, Any], callbacks: Callbacks
) -> Arrays:
    """Call a function of `script` in a new process of `python`, which has ended by the time this returns or raises.

    Args:
        python: The path of the interpreter.
        script: The file that defines `function_name(callback, **arguments)`.
        package: The distribution that the script imports. The result holds its `version`.
        function_name: The function to call.
        arguments: Its keyword arguments: arrays, numbers and strings.
        callbacks: The functions that the script may call. An exception in one propagates unchanged.

    Raises:
        InferenceError: The child ended without a result. The message has the end of its standard error.
    """
    with tempfile.TemporaryFile() as stderr:  # it has no directory entry, so even SIGKILL leaves nothing behind
        try:
            process = subprocess.Popen(
                [python, worker.__file__, script, package],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=_make_child_environment(),
            )
        except OSError as error:
            raise InputError(f"Cannot run the interpreter python={python!r}: {error}.") from error
        assert process.stdin and process.stdout
        try:
            result = _exchange_messages(process.stdout, process.stdin, function_name, arguments, callbacks)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_TIMEOUT_SECONDS)  # lets the package's exit handlers run
        finally:
            process.kill()
            process.wait()
            process.stdout.close()
            with suppress(OSError):
                process.stdin.close()
        if result is None:
            stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - _STDERR_TAIL_BYTES))
            tail = stderr.read().decode(errors="replace").strip()
            status = f"signal {-process.returncode}" if process.returncode < 0 else f"exit code {process.returncode}"
            raise InferenceError(
                f"{package} stopped with {status} under python={python!r}. "
                + (f"The end of its standard error:\n{tail}" if tail else "It wrote nothing to standard error.")
            )
        return result


def _exchange_messages(
    incoming: IO[bytes], outgoing: IO[bytes], name: str, arrays: Mapping[str, Any], callbacks: Callbacks
) -> Arrays | None:
    """Return the child's result, or None if it closed the pipes first."""
    # A wrapper script or sitecustomize may print before the worker starts.
    if not any(line.endswith(worker.HANDSHAKE) for line in incoming):
        return None
    while True:
        try:
            worker.write_message(outgoing, name, arrays)
            name, request = worker.read_message(incoming)
        except EOFError, OSError:
            return None
        if name == worker.RESULT:
            return request
        arrays = callbacks[name](**request)
