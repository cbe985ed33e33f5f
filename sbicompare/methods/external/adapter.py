"""What all external methods share: the choice of interpreter, the package's version, and calls to its script."""

import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch

from sbicompare.core.errors import InferenceError, InputError, UnsupportedError
from sbicompare.core.method import Problem
from sbicompare.methods.external.process import Callbacks, call_script, read_package_version
from sbicompare.methods.external.scripts.worker import Arrays

SCRIPT_DIRECTORY = Path(__file__).with_name("scripts")


@dataclass(frozen=True, kw_only=True)
class ExternalMethod:
    """A method that another package implements, run by the interpreter of that package's own environment.

    Args:
        python: The interpreter's path, or its name on PATH. The default is the environment variable
            SBICOMPARE_<PACKAGE>_PYTHON, and without that the current interpreter.
    """

    python: str | os.PathLike[str] | None = None
    version: str | None = field(default=None, init=False)
    """The installed version of the package. As a field, it is part of a study's cache key."""

    package: ClassVar[str]
    """The distribution's name."""
    script: ClassVar[Path]
    requirements: ClassVar[str]
    """The arguments of `pip install` that set up the environment."""

    def __post_init__(self) -> None:
        python = (os.environ.get(self._variable_name) or sys.executable) if self.python is None else self.python
        if not isinstance(python, str | os.PathLike) or not os.fspath(python):
            raise InputError(f"python must be the path of an interpreter, such as 'env/bin/python', not {python!r}.")
        path = os.path.expanduser(python)
        # Symbolic links stay unresolved: a virtual environment's interpreter is a link to one outside it.
        object.__setattr__(self, "python", str(Path(shutil.which(path) or path).absolute()))
        # A method is built with its defaults before its options are applied, so `check_budget` reports the failure.
        with suppress(InputError):
            self._require_package()

    @property
    def _variable_name(self) -> str:
        return f"SBICOMPARE_{self.package.upper()}_PYTHON"

    def _require_package(self) -> None:
        if self.version is not None:
            return
        try:
            object.__setattr__(self, "version", read_package_version(str(self.python), self.package))
        except InputError as error:
            directory = f"{self.package}-env"
            raise InputError(
                f"{error} To create an environment, run: python3.13 -m venv {directory} && "
                f"{directory}/bin/pip install {self.requirements}\n"
                f"Then pass python='{directory}/bin/python', or set {self._variable_name} to that path."
            ) from error

    def check_budget(self, budget: int) -> None:
        """Raise InputError, before anything is simulated, if the method cannot run in its environment."""
        self._require_package()

    def check_problem(self, problem: Problem) -> None:
        """Raise UnsupportedError if the task has an embedding: a torch module cannot be sent as arrays."""
        if problem.embedding:
            raise UnsupportedError(f"{self.package} cannot use a task's embedding. Pass summaries= instead.")

    def describe_package(self) -> dict[str, Any]:
        """Return the entries of `Posterior.info` that identify the package."""
        return {"package": self.package, "version": self.version}

    def call_function(self, name: str, arguments: Mapping[str, Any], callbacks: Callbacks = frozendict()) -> Arrays:
        """Call the script's function `name` with `arguments` and a `seed` drawn from torch's global generator."""
        self._require_package()
        arguments = {**arguments, "seed": int(torch.randint(2**31, ()))}
        result = call_script(str(self.python), self.script, self.package, name, arguments, callbacks)
        if (version := result.pop("version")) != self.version:
            raise InferenceError(
                f"python={self.python!r} has {self.package} {version}, but had {self.version} when the method was "
                "configured. Configure the method again, and use the same version on every worker."
            )
        return result
