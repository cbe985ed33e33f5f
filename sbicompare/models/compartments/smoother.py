"""Latent paths of a model file: every compartment, diffusion, transition count, derived quantity and series."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from sbicompare.core.errors import InputError
from sbicompare.core.randomness.seeding import resolve_seed
from sbicompare.core.smoother import Paths, QuantityKind, Windows
from sbicompare.models.compartments import ir
from sbicompare.models.compartments.backends.cpu import genealogy
from sbicompare.models.compartments.distributions.registry import DISTRIBUTIONS

if TYPE_CHECKING:
    from sbicompare.models.compartments.model import CompartmentModel

_MAX_EVALUATED_VALUES = 2**23
"""Rows x times x graph nodes, in one call of `Graph.evaluate`."""
# For one particle, as measured on the built-in models.
_TRANSITION_STEP_SECONDS = 1e-8
_STATE_EVENT_SECONDS = 3e-10
_INTERVAL_SECONDS = 3e-8


class CompartmentSmoother:
    """The `Smoother` of a model file.

    It runs a copy of the model with an extra `Exact` series for each state input, so that none is pruned.

    Arguments:
        model: The model.
        data: [times, series], with NaN for missing values.
        times: The times of the data.
        future_times: The times of the forecast.
    """

    def __init__(
        self, model: CompartmentModel, data: np.ndarray, times: tuple[float, ...], future_times: tuple[float, ...]
    ) -> None:
        self.expanded = expanded = model.expanded
        self._inputs: dict[str, Any] = {
            "compartment": expanded.compartments,
            "diffusion": expanded.diffusions,
            "count": expanded.transitions,
        }
        graph = expanded.graph.copy()
        recorded = [
            ir.Observation(item.name, "Exact", (graph.add_input(operator, index),))
            for operator, items in self._inputs.items()
            for index, item in enumerate(items)
        ]
        observations = (*expanded.observations, *recorded)
        self._model = model.with_expanded(replace(expanded, graph=graph, observations=observations))
        self._check_times(times)
        try:
            self._edges = self._check_times((*times, *future_times))
        except InputError as error:
            raise InputError(f"Cannot forecast with horizon={len(future_times):,}. {error}") from error
        self._data = np.pad(data, ((0, 0), (0, len(recorded))), constant_values=np.nan)
        self._state_size, self._carried_count = len(recorded), len(recorded) - len(expanded.transitions)
        kinds: dict[QuantityKind, Any] = {
            "series": model.columns,
            "compartment": [each.name for each in expanded.compartments],
            "diffusion": [each.name for each in expanded.diffusions],
            "transition": [each.name for each in expanded.transitions],
            "derived": expanded.derived,
        }
        self.quantities = tuple((name, kind) for kind, names in kinds.items() for name in names)
        self.is_deterministic = expanded.method == "ode"
        self.particle_bytes = 8 * self._state_size + 4

    def _check_times(self, times: tuple[float, ...]) -> np.ndarray:
        """As `CompartmentModel.get_edges`, with a check of the covariates that only derived quantities use."""
        edges = self._model.get_edges(times)
        indices = self.expanded.graph.find_inputs(self.expanded.derived.values(), "covariate")
        self._model.check_covariates(indices, times[0], times[-1])
        return edges

    def _simulate_states(self, theta: Tensor, states: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """[n, len(edges) - 1, state inputs], from `states` at time `edges[0]`."""
        return self._model.advance(theta, states, edges, resolve_seed(None)).numpy()[:, :, -self._state_size :]

    def estimate_particle_cost(self, theta: Tensor) -> float:
        expanded, edges = self.expanded, self._edges[: len(self._data) + 1]
        cost = _INTERVAL_SECONDS * len(self._data) * len(expanded.observations)
        if expanded.step:
            step_count = np.ceil(np.diff(edges) / expanded.step - 1e-9).sum()
            return cost + _TRANSITION_STEP_SECONDS * step_count * (len(expanded.transitions) + len(expanded.diffusions))
        states = self._simulate_states(theta, self._model.compute_initial_states(theta), edges)
        event_count = states[:, :, self._carried_count :].sum() / len(theta)
        return cost + _STATE_EVENT_SECONDS * self._state_size * event_count

    def sample_paths(self, theta: Tensor, particle_counts: Sequence[int], windows: Windows, path_count: int) -> Paths:
        path_theta, data_time_count = theta.repeat_interleave(path_count, 0), len(self._data)
        values = np.empty((len(path_theta), len(self._edges) - 1, len(self.quantities)))
        states = values[:, :, len(self.expanded.observations) :][:, :, : self._state_size]
        if self.is_deterministic:
            states[:] = self._simulate_states(path_theta, self._model.compute_initial_states(path_theta), self._edges)
            coalescence = np.where(np.isfinite(states).reshape(len(theta), -1).all(1, keepdims=True), 0.0, np.nan)
        else:
            edges = self._edges[: data_time_count + 1]
            paths, coalescence = self._model.sample_ancestral_paths(
                self._data, edges, theta, particle_counts, windows, path_count
            )
            states[:, :data_time_count] = paths.reshape(len(states), *paths.shape[2:])
        rows = np.flatnonzero(np.isfinite(coalescence[:, -1]).repeat(path_count))
        if not self.is_deterministic and len(rows) and data_time_count < values.shape[1]:
            last_states = np.ascontiguousarray(states[rows, data_time_count - 1, : self._carried_count])
            future_edges = self._edges[data_time_count:]
            states[rows, data_time_count:] = self._simulate_states(path_theta[rows], last_states, future_edges)
        batch_size = max(1, _MAX_EVALUATED_VALUES // (values.shape[1] * len(self.expanded.graph.nodes)))
        for start in range(0, len(rows), batch_size):
            batch = rows[start : start + batch_size]
            values[batch] = self._complete_paths(path_theta[batch].numpy(), states[batch])
        return Paths(torch.from_numpy(values).unflatten(0, (len(theta), path_count)), torch.from_numpy(coalescence))

    def _complete_paths(self, parameters: np.ndarray, states: np.ndarray) -> np.ndarray:
        """[n, times, quantities]: `states` [n, times, state inputs], with sampled series and derived quantities."""
        expanded, generator, shape = self.expanded, np.random.default_rng(resolve_seed(None)), states.shape[:2]
        columns = np.moveaxis(states, 2, 0).copy()
        offsets = np.cumsum([len(items) for items in self._inputs.values()])
        inputs = dict(zip(self._inputs, np.split(columns, offsets))) | {
            "parameter": parameters.T[:, :, None],
            "time": [self._edges[1:]],
            "gamma_noise": np.ones(len(expanded.gamma_noises)),  # white noise has only a mean at an instant
        }
        series = np.empty((len(expanded.observations), *shape))
        for out, observation in zip(series, expanded.observations):
            arguments = [
                np.broadcast_to(each, shape).flatten()
                for each in expanded.graph.evaluate(observation.arguments, inputs)
            ]
            distribution = list(DISTRIBUTIONS).index(observation.distribution)
            genealogy.sample_series(distribution, arguments[0], arguments[-1], out.reshape(-1), generator)
            for _, index in np.argwhere(np.isnan(out))[:1]:
                raise InputError(
                    f"[observe] {observation.name}: the arguments of {observation.distribution} are invalid at time "
                    f"{self._edges[1 + index]:g}."
                )
        derived = [np.broadcast_to(each, shape) for each in expanded.graph.evaluate(expanded.derived.values(), inputs)]
        return np.stack([*series, *columns, *derived], 2)
