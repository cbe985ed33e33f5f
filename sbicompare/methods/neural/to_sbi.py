"""A trained fit as one of sbi's posterior objects, in natural units."""

from collections.abc import Callable
from typing import Any

import torch
from sbi.inference import DirectPosterior, MCMCPosterior
from sbi.inference.potentials.base_potential import CustomPotentialWrapper
from sbi.neural_nets.estimators.base import ConditionalDensityEstimator
from sbi.utils import mcmc_transform
from torch import Tensor

from sbicompare.core.errors import InputError, UnsupportedError
from sbicompare.core.layout import Layout
from sbicompare.core.priors.prior import Prior

type LogProb = Callable[[Tensor, Tensor], Tensor]
"""From theta [n, parameters] and one dataset to [n]."""
type Sample = Callable[[int, Tensor], Tensor]
"""From a count and one dataset to [count, parameters]."""


class NaturalUnitsEstimator(ConditionalDensityEstimator):
    """sbi's interface to a fit's functions. sbi refuses NaN, so any value stands for an entry that is missing."""

    def __init__(self, parameter_count: int, layout: Layout, log_prob: LogProb, sample: Sample) -> None:
        super().__init__(torch.nn.Linear(1, 1), torch.Size([parameter_count]), torch.Size(layout.shape))
        self.layout, self._log_prob, self._sample = layout, log_prob, sample

    def restore_datasets(self, condition: Tensor) -> Tensor:
        """Return sbi's x as float64 datasets [n, *shape], with NaN where the fit has missing values."""
        return self.layout.mask_missing(condition.double().reshape(-1, *self.layout.shape))

    def log_prob(self, input: Tensor, condition: Tensor, **kwargs: Any) -> Tensor:
        """Return [samples, n], for theta = `input` [samples, n, parameters] and datasets `condition` [n, *shape]."""
        datasets = self.restore_datasets(condition)
        batches = input.double().expand(-1, len(datasets), -1).unbind(1)
        return torch.stack([self._log_prob(theta, x) for theta, x in zip(batches, datasets)], 1).float()

    def compute_potential(self, theta: Tensor, x_o: Tensor) -> Tensor:
        """Return the log density [n] of theta [n, parameters], given one dataset."""
        if len(datasets := self.restore_datasets(x_o)) != 1:
            raise InputError(f"x must be one dataset of shape {list(self.layout.shape)}, not {list(x_o.shape)}.")
        return self._log_prob(theta.double().reshape(-1, *self.input_shape), datasets[0]).float()

    def loss(self, input: Tensor, condition: Tensor, **kwargs: Any) -> Tensor:
        """Return -log q(theta | x), [n]. It has no gradient."""
        return -self.log_prob(input[None], condition)[0]

    def sample(self, sample_shape: torch.Size, condition: Tensor, **kwargs: Any) -> Tensor:
        """Return theta [*sample_shape, n, parameters]."""
        draws = [self._sample(torch.Size(sample_shape).numel(), x) for x in self.restore_datasets(condition)]
        return torch.stack(draws, 1).float().unflatten(0, tuple(sample_shape))


def make_sbi_posterior(
    prior: Prior, layout: Layout, log_prob: LogProb, sample: Sample, *, use_mcmc: bool, observation: Tensor | None
) -> DirectPosterior | MCMCPosterior:
    """Return an MCMCPosterior if `use_mcmc`, or else a DirectPosterior, with `observation` as its default x."""
    estimator, torch_prior = NaturalUnitsEstimator(len(prior.names), layout, log_prob, sample), prior.to_torch()
    posterior: DirectPosterior | MCMCPosterior
    if use_mcmc and prior.dimension != len(prior.names):
        raise UnsupportedError("sbi's MCMC cannot sample parameters that constrain one another. Use fit.posterior.")
    if use_mcmc:
        potential = CustomPotentialWrapper(estimator.compute_potential, torch_prior)
        posterior = MCMCPosterior(potential, torch_prior, mcmc_transform(torch_prior))
    else:
        posterior = DirectPosterior(estimator, torch_prior)
    if observation is not None:
        posterior.set_default_x(observation.nan_to_num(0.0).float()[None])
    return posterior
