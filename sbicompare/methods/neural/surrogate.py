"""Ensembles that approximate a likelihood, and are sampled by tempering and MCMC."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sbicompare.core.errors import InferenceError
from sbicompare.core.method import PosteriorOrError
from sbicompare.core.priors.prior import Prior
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.methods.neural.ensemble import Ensemble
from sbicompare.methods.samplers.adaptive_mcmc import MCMCResult, TransitionKernel, adapt_kernel, run_chains
from sbicompare.methods.samplers.mixture import fit_proposal
from sbicompare.methods.samplers.moves import BatchLogLikelihood, SamplerState, Target
from sbicompare.methods.samplers.tempering import run_tempering

_WARNING_R_HAT = 1.05
_ERROR_R_HAT = 1.2
_RETRY_ADAPTATIONS = 10
_INITIAL_POINT_COUNT = 500
_PARTICLES_PER_BATCH = 30_000


class SurrogateEnsemble[Network: nn.Module](Ensemble[Network]):
    """Samples p(z) exp(sum_k w_k l_k(z) + c(z)), for the networks' log-likelihoods l_k and a correction c."""

    is_normalised = False
    points_per_batch = 20_000
    """The number of points at which a network is evaluated in one call."""

    @abstractmethod
    def bind_observations(self, network: Network, observations: Tensor) -> BatchLogLikelihood:
        """Return a network's log-likelihood of observations [n, *shape], up to a constant for each."""

    @abstractmethod
    def compute_log_correction(self, z: Tensor) -> Tensor | float:
        """Return c(z), [...], for z [..., dimension] on the CPU."""

    def sample_initial_points(self, observations: Tensor, count: int) -> Tensor | None:
        """Return approximate posterior draws z [n, count, dimension], or None if the networks cannot sample."""
        return None

    def make_target(self, observations: Tensor, prior: Prior | None = None) -> Target:
        """Return the posteriors of observations [n, *shape], under `prior` or else the training prior."""
        terms = [
            (weight, self.bind_observations(network, observations))
            for weight, network in zip(self.weights.tolist(), self.get_networks())
            if weight
        ]

        def average_networks(z: Tensor, indices: Tensor) -> Tensor:
            return torch.stack([weight * log_likelihood(z, indices) for weight, log_likelihood in terms]).sum(0)

        def compute_log_likelihood(z: Tensor, indices: Tensor) -> Tensor:
            if prior is not None:
                z = self.problem.prior.to_unbounded(prior.from_unbounded(z))
            # The networks are not extrapolated: the likelihood is constant beyond the training range.
            z = z.clamp(self.training_range[0] - 0.5, self.training_range[1] + 0.5).float()
            row_count = max(1, self.points_per_batch // z.shape[1])
            values = [
                torch.cat([average_networks(batch, row_indices) for batch in rows.split(self.points_per_batch, 1)], 1)
                for rows, row_indices in zip(z.to(self.device).split(row_count), indices.split(row_count))
            ]
            return torch.cat(values).cpu() + self.compute_log_correction(z)

        return Target(prior or self.problem.prior, compute_log_likelihood, torch.arange(len(observations)))

    @torch.no_grad()
    def log_prob(self, theta: Tensor, observation: Tensor) -> Tensor:
        """Return log p(theta | observation), [n], up to a constant, for theta [n, parameters] of positive prior."""
        prior = self.problem.prior
        state = self.make_target(observation[None]).evaluate(prior.to_unbounded(theta)[None])
        return prior.log_prob(theta) + state.log_likelihood[0]

    @torch.no_grad()
    def posteriors(self, observations: Tensor, ess: int, prior: Prior | None = None) -> Sequence[PosteriorOrError]:
        """Return chains of `ess` effective draws, or an error, for each of observations [n, *shape].

        A posterior is sampled again if its chains did not converge, or if `sample_initial_points` has higher density.
        """
        particle_count = max(200, 30 * self.problem.prior.dimension, min(ess // 2, 2000))
        results: list[PosteriorOrError] = []
        for batch in observations.split(max(1, _PARTICLES_PER_BATCH // particle_count)):
            targets = self.make_target(batch, prior)
            with use_seed(0):
                initial = self._evaluate_initial_points(batch, targets)
            state = _initialise_by_tempering(targets, particle_count, high_accuracy=ess >= 1000)
            for index, result in enumerate(_run_mcmc(targets, state, ess, adaptation_count=1)):
                target = targets[torch.tensor([index])]
                # Tempering can miss a narrow mode in a flat region, or reach it too late for the proposal to fit.
                if initial is not None and _has_higher_density(initial[index, None], target, result):
                    (result,) = _run_mcmc(target, initial[index, None], ess, _RETRY_ADAPTATIONS)
                elif not result.converged:
                    state = _initialise_by_tempering(target, max(2 * particle_count, 1000), high_accuracy=True)
                    (result,) = _run_mcmc(target, state, ess, _RETRY_ADAPTATIONS)
                results.append(_make_posterior(result, target.prior, ess))
        return results

    def _evaluate_initial_points(self, observations: Tensor, target: Target) -> SamplerState | None:
        z = self.sample_initial_points(observations, _INITIAL_POINT_COUNT)
        return None if z is None else target.evaluate(target.prior.to_unbounded(self.problem.prior.from_unbounded(z)))


def _has_higher_density(state: SamplerState, target: Target, result: MCMCResult) -> bool:
    """Compare median log densities with the chains' last draws, since R-hat can miss a few chains in a higher mode."""
    margin = 2 if result.converged else -1
    final_state = target.evaluate(result.z[None, :, -1])
    return bool(state.compute_log_density().median() > final_state.compute_log_density().median() + margin)


def _initialise_by_tempering(target: Target, particle_count: int, high_accuracy: bool) -> SamplerState:
    if high_accuracy:
        return run_tempering(target, particle_count, target_autocorrelation=0.3, max_moves=8).state
    return run_tempering(target, particle_count, target_autocorrelation=0.6, max_moves=4).state


def _run_mcmc(target: Target, state: SamplerState, ess: int, adaptation_count: int) -> list[MCMCResult]:
    kernel = TransitionKernel(fit_proposal(state.z))
    for _ in range(adaptation_count):
        state, kernel = adapt_kernel(target, state, kernel)
    return run_chains(target, state, kernel, ess, _WARNING_R_HAT, max_draws=60 * max(ess, 300))


def _make_posterior(result: MCMCResult, prior: Prior, ess: int) -> PosteriorOrError:
    details = f"R-hat is {result.r_hat:.2f}, and ESS is {result.ess:,.0f} of {ess:,}"
    if result.r_hat > _ERROR_R_HAT:
        return InferenceError(f"The chains on the learned likelihood did not converge: {details}.")
    posterior = result.to_posterior(prior)
    if not result.converged:
        posterior.warnings.append(f"The chains on the learned likelihood mixed slowly: {details}.")
    return posterior
