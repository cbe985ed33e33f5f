"""Users' own state-space models, simulated and filtered in plain torch."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from sbicompare.core.errors import InputError, wrap_user_errors
from sbicompare.core.layout import Layout
from sbicompare.core.model import Likelihood, Model
from sbicompare.core.numerics.precision import call_with_precision_fallback
from sbicompare.core.numerics.weights import compute_kish_ess, resample_systematic
from sbicompare.core.priors.bijected import convert_to_float64
from sbicompare.core.smoother import Smoother
from sbicompare.models.runner import SimulatorRunner
from sbicompare.models.state_space_smoother import StateSpaceSmoother
from sbicompare.models.user_code import UserCode

_MAX_BATCH_PARTICLES = 2**17


class FilterStep(NamedTuple):
    """The particles of n filters at one observation time, before any resampling."""

    state: Tensor
    """[n * particles, ...]. The next step may change it in place."""
    log_weights: Tensor
    """[n, particles]. They carry the likelihood so far, so that the mean weight is always its estimate."""
    parents: Tensor | None
    """[n * particles]: the index of each particle's parent at the previous time, or None if that is its own."""


@dataclass(frozen=True)
class StateSpace(Model):
    """A hidden Markov model as three batched functions of theta [n, parameters].

    `initial(theta)` draws the state [n, ...] at time 0. `step(state, theta, start, end)` draws it at time `end`.
    `observe(state, theta)` gives the distribution of one time's data, of shape [n] or [n, channels].
    `state_names` names the state's components in `sample_trajectories`.

    The likelihood is estimated by a bootstrap particle filter (Gordon, Salmond and Smith, IEE Proceedings F 140, 1993).
    """

    initial: Callable[[Tensor], Tensor]
    step: Callable[[Tensor, Tensor, float, float], Tensor]
    observe: Callable[[Tensor, Tensor], Distribution]
    names: tuple[str, ...] = ()
    state_names: tuple[str, ...] = ()
    follows_times = has_smoother = runs_user_code = True

    @cached_property
    def _runner(self) -> SimulatorRunner:
        return SimulatorRunner(self.names, replace(self)._simulate_series)

    @cached_property
    def _code(self) -> UserCode:
        return UserCode(self.get_definition())

    @contextmanager
    def run_user_code(self) -> Iterator[None]:
        """A scope for calls to the three functions, which seeds their generators and names them in errors."""
        with self._code.use_seed(None), wrap_user_errors("The state-space model"), torch.no_grad():
            yield

    def get_definition(self, likelihood: bool = False) -> object:
        return self.initial, self.step, self.observe

    def describe_outputs(self, parameters_only: bool) -> object:
        return None if parameters_only else self.state_names

    def with_names(self, names: tuple[str, ...]) -> Model:
        return replace(self, names=names)

    def simulate(self, theta: Tensor, times: tuple[float, ...] | None, seed: int, first: int) -> Tensor:
        self.check_times(times)
        return self._runner.simulate(theta, seed, first, times)

    def check_times(self, times: tuple[float, ...] | None) -> None:
        """Raise InputError unless there are `times`, from time 0 on."""
        if times is None:
            raise InputError("A state-space model follows the times of its data. Give it an observation.")
        if times[0] < 0:
            raise InputError(f"The data start at time {times[0]:g}, before the model starts at time 0.")

    def _simulate_series(self, theta: Tensor, times: tuple[float, ...]) -> Tensor:
        # Each function gets a copy, as a state that is a view of theta may be changed in place.
        state, series = self.initial(theta.clone()), []
        for start, end in zip((0.0, *times), times):
            state = self.advance_state(state, theta, start, end)
            series.append(self.observe(state, theta.clone()).sample())
        return torch.stack(series, 1)

    def advance_state(self, state: Tensor, theta: Tensor, start: float, end: float) -> Tensor:
        """The state at time `end`. An observation at time 0 sees the initial state."""
        return state if start == end else self.step(state, theta.clone(), start, end)

    def make_likelihood(self, observation: Tensor, times: tuple[float, ...] | None) -> Likelihood:
        assert times is not None
        return Likelihood(partial(self._estimate_log_likelihood, observation, times), estimated=True)

    def _estimate_log_likelihood(self, data: Tensor, times: tuple[float, ...], theta: Tensor, particles: int) -> Tensor:
        batches = theta.split(max(1, _MAX_BATCH_PARTICLES // particles))
        with self.run_user_code():
            return torch.cat(
                [
                    call_with_precision_fallback(partial(self._run_filter, times, particles), data, batch)
                    for batch in batches
                ]
            )

    def make_smoother(
        self, observation: Tensor, layout: Layout, future_times: tuple[float, ...], example_theta: Tensor
    ) -> Smoother:
        return StateSpaceSmoother(self, observation, layout, future_times, example_theta)

    def _run_filter(self, times: tuple[float, ...], particles: int, data: Tensor, theta: Tensor) -> Tensor:
        (last_step,) = deque(self.iterate_filter(times, [particles] * len(times), data, theta), maxlen=1)
        return last_step.log_weights.logsumexp(1) - math.log(particles)

    def iterate_filter(
        self, times: tuple[float, ...], particle_counts: Sequence[int], data: Tensor, theta: Tensor
    ) -> Iterator[FilterStep]:
        """A bootstrap filter for every row of theta at once, with these numbers of particles at these times."""
        particle_theta = theta.repeat_interleave(particle_counts[0], 0)
        state = self.initial(particle_theta.clone())
        log_weights = torch.zeros(len(theta), particle_counts[0], dtype=torch.float64)
        for start, end, value, count in zip((0.0, *times), times, data, particle_counts):
            parents, log_weights = _resample_rows(log_weights, count)
            if len(particle_theta) != len(theta) * count:
                particle_theta = theta.repeat_interleave(count, 0)
            state = self.advance_state(state if parents is None else state[parents], particle_theta, start, end)
            if not value.isnan().all():
                log_densities = _compute_log_density(self.observe(state, particle_theta.clone()), value)
                log_weights = log_weights + log_densities.reshape(len(theta), count)
            yield FilterStep(state, log_weights, parents)


def _resample_rows(log_weights: Tensor, count: int) -> tuple[Tensor | None, Tensor]:
    """`FilterStep.parents`, and the new log weights [n, count].

    A row of `log_weights` [n, particles] resamples if its ESS is below half, or if its particle count changes.
    """
    row_count, previous_count = log_weights.shape
    max_log_weight = log_weights.amax(1, keepdim=True)
    weights = (log_weights - max_log_weight.nan_to_num()).exp()
    rows = ((compute_kish_ess(weights) < count / 2) | (count != previous_count)).nonzero()[:, 0]
    if not len(rows):
        return None, log_weights
    ancestors = torch.arange(row_count * count).reshape(row_count, count)
    ancestors[rows] = resample_systematic(weights[rows], count) + previous_count * rows[:, None]
    log_weights = log_weights.clone() if count == previous_count else log_weights.new_empty(row_count, count)
    log_weights[rows] = max_log_weight[rows] + weights[rows].mean(1, keepdim=True).log()
    return ancestors.flatten(), log_weights


def _compute_log_density(distribution: Distribution, value: Tensor) -> Tensor:
    """Each particle's log density of the channels that were observed."""
    missing_mask = value.isnan()
    while isinstance(distribution, torch.distributions.Independent):
        distribution = distribution.base_dist
    if missing_mask.any():
        if distribution.event_shape:
            raise InputError("A time with only some channels missing needs channels that are independent.")
        value = torch.where(missing_mask, distribution.sample(), value)
    # A value that one particle cannot produce is a zero weight, so validation is off. In float32, the terms of
    # the log density of a count near 1e6 cancel to an error of about 1.
    distribution, value = convert_to_float64(distribution), value.double()
    terms = distribution.log_prob(value).nan_to_num(-torch.inf, torch.inf, -torch.inf)
    assert distribution.support is not None
    terms = terms.where(distribution.support.check(value), -torch.inf)
    return (terms.masked_fill(missing_mask, 0.0) if missing_mask.any() else terms).reshape(len(terms), -1).sum(1)
