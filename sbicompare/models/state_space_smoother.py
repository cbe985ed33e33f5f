"""Latent paths of a `StateSpace` model, traced through the genealogy of its filter."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from sbicompare.core.errors import InputError
from sbicompare.core.layout import Layout
from sbicompare.core.numerics.precision import call_with_precision_fallback
from sbicompare.core.numerics.weights import resample_systematic
from sbicompare.core.smoother import MAX_HISTORY_BYTES, Paths, QuantityKind, Windows

if TYPE_CHECKING:
    from sbicompare.models.state_space import StateSpace

_MEAN_BATCH_PARTICLES = 2**15
# For one particle and observation time. They were measured on a linear Gaussian model.
_FILTER_SECONDS = 8e-8
_COMPONENT_SECONDS = 2e-8


class StateSpaceSmoother:
    """The `Smoother` of a `StateSpace`. The arguments are those of `Model.make_smoother`."""

    is_deterministic = False

    def __init__(
        self,
        model: StateSpace,
        observation: Tensor,
        layout: Layout,
        future_times: tuple[float, ...],
        example_theta: Tensor,
    ) -> None:
        assert layout.times is not None
        self.model, self.observation, self.times, self.future_times = model, observation, layout.times, future_times
        model.check_times(self.times)
        (shape,) = self._map_batches(self._find_state_shape, example_theta, 1)
        state_names = model.state_names or _name_components("state", shape)
        if len(set(state_names)) != len(state_names) or len(state_names) != shape.numel():
            raise InputError(f"state_names must be {shape.numel()} distinct names, not {state_names!r}.")
        series_names = layout.columns or _name_components("observation", observation.shape[1:])
        kinds: dict[QuantityKind, Sequence[str]] = {"series": series_names, "state": state_names}
        self.quantities = tuple((name, kind) for kind, names in kinds.items() for name in names)
        self._state_size = shape.numel()
        self.particle_bytes = 8 * (self._state_size + 1)

    def _map_batches(self, function: Callable[[Tensor, Tensor], Any], theta: Tensor, batch_size: int) -> list[Any]:
        """`function(observation, batch)` for each batch of rows."""
        with self.model.run_user_code():
            return [
                call_with_precision_fallback(function, self.observation, batch)
                for batch in theta.split(max(1, batch_size))
            ]

    def _find_state_shape(self, data: Tensor, theta: Tensor) -> torch.Size:
        return next(self.model.iterate_filter(self.times, [2], data, theta)).state.shape[1:]

    def estimate_particle_cost(self, theta: Tensor) -> float:
        return len(self.times) * (_FILTER_SECONDS + _COMPONENT_SECONDS * self._state_size)

    def sample_paths(self, theta: Tensor, particle_counts: Sequence[int], windows: Windows, path_count: int) -> Paths:
        batch_size = min(
            _MEAN_BATCH_PARTICLES * len(particle_counts) // sum(particle_counts),
            MAX_HISTORY_BYTES // 2 // (self.particle_bytes * sum(particle_counts)),
        )
        batches = self._map_batches(
            partial(self._sample_batch, particle_counts, windows, path_count), theta, batch_size
        )
        return Paths(*map(torch.cat, zip(*batches)))

    def _sample_batch(
        self, particle_counts: Sequence[int], windows: Windows, path_count: int, data: Tensor, theta: Tensor
    ) -> Paths:
        lineages: dict[int, Tensor] = {}  # for each open window, the particles' ancestors at its start
        history, coalescence = [], torch.empty(len(theta), len(windows), dtype=torch.float64)
        opened_windows = defaultdict[int, list[int]](list)
        for window, (start, _) in enumerate(windows):
            opened_windows[start].append(window)
        for index, step in enumerate(self.model.iterate_filter(self.times, particle_counts, data, theta)):
            if step.parents is not None:
                lineages = {window: ancestors[step.parents] for window, ancestors in lineages.items()}
            lineages |= {window: torch.arange(len(step.state)) for window in opened_windows[index]}
            for window in [window for window in lineages if windows[window][1] == index]:
                ancestors, weights = lineages.pop(window), step.log_weights.softmax(1)  # NaN for a row with no weight
                masses = ancestors.bincount(weights.flatten())
                coalescence[:, window] = (weights * masses[ancestors].reshape_as(weights)).sum(1)
            if path_count:
                history.append((step.state.clone(), step.parents))
        if not path_count:
            shape = len(theta), 0, len(self.times) + len(self.future_times), len(self.quantities)
            return Paths(theta.new_empty(shape), coalescence)
        indices = resample_systematic(step.log_weights.softmax(1).nan_to_num(1.0), path_count)
        indices = indices[:, torch.randperm(path_count)] + particle_counts[-1] * torch.arange(len(theta))[:, None]
        values = self._complete_paths(theta.repeat_interleave(path_count, 0), _trace_states(history, indices.flatten()))
        return Paths(values.unflatten(0, (len(theta), path_count)), coalescence)

    def _complete_paths(self, theta: Tensor, states: list[Tensor]) -> Tensor:
        """[n, times, quantities]: the states [n, ...] of the data's times, continued, with their sampled series."""
        for start, end in pairwise((self.times[-1], *self.future_times)):
            states = [*states, self.model.advance_state(states[-1].clone(), theta, start, end)]
        series = [self.model.observe(state.clone(), theta.clone()).sample() for state in states]
        parts = [torch.stack([each.reshape(len(theta), -1).double() for each in part], 1) for part in (series, states)]
        return torch.cat(parts, 2)


def _trace_states(history: list[tuple[Tensor, Tensor | None]], indices: Tensor) -> list[Tensor]:
    """The states of the ancestors of the last particles at `indices`, from each time's states and parents."""
    states = []
    for state, parents in reversed(history):
        states.append(state[indices])
        indices = indices if parents is None else parents[indices]
    return states[::-1]


def _name_components(name: str, shape: torch.Size) -> tuple[str, ...]:
    """Such as "state[0]" and "state[1]", or `name` alone for one component."""
    if shape.numel() == 1:
        return (name,)
    return tuple(f"{name}[{', '.join(map(str, index))}]" for index in np.ndindex(*shape))
