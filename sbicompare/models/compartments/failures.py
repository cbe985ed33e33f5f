"""Error messages for a simulation that failed, with the key, the parameters and the state that caused it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sbicompare.core.errors import InferenceError, InputError
from sbicompare.models.compartments import analysis
from sbicompare.models.compartments.backends.cpu import lanes
from sbicompare.models.compartments.distributions.base import MAX_COUNT
from sbicompare.models.compartments.distributions.registry import DISTRIBUTIONS
from sbicompare.models.compartments.ir import ExpandedModel

_MAX_LISTED_VALUES = 20


def format_values(values: Mapping[str, float]) -> str:
    """Such as "beta=2.1, gamma=0.5"."""
    listed = ", ".join(f"{name}={value:g}" for name, value in list(values.items())[:_MAX_LISTED_VALUES])
    return listed if len(values) <= _MAX_LISTED_VALUES else f"{listed}, ..."


def explain_failure(
    model: ExpandedModel, status: int, inputs: Mapping[str, Mapping[int, np.ndarray]], start: float, end: float
) -> Exception:
    """The exception for a status other than OK.

    Arguments:
        model: The model that was simulated.
        status: One of the statuses in `lanes`.
        inputs: The value [lanes] of each of the graph's inputs, by operator and index, when the pool failed.
        start: The start of the interval in which it failed.
        end: Its end.
    """
    names: dict[str, Any] = {
        "compartment": model.compartments,
        "diffusion": model.diffusions,
        "count": model.transitions,
    }
    state = {names[kind][index].name: row for kind in names for index, row in inputs.get(kind, {}).items()}

    def describe_lane(lane: int) -> str:
        parameters = {name: inputs["parameter"][index][lane] for index, name in enumerate(model.parameters)}
        sizes = format_values({name: row[lane] for name, row in state.items()})
        return f"in [{start:g}, {end:g}] at {format_values(parameters)}" + (f", with {sizes}" if sizes else "")

    if status == lanes.INVALID_OBSERVATION:
        for lane, problem in _find_invalid_observations(model, inputs):
            return InputError(f"{problem} {describe_lane(lane)}.")
    if status == lanes.INVALID_RATE:
        for lane, problem in _find_invalid_rates(model, inputs):
            return InputError(f"{problem} {describe_lane(lane)}.")
        return InputError(f"[transitions]: a rate is unbounded {describe_lane(0)}.")
    if status == lanes.TOO_MANY_JUMPS:
        return InputError(
            f"[transitions]: a comparison, floor or remainder of t changes too often {describe_lane(0)}. "
            "Write it so that t appears in it once."
        )
    location = describe_lane(int(np.argmax(sum(state.values(), np.zeros(1)))))
    if model.method == "tau-leap":
        return InferenceError(f"A rate exceeded MAX_COUNT={MAX_COUNT:g} {location}.")
    return InferenceError(
        f"Event count exceeded MAX_EVENTS={lanes.MAX_EVENTS:,} {location}. "
        'If that is intended, set method = "tau-leap" in [simulation].'
    )


def _find_invalid_rates(model: ExpandedModel, inputs: Mapping[str, Any]) -> Iterator[tuple[int, str]]:
    graph, checks = model.graph.copy(), list[tuple[str, int, float]]()
    checks += [(f"{noise.key}: the sd of gamma_noise", noise.sd, 0.0) for noise in model.gamma_noises]
    for diffusion in model.diffusions:
        checks.append((f"[diffusions] {diffusion.name}: its drift", diffusion.drift, -np.inf))
        checks.append((f"[diffusions] {diffusion.name}: its sd", diffusion.sd, -np.inf))
    for transition in model.transitions:
        subject, (rate, sign) = f"[transitions] {transition.name}: its rate", analysis.factor_rate(graph, transition)
        checks.append((subject, rate, -lanes.RATE_TOLERANCE))
        if sign is not None and model.method == "exact":
            checks.append((subject, sign, 0.0))
    for (subject, _, minimum), values in zip(checks, graph.evaluate([node for _, node, _ in checks], inputs)):
        values = np.atleast_1d(values)
        for lane in np.flatnonzero(~((values >= minimum) & (abs(values) < lanes.MAX_RATE))):
            yield int(lane), f"{subject} is {'negative' if values[lane] < minimum else 'not finite'}"


def _find_invalid_observations(model: ExpandedModel, inputs: Mapping[str, Any]) -> Iterator[tuple[int, str]]:
    for observation in model.observations:
        distribution: Any = DISTRIBUTIONS[observation.distribution]
        columns = np.broadcast_arrays(*map(np.atleast_1d, model.graph.evaluate(observation.arguments, inputs)))
        for lane, values in enumerate(zip(*columns)):
            if not distribution.is_valid.py_func(values[0], values[-1]):
                arguments = format_values(dict(zip(distribution.argument_names, values)))
                yield lane, f"[observe] {observation.name}: {observation.distribution}({arguments}) is invalid"
