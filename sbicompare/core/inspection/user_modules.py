"""Tells users' own modules from installed libraries."""

import functools
import site
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[2]
_LIBRARY_DIRECTORIES = [
    Path(directory).resolve()
    for directory in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
]


@functools.cache
def _list_installed_names(directory: Path) -> frozenset[str]:
    """The top-level files and packages that an installer put into `directory`, such as an entry of PYTHONPATH."""
    records = (record.read_text(encoding="utf-8") for record in directory.glob("*.dist-info/RECORD"))
    return frozenset(line.partition(",")[0].partition("/")[0] for record in records for line in record.splitlines())


@functools.cache
def is_library_file(file: str) -> bool:
    """Whether it belongs to Python, to sbicompare or to an installed distribution."""
    path = Path(file).resolve()
    if any(map(path.is_relative_to, (PACKAGE_DIRECTORY, *_LIBRARY_DIRECTORIES))):
        return True
    return any(child.name in _list_installed_names(child.parent) for child in (path, *path.parents))


def is_user_module(module: object) -> bool:
    """Whether it is Python source that is not part of a library."""
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return isinstance(file, str) and file.endswith(".py") and not is_library_file(file)


def is_user_defined(definition: object) -> bool:
    """For a function or a class. Code from a notebook or a task file belongs to no importable module."""
    name = definition.__module__
    return name == "__main__" or name not in sys.modules or is_user_module(sys.modules[name])


def list_user_modules() -> list[ModuleType]:
    """Those that are imported."""
    return [module for name, module in list(sys.modules.items()) if is_user_module(module) and name == module.__name__]
