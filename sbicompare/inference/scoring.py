"""One posterior's scores at the observed data."""

from pathlib import Path
from typing import Any

from sbicompare.core.errors import InferenceError, InputError, UnsupportedError
from sbicompare.core.posterior import Posterior
from sbicompare.core.randomness.seeding import resolve_seed
from sbicompare.core.storage import get_versions
from sbicompare.data.formats.sources import is_path
from sbicompare.diagnostics.predictive import Predictive
from sbicompare.inference.draws import read_posterior
from sbicompare.inference.reference import find_reference
from sbicompare.results.entry import Entry
from sbicompare.results.metrics.c2st import C2STMetric
from sbicompare.results.metrics.predictive import PredictiveMetric
from sbicompare.results.metrics.protocol import MetricInputs, PosteriorMetric
from sbicompare.results.metrics.registry import METRICS, select_posterior_metrics
from sbicompare.results.scorecard import Comparison
from sbicompare.tasks.loading import get_task
from sbicompare.tasks.task import Task


def compute_metric[Score](
    metric: PosteriorMetric[Score], task: Task, posterior: Posterior, reference: Posterior | None, seed: int
) -> Score:
    """One score of `posterior` at the task's observation."""
    inputs = MetricInputs(posterior, reference, seed, task.observation, task.layout, task.simulate, task.summaries)
    return metric.compute(inputs)


def predictive(task: Task | str, posterior: Posterior | None = None, seed: int | None = None) -> Predictive:
    """The posterior predictive check: where the observation's statistics lie among those of simulated data.

    Arguments:
        task: A task with an observation, or what `get_task` takes.
        posterior: The source of the parameters; by default, the prior.
    """
    task, seed, metric = get_task(task), resolve_seed(seed), PredictiveMetric()
    posterior = posterior or Posterior(task.prior.names, task.prior.sample(metric.simulation_count, seed))
    return compute_metric(metric, task, posterior, None, seed)


def _make_entry(draws: Any, task: Task) -> Entry:
    posterior, weight_column = read_posterior(draws, task)
    entry = Entry(Path(draws).name if is_path(draws) else "draws", posterior=posterior)
    if weight_column:
        entry.remarks.append(f"The draws are weighted by column {weight_column!r}.")
    return entry


def score(task: Task | str, draws: Any, seed: int | None = 0) -> Comparison:
    """Score draws from any tool against the task's reference posterior, and check their predictions.

    Arguments:
        task: A task with an observation, or its name.
        draws: A `Posterior`; a file or a frame with a column for each parameter, and optionally `weight` or
            `log_weight`; or an array [rows, parameters]. Markov chains must be in their own order.
        seed: The seed of the classifier and the predictive simulations.

    Returns:
        A comparison with one entry.
    """
    task, seed = get_task(task), resolve_seed(seed)
    entry = _make_entry(draws, task)
    posterior = entry.posterior
    assert posterior is not None
    if (outside := task.prior.log_prob(posterior.draws).isinf().double().mean()) > 0:
        entry.remarks.append(f"{outside:.1%} of the draws lie outside the prior.")
    try:
        truth = find_reference(task)
    except UnsupportedError as error:
        reference = Entry("reference", status="unsupported", reason=str(error))
    else:
        c2st = compute_metric(C2STMetric(), task, truth, truth, seed)
        reference = Entry(truth.info["method"], given="the likelihood", posterior=truth, c2st=c2st)
    for metric in select_posterior_metrics(METRICS):
        if reference.posterior is not None or not metric.needs_reference:
            try:
                setattr(entry, metric.name, compute_metric(metric, task, posterior, reference.posterior, seed))
            except (InputError, InferenceError) as error:
                entry.remarks.append(f"No {metric.title}: {error}")
    return Comparison(
        task.name, task.observation_name, seed, task.layout, task.observation, reference, [entry], get_versions()
    )
