"""Fits as arrays and JSON, and the checks that a saved fit belongs to the task that it is loaded for."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sbicompare.core.errors import InputError, UnsupportedError
from sbicompare.core.method import StorableEstimator, StorableMethod
from sbicompare.core.priors.prior import Prior
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.core.storage import Record, encode_record, get_versions, load_record, write_bytes
from sbicompare.inference.fits import Fit, require_same_values, simulate_training_set
from sbicompare.inference.method_config import MethodConfig, configure_method
from sbicompare.inference.view import TaskView
from sbicompare.learning.encoder import UserEmbedding
from sbicompare.learning.feasibility import FeasibleRegion
from sbicompare.tasks.identity import hash_package, identify_task, outputs_match, probe_prior, probe_simulator
from sbicompare.tasks.loading import get_task
from sbicompare.tasks.task import Task

_FILE_NAME = "fit.npz"
_MAX_REPLAYED_SIMULATIONS = 1000
_FEATURE_PROBES = 200


def _add_prefix(prefix: str, arrays: dict[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + key: value for key, value in arrays.items()}


def _select_prefix(prefix: str, arrays: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}


def fit_to_record(fit: Fit) -> Record:
    """All that was learned. With the task and the method, `record_to_fit` makes the fit from it."""
    assert isinstance(fit.estimator, StorableEstimator)
    arrays = _add_prefix("estimator.", fit.estimator.state_dict()) | {"examples": fit.examples}
    if fit.region is not None:
        arrays |= _add_prefix("region.", fit.region.state_dict())
    header = {"simulations": fit.simulations, "seconds": fit.seconds, "seed": fit.seed}
    return Record(header | {"estimator_config": fit.estimator.config}, arrays)


def _get_training_prior(task: Task, header: dict[str, Any]) -> Prior:
    """The task's prior, with the unbounded space that the estimator reads."""
    if header["estimator_config"].get("format_1_space"):
        return task.prior.with_format_1_space()
    return task.prior


def record_to_fit(task: Task, method_config: MethodConfig, record: Record) -> Fit:
    """The inverse of `fit_to_record`. It does not check that the task is that of the training."""
    assert isinstance(method_config.algorithm, StorableMethod)
    method_config.check_device()
    header, arrays = record
    view, examples = TaskView(task, method_config.summaries), arrays["examples"].double()
    with use_seed(0):
        problem = replace(view.make_problem(view.transform(examples).shape[1]), prior=_get_training_prior(task, header))
        problem = replace(problem, has_higher_moments=not header["estimator_config"].get("format_1_space"))
        estimator, region = method_config.algorithm.build(problem, header["estimator_config"]), None
        if region_state := _select_prefix("region.", arrays):
            region = FeasibleRegion(task.prior).eval()
            region.load_state_dict(region_state)
    try:
        estimator.load_state_dict(_select_prefix("estimator.", arrays))
    except RuntimeError as error:
        raise InputError(f"The task's summaries or embedding differ from the saved fit's: {error!s:.200}") from error
    estimator.eval()
    cost = header["simulations"], header["seconds"]
    return Fit(task, method_config, estimator, examples, region, *cost, header.get("seed"))


def _describe_task(task: Task) -> dict[str, Any]:
    names = {"task": task.name, "parameters": list(task.prior.names), "fixed values": task.fixed}
    return task.layout.get_signature() | names


def _describe_simulator(task: Task) -> dict[str, Any]:
    identity = identify_task(task, probe_simulator(task))
    return {"definition": identity.simulator, "probes": identity.probes, "software": [hash_package(), get_versions()]}


@torch.no_grad()
def _probe_features(fit: Fit) -> Tensor:
    """What the task's summaries, or its trained embedding, make of the first examples."""
    x = fit.task.layout.fill_missing(fit.examples[:_FEATURE_PROBES])
    modules = fit.estimator.modules() if isinstance(fit.estimator, nn.Module) else ()
    if embedding := next((module for module in modules if isinstance(module, UserEmbedding)), None):
        device = next(embedding.parameters(), x).device
        return embedding(x.flatten(1).float().to(device)).double().cpu()
    with use_seed(0):
        return fit.view.transform(x) if fit.view.summary else x[:, :0]


