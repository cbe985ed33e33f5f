"""The ten tasks of Lueckmann et al., "Benchmarking Simulation-Based Inference" (AISTATS 2021).

Each public function takes the task's name, and returns the task without an observation. N(m, v) takes a variance,
and LogNormal(m, s) the mean and sd of the logarithm. Likelihoods take theta [n, parameters] and one dataset.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as td

from sbicompare.tasks.task import Task

_SQRT_2 = math.sqrt(2)


def _make_iid_prior(distribution: td.Distribution, count: int) -> dict[str, td.Distribution]:
    return {f"theta_{index + 1}": distribution for index in range(count)}


def _make_independent_task(
    name: str, prior: dict[str, Any], make_distribution: Callable[[Tensor], td.Distribution], **keywords: Any
) -> Task:
    """A task whose values are independent given theta, so that missing values drop out of the likelihood."""

    def log_likelihood(theta: Tensor, x: Tensor) -> Tensor:
        return make_distribution(theta.double()).log_prob(x.double().nan_to_num(1.0))[:, ~x.isnan()].sum(1)

    return Task(name, prior, lambda theta: make_distribution(theta).sample(), log_likelihood=log_likelihood, **keywords)


def gaussian_linear(name: str) -> Task:
    """theta ~ N(0, 0.1 I) [10], and x ~ N(theta, 0.1 I) [10]."""
    prior = _make_iid_prior(td.Normal(0.0, math.sqrt(0.1)), 10)
    return _make_independent_task(name, prior, lambda theta: td.Normal(theta, math.sqrt(0.1)))


def gaussian_linear_uniform(name: str) -> Task:
    """theta ~ U(-1, 1) [10], and x ~ N(theta, 0.1 I) [10]."""
    return _make_independent_task(
        name, _make_iid_prior(td.Uniform(-1.0, 1.0), 10), lambda theta: td.Normal(theta, math.sqrt(0.1))
    )


def gaussian_mixture(name: str) -> Task:
    """theta ~ U(-10, 10) [2], and x ~ N(theta, I) / 2 + N(theta, 0.01 I) / 2 [2]."""

    def simulate(theta: Tensor) -> Tensor:
        return theta + torch.where(torch.rand(len(theta), 1) < 0.5, 1.0, 0.1) * torch.randn_like(theta)

    def log_likelihood(theta: Tensor, x: Tensor) -> Tensor:
        wide, narrow = (td.Normal(theta, sd, validate_args=False).log_prob(x).nansum(1) for sd in (1.0, 0.1))
        return torch.logaddexp(wide, narrow) - math.log(2)

    return Task(name, _make_iid_prior(td.Uniform(-10.0, 10.0), 2), simulate, log_likelihood=log_likelihood)


def two_moons(name: str) -> Task:
    """theta ~ U(-1, 1) [2], and x [2] lies on a half circle of radius N(0.1, 0.01^2).

    Its centre is (0.25 - |theta_1 + theta_2| / sqrt(2), (theta_2 - theta_1) / sqrt(2)).
    """
    radius = td.Normal(0.1, 0.01, validate_args=False)

    def compute_centre(theta: Tensor) -> Tensor:
        first, second = theta.T
        return torch.stack([0.25 - (first + second).abs() / _SQRT_2, (second - first) / _SQRT_2], 1)

    def simulate(theta: Tensor) -> Tensor:
        angle = math.pi * (torch.rand(len(theta)) - 0.5)
        return compute_centre(theta) + radius.sample((len(theta), 1)) * torch.stack([angle.cos(), angle.sin()], 1)

    def log_likelihood(theta: Tensor, x: Tensor) -> Tensor:
        offset = x - compute_centre(theta)
        length = offset.norm(dim=1)
        return (radius.log_prob(length) - (math.pi * length).log()).masked_fill(offset[:, 0] < 0, -math.inf)

    return Task(name, _make_iid_prior(td.Uniform(-1.0, 1.0), 2), simulate, log_likelihood=log_likelihood)


def _compute_slcp_cholesky(theta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The Cholesky factor's three entries, each [n, 1]."""
    sd_x, sd_y, correlation = (theta[:, 2:3].double() ** 2, theta[:, 3:4].double() ** 2, theta[:, 4:5].double().tanh())
    first = (sd_x**2 + 1e-6).sqrt()
    cross = correlation * sd_x * sd_y / first
    return first, cross, (sd_y**2 + 1e-6 - cross**2).sqrt()


def _simulate_slcp(theta: Tensor) -> Tensor:
    first, cross, second = _compute_slcp_cholesky(theta)
    u, v = torch.randn(2, len(theta), 4)
    return (theta[:, None, :2] + torch.stack([first * u, cross * u + second * v], 2)).flatten(1)


def _compute_slcp_log_likelihood(theta: Tensor, x: Tensor) -> Tensor:
    first, cross, second = _compute_slcp_cholesky(theta)
    u = (x[0::2] - theta[:, :1]) / first
    v = (x[1::2] - theta[:, 1:2] - cross * u) / second
    return -(0.5 * (u**2 + v**2) + (2 * math.pi * first * second).log()).sum(1)


def slcp(name: str) -> Task:
    """theta ~ U(-3, 3) [5], and x [8] is four draws from a bivariate normal.

    Its mean is (theta_1, theta_2), its sds are theta_3^2 and theta_4^2, and its correlation is tanh(theta_5).
    """
    return Task(
        name, _make_iid_prior(td.Uniform(-3.0, 3.0), 5), _simulate_slcp, log_likelihood=_compute_slcp_log_likelihood
    )


