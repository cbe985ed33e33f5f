"""The files that users' code reads."""

import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from sbicompare.core.inspection.user_modules import is_library_file

_MAX_UNCACHED_BYTES = 10**6
_SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/", "/etc/")
_CODE_SUFFIXES = (".py", ".pyc", ".nbi", ".nbc")
_opened = ContextVar[dict[str, bool] | None]("opened", default=None)


def hash_file(path: str | os.PathLike[str]) -> str | None:
    """The SHA-256 of a regular file's contents, or None if there is no such file to read."""
    try:
        if not os.path.isfile(path):
            return None
        status = os.stat(path)
        compute = _compute_hash if status.st_size > _MAX_UNCACHED_BYTES else _compute_hash.__wrapped__
        return compute(os.path.abspath(path), status.st_size, status.st_ctime_ns)
    except OSError:
        return None


@functools.cache
def _compute_hash(path: str, size: int, change_time: int) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _record_open_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (opened := _opened.get()) is not None and not isinstance(arguments[0], int):
        path = os.fsdecode(arguments[0])
        opened[path] = opened.get(path, False) or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_record_open_event)


@contextmanager
def record_read_files() -> Iterator[dict[str, str]]:
    """A dictionary that, after the block, has the hash of each data file that Python opened only to read."""
    _install_audit_hook()
    hashes, opened = dict[str, str](), dict[str, bool]()
    with _opened.set(opened):
        yield hashes
    for path, written in opened.items():
        ignored = written or path.endswith(_CODE_SUFFIXES) or path.startswith(_SYSTEM_DIRECTORIES)
        if not ignored and not is_library_file(os.path.abspath(path)) and (digest := hash_file(path)):
            hashes[path] = digest
