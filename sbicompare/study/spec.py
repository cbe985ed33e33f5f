"""What a study is: tasks x methods x budgets x observations x seeds, from Python or from a TOML file."""

import dataclasses
import math
import os
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from sbicompare.core.errors import InputError, make_unknown_name_error, validate_integer
from sbicompare.core.randomness.seeding import resolve_seed
from sbicompare.data.formats.sources import is_path, is_table
from sbicompare.data.options import DATA_OPTION_NAMES
from sbicompare.inference.method_config import MethodConfig, configure_method
from sbicompare.methods.registry import COMPARED_BY_DEFAULT
from sbicompare.results.metrics.registry import METRICS
from sbicompare.tasks.loading import get_numbered_observation, get_task, load_object
from sbicompare.tasks.registry import BENCHMARK
from sbicompare.tasks.task import Task

DEFAULT_METRICS = ("c2st", "predictive", "sbc")
DEFAULT_DATASETS = 100
MAX_POSTERIORS = 100_000


def _as_tuple(name: str, values: Any) -> tuple[Any, ...]:
    if is_table(values) or not isinstance(values, Iterable):
        return (values,)
    if not (listed := tuple(islice(values, MAX_POSTERIORS + 1))) and name != "metrics":
        raise InputError(f"A study needs at least one of its {name}.")
    return listed


def _require_distinct(kind: str, names: list[Any], remedy: str = "") -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"The {kind} {name!r} is listed twice.{remedy}")


@dataclass
class Study:
    """Tasks x methods x budgets x observations x seeds. Each of the first six arguments is one value or a list.

    Arguments:
        tasks: Names, model files, "FILE.py:NAME" or `Task`s.
        methods: Names, or the results of `method`.
        budgets: Numbers of simulations.
        observations: Files, frames, arrays or numbers. Number 1 is the task's own data, and the others are simulated.
        seeds: Each gives new simulations, fits and SBC datasets.
        metrics: Any of "c2st", "predictive", "sbc" and "lc2st".
        datasets: The number of SBC datasets, or 0 for no SBC.
        sbc_exact: Whether SBC includes the exact methods.
        time_limit: Seconds for each job of a method.
        peer_data: A directory in sbibm's layout, whose published observations replace the numbered ones.
        name: The report's title.
    """

    tasks: Any
    methods: Any = COMPARED_BY_DEFAULT
    budgets: Any = None
    observations: Any = None
    seeds: Any = 0
    metrics: Any = DEFAULT_METRICS
    datasets: int = DEFAULT_DATASETS
    sbc_exact: bool = False
    time_limit: float | None = None
    peer_data: str | os.PathLike[str] | None = None
    name: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.observations, np.ndarray | Tensor):
            raise InputError("observations is a list. Put a dataset in one, as [data], or give numbers as a range.")
        for axis in ("tasks", "methods", "budgets", "observations", "seeds", "metrics"):
            setattr(self, axis, _as_tuple(axis, getattr(self, axis)))
        size = math.prod(map(len, (self.tasks, self.methods, self.budgets, self.observations, self.seeds)))
        if size > MAX_POSTERIORS:
            raise InputError(f"The study has more than {MAX_POSTERIORS:,} posteriors, which is the limit.")
        self.methods, self.seeds = tuple(map(configure_method, self.methods)), tuple(map(resolve_seed, self.seeds))
        labels = [method.label for method in self.methods]
        _require_distinct("method", labels, " To compare settings, give each a label.")
        _require_distinct("seed", list(self.seeds))
        for metric in self.metrics:
            if metric not in METRICS:
                raise make_unknown_name_error("metric", metric, METRICS)
        self.datasets = 0 if self.datasets == 0 else validate_integer("datasets", self.datasets, 20, 10**5)
        limit = self.time_limit
        if limit is not None and not (isinstance(limit, int | float) and 0 < limit < 1e8):
            raise InputError(f"time_limit must be a positive number of seconds, not {limit!r}.")
        if not isinstance(self.sbc_exact, bool):
            raise InputError(f"sbc_exact must be true or false, not {self.sbc_exact!r}.")

    def list_runs(self) -> list[tuple[MethodConfig, int]]:
        """Each method with each of its budgets. An exact method has only 0."""
        return [
            (method, budget)
            for method in self.methods
            for budget in ([0] if method.exact else sorted(set(map(method.resolve_budget, self.budgets))))
        ]

    def load_observed_tasks(self, call: Callable[[Task, Callable[[], Any]], Any]) -> list[list[Task]]:
        """For each task, one copy for each observation. `call(task, function)` runs a function that simulates."""
        groups = [list(self._observe_each(task, call)) for task in self.tasks]
        _require_distinct("task", [group[0].name for group in groups], " Give each its own name.")
        if self.peer_data and not any(task.published_reference for group in groups for task in group):
            raise InputError("peer_data applies to none of the tasks. It is for sbibm's, given by name alone.")
        for group in groups:
            names = Counter(task.observation_name for task in group)
            for task, source in zip(group, self.observations):
                if names[task.observation_name] > 1 and is_path(source):
                    task.observation_name = "/".join(Path(source).resolve().parts[-2:])
            _require_distinct("observation", [task.observation_name for task in group])
        return groups

    def _observe_each(self, source: Any, call: Callable[[Task, Callable[[], Any]], Any]) -> Iterator[Task]:
        task = get_task(source)
        peers = self.peer_data if isinstance(source, str) and source in BENCHMARK else None
        for index, observation in enumerate(self.observations, 1):
            if observation is None:
                yield get_task(source, 1, peers) if peers else task
            elif not isinstance(observation, int | np.integer):
                observed = task.observe(observation)
                if not is_path(observation):
                    observed.observation_name = f"data {index}"
                yield observed
            elif peers:
                yield get_task(source, int(observation), peers)
            else:
                yield get_numbered_observation(task, observation, partial(call, task))


