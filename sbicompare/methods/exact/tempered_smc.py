"""Tempered SMC for tractable likelihoods (Del Moral, Doucet and Jasra, JRSS B 68, 2006)."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError, UnsupportedError
from sbicompare.core.model import Likelihood
from sbicompare.core.numerics.chains import compute_r_hat
from sbicompare.core.posterior import Posterior
from sbicompare.core.priors.prior import Prior
from sbicompare.core.progress import report_progress
from sbicompare.methods.exact.target import MAX_R_HAT, make_exact_target, make_initialisation_error, record_diagnostics
from sbicompare.methods.samplers.evidence import LogEvidence
from sbicompare.methods.samplers.mixture import fit_proposal
from sbicompare.methods.samplers.moves import SamplerState, Target, move_independently
from sbicompare.methods.samplers.tempering import rejuvenate_particles, run_tempering

_RUN_COUNT = 4
_MAX_LOG_EVIDENCE_SD = 0.2
_FINAL_STAGES = 14
"""The typical cost of the moves at beta = 1, in stages."""


@dataclass(frozen=True)
class TemperedSMC:
    """Four independent runs. If they disagree, it retries with 2 and then 4 times the particles and moves."""

    def sample(self, prior: Prior, likelihood: Likelihood, ess: int) -> Posterior:
        """Return at least `ess` effective draws and the log evidence. Raises InferenceError unless the runs agree."""
        if likelihood.estimated:
            raise UnsupportedError("tempered-smc needs a likelihood that can be computed exactly. Use pmmh.")
        progress = _StageProgress(likelihood)
        target = make_exact_target(
            prior, replace(likelihood, evaluate=progress.count_evaluations), run_count=_RUN_COUNT
        )
        for effort in (1, 2, 4):
            particle_count = effort * max(ess, 500, 100 * prior.dimension)
            result = run_tempering(
                target,
                particle_count,
                target_autocorrelation=0.2 / effort,
                max_moves=15 * effort,
                on_stage=progress.report_stage,
            )
            if not result.initialised.any():
                raise make_initialisation_error(_RUN_COUNT * result.prior_sample_count)
            if not result.finished.all():
                reason = f"the inverse temperature reached 1 in only {int(result.finished.sum())}"
                continue
            state = _move_until_stationary(target, result.state, max_moves=20 * effort)
            # Importance sampling from the final fit estimates the evidence far better than the stages' weights do.
            final = move_independently(target, state, fit_proposal(state.z), step_count=4)
            z, log_evidences = final.state.z, final.log_weights.logsumexp(1) - math.log(final.log_weights.shape[1])
            posterior = Posterior(prior.names, prior.from_unbounded(z.flatten(0, 1)), chains=_RUN_COUNT)
            r_hat, log_evidence_sd = float(compute_r_hat(z.permute(2, 0, 1)).max()), float(log_evidences.std())
            if r_hat <= MAX_R_HAT and log_evidence_sd <= _MAX_LOG_EVIDENCE_SD and posterior.ess >= ess:
                evidence = LogEvidence.from_runs(log_evidences)
                return record_diagnostics(posterior, r_hat=r_hat, particle_count=particle_count, evidence=evidence)
            reason = f"R-hat {r_hat:.3f}, ESS {posterior.ess:,.0f}, log evidences with sd {log_evidence_sd:.2f}"
        raise InferenceError(f"tempered-smc's {_RUN_COUNT} runs of {particle_count:,} particles disagree: {reason}.")


@dataclass
class _StageProgress:
    """Predicts the work left from the last stage, assuming that beta keeps rising by the same factor."""

    likelihood: Likelihood
    evaluation_count: int = 0
    beta: float = 0.0

    def count_evaluations(self, theta: Tensor, particle_count: int) -> Tensor:
        self.evaluation_count += len(theta)
        return self.likelihood.evaluate(theta, particle_count)

    def report_stage(self, beta: float) -> None:
        remaining_work = None
        if 0 < self.beta < beta:
            remaining_work = self.evaluation_count * (_FINAL_STAGES - math.log(beta) / math.log(beta / self.beta))
        report_progress(f"at inverse temperature {beta:.2g}", remaining_work)
        self.evaluation_count, self.beta = 0, beta


def _move_until_stationary(target: Target, state: SamplerState, max_moves: int) -> SamplerState:
    """Move until the means stop drifting. On a narrow ridge, all runs share one bias, which R-hat cannot detect."""
    inverse_temperature = torch.ones(_RUN_COUNT, 1)
    for _ in range(10):
        previous_mean = state.z.mean((0, 1))
        for _ in range(3):
            state = rejuvenate_particles(
                target, state, inverse_temperature, target_autocorrelation=0.05, max_moves=max_moves
            )
        z = state.z.flatten(0, 1)
        if ((z.mean(0) - previous_mean).abs() < 2.5 * z.std(0) * math.sqrt(2 / len(z))).all():
            break
    return state
