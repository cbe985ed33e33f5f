"""Parsing: from a TOML file to a `ModelFile`, whose groups are not yet expanded. See docs/model-files.md."""

import keyword
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime, time
from pathlib import Path
from typing import Any, NamedTuple

from sbicompare.core.errors import InputError, make_unknown_name_error
from sbicompare.data.options import DATA_OPTION_NAMES, parse_data_options
from sbicompare.models.compartments.distributions.registry import DISTRIBUTIONS
from sbicompare.models.compartments.expansion.priors import PRIOR_FAMILIES
from sbicompare.models.compartments.expressions import (
    FUNCTION_ARITIES,
    Expression,
    normalise_name,
    parse_call,
    parse_expression,
)

MAX_FILE_BYTES = 1_000_000
METHODS = ("exact", "tau-leap", "ode")
TIME_UNITS = ("day", "week", "year")
_ENTRY_SECTIONS = ("priors", "constants", "covariates", "diffusions", "derived", "initial", "transitions", "observe")
_SECTIONS = ("groups", *_ENTRY_SECTIONS, "simulation", "data")
_RESERVED_NAMES = {"t", "pi", *FUNCTION_ARITIES}
_DIFFUSION_KEYS = ("start", "drift", "sd")


class Entry(NamedTuple):
    """One line of a section, such as `"S[age]" = "N[age] - 5"`."""

    section: str
    key: str
    """As written, for error messages."""
    name: str
    """As written, without the indices."""
    indices: tuple[str, ...]
    """Each is a group, a level, or "variable in group"."""
    value: Any
    """An `Expression`, one of the tuples below, a `Path`, or nested lists with one axis for each group."""


class PriorSyntax(NamedTuple):
    """An entry of [priors]: `family(arguments, keywords)`."""

    family: str
    arguments: tuple[Expression, ...]
    keywords: tuple[tuple[str, Expression], ...]


class DiffusionSyntax(NamedTuple):
    """An entry of [diffusions]."""

    start: Expression
    drift: Expression
    sd: Expression


class TransitionSyntax(NamedTuple):
    """An entry of [transitions]. Each side is a tuple of (multiplicity, compartment)."""

    reactants: tuple[tuple[int, Expression], ...]
    products: tuple[tuple[int, Expression], ...]
    rate: Expression


class ObservationSyntax(NamedTuple):
    """An entry of [observe]: `distribution(arguments)`."""

    distribution: str
    arguments: tuple[Expression, ...]


@dataclass(frozen=True)
class ModelFile:
    """The contents of a model file. Its syntax is checked, and its names are not yet resolved."""

    name: str
    groups: dict[str, tuple[str, ...]]
    sections: dict[str, list[Entry]]
    covariates_file: Path | None
    method: str
    step: Expression | None
    start_date: date | None
    time_unit: str | None
    data_file: Path | None
    time_count: int | None
    """`days` in [data]: how many unit intervals to simulate when there are no data."""
    data_options: Mapping[str, Any]


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Put `prefix`, such as a section and a key, before the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {str(error).rstrip('.')}.") from error


def parse_model_file(path: Path) -> ModelFile:
    """Read a model file. Raises `InputError` with the section, the key and the cause of a mistake."""
    with prefix_errors(f"Model file {path.name}"):
        document = _read_toml(path)
        data = document["data"]
        covariates_file = _pop_setting(document, "covariates", "file", str, "a file's name in quotes")
        if document["covariates"] and covariates_file is None:
            raise InputError('[covariates] file: it is required, as in file = "weather.csv"')
        data_file = _pop_setting(document, "data", "file", str, "a file's name in quotes")
        time_count = _pop_setting(document, "data", "days", int, "a whole number")
        if time_count is not None and time_count < 1:
            raise InputError("[data] days: it must be at least 1")
        start_date, time_unit = _parse_calendar(document)
        with prefix_errors("[data]"):
            for key in data.keys() - set(DATA_OPTION_NAMES):
                raise make_unknown_name_error("key", key, ("file", "start", "unit", "days", *DATA_OPTION_NAMES))
            parse_data_options(data)
        method, step = _parse_simulation(document["simulation"])
        return ModelFile(
            name=path.name,
            groups=_parse_groups(document["groups"]),
            sections={
                section: [
                    _parse_entry(section, *item, path.parent, bool(document["groups"]))
                    for item in document[section].items()
                ]
                for section in _ENTRY_SECTIONS
            },
            covariates_file=None if covariates_file is None else path.parent / covariates_file,
            method=method,
            step=step,
            start_date=start_date,
            time_unit=time_unit,
            data_file=None if data_file is None else path.parent / data_file,
            time_count=time_count,
            data_options=frozendict(data),
        )


