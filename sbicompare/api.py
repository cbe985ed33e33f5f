"""The public interface."""

from sbicompare.core.errors import InferenceError, InferenceWarning, InputError, UnsupportedError
from sbicompare.core.method import Problem
from sbicompare.core.posterior import Posterior
from sbicompare.core.priors.prior import Prior
from sbicompare.core.priors.truncated import TruncatedNormal
from sbicompare.core.simulator import MeteredSimulator, Simulations
from sbicompare.core.storage import load_posterior
from sbicompare.diagnostics.c2st import c2st
from sbicompare.diagnostics.distances import errors
from sbicompare.inference.calibration import lc2st, sbc
from sbicompare.inference.fit_storage import load_fit
from sbicompare.inference.fits import Fit, fit
from sbicompare.inference.infer import infer
from sbicompare.inference.method_config import configure_method as method
from sbicompare.inference.reference import reference
from sbicompare.inference.scoring import predictive, score
from sbicompare.inference.trajectories import sample_trajectories
from sbicompare.models.state_space import StateSpace
from sbicompare.results.trajectories import Trajectories
from sbicompare.study.check import check
from sbicompare.study.running import compare, dry_run, load_run, report, run
from sbicompare.study.spec import Study
from sbicompare.tasks.loading import get_task
from sbicompare.tasks.task import Task

__all__ = [
    "Fit",
    "InferenceError",
    "InferenceWarning",
    "InputError",
    "MeteredSimulator",
    "Posterior",
    "Prior",
    "Problem",
    "Simulations",
    "StateSpace",
    "Study",
    "Task",
    "Trajectories",
    "TruncatedNormal",
    "UnsupportedError",
    "c2st",
    "check",
    "compare",
    "dry_run",
    "errors",
    "fit",
    "get_task",
    "infer",
    "lc2st",
    "load_fit",
    "load_posterior",
    "load_run",
    "method",
    "predictive",
    "reference",
    "report",
    "run",
    "sample_trajectories",
    "sbc",
    "score",
]
