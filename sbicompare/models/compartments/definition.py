"""A canonical description of what a model file means, which identifies it in caches and saved fits.

It is built from the parsed file, so it does not change with the compiler. Saved fits store its hash: do not change
its form. A feature that a file does not use adds nothing to it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sbicompare.models.compartments.expansion.sections import Expansion
from sbicompare.models.compartments.expressions import normalise_name
from sbicompare.models.compartments.parser import ModelFile

_FORMULA_SECTIONS = ("diffusions", "derived", "initial", "transitions", "observe")


def build_definition(file: ModelFile, expansion: Expansion) -> tuple[Any, ...]:
    """Nested tuples of strings, numbers and arrays, with no priors, paths, comments or formatting.

    Constants, covariates and derived quantities are included only if the simulator uses them.
    """
    model, used_names = expansion.model, _find_used_names(file)

    def is_used(name: str) -> bool:
        return normalise_name(name).partition("[")[0] in used_names

    def describe_section(section: str) -> tuple[Any, ...]:
        return tuple(
            (normalise_name(entry.name), entry.indices, _convert_to_tuples(entry.value))
            for entry in file.sections[section]
            if section != "derived" or is_used(entry.name)
        )

    constants = {normalise_name(name): value for name, value in expansion.constants.items() if is_used(name)}
    covariates = sorted((each for each in model.graph.covariates if is_used(each.name)), key=lambda each: each.name)
    sections = {section: describe_section(section) for section in _FORMULA_SECTIONS}
    parts = {
        "parameters": tuple(map(normalise_name, model.parameters)),
        "groups": tuple(sorted((group, tuple(map(normalise_name, levels))) for group, levels in file.groups.items())),
        "constants": tuple(sorted(constants.items())),
        "covariates": tuple(
            (normalise_name(each.name), "linear" if each.is_linear else "step", np.stack([each.times, each.values]))
            for each in covariates
        ),
        **sections,
        "method": (model.method,) if model.step is None else (model.method, model.step),
    }
    if file.start_date and _contains_date(tuple(sections.values())):
        parts["calendar"] = file.start_date.isoformat(), file.time_unit or "day"
    return tuple((name, part) for name, part in parts.items() if part)


def _convert_to_tuples(value: Any) -> Any:
    if isinstance(value, list):
        return "list", *map(_convert_to_tuples, value)
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, tuple) else value


def _iterate_names(value: Any) -> Iterator[str]:
    """Every string in a parsed value that could be a name: all but the operator at the start of a tuple."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple | list):
        has_operator = type(value) is tuple and len(value) > 1 and isinstance(value[0], str)
        for item in value[1:] if has_operator else value:
            yield from _iterate_names(item)


def _find_used_names(file: ModelFile) -> set[str]:
    entries = [entry for section in _FORMULA_SECTIONS if section != "derived" for entry in file.sections[section]]
    names = {name for entry in entries for name in _iterate_names(entry.value)}
    for entry in reversed(file.sections["derived"]):  # each uses only earlier ones
        if normalise_name(entry.name) in names:
            names.update(_iterate_names(entry.value))
    return names


def _contains_date(value: Any) -> bool:
    if not isinstance(value, tuple):
        return False
    return (len(value) == 2 and value[0] == "date") or any(map(_contains_date, value))
