"""The syntax of expressions in model files. Only the listed operators are accepted, so a file cannot run code.

A parsed expression is a number, a name, or a tuple whose first item is an operator:

    ("multiply", "beta", "S")                                   beta * S
    ("index", "contacts", "age", "j")                           contacts[age, j]
    ("sum", term, (("j", "age"),), (condition, ...))            sum(term for j in age if condition)
    ("date", "2024-03-15")                                      2024-03-15

These tuples are part of `Model.get_definition`, which saved fits store: the operators' names must not change.
"""

import ast
import math
import re
import unicodedata
from datetime import date
from typing import Any

from sbicompare.core.errors import InputError, make_unknown_name_error

type Expression = float | str | tuple[Any, ...]

FUNCTION_ARITIES = frozendict(
    dict.fromkeys(("exp", "log", "sqrt", "sin", "cos", "tanh", "abs", "floor", "round", "gamma_noise"), 1), min=2, max=2
)
MAX_LENGTH = 2000
MAX_DEPTH = 100
_ARITHMETIC: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.Mod: "remainder",
}
COMPARISONS: dict[type, str] = {
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}
_ISO_DATE = re.compile(r"""(?<![\w.'"])(['"]?)(\d{4})-(\d\d?)-(\d\d?)(?:T00:00(?::00)?)?\1(?![\w.])""")
_OTHER_DATE = re.compile(r"(?<![\w.])(?:(?:19|20)\d\d/\d\d?/\d\d?|\d\d?([-/])\d\d?\1(?:19|20)\d\d)(?![\w.])")


def normalise_name(name: str) -> str:
    """The NFKC form, which Python gives to identifiers: the micro sign and Greek mu are one name."""
    return unicodedata.normalize("NFKC", name)


def parse_expression(value: object) -> Expression:
    """Parse a TOML number, date or string."""
    return _convert_node(_parse_python(value), 0)


def parse_call(value: object, example: str) -> tuple[str, list[Expression], dict[str, Expression]]:
    """Parse "Name(a, b=c)" into the name, the positional arguments and the keyword arguments."""
    node = _parse_python(value)
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        raise InputError(f"expected a distribution, such as {example}")
    keywords = {str(keyword.arg): _convert_node(keyword.value, 0) for keyword in node.keywords}
    if len(keywords) < len(node.keywords):
        raise InputError("a keyword argument is repeated")
    return node.func.id, [_convert_node(argument, 0) for argument in node.args], keywords


def _parse_python(value: object) -> ast.expr:
    if isinstance(value, date):
        value = value.isoformat()
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"expected a number or an expression in quotes, not {value!r:.80}")
    source = " ".join(str(value).split())
    if len(source) > MAX_LENGTH:
        raise InputError(f"the expression is longer than {MAX_LENGTH:,} characters")
    if "#" in source:
        raise InputError("'#' is not allowed inside an expression")
    if match := _OTHER_DATE.search(source):
        raise InputError(f"{match[0]} looks like a date. Write a date as YYYY-MM-DD, or arithmetic with spaces")
    if re.search(r"\d-\d\dT\d", python_source := _ISO_DATE.sub(_quote_date, source)):
        raise InputError("a date cannot have a time of day. Add a fraction to the date instead")
    try:
        return ast.parse(python_source.replace("^", "**"), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"cannot read {source[:80]!r} ({getattr(error, 'msg', error)})") from error


def _quote_date(match: re.Match[str]) -> str:
    try:
        return f"'{date(*map(int, match.groups()[1:]))}'"
    except ValueError as error:
        raise InputError(f"{match[0]} is not a valid date. For a subtraction, put spaces around '-'") from error


def _convert_node(node: ast.expr, depth: int) -> Expression:
    if depth > MAX_DEPTH:
        raise InputError(f"the expression is nested more than {MAX_DEPTH} deep")

    def convert_child(child: ast.expr) -> Expression:
        return _convert_node(child, depth + 1)

    match node:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            if not abs(value) < 1e300:
                raise InputError("a number is too large")
            return float(value)
        case ast.Constant(value=str() as text) if _ISO_DATE.fullmatch(text):
            return "date", text
        case ast.Name(id=name):
            return math.pi if name == "pi" else name
        case ast.Subscript(ast.Name(id=name), index):
            return "index", name, *map(_convert_index, index.elts if isinstance(index, ast.Tuple) else [index])
        case ast.BinOp(left, operator, right) if type(operator) in _ARITHMETIC:
            return _ARITHMETIC[type(operator)], convert_child(left), convert_child(right)
        case ast.UnaryOp(ast.USub(), operand):
            return "negative", convert_child(operand)
        case ast.UnaryOp(ast.UAdd(), operand):
            return convert_child(operand)
        case ast.Compare(left, [comparison], [right]) if type(comparison) in COMPARISONS:
            return COMPARISONS[type(comparison)], convert_child(left), convert_child(right)
        case ast.Call(ast.Name(id="sum"), [ast.GeneratorExp(term, loops)], []):
            conditions = tuple(convert_child(condition) for loop in loops for condition in loop.ifs)
            return "sum", convert_child(term), tuple(map(_convert_loop, loops)), conditions
        case ast.Call(ast.Name(id="sum")):
            raise InputError("sum takes a loop over a group, as in sum(I[j] for j in age)")
        case ast.Call(ast.Name(id=name), arguments, []):
            if name not in FUNCTION_ARITIES:
                raise make_unknown_name_error("function", name, [*FUNCTION_ARITIES, "sum"])
            if len(arguments) != FUNCTION_ARITIES[name]:
                raise InputError(f"{name} takes {FUNCTION_ARITIES[name]} argument(s), not {len(arguments)}")
            return name, *map(convert_child, arguments)
    raise InputError(
        f"this kind of syntax ({type(node).__name__}) is not allowed. Use numbers, names, dates, "
        f"+ - * / ** %, one comparison at a time, and sum, {', '.join(FUNCTION_ARITIES)}"
    )


def _convert_index(node: ast.expr) -> str:
    match node:
        case ast.Name(id=name):
            return name
        case ast.Constant(value=str() | int() as level):
            return normalise_name(str(level))
    raise InputError(
        "an index is a group, a loop variable or a level. Quote a level that is not a name, as in I['0-4']"
    )


def _convert_loop(loop: ast.comprehension) -> tuple[str, str]:
    if not (isinstance(loop.target, ast.Name) and isinstance(loop.iter, ast.Name)):
        raise InputError("a loop has the form `for j in age`, where age is in [groups]")
    return loop.target.id, loop.iter.id