def save_fit(fit: Fit, path: str | os.PathLike[str]) -> None:
    """Write the fit into the directory `path`, with what `load_fit` needs to recognise its task."""
    if not fit.method.storable:
        raise UnsupportedError(f"A fit of {fit.method.label} cannot be saved.")
    options = vars(fit.method.algorithm)
    if callable(fit.method.summaries) or any(map(callable, options.values())):
        raise UnsupportedError("A function cannot be saved. Give it to the task, as its summaries or distance.")
    if fit.training_prior:
        raise UnsupportedError("Save the fit as it was trained, and call with_prior after loading it.")
    header, arrays = fit_to_record(fit)
    header |= {
        "method": fit.method.registered_name,
        "label": fit.method.label,
        "options": {key: value for key, value in options.items() if key != "device"} | {"ess": fit.method.ess},
        "summaries": fit.view.name,
        "task": _describe_task(fit.task),
        "columns": fit.task.layout.columns,
        "simulator": _describe_simulator(fit.task),
    }
    arrays |= {"prior": probe_prior(_get_training_prior(fit.task, header)), "features": _probe_features(fit)}
    try:
        write_bytes(Path(path) / _FILE_NAME, encode_record(Record(header, arrays)))
    except OSError as error:
        raise InputError(f"Cannot save the fit in {path}: {error}") from error


def load_fit(path: str | os.PathLike[str], task: Task | str, device: str = "cpu", check_simulator: bool = True) -> Fit:
    """A saved fit, for the task that it was trained on. Only the observed values may differ.

    Arguments:
        path: The directory that was given to `Fit.save`.
        task: A task, or what `get_task` takes. Another prior, layout, simulator, summary or embedding is refused.
        device: Where the networks run.
        check_simulator: If False, the simulator is neither run nor compared with that of the training.
    """
    task, record = get_task(task), load_record(Path(path) / _FILE_NAME)
    header, arrays = record
    require_same_values(header["task"], _describe_task(task))
    if header.get("columns") and task.layout.columns:
        require_same_values({"columns": header["columns"]}, {"columns": list(task.layout.columns)})
    if not _priors_match(arrays["prior"], probe_prior(_get_training_prior(task, header))):
        raise InputError("The fit was trained with another prior. Load it with that one, then call with_prior.")
    names = {"label": header["label"], "summaries": header["summaries"]}
    fit = record_to_fit(task, configure_method(header["method"], device=device, **names, **header["options"]), record)
    if "features" in arrays and not _features_match(arrays["features"], _probe_features(fit)):
        raise InputError("The task's summaries or embedding differ from the saved fit's. Train a new fit.")
    if check_simulator and "simulator" in header and not _simulators_match(header["simulator"], fit):
        raise InputError(
            "The simulator has changed since the fit was trained: its code, a constant or a file that it reads. Train "
            "a new fit or, if its distribution is the same, pass check_simulator=False."
        )
    return fit


def _priors_match(saved: Tensor, given: Tensor) -> bool:
    """Each value is compared on the scale of its step from the next probe. Format 1 rounded them to float32."""
    steps = saved[:, :-1].diff(dim=0).abs()
    scale = torch.cat([torch.cat([steps, steps[-1:]]), torch.ones_like(saved[:, -1:])], 1)
    rounding = 2.0**-22 * saved.abs() * (saved == saved.float())
    return saved.shape == given.shape and bool(
        ((saved == given) | ((saved - given).abs() <= 1e-3 * scale + rounding)).all()
    )


def _features_match(saved: Tensor, given: Tensor) -> bool:
    if saved.shape != given.shape or not saved.numel():
        return saved.shape == given.shape
    saved, given = saved.nan_to_num(0.0, 0.0, 0.0), given.nan_to_num(0.0, 0.0, 0.0)
    return bool(((saved - given).abs() <= 1e-2 * saved.std(0).nan_to_num(0.0) + 1e-5 * saved.abs()).all())


def _simulators_match(saved: dict[str, Any], fit: Fit) -> bool:
    """After an edit, the first training simulations are repeated, so one that changes none of them is accepted."""
    given = _describe_simulator(fit.task)
    # Other software may draw other random numbers from the same seed.
    comparable = given["software"] == saved["software"] and given["probes"] == _describe_simulator(fit.task)["probes"]
    if given["definition"] == saved["definition"] and (given["probes"] == saved["probes"] or not comparable):
        return True
    assert fit.seed is not None
    x = simulate_training_set(fit.task, min(fit.simulations, _MAX_REPLAYED_SIMULATIONS), fit.seed).x
    x = x[fit.task.layout.is_valid(x)]
    return len(x) > 0 and outputs_match(fit.examples[: len(x)], x)
