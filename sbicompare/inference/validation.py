"""What every method's posterior goes through before it is returned."""

import warnings

import torch

from sbicompare.core.errors import InferenceError, InferenceWarning, InputError
from sbicompare.core.method import PosteriorOrError, unwrap_posterior
from sbicompare.core.posterior import Posterior
from sbicompare.core.priors.prior import Prior
from sbicompare.core.simulator import Simulations
from sbicompare.diagnostics.outliers import KNNOutlierDetector
from sbicompare.learning.feasibility import FeasibleRegion
from sbicompare.tasks.task import Task

_MIN_POSSIBLE_MASS = 0.05


def validate_posterior(
    posterior: object, prior: Prior, label: str, region: FeasibleRegion | None = None
) -> PosteriorOrError:
    """The posterior of the method `label`, without draws that the prior or the simulator rules out."""
    if isinstance(posterior, InferenceError):
        return posterior
    if not isinstance(posterior, Posterior) or posterior.names != prior.names:
        raise InputError(f"{label} must return a Posterior with the names {prior.names}.")
    # Built-in methods respect a box by construction, and a user's method is scored as it is.
    possible = torch.ones_like(posterior.weights).bool() if prior.is_box else prior.is_possible(posterior.draws)
    if region is not None:
        possible &= region.contains(posterior.draws)
    if possible.all():
        return posterior
    mass = float(posterior.weights[possible].sum())
    if mass < _MIN_POSSIBLE_MASS:
        return InferenceError(
            f"{1 - mass:.0%} of the posterior of {label} lies where the prior is zero or the simulations failed. "
            "The model may be unable to produce these data."
        )
    restricted = Posterior(
        prior.names,
        posterior.draws[possible],
        posterior.weights[possible],
        ess=posterior.ess * mass,
        info=posterior.info,
    )
    restricted.warnings = posterior.warnings
    return restricted


def emit_warnings(answer: PosteriorOrError) -> Posterior:
    """The posterior, after issuing its warnings. A failure is raised."""
    posterior = unwrap_posterior(answer)
    for message in posterior.warnings:
        warnings.warn(message, InferenceWarning, stacklevel=3)
    return posterior


def find_outlier_warnings(task: Task, simulations: Simulations) -> list[str]:
    """A warning if the observation is unlike all of these prior simulations."""
    x = simulations.x[task.layout.is_valid(simulations.x)]
    warning = KNNOutlierDetector(task.layout, x).make_warning(task.observation) if len(x) >= 10 else None
    return [warning] if warning else []
