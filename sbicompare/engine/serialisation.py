"""Work as bytes for another process. Closures and functions defined in a notebook are included."""

import io
from collections.abc import Sequence
from contextlib import ExitStack
from types import FunctionType, GetSetDescriptorType, ModuleType
from typing import Any

import cloudpickle

from sbicompare.core.randomness.generators import GLOBAL_GENERATORS, get_global_generator


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # `from numpy.random import normal` binds the global generator, and a copy of it would never be seeded.
        for index, generator in enumerate(GLOBAL_GENERATORS):
            if value is generator:
                return get_global_generator, (index,)
        # The closure of a class's annotations holds its namespace, with descriptors that cannot be looked up by name.
        if isinstance(value, GetSetDescriptorType) and value.__name__ in ("__dict__", "__weakref__"):
            return type(None), ()
        try:
            return super().reducer_override(value)
        except NameError:
            if not isinstance(value, FunctionType):
                raise
            return super().reducer_override(_copy_without_annotations(value))


def _copy_without_annotations(function: FunctionType) -> FunctionType:
    """cloudpickle evaluates annotations, which fails for types that are imported under TYPE_CHECKING."""
    parts = function.__defaults__, function.__closure__, function.__kwdefaults__
    copy = FunctionType(function.__code__, function.__globals__, function.__name__, *parts)
    copy.__qualname__, copy.__module__ = function.__qualname__, function.__module__
    vars(copy).update(vars(function))
    return copy


def serialise_value(value: Any, embedded_modules: Sequence[ModuleType] = ()) -> bytes:
    """A pickle of `value`. It contains what it uses of `embedded_modules`, and imports any other module."""
    with ExitStack() as registrations:
        for module in embedded_modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                registrations.callback(cloudpickle.unregister_pickle_by_value, module)
        _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
