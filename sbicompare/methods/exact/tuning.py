"""Finds the posterior for `pmmh`, by adaptive importance sampling of p(z) L(z)^beta for beta from 0 to 1.

Cappé, Douc, Guillin, Marin and Robert, Statistics and Computing 18, 2008. None of its points is a draw.
"""

from sbicompare.core.numerics.weights import resample_systematic
from sbicompare.core.progress import report_progress
from sbicompare.methods.exact.particle_count import ParticleTuner
from sbicompare.methods.exact.pool_kernel import PoolKernel
from sbicompare.methods.exact.target import make_exact_target, make_initialisation_error
from sbicompare.methods.samplers.history import History, Round
from sbicompare.methods.samplers.moves import SamplerState
from sbicompare.methods.samplers.proposals import PriorProposal, Proposal

_POINTS_PER_ESS = 8
"""The size of a round, as a multiple of `History.min_ess`. It doubles, up to `_MAX_GROWTH` times, if beta stalls."""
_MAX_GROWTH = 8
_MAX_PRIOR_ROUNDS = 20
_MAX_STALLED_ROUNDS = 5
_MAX_TEMPERING_ROUNDS, _MAX_FINAL_ROUNDS = 100, 8
_FINAL_ESS_FRACTION = 0.05
"""Of the requested ESS, spent on the first proposal of the chains."""
_VARIANCE_POINT_COUNT = 20
_CHAIN_COUNT = 4
"""Few chains have large pools, which are more efficient."""
TYPICAL_FILTERS_PER_ESS = 4.5


def tune_kernel(tuner: ParticleTuner, ess: int) -> tuple[PoolKernel, SamplerState]:
    """Return a kernel and the chains' first states [1, chains], with estimates from the final particle count."""
    history = History(tuner.prior)

    def add_round(beta: float, point_count: int) -> None:
        final_count = (
            tuner.particle_count
            if beta == 1
            else max(tuner.particle_count, min(tuner.predicted_count, tuner.max_count))
        )
        report_progress(
            f"tuning at inverse temperature {beta:.2g}, with {tuner.particle_count:,} particles",
            (2 * point_count + TYPICAL_FILTERS_PER_ESS * ess) * final_count,
        )
        history.rounds.append(_sample_round(tuner, history.fit_proposal(beta), point_count))

    base_count = point_count = _POINTS_PER_ESS * history.min_ess
    _add_prior_rounds(history, tuner, point_count)
    beta, stalled_count = 0.0, 0
    for _ in range(_MAX_TEMPERING_ROUNDS):
        previous, beta = beta, history.find_next_beta(beta, history.min_ess * (stalled_count < _MAX_STALLED_ROUNDS))
        if beta == 1:
            break
        stalled_count = stalled_count + 1 if beta == previous else 0
        if stalled_count > 1:
            point_count = min(2 * point_count, _MAX_GROWTH * base_count)
        tuner.update_count(history.sample_points(beta, _VARIANCE_POINT_COUNT), beta)
        add_round(beta, point_count)
    fitted_count = 0
    for index in range(_MAX_FINAL_ROUNDS):
        if index in (0, 1, 4):
            tuner.update_count(history.sample_points(1.0, _VARIANCE_POINT_COUNT), 1.0)
        add_round(1.0, point_count)
        fitted_count += point_count
        if index and history.compute_ess(1.0) >= max(3 * history.min_ess, _FINAL_ESS_FRACTION * ess):
            break
        point_count = max(point_count, fitted_count)
    last = history.rounds[-1]
    population = last.state[:, resample_systematic(last.compute_log_weights()[0].softmax(0), _CHAIN_COUNT)]
    return PoolKernel(history, history.fit_proposal(1.0), fitted_count), population


def _sample_round(tuner: ParticleTuner, proposal: Proposal, point_count: int) -> Round:
    z = proposal.sample(point_count)
    return Round(
        make_exact_target(tuner.prior, tuner.likelihood, tuner.particle_count).evaluate(z), proposal.log_prob(z)
    )


def _add_prior_rounds(history: History, tuner: ParticleTuner, point_count: int) -> None:
    """Sample the prior until enough points have a finite log-likelihood. Failing that, try a larger filter."""
    finite_count = 0
    for factor in (1,) if tuner.is_fixed else (1, 16):
        tuner.particle_count *= factor
        for _ in range(_MAX_PRIOR_ROUNDS):
            report_progress(f"sampling the prior, with {tuner.particle_count:,} particles")
            history.rounds.append(_sample_round(tuner, PriorProposal(tuner.prior), point_count))
            finite_count += int(history.rounds[-1].state.log_likelihood.isfinite().sum())
            if finite_count >= 2 * history.min_ess:
                return
        if finite_count > 2 * tuner.prior.dimension:
            return
    if not finite_count:
        raise make_initialisation_error(len(history.rounds) * point_count)
