"""Ground truth: the exact method that suits a task, run once and cached."""

import contextlib

from sbicompare.core.errors import InputError, UnsupportedError
from sbicompare.core.posterior import Posterior
from sbicompare.core.randomness.seeding import resolve_seed
from sbicompare.core.storage import get_cache_directory, get_versions, load_posterior, save_posterior
from sbicompare.inference.exact.run import DEFAULT_RUN_OPTIONS, RunOptions
from sbicompare.inference.infer import run_method
from sbicompare.inference.method_config import DEFAULT_ESS, MethodConfig, configure_method, validate_ess
from sbicompare.inference.validation import emit_warnings
from sbicompare.tasks.identity import (
    compute_digest,
    evaluate_likelihood_probes,
    hash_package,
    hash_posterior_inputs,
    probe_likelihood,
)
from sbicompare.tasks.loading import get_task
from sbicompare.tasks.task import Task


def reference(task: Task | str, ess: int = DEFAULT_ESS, seed: int | None = 0, cache: bool = True) -> Posterior:
    """The task's published reference if it has one, or else the posterior of `pmmh` or `tempered-smc`.

    Arguments:
        task: A task with a likelihood, or what `get_task` takes.
        ess: The number of effective draws, at least 400. It raises InferenceError unless it converges.
        cache: Whether to read and write the user's cache, which holds finished references and checkpoints.
    """
    task = get_task(task)
    return emit_warnings(
        find_reference(task, validate_ess(ess, task.prior, 400), resolve_seed(seed), RunOptions(cache=cache))
    )


def select_exact_method(task: Task) -> MethodConfig:
    """`pmmh` for an estimated likelihood, and `tempered-smc` for an exact one."""
    if (likelihood := task.likelihood) is None:
        raise UnsupportedError(f"Task {task.name!r} has no likelihood, so it has no reference posterior.")
    return configure_method("pmmh" if likelihood.estimated else "tempered-smc")


def find_reference(
    task: Task,
    ess: int = DEFAULT_ESS,
    seed: int = 0,
    options: RunOptions = DEFAULT_RUN_OPTIONS,
    check_outlier: bool = True,
) -> Posterior:
    """As `reference`, with warnings left on the posterior. Without `check_outlier`, nothing is simulated."""
    if task.published_reference is not None:
        return task.published_reference
    method_config, inputs = select_exact_method(task), hash_posterior_inputs(task, probe_likelihood(task))
    key = compute_digest(inputs, ess, seed, check_outlier, hash_package(), get_versions())
    path = get_cache_directory("references") / f"{key}.npz"
    if options.cache and path.exists():
        with contextlib.suppress(InputError):
            stored = load_posterior(path)
            # Prior samples can all miss an edit that matters only where the posterior lies.
            if stored.info["probes"] == _probe_at_draws(task, stored):
                return task.attach_derived(stored)  # the key does not cover their formulas
    posterior = run_method(task, method_config, 0, ess, seed, check_outlier, options)
    posterior.info |= {"method": method_config.label, "probes": _probe_at_draws(task, posterior)}
    if options.cache:
        with contextlib.suppress(OSError):  # a full disk must not lose the result
            save_posterior(path, posterior)
    return posterior


def _probe_at_draws(task: Task, posterior: Posterior) -> str:
    return compute_digest(evaluate_likelihood_probes(task, posterior.sample(32, seed=0)))