def read_study(path: str | os.PathLike[str]) -> Study:
    """The study in a TOML file. Paths in it are relative to the file's directory."""
    path = Path(path)
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the study {path}: {error}") from error
    known = [field.name for field in dataclasses.fields(Study)]
    for key in settings.keys() - known:
        raise make_unknown_name_error(f"setting in {path.name},", key, known)
    if "tasks" not in settings:
        raise InputError(f'{path.name} names no tasks. Add a line such as: tasks = ["seit4l"]')
    has_observation_files = any(map(is_path, _as_tuple("observations", settings.get("observations"))))
    readers: dict[str, Callable[[Any, Path], Any]] = {
        "tasks": partial(_read_task_entry, has_observation_files=has_observation_files),
        "methods": _read_method_entry,
        "observations": _resolve_path,
    }
    for key in readers.keys() & settings.keys():
        settings[key] = [readers[key](entry, path.parent) for entry in _as_tuple(key, settings[key])]
    if "peer_data" in settings:
        settings["peer_data"] = path.parent / str(settings["peer_data"])
    settings["name"] = str(settings.get("name", path.stem))
    return Study(**settings)


def _resolve_path(entry: Any, directory: Path) -> Any:
    return str(directory / entry) if isinstance(entry, str) and "." in entry else entry


def _read_task_entry(entry: Any, directory: Path, has_observation_files: bool) -> Any:
    if not isinstance(entry, dict):
        return _resolve_path(entry, directory)
    known = ("task", "data", "fix", "label", *DATA_OPTION_NAMES)
    for key in entry.keys() - known:
        raise make_unknown_name_error("setting of a task,", key, known)
    if not isinstance(entry.get("fix", {}), dict):
        raise InputError("A task's fix is a table, such as: fix = { D_lat = 1.3 }")
    task = get_task(_resolve_path(entry.get("task"), directory)).fix(**entry.get("fix", {}))
    options = {name: entry[name] for name in DATA_OPTION_NAMES if name in entry}
    task = task.with_data_options(options, reread="data" not in entry and not has_observation_files)
    task = task.observe(directory / str(entry["data"])) if "data" in entry else task
    task.name = str(entry.get("label", task.name))
    return task


def _read_method_entry(entry: Any, directory: Path) -> MethodConfig:
    options = dict(entry) if isinstance(entry, dict) else {"method": entry}
    name = _resolve_path(options.pop("method", None), directory)
    if isinstance(python := options.get("python"), str) and Path(python).name != python:
        options["python"] = str(directory / Path(python).expanduser())
    return configure_method(load_object(name, "method") if isinstance(name, str) and ".py" in name else name, **options)
