"""Everything that a function or an object can reach, as a tree of strings.

Users' code is described by its source, and followed through the globals, closures and attributes that it names.
Libraries' code is described by its name alone.
"""

import contextlib
import copyreg
import enum
import functools
import hashlib
import importlib.util
import inspect
import io
import logging
import numbers
import os
import pickle
import secrets
from collections import deque
from collections.abc import Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn import UninitializedBuffer, UninitializedParameter

from sbicompare.core.inspection.files import hash_file
from sbicompare.core.inspection.source import UNAVAILABLE, get_source, walk_code
from sbicompare.core.inspection.user_modules import is_library_file, is_user_defined, is_user_module
from sbicompare.core.randomness.generators import GLOBAL_GENERATORS, Generator

type Tree = str | dict[str, Tree]
type TreePath = tuple[str, ...]

_SCALARS = (type(None), numbers.Number, bytes, range, slice, np.generic, np.dtype, torch.dtype, torch.device)
_GENERATED_ATTRIBUTES = ("_abc_impl", "_is_protocol", "_value2member_map_", "_member_map_")
_MAX_PATH_LENGTH = 1000


class Snapshot:
    """The state of `value` at this moment.

    Attributes:
        tree: Equal for two values only if their code, constants and named files are equal.
        generators: The random generators that it holds, apart from the global ones. Their states are not in `tree`.
        numba_names: The global names that its numba-compiled functions use.
        files: The hash of each file that one of its strings or paths names.
        complete: False if some code had no source. `tree` is then valid in this process only.
    """

    def __init__(self, value: Any, hash_contents: bool = True) -> None:
        self.generators: list[Generator] = []
        self.numba_names: set[str] = set()
        self.files: dict[str, str] = {}
        self.complete, self._hash_contents = True, hash_contents
        self._visited: dict[int, tuple[TreePath, Any]] = {}
        try:
            self.tree = self._describe_value(value, ())
        except RecursionError:
            self.tree, self.complete = UNAVAILABLE + secrets.token_hex(), False

    def _describe_items(self, items: Mapping[str, Any], path: TreePath) -> dict[str, Tree]:
        return {key: self._describe_value(value, (*path, key)) for key, value in items.items()}

    def _describe_value(self, value: Any, path: TreePath) -> Tree:
        if isinstance(value, _SCALARS):
            return repr(value)
        if isinstance(value, str | PurePath):
            return self._hash_named_file(str(value)) or repr(str(value))
        if isinstance(value, torch.Tensor | np.ndarray):
            return self._describe_array(value, path)
        if isinstance(value, tuple):
            return self._describe_sequence(value, path)
        if isinstance(value, ModuleType | logging.Logger | io.IOBase):
            return getattr(value, "__name__", type(value).__name__)
        if isinstance(value, FunctionType) and str(value.__module__).startswith("sbicompare."):
            return "built-in function"  # saved fits must outlive its name
        if isinstance(value, type | FunctionType) and not is_user_defined(value) and not _wraps_code(value):
            return f"{value.__module__}.{value.__qualname__}"
        if id(value) in self._visited:
            return "see " + "/".join(self._visited[id(value)][0])
        self._visited[id(value)] = path, value
        if isinstance(value, Generator):
            if not any(value is each for each in GLOBAL_GENERATORS):
                self.generators.append(value)
            return "random generator"
        if isinstance(value, FunctionType) and is_user_defined(value) and not _is_library_code(value.__code__):
            return self._describe_function(value, path)
        if type(value) in (list, deque):
            return self._describe_sequence(value, path)
        return self._describe_items(self._list_parts(value), path)

    def _describe_array(self, value: torch.Tensor | np.ndarray, path: TreePath) -> Tree:
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return self._describe_value(value.tolist(), path)
        if not self._hash_contents or isinstance(value, UninitializedParameter | UninitializedBuffer):
            return "array"
        if isinstance(value, torch.Tensor):
            contents = value.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        else:
            contents = value.tobytes()
        return f"{value.dtype} {tuple(value.shape)} {hashlib.sha256(contents).hexdigest()}"

    def _describe_sequence(self, values: Any, path: TreePath) -> Tree:
        if len(values) > 100 and set(map(type, values)) <= {int, float, bool}:
            return repr(list(values)) if self._hash_contents else "numbers"
        items = {str(index): value for index, value in enumerate(values)}
        return self._describe_items(items | ({"type": type(values)} if hasattr(values, "_fields") else {}), path)

    def _hash_named_file(self, name: str) -> str | None:
        digest = hash_file(name) if self._hash_contents and len(name) < _MAX_PATH_LENGTH else None
        if digest:
            self.files[name] = digest
        return digest

    def _list_parts(self, value: Any) -> dict[str, Any]:
        """The values that determine an object's behaviour, by name."""
        if isinstance(value, set | frozenset):
            return {"members": tuple(sorted(value, key=repr))}
        if type(value) in (dict, frozendict, MappingProxyType):
            return {key if isinstance(key, str) else repr(key): part for key, part in value.items()}
        if isinstance(value, enum.Enum):
            return {"name": value.name, "value": value.value}
        if isinstance(value, type):
            return {"bases": value.__bases__} | _list_class_members(value)
        if isinstance(value, property | functools.cached_property):
            return {"getter": getattr(value, "fget", None) or value.func}  # type: ignore[union-attr]
        if isinstance(value, functools.partial):
            return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
        if type(value).__module__.startswith("numba.") and hasattr(value, "__wrapped__"):
            self.numba_names.update(name for code in walk_code(value.__wrapped__.__code__) for name in code.co_names)
        if isinstance(value, FunctionType):
            return {"name": value.__qualname__} | _read_closure(value)
        if inspect.ismethod(value):
            return {"function": value.__func__, "instance": value.__self__}
        if inspect.getattr_static(value, "__wrapped__", None) is not None:
            return {"function": value.__wrapped__}
        if inspect.isroutine(value):
            return {"name": getattr(value, "__qualname__", ""), "instance": getattr(value, "__self__", None)}
        return {"type": type(value)} | _read_state(value)

    def _describe_function(self, function: FunctionType, path: TreePath) -> Tree:
        codes = list(walk_code(function.__code__))
        names = sorted({name for code in codes for name in code.co_names} - {"__file__", "__name__"})
        parts = {name: function.__globals__[name] for name in names if name in function.__globals__}
        parts |= _read_closure(function)
        # The list grows, as `package.helper.step` leads from one module to another.
        modules = [value for value in parts.values() if is_user_module(value)]
        for module in modules:
            members = {name: vars(module)[name] for name in names if name in vars(module)}
            modules += [member for member in members.values() if is_user_module(member) and member not in modules]
            parts |= {f"{module.__name__}.{name}": member for name, member in members.items()}
        parts |= {"<defaults>": (function.__defaults__, function.__kwdefaults__), "<attributes>": vars(function)}
        tree = self._describe_items(parts, path)
        if self._hash_contents:
            tree["<source>"] = get_source(function.__code__)
            self.complete &= not str(tree["<source>"]).startswith(UNAVAILABLE)
            tree["<inputs>"] = self._describe_inputs(codes, function.__doc__)
            tree["<imports>"] = {name: _hash_user_module(name) for name in names if _is_imported(name, tree)}
        return tree

    def _describe_inputs(self, codes: list[CodeType], docstring: str | None) -> Tree:
        """The files, in the working directory or beside the source, and environment variables that literals name."""
        directory = os.path.dirname(codes[0].co_filename)
        literals = {each for code in codes for each in code.co_consts if isinstance(each, str) and each != docstring}
        return {
            literal: str(
                self._hash_named_file(literal)
                or self._hash_named_file(os.path.join(directory, literal))
                or os.environ.get(literal)
            )
            for literal in sorted(literals)
            if literal.isprintable()
        }


