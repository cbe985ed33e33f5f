"""The source code of a loaded function, without its comments, formatting or position."""

import ast
import copy
import functools
import linecache
import secrets
import warnings
import weakref
from collections.abc import Iterator
from types import CodeType

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_sources = weakref.WeakKeyDictionary[CodeType, str]()
UNAVAILABLE = "source unavailable "


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function, class and generator expression in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


def get_source(code: CodeType) -> str:
    """Normalised source that compiles to `code`.

    If there is none, as after `exec` or an edit to the file, the result starts with `UNAVAILABLE` and is unique to
    that code in this process, so that nothing stored by another process is reused.
    """
    if code not in _sources:
        linecache.checkcache(code.co_filename)
        functions, compiled = _parse_source("".join(linecache.getlines(code.co_filename)))
        candidates = functions.get(code.co_firstlineno, []) if code in compiled else []
        _sources[code] = (
            "\n".join(map(_normalise_function, _select_node(candidates, code))) or UNAVAILABLE + secrets.token_hex()
        )
    return _sources[code]


@functools.lru_cache(maxsize=64)
def _parse_source(text: str) -> tuple[dict[int, list[_Function]], set[CodeType]]:
    """The function nodes of a file by their first line, and all the code that the file compiles to."""
    functions: dict[int, list[_Function]] = {}
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
            # Notebooks compile a cell one statement at a time, which can give different code.
            units = [module, *(ast.Module([statement], []) for statement in module.body)]
            compiled = {each for unit in units for each in walk_code(compile(unit, "", "exec", dont_inherit=True))}
    except SyntaxError, ValueError:
        return {}, set()
    for node in ast.walk(module):
        if isinstance(node, _Function):
            first_line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            functions.setdefault(first_line, []).append(node)
    return functions, compiled


def _select_node(candidates: list[_Function], code: CodeType) -> list[_Function]:
    """Among functions that start on one line, the innermost whose body contains all of `code`."""
    spans = [((line, start), (last, end)) for line, last, start, end in code.co_positions() if end]

    def contains_code(node: _Function) -> bool:
        body = node.body if isinstance(node, ast.Lambda) else node
        first, last = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return all(first <= start and end <= last for start, end in spans)

    containing = [node for node in candidates if spans and contains_code(node)]
    return containing[-1:] or candidates


def _normalise_function(node: _Function) -> str:
    """Its name, decorators and docstring are dropped. What a decorator adds is found in the decorated object."""
    if not isinstance(node, ast.Lambda):
        node = copy.copy(node)
        node.name, node.decorator_list = "function", []
        if ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return ast.unparse(node)
