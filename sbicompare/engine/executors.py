"""Where work runs: in this process, in local workers, or on a Dask cluster."""

import os
import secrets
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
import torch

from sbicompare.core.errors import InputError, require_extra
from sbicompare.core.inspection.snapshot import Snapshot, Tree
from sbicompare.core.inspection.user_modules import list_user_modules
from sbicompare.core.numerics.default_dtype import get_caller_dtype
from sbicompare.engine import worker
from sbicompare.engine.pool import RequestOutcome, close_pool, get_pool, run_in_pool
from sbicompare.engine.serialisation import serialise_value
from sbicompare.engine.threads import use_single_thread

Request = Callable[[], Iterable[Any]]


@dataclass
class Workers:
    """Runs requests: functions that return an iterable of results.

    Attributes:
        submit_request: Starts a pickled request with a timeout for each result. None runs requests in this process.
        count_threads: The number of requests that can run at once, which on a cluster may change.
        embedded_modules: Users' modules that are pickled into each request, and not imported by the worker.
        remote: Whether workers may be on machines with other files.
    """

    submit_request: Callable[[bytes, Sequence[float | None]], Future[RequestOutcome]] | None = None
    count_threads: Callable[[], int] = lambda: 1
    embedded_modules: Sequence[ModuleType] = ()
    remote: bool = False

    def submit(self, request: Request, timeouts: Sequence[float | None]) -> Future[RequestOutcome]:
        if self.submit_request is None:
            future = Future[RequestOutcome]()
            with use_single_thread():
                future.set_result(RequestOutcome(list(request())))
            return future
        try:
            pickled = serialise_value(partial(_start_request, request, get_caller_dtype()), self.embedded_modules)
        except Exception as error:
            raise InputError(
                f"The task or a method cannot be pickled for a worker ({error}). Run without worker processes."
            ) from error
        return self.submit_request(pickled, timeouts)

    def call[Result](self, function: Callable[[], Result], timeout: float | None = None) -> Result:
        """The result of `function` in a worker. Raises its exception, or ProcessError on a crash or a timeout."""
        return _get_result(self.submit(partial(_yield_result, function), [timeout]))

    def map[Result](self, functions: Sequence[Callable[[], Result]]) -> list[Result]:
        """The results of `functions`, computed in parallel."""
        futures, window = list[Future[RequestOutcome]](), 4 * self.count_threads()
        for index, function in enumerate(functions):
            if index >= window:  # bounds the memory of pickled requests
                _get_result(futures[index - window])
            futures.append(self.submit(partial(_yield_result, function), [None]))
        return [_get_result(future) for future in futures]

    def synchronise_modules(self, value: Any) -> None:
        """Embed users' modules if a worker that imports them would get another `value`, as after an assignment."""
        if self.submit_request is None or set(modules := list_user_modules()) <= set(self.embedded_modules):
            return
        if self.call(partial(_take_snapshot, value)) != _take_snapshot(value):
            try:
                serialise_value(value, modules)
            except Exception:  # the difference may be a handle that each process has to make for itself
                return
            self.embedded_modules = modules


def _start_request(request: Request, default_dtype: torch.dtype) -> Iterable[Any]:
    torch.set_default_dtype(default_dtype)
    return request()


def _yield_result(function: Callable[[], Any]) -> Iterator[Any]:
    yield function()


def _take_snapshot(value: Any) -> Tree:
    return Snapshot(value).tree


def _get_result(future: Future[RequestOutcome]) -> Any:
    outcome = future.result()
    if outcome.error:
        raise outcome.error
    return outcome.results[0]


def _get_modification_time(module: ModuleType) -> float:
    path = Path(str(module.__file__))
    return path.stat().st_mtime if path.exists() else float("inf")


@contextmanager
def start_local_workers(count: int, reuse: bool = False) -> Iterator[Workers]:
    """`count` worker processes, which start on demand. With 0, or inside a worker, work runs in this process.

    They are killed after the block. With `reuse`, they stay for a later block while nothing that they read changes.
    """
    if count == 0 or worker.is_worker:
        yield Workers()
        return
    modules, started = list_user_modules(), psutil.Process().create_time()
    # A worker would import other code from these files than this process holds.
    edited = [module for module in modules if _get_modification_time(module) > started]
    name = secrets.token_hex()
    if reuse:
        name = repr((sys.path, os.getcwd(), sorted(os.environ.items()), [*map(_get_modification_time, edited)]))
    threads = ThreadPoolExecutor(count)
    try:
        pool = get_pool(name)
        yield Workers(lambda *request: threads.submit(pool.run_request, *request), lambda: count, edited)
    except BaseException:
        reuse = False
        raise
    finally:
        if not reuse:
            close_pool(name)
        threads.shutdown(cancel_futures=True)


@contextmanager
def connect_dask_workers(scheduler: Any) -> Iterator[Workers]:
    """`scheduler` is an address or a cluster. Users' own modules are embedded, as no files are shared."""
    distributed = require_extra("distributed", "dask", "A Dask scheduler")
    try:
        client = distributed.Client(scheduler, timeout=15, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot reach the Dask scheduler at {scheduler}: {error}") from error
    executor = client.get_executor(pure=False)
    with client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        submit = partial(executor.submit, run_in_pool, secrets.token_hex())
        yield Workers(submit, lambda: sum(client.nthreads().values()), list_user_modules(), remote=True)
