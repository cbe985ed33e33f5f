"""The target density, the initialisation error and the recorded results that the exact methods share."""

import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError, InputError
from sbicompare.core.model import Likelihood
from sbicompare.core.posterior import Posterior
from sbicompare.core.priors.prior import Prior
from sbicompare.methods.samplers.evidence import LogEvidence
from sbicompare.methods.samplers.moves import Target

MAX_R_HAT = 1.01
_PRIOR_TAIL_SDS = 5.5


def make_exact_target(prior: Prior, likelihood: Likelihood, particle_count: int = 1, run_count: int = 1) -> Target:
    """Return a batch of `run_count` copies of one posterior, whose likelihood estimates use `particle_count`.

    Heavy-tailed proposals reach points that the prior practically never does, and a model need not work there. So
    the likelihood is zero at a point with any |z_i| > 5.5 where evaluating it raises an error.
    """

    def evaluate(z: Tensor) -> Tensor:
        try:
            return likelihood.evaluate(prior.from_unbounded(z), particle_count)
        except InputError, InferenceError:
            in_tail = z.abs().amax(1) > _PRIOR_TAIL_SDS
            if not in_tail.any():
                raise
        values = torch.full((len(z),), -torch.inf, dtype=torch.float64)
        if len(z) > 1:
            for rows in (*in_tail.nonzero(), (~in_tail).nonzero()[:, 0]):
                if len(rows):
                    values[rows] = evaluate(z[rows])
        return values

    def compute_log_likelihood(z: Tensor, _: Tensor) -> Tensor:
        if prior.covers_range:
            return evaluate(z.flatten(0, 1)).reshape(z.shape[:2])
        # A likelihood need not be defined outside the prior's support.
        in_support, values = prior.log_prob_unbounded(z).isfinite(), z.new_full(z.shape[:2], -torch.inf)
        return values.index_put((in_support,), evaluate(z[in_support])) if in_support.any() else values

    return Target(prior, compute_log_likelihood, torch.arange(run_count))


def make_initialisation_error(prior_sample_count: int) -> InferenceError:
    """Return the error for data whose likelihood was zero at all of `prior_sample_count` prior samples."""
    return InferenceError(
        f"Initialisation failed: log_likelihood was -inf at all {prior_sample_count:,} prior samples. "
        "Check that the model can produce these data."
    )


def record_diagnostics(posterior: Posterior, *, r_hat: float, particle_count: int, evidence: LogEvidence) -> Posterior:
    """Store an exact method's results where `Posterior.log_evidence` and `Posterior.info` read them, and return it."""
    posterior.info |= {
        "r_hat": r_hat,
        "particles": particle_count,
        "log_evidence": evidence.value,
        "log_evidence_error": evidence.standard_error,
    }
    return posterior
