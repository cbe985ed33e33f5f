"""A task: a prior, a model and an observation."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args
from unicodedata import normalize

import torch
from torch import Tensor, nn

from sbicompare.core.errors import InputError, UnsupportedError, make_unknown_name_error, validate_integer
from sbicompare.core.layout import Layout, Structure, Values
from sbicompare.core.method import Distance, Summary
from sbicompare.core.model import Likelihood, Model
from sbicompare.core.numerics.arrays import as_tensor
from sbicompare.core.posterior import Posterior
from sbicompare.core.priors.prior import Prior
from sbicompare.core.randomness.seeding import resolve_seed, use_seed
from sbicompare.data.formats.sources import is_path, is_table
from sbicompare.data.observations import DataSchema
from sbicompare.data.options import parse_data_options
from sbicompare.models.functions import FunctionModel
from sbicompare.tasks.embedding import copy_embedding
from sbicompare.tasks.observation import check_shapes_match, read_dataset, validate_times


class Task:
    """An inference problem. `fix`, `with_prior` and `observe` each return a new one.

    Arguments:
        name: The task's name in reports and file names.
        prior: A distribution for each parameter's name.
        simulator: A function from theta [n, parameters] to datasets [n, ...], or a `StateSpace`.
        observation: The observed dataset, in any form that `observe` takes.
        batched: If False, the simulator takes one parameter vector.
        numpy: Whether the simulator and the likelihood take NumPy arrays.
        workers: The number of processes that run the simulator.
        log_likelihood: A function from theta [n, parameters] and one dataset to values [n].
        structure: "vector", "series" (time first) or "set" (exchangeable trials first).
        values: "counts", "positive" or "real", for all channels or for each.
        columns: The names of the channels, by which files and frames are read.
        times: The times of the simulator's rows.
        summaries: A function from datasets to statistics [n, k], or a dictionary of such functions.
        distance: For ABC, a function from datasets and the observation to distances [n].
        embedding: A network from datasets to vectors, or a function that makes one.

    Attributes:
        observation_name: The observation's name in reports.
        observation_path: The resolved path of the file that the observation was read from, or None.
        ignored_columns: The columns of that file or frame that were not used.
        time_unit, start_date: The unit of `times`, and the date of time 1. Each is None unless it is known.
    """

    def __init__(
        self,
        name: str,
        prior: Mapping[str, Any] | Prior,
        simulator: Callable[[Any], Any] | Model,
        observation: Any = None,
        *,
        batched: bool = True,
        numpy: bool = False,
        workers: int = 1,
        log_likelihood: Callable[[Any, Any], Any] | None = None,
        structure: Structure | None = None,
        values: Values | Sequence[Values] = (),
        columns: Sequence[str] = (),
        times: Sequence[float] | None = None,
        summaries: Mapping[str, Summary] | Summary | None = None,
        distance: Distance | None = None,
        embedding: Callable[[], nn.Module] | nn.Module | None = None,
    ) -> None:
        if not isinstance(prior, Mapping | Prior):
            raise InputError('prior must map names to distributions, such as {"mu": Normal(0, 1)}.')
        self.name = str(name)
        self.prior = prior if isinstance(prior, Prior) else Prior(prior)
        self.fixed: dict[str, float] = {}
        self._entries = dict(self.prior.members)
        if not isinstance(simulator, Model):
            if not callable(simulator):
                raise InputError(f"simulator must be a function, not {simulator!r}.")
            workers = validate_integer("workers", workers, maximum=1024)
            simulator = FunctionModel(self.prior.names, simulator, log_likelihood, batched, numpy, workers)
        self.model = simulator.with_names(self.prior.names)
        self.times = None if times is None else validate_times(times)
        self._schema = DataSchema(
            columns=((columns,) if isinstance(columns, str) else tuple(columns)) or self.model.columns,
            values=((values,) if isinstance(values, str) else tuple(values)) or self.model.values,
            structure=structure or ("series" if self.model.follows_times else None),
            times=None if self.model.follows_times else self.times,
            follows_times=self.model.follows_times,
            counts_events=self.model.counts_events,
            time_unit=self.model.time_unit,
            start_date=self.model.start_date,
        )
        self.model = self.model.with_columns(self._schema.columns)
        for keyword, given, choices in (
            ("structure", [structure or "vector"], get_args(Structure)),
            ("values", self._schema.values, get_args(Values)),
        ):
            for unknown in set(given) - set(choices):
                raise make_unknown_name_error(keyword, unknown, choices)
        if not (summaries is None or callable(summaries) or isinstance(summaries, Mapping)):
            raise InputError("summaries must be a function, or a dictionary of functions by name.")
        self.summaries = {"default": summaries} if callable(summaries) else dict(summaries or {})
        self.distance = distance
        self.embedding = partial(copy_embedding, embedding) if isinstance(embedding, nn.Module) else embedding
        self.published_reference: Posterior | None = None
        self.observation_name = "observed"
        self.observation_path: Path | None = None
        self.ignored_columns: tuple[str, ...] = ()
        self.time_unit, self.start_date = self.model.time_unit, self.model.start_date
        self._default_options = dict(self.model.data_options)
        self._observation_options: dict[str, Any] = {}
        self._data: Tensor | None = None
        self._shape: tuple[int, ...] | None = None
        if observation is not None:
            self._set_observation(observation, times, {})

    def __repr__(self) -> str:
        data = "no observation" if self._data is None else f"data {list(self._data.shape)}"
        return f"Task({self.name!r}, parameters {', '.join(self.prior.names)}; {data})"

    @property
    def has_observation(self) -> bool:
        """Whether the task has observed data."""
        return self._data is not None

    @property
    def observation(self) -> Tensor:
        """The observed dataset, as float64, with NaN for missing values."""
        return self._get_observation().clone()

    @property
    def time_description(self) -> str | None:
        """The unit of `times` and the date of time 1, as far as they are known: "days; time 1 is 2024-03-04"."""
        parts = []
        if self.time_unit:
            parts.append(f"{self.time_unit}s")
        if self.start_date:
            parts.append(f"time 1 is {self.start_date}")
        return "; ".join(parts) or None

    def _get_observation(self) -> Tensor:
        if self._data is None:
            raise InputError(f"Task {self.name!r} has no observation. Give one with --data or task.observe().")
        return self._data

    @property
    def layout(self) -> Layout:
        """The form of one dataset. Without an observation, the first access runs two simulations to find it."""
        if self._shape is None:
            self.simulate(self.prior.sample(2, seed=0), seed=0)
        assert self._shape is not None
        observed = torch.ones(self._shape, dtype=torch.bool) if self._data is None else ~self._data.isnan()
        structure = self._schema.structure or ("series" if self.times else "vector")
        return Layout(observed, structure, self._schema.values, self.times, self._schema.columns, self.time_description)

    def simulate(self, theta: Any, seed: int | None = None) -> Tensor:
        """Datasets [n, ...] for theta [n, free parameters]. Without a `seed`, they differ from call to call."""
        return self._simulate(theta, resolve_seed(seed), 0)

    def _simulate(self, theta: Any, seed: int, first: int) -> Tensor:
        x = self.model.simulate(self.insert_fixed(theta), self.times, seed % 2**63, first)
        if x.ndim == 1 and self._shape and x.isnan().all():
            return torch.full((len(x), *self._shape), math.nan, dtype=torch.float64)
        self._shape = self._shape or tuple(x.shape[1:]) or (1,)
        check_shapes_match(self._shape, x.shape[1:])
        return x.reshape(len(x), *self._shape).double()

    def simulate_with_gaps(self, theta: Tensor, seed: int, first: int = 0) -> Tensor:
        """Datasets [n, ...] with NaN wherever the observation is missing.

        Arguments:
            theta: [n, free parameters].
            seed: The seed of the stream of simulations.
            first: The index of theta's first row in that stream.
        """
        x = self._simulate(theta, seed, first)
        return self.layout.mask_missing(x)

    @property
    def likelihood(self) -> Likelihood | None:
        """The likelihood of the observation, as a function of the free parameters."""
        full = self.model.make_likelihood(self._get_observation(), self.times)
        if full is None:
            return None
        return Likelihood(lambda theta, particles: full.evaluate(self.insert_fixed(theta), particles), full.estimated)

    def log_likelihood(self, theta: Any, particles: int = 256, seed: int | None = None) -> Tensor:
        """log p(observation | theta) [n]: exact, or the log of a particle filter's unbiased estimate.

        Arguments:
            theta: [n, free parameters].
            particles: The number of particles, if the likelihood is estimated.
            seed: The seed of that estimate.
        """
        likelihood = self.likelihood
        if likelihood is None:
            raise UnsupportedError(f"Task {self.name!r} has no likelihood.")
        with use_seed(seed, "likelihood"):
            return likelihood.evaluate(theta, validate_integer("particles", particles, maximum=10**7))

    def insert_fixed(self, theta: Any) -> Tensor:
        """theta [n, free parameters] as the model takes it, [n, parameters]."""
        theta, names = as_tensor(theta, "theta"), self.prior.names
        if theta.ndim != 2 or theta.shape[1] != len(names) or not len(theta):
            raise InputError(f"theta must be [rows, {len(names)}] ({', '.join(names)}), not {list(theta.shape)}.")
        if not self.fixed:
            return theta
        columns = dict(zip(names, theta.T))
        columns |= {name: theta.new_full((len(theta),), value) for name, value in self.fixed.items()}
        return torch.stack([columns[name] for members in self._entries.values() for name in members], 1)

    def attach_derived(self, posterior: Posterior) -> Posterior:
        """Set `posterior.derived` from this task's model, and return the posterior."""
        posterior.derived = self.model.compute_derived(self.insert_fixed(posterior.draws))
        return posterior

    def _copy(self) -> Task:
        task = copy.copy(self)
        task.published_reference = None
        return task

    def _replace_prior(self, distributions: Mapping[str, Any], fixed: dict[str, float]) -> Task:
        task = self._copy()
        constants = {
            entry: as_tensor([fixed[name] for name in members], entry)
            for entry, members in self._entries.items()
            if entry not in distributions
        }
        free = {entry: distributions[entry] for entry in self._entries if entry in distributions}
        task.prior = Prior(free, constants)
        for entry, members in task.prior.members.items():
            if members != self._entries[entry]:
                raise InputError(f"{entry!r} has {len(self._entries[entry])} value(s), not {len(members)}.")
        task.fixed = {name: value for name, value in fixed.items() if name not in task.prior.names}
        return task

    def fix(self, /, **values: Any) -> Task:
        """The task with these parameters held at these values."""
        fixed, values = dict(self.fixed), self._resolve_keywords(values)
        for entry, value in values.items():
            numbers = as_tensor(value, entry).flatten()
            if len(numbers) != len(self._entries[entry]) or not numbers.isfinite().all():
                raise InputError(f"{entry!r} needs {len(self._entries[entry])} finite value(s), not {value!r}.")
            fixed.update(zip(self._entries[entry], numbers.tolist()))
        free = {entry: prior for entry, prior in self.prior.distributions.items() if entry not in values}
        return self._replace_prior(free, fixed)

    def with_prior(self, /, **distributions: Any) -> Task:
        """The task with these priors instead. A fixed parameter becomes free again."""
        return self._replace_prior(self.prior.distributions | self._resolve_keywords(distributions), self.fixed)

    def _resolve_keywords(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """`arguments` keyed on the prior's entries. Python applies NFKC to keywords, which changes the micro sign."""
        entries = {normalize("NFKC", entry): entry for entry in self._entries} | {
            entry: entry for entry in self._entries
        }
        for keyword in arguments.keys() - entries.keys():
            raise make_unknown_name_error("parameter", keyword, self._entries)
        return {entries[keyword]: value for keyword, value in arguments.items()}

    def observe(
        self,
        source: Any,
        times: Sequence[float] | None = None,
        *,
        time_column: str | None = None,
        where: Mapping[str, Any] | None = None,
        columns: Mapping[str, str] | None = None,
        cumulative: bool | Sequence[str] | None = None,
        totals: bool | None = None,
        encoding: str | None = None,
        round: bool | None = None,
    ) -> Task:
        """The task with another observation. docs/data-files.md gives the rules.

        For a file or a frame, a keyword that is None takes its value from the model file's [data] section.

        Arguments:
            source: A path, a DataFrame, a Series or a dictionary of columns, all read by name; or a tensor or an
                array with the shape of one dataset. NaN is a missing value.
            times: The times of the rows. A table with a time column is aligned with them.
            time_column: The column of times or dates, or "" if the rows are consecutive.
            where: For each column, the rows to keep: a value, a list, or {"min": ..., "max": ...}.
            columns: The table's heading for each of the task's columns.
            cumulative: Whether all of the columns, or which of them, are running totals.
            totals: Whether each count is the total since the previous row, at any spacing.
            encoding: That of a text file, unless it is UTF-8, UTF-16 or cp1252.
            round: Whether to round fractional counts, which are otherwise refused.
        """
        options = {
            "time_column": time_column,
            "where": where,
            "columns": columns,
            "cumulative": cumulative,
            "totals": totals,
            "encoding": encoding,
            "round": round,
        }
        task = self._copy()
        task._set_observation(source, times, {name: value for name, value in options.items() if value is not None})
        return task

    def with_data_options(self, options: Mapping[str, Any], reread: bool = False) -> Task:
        """The task with these keywords of `observe` as its defaults for files and frames.

        With `reread`, the file that the observation came from is read again with them.
        """
        parse_data_options(options)
        task = copy.copy(self)
        task._default_options = self._default_options | dict(options)
        if not reread or not options:
            return task
        if self.observation_path is None:
            raise InputError(f"Task {self.name!r} has no data file for {', '.join(options)} to apply to.")
        return task.observe(self.observation_path, **self._observation_options | dict(options))

    def _set_observation(self, source: Any, times: Sequence[float] | None, keywords: dict[str, Any]) -> None:
        options = parse_data_options(self._default_options | keywords if is_table(source) else keywords)
        dataset = read_dataset(source, times, options, self._schema, self._shape, self.times, len(self.model.columns))
        self.observation_name = Path(source).name if is_path(source) else "observed"
        self.observation_path = Path(source).resolve() if is_path(source) else None
        self.ignored_columns, self._observation_options = dataset.ignored_columns, keywords
        self._schema = replace(self._schema, columns=dataset.columns)
        self.model = self.model.with_columns(dataset.columns)
        if dataset.has_time_column and dataset.start_date:
            self.model = self.model.with_start_date(dataset.start_date)
        if dataset.has_time_column or times is not None or dataset.times != self.times:
            self.time_unit, self.start_date = dataset.time_unit, dataset.start_date
        self.times, self._data, self._shape = dataset.times, dataset.values, tuple(dataset.values.shape)
        self.layout.check_values(dataset.values)
