"""Which simulation-based inference method to trust on your problem, and at what cost."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sbicompare.api import *  # noqa: F403
else:
    # Torch takes seconds to load, and `sbicompare --help` does not need it.
    def __getattr__(name: str) -> Any:
        if name.startswith("_") and name != "__all__":
            raise AttributeError(name)
        return getattr(importlib.import_module("sbicompare.api"), name)

    def __dir__() -> list[str]:
        return __getattr__("__all__")
