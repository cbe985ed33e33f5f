"""The wall time and peak memory of a command or a function call, in a separate single-threaded process."""

import contextlib
import inspect
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

_POLL_INTERVAL_SECONDS = 0.02


def measure_command(
    command: list[str], working_directory: Path | str, include_children: bool = True
) -> tuple[dict[str, Any], str]:
    """Run `command`, and raise CalledProcessError if it fails.

    Args:
        command: The program and its arguments.
        working_directory: Where it runs.
        include_children: Whether the resident set size is summed over its child processes too.

    Returns:
        Its "seconds" and "peak_mb", and its standard output.
    """
    start_time, peak_bytes = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, cwd=working_directory, stdout=output, env=os.environ | {"OMP_NUM_THREADS": "1"})
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                children = process.children(recursive=True) if include_children else []
                peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in (process, *children)))
            time.sleep(_POLL_INTERVAL_SECONDS)
        seconds = time.perf_counter() - start_time
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return {"seconds": seconds, "peak_mb": round(peak_bytes / 1e6)}, output.read()


def measure_call(function: Callable[..., dict[str, Any]], *arguments: object) -> dict[str, Any]:
    """The row that `function(*arguments)` returns in a new process, and the "peak_mb" of that process alone.

    `function` is at the top level of a script, and each argument is a literal.
    """
    script = Path(inspect.getfile(function)).resolve()
    code = f"import json, {script.stem}; print(json.dumps({script.stem}.{function.__name__}{arguments!r}))"
    costs, output = measure_command([sys.executable, "-c", code], script.parent, include_children=False)
    return json.loads(output) | {"peak_mb": costs["peak_mb"]}


def time_call(function: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    """The wall time of one call in this process, in seconds."""
    start_time = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start_time
