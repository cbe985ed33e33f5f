"""How a sampler tells whoever runs it how much work remains."""

from collections.abc import Callable
from contextvars import ContextVar

progress_listener = ContextVar[Callable[[str, float | None], None] | None]("progress_listener", default=None)


def report_progress(stage: str, remaining_work: float | None = None) -> None:
    """Describe the current `stage`. `remaining_work` is the likelihood evaluations left, times their particles."""
    if listener := progress_listener.get():
        listener(stage, remaining_work)
