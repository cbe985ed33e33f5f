"""A model file as a `Model`, with tensors in and out."""

import copy
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from sbicompare.core.errors import InputError
from sbicompare.core.layout import Layout, Values
from sbicompare.core.model import Likelihood, Model
from sbicompare.core.randomness.seeding import resolve_seed, split_seed_blocks
from sbicompare.core.smoother import Smoother, Windows
from sbicompare.models.compartments import analysis, ir
from sbicompare.models.compartments.backends.cpu import drivers, genealogy, lanes
from sbicompare.models.compartments.backends.cpu.lowering import LoweredModel, find_state
from sbicompare.models.compartments.definition import build_definition
from sbicompare.models.compartments.distributions.base import MAX_COUNT
from sbicompare.models.compartments.distributions.registry import DISTRIBUTIONS
from sbicompare.models.compartments.expansion.sections import expand_groups
from sbicompare.models.compartments.failures import explain_failure, format_values
from sbicompare.models.compartments.parser import ModelFile
from sbicompare.models.compartments.smoother import CompartmentSmoother

MAX_TAU_LEAP_STEPS = 10**7
MAX_FILTER_BYTES = 2**31
_PARTICLES_PER_JOB = 512
_PATH_PARTICLES_PER_JOB = 4096  # each job allocates a history of its particles

type _GetArguments = Callable[[slice], tuple[Any, ...]]


