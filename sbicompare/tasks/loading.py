"""A task from its name, a model file or a Python file."""

import operator
import os
import pkgutil
import runpy
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbicompare.core.errors import (
    InferenceError,
    InputError,
    make_unknown_name_error,
    validate_integer,
    wrap_user_errors,
)
from sbicompare.core.numerics.default_dtype import use_caller_dtype
from sbicompare.core.posterior import Posterior
from sbicompare.core.randomness.seeding import derive_seed, use_seed
from sbicompare.tasks.registry import BENCHMARK, TASKS
from sbicompare.tasks.task import Task
lazy from sbicompare.tasks.builtin.epidemics import load_model_file  # loads numba

OBSERVATION_COUNT = 10
_MAX_ATTEMPTS = 100
# sbibm stores the observations of these tasks in their parent task's directory, with a suffix.
_SBIBM_VARIANTS = {"bernoulli_glm_raw": ("bernoulli_glm", "_raw"), "slcp_distractors": ("slcp", "_distractors")}
_SBIBM_OBSERVATION_NAME = "simulated {}, not sbibm's"
_sibling_modules: dict[Path, list[str]] = {}
"""The modules that each file imported from its own directory."""


def get_task(
    name: str | os.PathLike[str] | Task, observation: int = 1, peer_data: str | os.PathLike[str] | None = None
) -> Task:
    """Load a task.

    Arguments:
        name: A built-in task's name, "model.toml", "file.py:name", or a `Task`, which is returned as it is.
        observation: For an sbibm task, which of ten observations. They were simulated from its prior, and
            differ from sbibm's published ones.
        peer_data: A directory in sbibm's layout, which supplies the published observation and reference instead.
    """
    if not isinstance(name, Task | str | os.PathLike):
        raise InputError(f"A task is a Task, a built-in's name or a file's path, not {name!r}.")
    if name in BENCHMARK:
        task = _load_builtin_task(str(name))
        observation = validate_integer("observation", observation, maximum=OBSERVATION_COUNT)
        if peer_data is not None:
            return _observe_published(task, observation, Path(peer_data))
        return _observe_stored(task, observation)
    if observation != 1 or peer_data is not None:
        raise InputError("Only the sbibm tasks have numbered or published observations.")
    if isinstance(name, Task):
        return name
    text = os.fspath(name)
    if text in TASKS:
        return _load_builtin_task(text)
    if text.lower().endswith(".toml"):
        return load_model_file(Path(text))
    if text.endswith(".py") or ".py:" in text:
        task = load_object(text, "task")
        with use_seed(0, "task function"), wrap_user_errors(f"{text}, called to make a Task,", InputError):
            task = task() if callable(task) else task
        if not isinstance(task, Task):
            raise InputError(f"{text} is a {type(task).__name__}, not a Task.")
        return task
    raise make_unknown_name_error("task", text, [*TASKS, "MODEL.toml", "FILE.py:NAME"])


def get_numbered_observation(task: Task, number: Any, call: Callable[..., Any] = operator.call) -> Task:
    """The task with observation `number`: 1 is its own, if it has one, and the others are simulated from its prior."""
    number = validate_integer("An observation's number", number)
    if number == 1 and task.has_observation:
        return task
    is_sbibm_task = task.observation_name == _SBIBM_OBSERVATION_NAME.format(1)
    if is_sbibm_task and number <= OBSERVATION_COUNT and task.name in BENCHMARK and _has_default_prior(task):
        return _observe_stored(task, number)
    name = _SBIBM_OBSERVATION_NAME.format(number) if is_sbibm_task else f"simulated {number}"
    # Users' code may crash or hang, and `call` can run it in a worker.
    task = task.observe(call(partial(_simulate_observation, task, number)))
    task.observation_name = name
    return task


def _has_default_prior(task: Task) -> bool:
    return torch.equal(task.prior.sample(4, seed=0), _load_builtin_task(task.name).prior.sample(4, seed=0))


def _observe_stored(task: Task, number: int) -> Task:
    """These are stored, as another version of torch may draw other numbers from the same seed."""
    with np.load(Path(__file__).parent / "builtin" / "files" / "sbibm_observations.npz") as observations:
        task = task.observe(observations[task.name][number - 1])
    task.observation_name = _SBIBM_OBSERVATION_NAME.format(number)
    return task


def _simulate_observation(task: Task, number: int) -> Tensor:
    for attempt in range(_MAX_ATTEMPTS):
        seed = derive_seed(number, "observation", attempt) if attempt else derive_seed(number, "observation")
        x = task.simulate_with_gaps(task.prior.sample(1, seed), seed)
        if task.layout.is_valid(x):
            return x[0]
    raise InferenceError(f"The simulator of {task.name!r} returned NaN or infinity in all {_MAX_ATTEMPTS} simulations.")


def load_object(reference: str, default: str) -> Any:
    """Run a Python file, with its directory importable, and return one of its globals.

    Arguments:
        reference: "file.py:name", or "file.py".
        default: The name to use if `reference` has none.
    """
    file, _, name = (f"{reference}:{default}" if reference.endswith(".py") else reference).rpartition(":")
    path = Path(file).resolve()
    if not path.is_file():
        raise InputError(f"There is no file {file}.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    for module in _sibling_modules.pop(path, ()):  # they may have been edited since the last time
        sys.modules.pop(module, None)
    previous_modules = set(sys.modules)
    try:
        # Seeded, so that a network or a design matrix that it draws is the same each time.
        with use_seed(0, "task file"), use_caller_dtype():
            namespace = runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        location = f", line {lines[-1]}" if lines else ""
        raise InputError(f"{file}{location}: {_describe_exception(error)}") from error
    files = {module: getattr(sys.modules[module], "__file__", None) for module in sys.modules.keys() - previous_modules}
    _sibling_modules[path] = [module for module, file in files.items() if file and Path(file).parent == path.parent]
    if name not in namespace:
        raise make_unknown_name_error(f"name in {file}:", name, [key for key in namespace if not key.startswith("_")])
    return namespace[name]


def _describe_exception(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f'it called sys.exit({error.code!r}) while loading. Put script code under if __name__ == "__main__"'
    return f"{type(error).__name__}: {error}"


def _load_builtin_task(name: str) -> Task:
    return pkgutil.resolve_name(f"sbicompare.tasks.builtin.{TASKS[name][0]}")(name)


def _observe_published(task: Task, observation: int, root: Path) -> Task:
    parent, suffix = _SBIBM_VARIANTS.get(task.name, (task.name, ""))
    directory = root / parent / "files" / f"num_observation_{observation}"
    try:
        data, draws = (
            np.loadtxt(directory / file, delimiter=",", skiprows=1)
            for file in (f"observation{suffix}.csv", "reference_posterior_samples.csv.bz2")
        )
    except (OSError, ValueError) as error:
        raise InputError(f"{root} lacks observation {observation} of {task.name} in sbibm's layout: {error}") from error
    task = task.observe(data)
    task.observation_name = f"published {observation}"
    task.published_reference = Posterior(task.prior.names, draws, info={"method": "published"})
    return task
