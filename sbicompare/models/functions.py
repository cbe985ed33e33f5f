"""Models that users write as Python functions."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sbicompare.core.errors import InputError, wrap_user_errors
from sbicompare.core.model import Likelihood, Model
from sbicompare.core.numerics.arrays import as_tensor
from sbicompare.core.numerics.precision import call_with_precision_fallback
from sbicompare.models.runner import SimulatorRunner


def _call_with_arrays(function: Callable[..., Any], *tensors: Tensor) -> Any:
    return function(*(tensor.numpy() for tensor in tensors))


class FunctionModel(Model):
    """A simulator and an optional log-likelihood. docs/your-own-problem.md describes the arguments."""

    def __init__(
        self,
        names: tuple[str, ...],
        simulator: Callable[[Any], Any],
        log_likelihood: Callable[[Any, Any], Any] | None = None,
        batched: bool = True,
        numpy: bool = False,
        workers: int = 1,
    ) -> None:
        self.simulator, self.log_likelihood, self.batched, self.numpy = simulator, log_likelihood, batched, numpy
        self.runs_user_code = not str(getattr(simulator, "__module__", "")).startswith("sbicompare.")
        self._runner = SimulatorRunner(names, self._adapt_function(simulator), batched, workers)

    def _adapt_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(_call_with_arrays, function) if self.numpy else function

    def with_columns(self, columns: tuple[str, ...]) -> Model:
        if columns == self._runner.columns:
            return self
        model = copy.copy(self)
        model._runner = copy.copy(self._runner)
        model._runner.columns = columns
        return model

    def get_definition(self, likelihood: bool = False) -> object:
        return self.log_likelihood if likelihood else self.simulator, self.batched, self.numpy

    def simulate(self, theta: Tensor, times: tuple[float, ...] | None, seed: int, first: int) -> Tensor:
        return self._runner.simulate(theta, seed, first)

    def make_likelihood(self, observation: Tensor, times: tuple[float, ...] | None) -> Likelihood | None:
        if self.log_likelihood is None:
            return None
        return Likelihood(
            partial(self._evaluate_log_likelihood, self._adapt_function(self.log_likelihood), observation),
            estimated=False,
        )

    def _evaluate_log_likelihood(
        self, function: Callable[..., Any], observation: Tensor, theta: Tensor, particles: int
    ) -> Tensor:
        def evaluate_rows(theta: Tensor, x: Tensor) -> Any:
            return function(theta, x) if self.batched else [float(function(row, x.clone())) for row in theta]

        with wrap_user_errors("The log-likelihood"), torch.no_grad():
            output = call_with_precision_fallback(evaluate_rows, theta, observation)
        values = as_tensor(output, "The log-likelihood")
        if values.numel() != len(theta):
            raise InputError(f"The log-likelihood of {len(theta)} rows has shape {list(values.shape)}.")
        if observation.isnan().any() and values.isnan().all():
            raise InputError("The log-likelihood is NaN. It must skip the observation's missing values, which are NaN.")
        return values.reshape(-1).nan_to_num(-torch.inf, torch.inf, -torch.inf)