class CompartmentModel(Model):
    """The simulator and the likelihood of a model file. Both use as many threads as torch does.

    Attributes:
        expanded: The intermediate representation.
        priors: The distribution of each parameter, as `Prior` takes them.
        constants: The value of each constant, by its expanded name.
    """

    follows_times = has_smoother = True

    def __init__(self, file: ModelFile) -> None:
        expansion = expand_groups(file)
        self.priors, self.constants = expansion.priors, expansion.constants
        self._definition = build_definition(file, expansion)
        self.start_date, self.time_unit, self.data_options = file.start_date, file.time_unit, file.data_options
        self._set_expanded(expansion.model)
        self.counts_events = any(operator == "count" for operator, _ in self._state)

    def _set_expanded(self, expanded: ir.ExpandedModel) -> None:
        self.expanded, self._state, graph = expanded, find_state(expanded), expanded.graph
        self.columns = tuple(observation.name for observation in expanded.observations)
        self.values = tuple(map(self._get_value_kind, expanded.observations))
        self._initial_nodes = [
            (self.expanded.compartments if operator == "compartment" else self.expanded.diffusions)[index].initial
            for operator, index in self._state
            if operator != "count"
        ]
        self._covariates_by_use = [
            graph.find_inputs(nodes, "covariate")
            for nodes in (
                self._initial_nodes,
                self.expanded.get_dynamics_nodes(),
                self.expanded.get_observation_nodes(),
            )
        ]
        self._compiled_drivers: dict[str, Any] = {}
        """Calling these directly saves numba's type dispatch."""

    def with_expanded(self, expanded: ir.ExpandedModel) -> CompartmentModel:
        """The model with another intermediate representation of the same parameters."""
        model = copy.copy(self)
        model._set_expanded(expanded)
        return model

    def __getstate__(self) -> dict[str, Any]:
        """The lowered model holds addresses of kernels, which another process must look up again."""
        return {name: value for name, value in vars(self).items() if name != "_lowered"} | {"_compiled_drivers": {}}

    @functools.cached_property
    def _lowered(self) -> LoweredModel:
        return LoweredModel(self.expanded)

    def _get_value_kind(self, observation: ir.Observation) -> Values:
        is_jump_process = self.expanded.method != "ode"
        if observation.distribution == "Exact" and is_jump_process:
            return "counts" if analysis.is_count(self.expanded.graph, observation.arguments[0]) else "real"
        return DISTRIBUTIONS[observation.distribution].values

    def get_definition(self, likelihood: bool = False) -> object:
        return self._definition

    def warm_up(self) -> None:
        theta, states = np.empty((0, len(self.expanded.parameters))), np.empty((0, len(self._initial_nodes)))
        self.advance(torch.from_numpy(theta), states, np.zeros(1), seed=0)

    def simulate(self, theta: Tensor, times: tuple[float, ...] | None, seed: int, first: int) -> Tensor:
        edges = self.get_edges(times)
        return self.advance(theta, self.compute_initial_states(theta), edges, seed, first).squeeze(2)

    def advance(self, theta: Tensor, states: np.ndarray, edges: np.ndarray, seed: int, first: int = 0) -> Tensor:
        """Simulate from `states` at time `edges[0]`, and update them in place.

        Arguments:
            theta: Parameters [n, parameters].
            states: As `compute_initial_states` returns them.
            edges: The start, then the observation times.
            seed: With `first`, as in `Model.simulate`.

        Returns:
            Observations [n, len(edges) - 1, series]. A failed ODE solve gives a row of NaN.
        """
        assert all(array.flags.c_contiguous and array.dtype == np.float64 for array in (states, edges))
        parameters, out = _convert_to_array(theta), np.empty((len(theta), len(edges) - 1, len(self.columns)))
        self._run_jobs(
            drivers.simulate,
            lambda rows: (parameters[rows], states[rows], edges, out[rows]),
            split_seed_blocks(len(theta), first),
            edges,
            seed,
            first,
        )
        return torch.from_numpy(out)

    def make_likelihood(self, observation: Tensor, times: tuple[float, ...] | None) -> Likelihood | None:
        is_estimated = self.expanded.method != "ode"
        if not is_estimated and any(each.distribution == "Exact" for each in self.expanded.observations):
            return None  # a deterministic value has no density
        data = _convert_to_array(observation.reshape(len(observation), -1))
        return Likelihood(functools.partial(self._compute_log_likelihood, data, self.get_edges(times)), is_estimated)

    def _compute_log_likelihood(
        self, data: np.ndarray, edges: np.ndarray, theta: Tensor, particle_count: int
    ) -> Tensor:
        """Threads divide the rows of theta among them, so a single filter runs on one thread."""
        parameters, states, out = _convert_to_array(theta), self.compute_initial_states(theta), np.empty(len(theta))
        options: tuple[int, ...] = ()
        if self.expanded.method == "ode":
            driver, rows_per_job, seed = drivers.compute_exact_likelihood, 2 * lanes.POOL, 0
        else:
            if (max_count := MAX_FILTER_BYTES // (16 * states.shape[1] + 12)) < particle_count:
                raise InputError(f"particles={particle_count:,} needs over 2 GB. This model allows {max_count:,}.")
            driver, rows_per_job = drivers.run_particle_filter, max(1, _PARTICLES_PER_JOB // particle_count)
            seed, options = resolve_seed(None), (particle_count,)
        self._run_jobs(
            driver,
            lambda rows: (parameters[rows], states[rows], edges, data, *options, out[rows]),
            [slice(start, start + rows_per_job) for start in range(0, len(theta), rows_per_job)],
            edges,
            seed,
        )
        return torch.from_numpy(out)

    def make_smoother(
        self, observation: Tensor, layout: Layout, future_times: tuple[float, ...], example_theta: Tensor
    ) -> Smoother:
        assert layout.times is not None
        data = _convert_to_array(observation.reshape(len(observation), -1))
        return CompartmentSmoother(self, data, layout.times, future_times)

    def sample_ancestral_paths(
        self,
        data: np.ndarray,
        edges: np.ndarray,
        theta: Tensor,
        particle_counts: Sequence[int],
        windows: Windows,
        path_count: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Filter `data` [times, series] for each row of theta [n, parameters], with `edges` as in `advance`.

        Returns:
            The state inputs that the model uses, [n, path_count, times, inputs], and `Paths.coalescence`.
        """
        parameters, states = _convert_to_array(theta), self.compute_initial_states(theta)
        paths = np.zeros((len(theta), path_count, len(data), len(self._state)))
        coalescence = np.full((len(theta), len(windows)), np.nan)
        options = edges, data, np.cumsum([0, *particle_counts]), np.array(windows)
        rows_per_job = max(1, _PATH_PARTICLES_PER_JOB // max(particle_counts))
        self._run_jobs(
            genealogy.sample_ancestral_paths,
            lambda rows: (parameters[rows], states[rows], *options, paths[rows], coalescence[rows]),
            [slice(start, start + rows_per_job) for start in range(0, len(theta), rows_per_job)],
            edges,
            resolve_seed(None),
        )
        return paths, coalescence

    def _select_derived(self, parameters_only: bool) -> dict[str, int]:
        dependencies = self.expanded.graph.dependencies
        return {
            name: node
            for name, node in self.expanded.derived.items()
            if not parameters_only or dependencies[node] == ir.Dependency.PARAMETER
        }

    def compute_derived(self, theta: Tensor) -> dict[str, Tensor]:
        nodes = self._select_derived(parameters_only=True)
        values = self.expanded.graph.evaluate(nodes.values(), {"parameter": _convert_to_array(theta).T})
        return {name: torch.tensor(value) for name, value in zip(nodes, values)}

    def describe_outputs(self, parameters_only: bool) -> object:
        graph, roots = self.expanded.graph, self._select_derived(parameters_only)
        positions = {index: position for position, index in enumerate(graph.find_reachable(roots.values()))}
        nodes = [graph.nodes[index] for index in positions]
        covariates = [graph.covariates[index] for index in graph.find_inputs(roots.values(), "covariate")]
        return (
            {name: positions[root] for name, root in roots.items()},
            [(node.operator, [positions[operand] for operand in node.operands], node.value) for node in nodes],
            [(each.is_linear, each.times, each.values) for each in covariates],
        )

    def _run_jobs(
        self,
        driver: Any,
        get_arguments: _GetArguments,
        jobs: Sequence[slice],
        edges: np.ndarray,
        seed: int,
        first: int = 0,
    ) -> None:
        """Call a driver on each slice of rows. Each has its own generator, so the thread count changes no draw.

        Drivers never run in the calling thread, which stays free to receive KeyboardInterrupt and cancel them.
        """
        lowered, cancelled = self._lowered, np.zeros(1, np.uint8)

        def prepare_call(rows: slice) -> tuple[Any, ...]:
            workspace = lanes.allocate_workspace(lowered.row_count, lowered.float32_row_count, cancelled)
            return lowered.plan, workspace, *get_arguments(rows), np.random.default_rng([seed, first + rows.start])

        def run_job(rows: slice) -> None:
            arguments = prepare_call(rows)
            status, interval, lane_count = self._compiled_drivers[driver.__name__](*arguments)
            if status not in (lanes.OK, lanes.CANCELLED):
                inputs: dict[str, dict[int, np.ndarray]] = {}
                for (operator, index), row in lowered.input_rows.items():
                    inputs.setdefault(operator, {})[index] = arguments[1].work[row, :lane_count]
                raise explain_failure(self.expanded, status, inputs, *edges[interval : interval + 2])

        if driver.__name__ not in self._compiled_drivers:  # a worker thread could not be interrupted while compiling
            self._compiled_drivers[driver.__name__] = driver.compile(
                tuple(map(numba.typeof, prepare_call(slice(0, 0))))
            )
        with ThreadPoolExecutor(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)) as executor:
            try:
                finished, _ = wait([executor.submit(run_job, rows) for rows in jobs], return_when=FIRST_EXCEPTION)
            finally:
                cancelled[0] = 1
                executor.shutdown(cancel_futures=True)
        for future in finished:
            future.result()

    def get_edges(self, times: tuple[float, ...] | None) -> np.ndarray:
        """Time 0, then the observation times."""
        if times is None:
            raise InputError("The model has no observation times. Give it data, or set days in [data].")
        if times[0] < 0:
            raise InputError(f"The data start at time {times[0]:g}, before the model starts at time 0.")
        if times[0] == 0 and self.counts_events:
            raise InputError(
                "The data start at time 0, where the model starts, so nothing can have been counted yet. "
                "Number the first day 1."
            )
        if self.expanded.step and times[-1] / self.expanded.step > MAX_TAU_LEAP_STEPS:
            raise InputError(f"[simulation] step: it makes more than {MAX_TAU_LEAP_STEPS:,} steps. Use a longer one.")
        for indices, (start, end) in zip(self._covariates_by_use, ((0, 0), (0, times[-1]), (times[0], times[-1]))):
            self.check_covariates(indices, start, end)
        return np.array([0.0, *times])

    def check_covariates(self, indices: Sequence[int], start: float, end: float) -> None:
        """Raise InputError unless the covariates with these `indices` cover the times from `start` to `end`."""
        for covariate in (self.expanded.graph.covariates[index] for index in indices):
            tolerance = ir.TIME_RESOLUTION * max(end, 1)
            if covariate.times[0] > start + tolerance or covariate.times[-1] < end - tolerance:
                calendar = f" (time 1 is {self.start_date})" if self.start_date else ""
                raise InputError(
                    f"[covariates] {covariate.name}: its rows cover times {covariate.times[0]:g} to "
                    f"{covariate.times[-1]:g}, but the model needs {start:g} to {end:g}{calendar}. Add rows."
                )

    def compute_initial_states(self, theta: Tensor) -> np.ndarray:
        """The compartments that the model uses, then its diffusions, at time 0: [n, states]."""
        model, parameters = self.expanded, _convert_to_array(theta)
        values = model.graph.evaluate(self._initial_nodes, {"parameter": parameters.T, "time": [0.0]})
        states = np.empty((len(theta), len(values)))
        for column, value in enumerate(values):
            states[:, column] = value
        is_size = np.array(
            [kind == "compartment" and model.method != "ode" for kind, _ in self._state[: len(values)]], bool
        )
        np.rint(states, out=states, where=is_size)
        for row, column in np.argwhere(~(np.isfinite(states) & (~is_size | (states >= 0) & (states < MAX_COUNT))))[:1]:
            kind, index = self._state[column]
            key = (
                f"[initial] {model.compartments[index].name}: its size"
                if kind == "compartment"
                else f"[diffusions] {model.diffusions[index].name}: its start"
            )
            raise InputError(
                f"{key} is {states[row, column]:g} at {format_values(dict(zip(model.parameters, parameters[row])))}."
            )
        return states


def _convert_to_array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.detach().numpy(), np.float64)
