"""The function of each kind of job: from its settings and its parents' records to its own record."""

import dataclasses
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError
from sbicompare.core.randomness.seeding import derive_seed, use_seed
from sbicompare.core.simulator import Simulations
from sbicompare.core.storage import Record, posterior_to_record, record_to_posterior
from sbicompare.diagnostics.regressor import TestQuantityRegressor
from sbicompare.inference import calibration
from sbicompare.inference.exact.run import RunOptions
from sbicompare.inference.fit_storage import fit_to_record, record_to_fit
from sbicompare.inference.fits import Fit, simulate_training_set, train_fit
from sbicompare.inference.infer import run_method, sample_fit
from sbicompare.inference.method_config import MethodConfig
from sbicompare.inference.reference import find_reference
from sbicompare.inference.scoring import compute_metric
from sbicompare.inference.trajectories import TrajectoryRequest
from sbicompare.inference.view import TaskView
from sbicompare.results.metrics.protocol import PosteriorMetric
from sbicompare.tasks.task import Task


def to_record(value: Any) -> Record:
    """The fields of a dataclass: arrays as arrays, and the rest in the header."""
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    arrays = {name: torch.as_tensor(value) for name, value in fields.items() if isinstance(value, np.ndarray | Tensor)}
    return Record({name: value for name, value in fields.items() if name not in arrays}, arrays)


def from_record[Value](kind: type[Value], record: Record) -> Value:
    """The inverse of `to_record`. A field that the record lacks takes its default."""

    def restore_field(field: dataclasses.Field[Any]) -> Any:
        if field.name in record.arrays:
            return record.arrays[field.name] if field.type is Tensor else record.arrays[field.name].numpy()
        value = record.header[field.name]
        return tuple(value) if isinstance(value, list) else value

    stored = record.header.keys() | record.arrays.keys()
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    return kind(**{field.name: restore_field(field) for field in fields if field.name in stored})


def raise_failure(reason: str, *parents: object) -> NoReturn:
    """Replaces the function of a job whose simulator is known to fail."""
    raise InferenceError(reason)


def simulate_rows(task: Task, first: int, end: int, seed: int) -> Record:
    """Rows `first` to `end` of the shared prior simulations."""
    return to_record(simulate_training_set(task, end, seed, first))


def simulate_datasets(task: Task, count: int, seed: int) -> Record:
    """SBC's datasets."""
    return to_record(calibration.simulate_sbc_datasets(task, count, seed))


def train_regressor(task: Task, seed: int) -> Record:
    """The weights of SBC's regressor."""
    return Record({}, calibration.train_regressor(task, seed).state_dict())


def train_method(task: Task, method: MethodConfig, seed: int, *simulations: Record) -> Record | Fit:
    """A record if the method's fits can be stored, and otherwise the fit itself."""
    fit = train_fit(task, method, Simulations.join(*(from_record(Simulations, each) for each in simulations)), seed)
    return fit_to_record(fit) if method.storable else fit


def _restore_fit(task: Task, method: MethodConfig, fit: Record | Fit) -> Fit:
    return fit.with_task(task) if isinstance(fit, Fit) else record_to_fit(task, method, fit)


def compute_posterior(
    task: Task, method: MethodConfig, budget: int, seed: int, options: RunOptions, fit: Record | Fit | None = None
) -> Record:
    """From `fit` if the method is amortised, and otherwise by running it."""
    if fit is not None:
        return posterior_to_record(sample_fit(_restore_fit(task, method, fit), None, seed))
    if method.exact:
        seed = derive_seed(seed, "exact")  # or it would repeat the reference's draws
    return posterior_to_record(run_method(task, method, budget, None, seed, options=options))


def compute_reference(task: Task, check_outlier: bool, options: RunOptions) -> Record:
    """From the user's cache, if it is there."""
    return posterior_to_record(find_reference(task, options=options, check_outlier=check_outlier))


def compute_score(metric: PosteriorMetric[Any], task: Task, seed: int, *records: Record) -> Record:
    """`records` are the posterior and then, if the metric needs it and it is another one, the reference."""
    posteriors = [record_to_posterior(record) for record in records]
    return to_record(
        compute_metric(metric, task, posteriors[0], posteriors[-1] if metric.needs_reference else None, seed)
    )


def compute_trajectories(task: Task, sample_count: int, seed: int, posterior: Record) -> Record:
    """The quantiles of the latent trajectories over the data's times."""
    return to_record(TrajectoryRequest(task, 0, sample_count).sample(record_to_posterior(posterior), seed).get_bands())


def compute_lc2st(task: Task, method: MethodConfig, seed: int, fit: Record | Fit) -> Record:
    """L-C2ST of a fit at the task's observation."""
    return to_record(calibration.lc2st(_restore_fit(task, method, fit), seed=seed))


def sample_sbc_batch(
    task: Task,
    method: MethodConfig,
    budget: int,
    batch: slice,
    seed: int,
    datasets: Record,
    fit: Record | Fit | None = None,
) -> Record:
    """Draws for a batch of SBC's datasets, as arrays named by their index in the batch."""
    source = method if fit is None else _restore_fit(task, method, fit)
    outcomes = dict(
        enumerate(calibration.sample_sbc_posteriors(task, source, budget, datasets.arrays["x"], batch, seed))
    )
    reasons = {str(index): outcome for index, outcome in outcomes.items() if isinstance(outcome, str)}
    draws = {str(index): outcome for index, outcome in outcomes.items() if isinstance(outcome, Tensor)}
    return Record({"reasons": reasons}, draws)


def compute_sbc(
    task: Task, batches: list[slice], seed: int, datasets: Record, weights: Record, *records: Record
) -> Record:
    """A batch that timed out or lost its worker counts as datasets that failed."""
    outcomes: list[Any] = [
        arrays.get(index, header.get("reasons", {}).get(index) or header.get("reason"))
        for batch, (header, arrays) in zip(batches, records)
        for index in map(str, range(batch.stop - batch.start))
    ]
    with use_seed(0):
        regressor = TestQuantityRegressor(TaskView(task, "raw").make_problem())
    regressor.load_state_dict(weights.arrays)
    return to_record(calibration.summarise_sbc(from_record(Simulations, datasets), outcomes, regressor.eval(), seed))