def _read_toml(path: Path) -> dict[str, dict[str, Any]]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"it is larger than {MAX_FILE_BYTES:,} bytes")
        document = tomllib.loads(text := path.read_text(encoding="utf-8-sig"))
    except tomllib.TOMLDecodeError as error:
        if re.match(r"\s*\w+\[", text.split("\n")[error.lineno - 1]):
            raise InputError(f'{error}. A key with an index needs quotes, as in "S[age]"') from error
        raise InputError(str(error)) from error
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(str(error)) from error
    for section, entries in document.items():
        if section not in _SECTIONS:
            raise make_unknown_name_error("section", section, _SECTIONS)
        if not isinstance(entries, dict):
            raise InputError(f"{section} must be a section, written [{section}]")
    for section in ("priors", "initial", "transitions", "observe"):
        if not document.get(section):
            raise InputError(f"the [{section}] section is missing or empty")
    return {section: document.get(section, {}) for section in _SECTIONS}


def _pop_setting(document: dict[str, dict[str, Any]], section: str, key: str, kind: type, expected: str) -> Any:
    value = document[section].pop(key, None)
    if value is not None and (isinstance(value, bool) or not isinstance(value, kind)):
        raise InputError(f"[{section}] {key}: expected {expected}, not {value!r}")
    return value


def _parse_calendar(document: dict[str, dict[str, Any]]) -> tuple[date | None, str | None]:
    start = _pop_setting(document, "data", "start", date, "a date such as 1971-08-13, unquoted")
    if isinstance(start, datetime):
        if start.time() != time.min:
            raise InputError(f"[data] start: it cannot have a time of day ({start.time()}). Write {start.date()}")
        start = start.date()
    unit = _pop_setting(document, "data", "unit", str, "a unit in quotes")
    if unit not in (None, *TIME_UNITS):
        raise InputError(f"[data] unit: {make_unknown_name_error('unit', unit, TIME_UNITS)}")
    return start, unit


def _parse_simulation(settings: dict[str, Any]) -> tuple[str, Expression | None]:
    for key in settings.keys() - {"method", "step"}:
        raise InputError(f"[simulation] {key}: {make_unknown_name_error('key', key, ('method', 'step'))}")
    method = settings.get("method", "exact")
    if method not in METHODS:
        raise InputError(f"[simulation] method: {make_unknown_name_error('method', method, METHODS)}")
    with prefix_errors("[simulation] step"):
        if method != "tau-leap" and "step" in settings:
            raise InputError('a step needs method = "tau-leap"')
        if method == "tau-leap" and "step" not in settings:
            raise InputError("a tau-leap needs a positive step, such as 0.1")
        return method, parse_expression(settings["step"]) if "step" in settings else None


