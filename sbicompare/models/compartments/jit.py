"""The numba decorators of the compiled code, and its cache.

Numba optimises a function again inside each of its callers, at every level. To keep compilation short, a function
with one caller is `expanded` into it, and a large one is `addressable`: compiled once, and called through a pointer.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic

from sbicompare.core.storage import get_cache_directory

_SOURCE_PATHS = sorted([Path(__file__), *Path(__file__).parent.glob("*/**/*.py")])
REVISION = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCE_PATHS)).hexdigest()[:8]
"""A hash of all compiled source. Numba's cache notices changes to a function's own file only."""

# Without the runtime (`_nrt`), arrays and views are not reference counted, and nothing can be allocated.
_internal = functools.partial(
    numba.njit, error_model="numpy", fastmath={"contract"}, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
)
compiled = _internal()
"""For a function that only compiled code calls. It is cached as part of its caller."""
compiled_with_allocation = _internal(_nrt=True)
inlined = _internal(forceinline=True)
"""For a branch-free scalar function, which LLVM vectorises inside its caller's loop."""
expanded = _internal(inline="always")


def apply_with_cache(decorator: Callable[..., Any], function: Any) -> Any:
    """`decorator(cache=True)(function)`, using the package's cache directory if numba finds none to write to."""
    function.__qualname__ += f"_{REVISION}"
    try:
        return decorator(cache=True)(function)
    except RuntimeError:
        numba.config.CACHE_DIR = str(get_cache_directory("numba"))
        return decorator(cache=True)(function)


def entry_point(function: Any) -> Any:
    """For a function that Python calls. It releases the GIL, and is cached on disk."""
    return apply_with_cache(
        functools.partial(numba.njit, nogil=True, error_model="numpy", no_cfunc_wrapper=True), function
    )


def compile_with_address(function: Any) -> Any:
    """For a function that returns an int64 to `call_address`. It is cached on disk."""
    return apply_with_cache(_internal, function)


def get_address(function: Any, *example_arguments: Any) -> int:
    """Compile a `compile_with_address` function for these arguments' types. The address is valid in this process."""
    argument_types = tuple(map(numba.typeof, example_arguments))
    function.compile(types.int64(*argument_types))
    result = function.overloads[argument_types]
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


@intrinsic
def call_address(_: Any, address: Any, arguments: Any) -> Any:
    """Call a result of `get_address` with a tuple of arguments, whose types must be those of the examples."""
    argument_types = [types.unliteral(each) for each in arguments]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function_type = context.call_conv.get_function_type(types.int64, argument_types)
        function = builder.inttoptr(values[0], function_type.as_pointer())
        unpacked = [builder.extract_value(values[1], index) for index in range(len(argument_types))]
        status, result = context.call_conv.call_function(builder, function, types.int64, argument_types, unpacked)
        with builder.if_then(status.is_error, likely=False):
            context.call_conv.return_status_propagate(builder, status)
        return result

    return types.int64(types.int64, arguments), generate
