"""The main loop of a worker process. It imports nothing heavy until it gets a request.

Messages are pickles on the standard streams. A request is a pickled function that returns an iterable, and then
None for each item to compute. Each reply is a pickled pair: whether it succeeded, and the item or the exception.
"""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import psutil

IDLE_TIMEOUT = 120.0
"""Seconds without a request, after which a worker exits."""
is_worker = False


def kill_process_tree(pid: int) -> None:
    """Kill a worker, and every process that it started."""
    processes = []
    with contextlib.suppress(psutil.Error):
        processes = psutil.Process(pid).children(recursive=True)
        if pid != os.getpid():  # first, or it would report the death of its children as a result
            processes.insert(0, psutil.Process(pid))
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    with contextlib.suppress(OSError):
        if os.name == "posix":
            os.killpg(pid, signal.SIGKILL)  # the group includes orphans
        else:
            os.kill(pid, signal.SIGTERM)


class _Watchdog(threading.Thread):
    """Ends the process when its parent has died, or when it has been idle for too long."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.parent, self.deadline = psutil.Process(os.getppid()), float("inf")

    def run(self) -> None:
        with contextlib.suppress(psutil.Error):
            while self.parent.status() != psutil.STATUS_ZOMBIE and time.monotonic() < self.deadline:
                time.sleep(0.5)
        kill_process_tree(os.getpid())


def serve_requests() -> None:
    """Answer requests from standard input until it closes."""
    global is_worker
    is_worker = True
    # Users' code must not read or write the message streams, so its output goes to standard error.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    watchdog, items = _Watchdog(), iter(())
    watchdog.start()
    while True:
        watchdog.deadline = time.monotonic() + IDLE_TIMEOUT
        try:
            request = pickle.load(requests)
        except EOFError:
            return
        watchdog.deadline = float("inf")
        try:
            if request is not None:
                items = _start_request(request)
            reply = pickle.dumps((True, next(items) if request is None else None))
        except (Exception, SystemExit) as error:
            reply = pickle.dumps((False, _make_picklable(error)))
        sys.stdout.flush()
        pickle.dump(reply, replies)
        replies.flush()


def _start_request(request: bytes) -> Iterator[Any]:
    return iter(pickle.loads(request)())


def _make_picklable(error: BaseException) -> Exception:
    with contextlib.suppress(Exception):
        if isinstance(error, Exception) and type(error).__module__.partition(".")[0] in ("builtins", "sbicompare"):
            return pickle.loads(pickle.dumps(error))
    return RuntimeError(f"{type(error).__name__}: {error}")