def _parse_groups(entries: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    groups = {}
    for name, values in entries.items():
        with prefix_errors(f"[groups] {name}"):
            _validate_name(name)
            if not (isinstance(values, list) and values and all(type(value) in (str, int) for value in values)):
                raise InputError('expected a list of names or integers, such as ["child", "adult"]')
            levels = tuple(str(value).strip() for value in values)
            for level in levels:
                if not level or re.search(r"[\[\],:'\"#^]", level):
                    raise InputError(f"the level {level!r} is empty, or contains one of [ ] , : # ^ and quotes")
                if level in entries:
                    raise InputError(f"the level {level!r} is also the name of a group")
            if len(set(map(normalise_name, levels))) < len(levels):
                raise InputError("a level is repeated")
            groups[normalise_name(name)] = levels
    return groups


def _validate_name(name: str) -> None:
    if not name.isidentifier():
        raise InputError("a name is letters, digits and _, and starts with a letter")
    if normalise_name(name) in _RESERVED_NAMES or keyword.iskeyword(normalise_name(name)):
        raise InputError(f"this name is reserved; use another, such as {name}_")


def _parse_entry(section: str, key: str, value: Any, directory: Path, has_groups: bool) -> Entry:
    with prefix_errors(f"[{section}] {key}"):
        name, indices = key, []
        is_heading = section == "observe" and not has_groups  # such as "cases [total]"
        if not is_heading and (match := re.fullmatch(r"([^\[\]]+?)\s*\[([^\[\]]+)\]", key)):
            name, indices = match[1], [" ".join(index.split()).strip("'\"") for index in match[2].split(",")]
        if section != "observe":  # a data column can have any heading
            _validate_name(name)
        if section == "constants" and isinstance(value, str) and value.lower().endswith(".csv"):
            parsed = directory / value
        else:
            parsed = _map_nested(_VALUE_PARSERS.get(section, parse_expression), value)
        return Entry(section, key, name, tuple(map(normalise_name, indices)), parsed)


def _map_nested(parse: Callable[[Any], Any], value: Any) -> Any:
    return [_map_nested(parse, item) for item in value] if isinstance(value, list) else parse(value)


def _parse_prior(value: object) -> PriorSyntax:
    family, arguments, keywords = parse_call(value, '"Uniform(0, 1)"; a fixed value belongs in [constants]')
    if family not in PRIOR_FAMILIES:
        raise make_unknown_name_error("distribution", family, PRIOR_FAMILIES)
    return PriorSyntax(family, tuple(arguments), tuple(keywords.items()))


def _parse_interpolation(value: object) -> object:
    if value not in ("step", "linear"):
        raise InputError(f'expected "step" or "linear", not {value!r}')
    return value


def _parse_diffusion(value: object) -> DiffusionSyntax:
    if not (isinstance(value, dict) and value.keys() == set(_DIFFUSION_KEYS)):
        raise InputError('expected the form { start = "0", drift = "-0.1 * level", sd = "0.05" }')
    return DiffusionSyntax(*(parse_expression(value[key]) for key in _DIFFUSION_KEYS))


def _parse_transition(value: object) -> TransitionSyntax:
    match = re.fullmatch(r"((?:(?!->)[^:])*)->((?:(?!->)[^:])*):(.*)", str(value), re.DOTALL)
    if not match:
        raise InputError('expected the form "S -> I : rate"')
    return TransitionSyntax(_parse_side(match[1]), _parse_side(match[2]), parse_expression(match[3]))


def _parse_side(side: str) -> tuple[tuple[int, Expression], ...]:
    terms = []
    for term in re.split(r"\+(?![^\[]*\])", side) if side.strip() else ():
        match = re.fullmatch(r"([0-9]{1,6})?\s*\*?\s*([^\W\d]\w*\s*(?:\[[^\[\]]*\])?)", normalise_name(term).strip())
        if not match:
            raise InputError(f"cannot read {term.strip()[:40]!r} as a compartment, such as I, 2 I or I[age]")
        terms.append((int(match[1] or 1), parse_expression(match[2])))
    return tuple(terms)


def _parse_observation(value: object) -> ObservationSyntax:
    name, arguments, keywords = parse_call(value, '"Poisson(rho * infection)"')
    if name not in DISTRIBUTIONS:
        raise make_unknown_name_error("distribution", name, DISTRIBUTIONS)
    expected = DISTRIBUTIONS[name].argument_names
    given = dict(zip(expected, arguments)) | keywords
    if given.keys() != set(expected) or len(arguments) + len(keywords) != len(expected):
        raise InputError(f"expected {name}({', '.join(expected)})")
    return ObservationSyntax(name, tuple(given[argument] for argument in expected))


_VALUE_PARSERS: dict[str, Callable[[Any], Any]] = {
    "priors": _parse_prior,
    "covariates": _parse_interpolation,
    "diffusions": _parse_diffusion,
    "transitions": _parse_transition,
    "observe": _parse_observation,
}
