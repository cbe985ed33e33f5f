"""Particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein, JRSS B 72, 2010)."""

from dataclasses import dataclass
from functools import partial

from sbicompare.core.errors import InferenceError, validate_integer
from sbicompare.core.model import Likelihood
from sbicompare.core.posterior import Posterior
from sbicompare.core.priors.prior import Prior
from sbicompare.core.progress import report_progress
from sbicompare.methods.exact.particle_count import MIN_PARTICLES, ParticleTuner
from sbicompare.methods.exact.target import MAX_R_HAT, make_exact_target, record_diagnostics
from sbicompare.methods.exact.tuning import TYPICAL_FILTERS_PER_ESS, tune_kernel
from sbicompare.methods.samplers.adaptive_mcmc import run_chains
from sbicompare.methods.samplers.evidence import LogEvidence

_MAX_PARTICLES = 20_000
_MAX_DRAWS_PER_ESS = (12, 40, 350)
"""For each attempt. One very large weight can dominate chains, so they restart with the proposal fitted to it."""


@dataclass(frozen=True)
class PMMH:
    """Finds the posterior by tempering, chooses the particle count, and runs chains with pools of proposals.

    A state's likelihood estimate is never recomputed and weights are never truncated, so the chains are exact.

    Attributes:
        particles: The size of the particle filter. By default, that at which the log-likelihood has variance near 1.
    """

    particles: int | None = None

    def sample(self, prior: Prior, likelihood: Likelihood, ess: int) -> Posterior:
        """Return chains with `ess` effective draws and the log evidence. Raises InferenceError unless they converge."""
        count = MIN_PARTICLES if self.particles is None else validate_integer("particles", self.particles)
        is_fixed = self.particles is not None or not likelihood.estimated
        tuner = ParticleTuner(prior, likelihood, _MAX_PARTICLES, count, is_fixed)
        kernel, population = tune_kernel(tuner, ess)
        target = make_exact_target(prior, likelihood, tuner.particle_count)
        report = partial(_report_chains, ess, tuner.particle_count)
        for draws_per_ess in _MAX_DRAWS_PER_ESS:
            report(0, 0)
            (result,) = run_chains(target, population, kernel, ess, MAX_R_HAT, draws_per_ess * max(ess, 1000), report)
            if result.converged:
                evidence = LogEvidence.from_importance_weights(result.log_weights)
                posterior = result.to_posterior(prior)
                return record_diagnostics(
                    posterior, r_hat=result.r_hat, particle_count=tuner.particle_count, evidence=evidence
                )
            if result.draw_count > _MAX_DRAWS_PER_ESS[-1] * result.ess and draws_per_ess != _MAX_DRAWS_PER_ESS[0]:
                break  # the last attempt would not suffice at this rate
        raise InferenceError(
            f"pmmh did not converge: after {result.draw_count:,} steps with particles={tuner.particle_count}, ESS is "
            f"{result.ess:,.0f} (target {ess:,}) and R-hat is {result.r_hat:.3f} (maximum {MAX_R_HAT})."
        )


def _report_chains(target_ess: int, particle_count: int, ess: float, draw_count: int) -> None:
    filters_per_ess = draw_count / ess if ess else TYPICAL_FILTERS_PER_ESS
    report_progress(
        f"sampling with {particle_count:,} particles, ESS {ess:,.0f} of {target_ess:,}",
        max(target_ess - ess, 0.05 * target_ess) * filters_per_ess * particle_count,
    )
