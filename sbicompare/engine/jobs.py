"""A job, and how a group of jobs runs in one process."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sbicompare.core.errors import InferenceError, InputError, UnsupportedError
from sbicompare.core.storage import Record, encode_record, load_record


@dataclass(frozen=True, eq=False)
class Job:
    """One stored result of a study.

    Attributes:
        stage: Its row in a dry run's table.
        key: Its name in the store, which changes with anything that its result depends on.
        function: From the records of `parents` and then `optional_parents`, to its own.
        parents: Jobs that must have succeeded.
        optional_parents: Jobs that must have ended, perhaps in failure.
        prerequisite: A job that must have succeeded, but whose result is not needed.
        stored: If False, `function` returns any object, and its children run in the same process.
        timeout: In seconds.
        verify_worker: Runs first on a remote worker, and raises if that worker would compute something else.
        simulations, seconds: Estimates of its cost. Jobs that start the longest chains run first.
    """

    stage: str
    key: str
    label: str
    seed: int
    function: Callable[..., Any]
    parents: tuple[Job, ...] = ()
    optional_parents: tuple[Job, ...] = ()
    prerequisite: Job | None = None
    stored: bool = True
    timeout: float | None = None
    verify_worker: Callable[[], None] | None = None
    simulations: int = 0
    seconds: float = 0.0

    @property
    def requirements(self) -> tuple[Job, ...]:
        return (*self.parents, self.prerequisite) if self.prerequisite else self.parents

    @property
    def dependencies(self) -> tuple[Job, ...]:
        return (*self.requirements, *self.optional_parents)


class JobResult(NamedTuple):
    """What a worker returns for one job."""

    contents: bytes
    """An encoded record."""
    status: str
    """"ok", "failed" or "unsupported"."""


def encode_failure(seed: int, status: str, reason: str) -> JobResult:
    """The result of a job that has no value, with its status and reason."""
    return JobResult(encode_record(Record({"seed": seed, "status": status, "reason": reason}, {})), status)


def encode_error(seed: int, error: BaseException) -> JobResult:
    """The result of a job that raised `error`."""
    reason = str(error) if isinstance(error, InputError | InferenceError) else f"{type(error).__name__}: {error}"
    return encode_failure(seed, "unsupported" if isinstance(error, UnsupportedError) else "failed", reason)


class JobCall(NamedTuple):
    """What a worker needs of a job. Unlike a `Job`, it refers to no other job."""

    key: str
    seed: int
    function: Callable[..., Any]
    input_keys: list[str]
    stored: bool
    verify_worker: Callable[[], None] | None


def execute_calls(calls: Sequence[JobCall], inputs: dict[str, bytes]) -> Iterator[JobResult]:
    """Each call's result in turn, given the encoded records that they read. An exception is a result too."""
    values: dict[str, Any] = {key: load_record(io.BytesIO(contents)) for key, contents in inputs.items()}
    parent_failure: JobResult | None = None
    for call in calls:
        if parent_failure:
            yield parent_failure
            continue
        try:
            if call.verify_worker:
                call.verify_worker()
            value = call.function(*(values[key] for key in call.input_keys))
            if call.stored:
                header = value.header | {"seed": call.seed, "status": "ok"}
                result = JobResult(encode_record(Record(header, value.arrays)), "ok")
            else:
                values[call.key], result = value, JobResult(b"", "ok")
        except (Exception, SystemExit) as error:
            result = encode_error(call.seed, error)
            parent_failure = None if call.stored else result
        yield result
