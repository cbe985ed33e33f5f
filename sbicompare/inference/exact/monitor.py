"""The progress of a long run, on standard error."""

import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from sbicompare.core.formatting import format_duration
from sbicompare.core.progress import progress_listener

FIRST_REPORT_SECONDS, REPORT_INTERVAL_SECONDS = 20.0, 30.0
_RECENT_CALL_COUNT = 8


class Monitor:
    """Converts the work that a sampler has left into time, at the speed of the latest calls of the likelihood."""

    def __init__(self, title: str) -> None:
        self.title, self.stage = title, "running"
        self._remaining_work: float | None = None
        self._recent_calls = deque[tuple[float, float]](maxlen=_RECENT_CALL_COUNT)

    def set_stage(self, stage: str, remaining_work: float | None) -> None:
        """Receive a call of `report_progress`."""
        self.stage, self._remaining_work = stage, remaining_work

    def record_work(self, work: float, seconds: float | None) -> None:
        """Subtract `work`, in evaluations times particles, that took `seconds` or was read from a checkpoint."""
        if self._remaining_work is not None:
            self._remaining_work -= work
        if seconds is not None:
            self._recent_calls.append((work, seconds))

    def format_status(self) -> str:
        """Return the stage, with the time left if it can be estimated."""
        status, calls, remaining_work = f"{self.title}: {self.stage}", list(self._recent_calls), self._remaining_work
        if not calls or remaining_work is None or remaining_work <= 0:
            return status
        work, seconds = map(sum, zip(*calls))
        return f"{status}; about {format_duration(max(1.0, remaining_work * seconds / work))} left"

    @contextmanager
    def show_progress(self) -> Iterator[None]:
        """Print the status at intervals during the block. A short block prints nothing."""
        finished = threading.Event()

        def print_until_finished() -> None:
            timeout = FIRST_REPORT_SECONDS
            while not finished.wait(timeout):
                print(self.format_status(), file=sys.stderr, flush=True)
                timeout = REPORT_INTERVAL_SECONDS

        thread = threading.Thread(target=print_until_finished, daemon=True)
        thread.start()
        try:
            with progress_listener.set(self.set_stage):
                yield
        finally:
            finished.set()
            thread.join()