def _is_library_code(code: CodeType) -> bool:
    """True for a library's wrapper that took the name and module of a user's function."""
    return os.path.isfile(code.co_filename) and is_library_file(code.co_filename)


def _wraps_code(definition: Any) -> bool:
    """Whether it is a closure, which may hold users' functions and constants."""
    return "<locals>" in definition.__qualname__ and isinstance(definition, FunctionType)


def _is_imported(name: str, tree: dict[str, Tree]) -> bool:
    source = str(tree["<source>"])
    return f"import {name}" in source or f"from {name} import" in source


def _hash_user_module(name: str) -> str:
    """For an import inside a function. The module may not be loaded yet, so its file is hashed, or its package's."""
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name.partition(".")[0])
        if spec and spec.has_location and spec.origin and not is_library_file(spec.origin):
            files = [spec.origin]
            for location in spec.submodule_search_locations or ():
                files += sorted(os.path.join(root, each) for root, _, names in os.walk(location) for each in names)
            return str([hash_file(file) for file in files if file.endswith(".py")])
    return name


def _read_closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def _list_class_members(kind: type) -> dict[str, Any]:
    """Without the special attributes that Python, dataclasses and the like add to a class."""

    def is_written(name: str, member: Any) -> bool:
        if not (name.startswith("__") and name.endswith("__")):
            return name not in _GENERATED_ATTRIBUTES and not inspect.ismemberdescriptor(member)
        code = getattr(inspect.unwrap(member), "__code__", None) if isinstance(member, FunctionType) else None
        return code is not None and code.co_qualname == f"{kind.__qualname__}.{name}" and "annotate" not in name

    return {name: member for name, member in sorted(vars(kind).items()) if is_written(name, member)}


def _read_state(value: Any) -> dict[str, Any]:
    """An instance's attributes or, for a container or a built-in type, what pickle would store of it."""
    with contextlib.suppress(TypeError, AttributeError, ValueError, RuntimeError, pickle.PicklingError):
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return {"name": reduced}
        _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        return {"arguments": arguments, "state": state, "items": tuple(items or ()), "pairs": dict(pairs or ())}
    return {"state": getattr(value, "__dict__", None)}


def find_changes(before: Tree, after: Tree, path: TreePath = ()) -> list[TreePath]:
    """The paths of the leaves that differ between two trees, and of the containers whose keys differ."""
    if isinstance(before, str) or isinstance(after, str) or before.keys() != after.keys():
        return [] if before == after else [path]
    return [change for key in before for change in find_changes(before[key], after[key], (*path, key))]


def remove_paths(tree: Tree, paths: list[TreePath]) -> Tree:
    """`tree`, with a constant at each of `paths`."""
    if () in paths:
        return "mutable state"
    if isinstance(tree, str) or not paths:
        return tree
    return {key: remove_paths(part, [path[1:] for path in paths if path[0] == key]) for key, part in tree.items()}