def slcp_distractors(name: str) -> Task:
    """`slcp`, shuffled among 92 values from a mixture of 20 t distributions: x is [100].

    The log-likelihood omits their term, which no parameter affects.
    """
    state = np.random.RandomState(42)
    locations = torch.tensor(15 * state.randn(20, 92))
    scales = [3 * (np.tril(state.randn(92, 92)) + np.diag(np.exp(state.randn(92)))) for _ in range(20)]
    factors, order = torch.tensor(np.array(scales)), torch.tensor(state.permutation(100))

    def simulate(theta: Tensor) -> Tensor:
        component = torch.randint(20, (len(theta),))
        noise = torch.randn(len(theta), 92).double() / torch.empty(len(theta), 1).exponential_().sqrt()  # t with 2 df
        for index, factor in enumerate(factors):
            noise[component == index] = locations[index] + noise[component == index] @ factor.T
        return torch.cat([_simulate_slcp(theta), noise], 1)[:, order]

    def log_likelihood(theta: Tensor, x: Tensor) -> Tensor:
        return _compute_slcp_log_likelihood(theta, x[order.argsort()[:8]])

    return Task(name, _make_iid_prior(td.Uniform(-3.0, 3.0), 5), simulate, log_likelihood=log_likelihood)


@functools.cache
def _build_glm() -> tuple[dict[str, Any], Tensor]:
    """The prior and the design matrix [100, 10]."""
    stimulus = np.random.RandomState(42).randn(100)
    delayed = [np.concatenate([np.zeros(lag), stimulus[: 100 - lag]]) for lag in range(9)]
    difference = torch.eye(9) - torch.ones(8).diag(-1)
    smoother = (difference @ difference + (torch.arange(9) / 9).sqrt().diag()).double()
    precision = torch.block_diag(torch.tensor([[0.5]]), smoother.T @ smoother)
    prior = td.MultivariateNormal(torch.zeros(10, dtype=torch.float64), precision_matrix=precision)
    return {"theta": prior}, torch.tensor(np.column_stack([np.ones(100), *delayed]))


def bernoulli_glm_raw(name: str) -> Task:
    """theta [10] has a normal smoothness prior, and x ~ Bernoulli(sigmoid(X theta)) [100], for a fixed stimulus X."""
    prior, design = _build_glm()
    return _make_independent_task(
        name, prior, lambda theta: td.Bernoulli(logits=theta.double() @ design.T), structure="series", values="counts"
    )


def bernoulli_glm(name: str) -> Task:
    """`bernoulli_glm_raw`, observed through the sufficient statistics X^T x [10], with the likelihood of the spikes."""
    prior, design = _build_glm()

    def simulate(theta: Tensor) -> Tensor:
        return torch.bernoulli((theta.double() @ design.T).sigmoid()) @ design

    def log_likelihood(theta: Tensor, x: Tensor) -> Tensor:
        return theta.double() @ x.double() - torch.nn.functional.softplus(theta.double() @ design.T).sum(1)

    return Task(name, prior, simulate, log_likelihood=log_likelihood)


def _integrate_rk4(derivative: Callable[[Tensor], Tensor], start: Tensor, interval: float, substeps: int) -> Tensor:
    """Ten evenly spaced states [variables, n, 10], by the classical Runge-Kutta method."""
    state, states, step = start, [start], interval / substeps
    for _ in range(9):
        for _ in range(substeps):
            k1 = derivative(state)
            k2 = derivative(state.add(k1, alpha=step / 2))
            k3 = derivative(state.add(k2, alpha=step / 2))
            k4 = derivative(state.add(k3, alpha=step))
            state = state.add((k1 + k4).add_(k2 + k3, alpha=2), alpha=step / 6)
        states.append(state)
    return torch.stack(states, 2)


def sir(name: str) -> Task:
    """The SIR equations with N = 1e6 and I(0) = 1. x ~ Binomial(1000, I / N) [10], at times 0, 17, ..., 153."""

    def make_distribution(theta: Tensor) -> td.Distribution:
        beta, gamma = theta.double().T
        gain, drift = torch.stack([-beta, beta]), torch.stack([torch.zeros_like(gamma), -gamma])
        start = torch.tensor([[1 - 1e-6], [1e-6]], dtype=torch.float64).log().expand(2, len(theta))
        # In logarithms, neither fraction can become negative.
        logs = _integrate_rk4(lambda state: drift.addcmul(gain, state.flip(0).clamp(max=0).exp()), start, 17, 34)
        log_fraction = logs[1].clamp(-700, -1e-12)
        return td.Binomial(1000, logits=log_fraction - (-log_fraction.expm1()).log(), validate_args=False)

    prior = {"beta": td.LogNormal(math.log(0.4), 0.5), "gamma": td.LogNormal(math.log(0.125), 0.2)}
    return _make_independent_task(name, prior, make_distribution, structure="series", values="counts")


def lotka_volterra(name: str) -> Task:
    """u' = (a - b v) u and v' = (d u - c) v, from (30, 1).

    x [20] is u and then v at times 0, 2.1, ..., 18.9, each with noise LogNormal(0, 0.1).
    """

    def make_distribution(theta: Tensor) -> td.Distribution:
        a, b, c, d = theta.double().T
        gain, drift = torch.stack([-b, d]), torch.stack([a, -c])
        start = torch.tensor([[30.0], [1.0]], dtype=torch.float64).log().expand(2, len(theta))
        logs = _integrate_rk4(lambda state: drift.addcmul(gain, state.flip(0).clamp(max=20).exp()), start, 2.1, 42)
        return td.LogNormal(torch.cat(tuple(logs), 1).clamp(math.log(1e-10), math.log(1e4)), 0.1)

    slow, fast = td.LogNormal(-3.0, 0.5), td.LogNormal(-0.125, 0.5)
    return _make_independent_task(
        name, {"a": fast, "b": slow, "c": fast, "d": slow}, make_distribution, values="positive"
    )
