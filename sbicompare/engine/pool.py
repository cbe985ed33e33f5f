"""The process pool. A worker can be killed at a timeout, can crash without harm, and has its own global generators."""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sbicompare.core.errors import ProcessError
from sbicompare.engine.worker import IDLE_TIMEOUT, kill_process_tree

_SINGLE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_START_WORKER = "import sys; sys.path[:] = sys.argv[1:]; from sbicompare.engine import worker; worker.serve_requests()"


@dataclass(frozen=True)
class RequestOutcome:
    """The results that a request gave, in order."""

    results: list[Any]
    error: Exception | None = None
    """What stopped the request before it had given all its results."""


class _WorkerProcess:
    def __init__(self) -> None:
        # In a session of its own, it does not get the terminal's Ctrl-C: the parent decides what to stop.
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START_WORKER, *map(os.fspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _SINGLE_THREAD,
            start_new_session=True,
        )
        self.last_used = time.monotonic()

    def exchange_message(self, message: bytes | None, timeout: float | None) -> Any:
        """Send a message and return the result, or raise the worker's exception or a ProcessError."""
        assert self.process.stdin and self.process.stdout
        started, timer = time.monotonic(), threading.Timer(timeout or 0, self.kill)
        if timeout:
            timer.start()
        try:
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()
            reply = pickle.load(self.process.stdout)
        except EOFError, OSError, pickle.UnpicklingError:
            if timeout and time.monotonic() - started >= timeout:
                raise ProcessError(f"It ran past the time limit of {timeout:.3g} s.") from None
            status = self.process.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise ProcessError(f"Its worker process died ({cause}).") from None
        finally:
            timer.cancel()
            self.last_used = time.monotonic()
        succeeded, value = pickle.loads(reply)
        if not succeeded:
            raise value
        return value

    def kill(self) -> None:
        kill_process_tree(self.process.pid)

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(OSError):
            self.process.__exit__(None, None, None)  # closes the pipes and reaps it

    @property
    def reusable(self) -> bool:
        return self.process.poll() is None and time.monotonic() - self.last_used < IDLE_TIMEOUT / 2


class ProcessPool:
    """Runs each request in an idle worker, or in a new one. Any number of threads may call it at once."""

    def __init__(self) -> None:
        self._lock, self._closed = threading.Lock(), False
        self._idle: list[_WorkerProcess] = []
        self._busy: set[_WorkerProcess] = set()

    def run_request(self, request: bytes, timeouts: Sequence[float | None]) -> RequestOutcome:
        """`request` is a pickled function that returns an iterable with an item for each of `timeouts`.

        Each timeout is in seconds. Starting the worker and unpickling the request do not count.
        """
        worker, results, succeeded = self._acquire_worker(), [], False
        try:
            worker.exchange_message(request, None)
            for timeout in timeouts:
                results.append(worker.exchange_message(None, timeout))
            succeeded = True
            return RequestOutcome(results)
        except Exception as error:
            return RequestOutcome(results, error)
        finally:
            with self._lock:
                self._busy.discard(worker)
                if succeeded and not self._closed:
                    self._idle.append(worker)
                else:
                    worker.close()

    def _acquire_worker(self) -> _WorkerProcess:
        with self._lock:
            if self._closed:
                raise ProcessError("The process pool was closed.")
            while self._idle and not self._idle[-1].reusable:
                self._idle.pop().close()
            worker = self._idle.pop() if self._idle else _WorkerProcess()
            self._busy.add(worker)
            return worker

    def close(self) -> None:
        """Kill every worker. Requests in progress end with a ProcessError."""
        with self._lock:
            self._closed = True
            for worker in self._busy:
                worker.kill()
            while self._idle:
                self._idle.pop().close()


_pools: dict[str, ProcessPool] = {}


def get_pool(name: str) -> ProcessPool:
    """This process's pool of that name. Pools share no workers, as a worker keeps the modules that it imported."""
    return _pools.setdefault(name, ProcessPool())


def close_pool(name: str) -> None:
    """Kill the workers of the pool of that name, if there is one."""
    if pool := _pools.pop(name, None):
        pool.close()


def run_in_pool(name: str, request: bytes, timeouts: Sequence[float | None]) -> RequestOutcome:
    """What a local thread and a Dask worker both call."""
    return get_pool(name).run_request(request, timeouts)


@atexit.register
def _close_all_pools() -> None:
    for name in list(_pools):
        close_pool(name)
