"""What a task is, as hashes. Caches, saved fits and studies all decide from these whether a result still holds.

No hash can follow all code, so each also covers what the code gives on a few fixed inputs, its probes. What the
code changes while it is probed, such as a counter or a cache, is state and is left out.
"""

import functools
import hashlib
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError
from sbicompare.core.inspection.files import hash_file, record_read_files
from sbicompare.core.inspection.snapshot import Snapshot, TreePath, find_changes, remove_paths
from sbicompare.core.inspection.user_modules import PACKAGE_DIRECTORY
from sbicompare.core.priors.prior import Prior
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.engine.threads import use_single_thread
from sbicompare.tasks.task import Task

PROBE_SIMULATIONS = 16
LIKELIHOOD_PROBES = 32
_PRIOR_PROBES = 256
_verified_simulators: set[str] = set()


def compute_digest(*parts: Any) -> str:
    """A hash of JSON values and arrays."""
    return hashlib.sha256(json.dumps(parts, default=lambda array: array.tolist()).encode()).hexdigest()[:32]


@functools.cache
def hash_package() -> str:
    """Changes with any file of sbicompare itself."""
    paths = (path for path in PACKAGE_DIRECTORY.rglob("*") if "__pycache__" not in path.parts)
    return compute_digest([hash_file(path) for path in sorted(paths)])


@dataclass(frozen=True)
class Probe:
    """What running some code showed.

    Attributes:
        output: What it returned.
        state_paths: The parts of its snapshot that it changed.
        files: The hash of each file that it names or read.
        seconds: How long it took.
    """

    output: Any = None
    state_paths: tuple[TreePath, ...] = ()
    files: frozendict[str, str] = frozendict()
    seconds: float = 0.0

    def hash_definition(self, definition: object) -> str:
        """A hash of the source, the constants and the files of the code that was probed, but not of its output."""
        snapshot = Snapshot(definition)
        unnamed_files = sorted(set(self.files.values()) - set(snapshot.files.values()))
        return compute_digest(remove_paths(snapshot.tree, list(self.state_paths)), unnamed_files)


@use_single_thread()
def run_probe(definition: object, function: Callable[[], Any]) -> Probe:
    """Call `function`, which runs the code in `definition`, and record what that code reads and changes."""
    before, started = Snapshot(definition), time.perf_counter()
    with record_read_files() as read_files:
        output = function()
    seconds, after = time.perf_counter() - started, Snapshot(definition)
    named_files = dict(before.files.items() & after.files.items())
    return Probe(output, tuple(find_changes(before.tree, after.tree)), frozendict(named_files | read_files), seconds)


def simulate_probes(task: Task) -> Tensor:
    """Datasets [PROBE_SIMULATIONS, ...] from a fixed seed, at fixed prior samples."""
    return task.simulate_with_gaps(task.prior.sample(PROBE_SIMULATIONS, seed=0), 0)


def probe_simulator(task: Task) -> Probe:
    """The output is that of `simulate_probes`."""
    task.model.warm_up()
    return run_probe(task.model.get_definition(), functools.partial(simulate_probes, task))


def evaluate_likelihood_probes(task: Task, theta: Tensor | None = None) -> Tensor:
    """The log-likelihood from a fixed seed, at the first rows of `theta` or at fixed prior samples."""
    with use_seed(0, "probes"):
        theta = task.prior.sample(LIKELIHOOD_PROBES) if theta is None else theta[:LIKELIHOOD_PROBES]
        return task.log_likelihood(theta, particles=64)


def probe_likelihood(task: Task) -> Probe:
    """The output is that of `evaluate_likelihood_probes`."""
    if not task.model.runs_user_code:  # compiles the filter, so that the probe's time is typical
        evaluate_likelihood_probes(task, task.prior.sample(1, seed=0))
    return run_probe(task.model.get_definition(likelihood=True), functools.partial(evaluate_likelihood_probes, task))


def probe_prior(prior: Prior) -> Tensor:
    """[7, parameters + 1]: the parameters at fixed points of the unbounded space, and the log density of those."""
    z = torch.linspace(-3, 3, 7 * prior.dimension, dtype=torch.float64).reshape(7, -1)
    return torch.column_stack([prior.from_unbounded(z), prior.log_prob_unbounded(z)])


def _hash_prior(task: Task) -> str:
    samples = task.prior.sample(_PRIOR_PROBES, seed=0)
    return compute_digest(task.prior.names, probe_prior(task.prior), samples, task.prior.log_prob(samples), task.fixed)


def hash_layout(task: Task) -> str:
    """A hash of the shape, times, missing values, kinds and column names of the data."""
    return compute_digest(task.layout.get_signature(), task.layout.values, task.layout.columns)


def hash_observation(task: Task) -> str:
    """A hash of the observed values."""
    return compute_digest(task.observation if task.has_observation else None)


@dataclass(frozen=True)
class TaskIdentity:
    """Separate hashes, as a fit stays valid for a new observation and a reference does not.

    Attributes:
        prior: The prior and the fixed parameters.
        simulator: The simulator's source, constants and files. It is the same under any version of any library.
        probes: The simulator's output from a fixed seed, which also depends on those versions.
        layout: The shape, times and missing values of the data.
        observation: The observed values.
    """

    prior: str
    simulator: str
    probes: str
    layout: str
    observation: str

    @property
    def model(self) -> str:
        """The prior and the simulator's definition."""
        return compute_digest(self.prior, self.simulator)

    @property
    def simulations(self) -> str:
        """All that prior simulations depend on."""
        return compute_digest(self.prior, self.simulator, self.probes, self.layout)


def identify_task(task: Task, probe: Probe) -> TaskIdentity:
    """`probe` is from `probe_simulator(task)`, in this process or another."""
    simulator = probe.hash_definition(task.model.get_definition())
    return TaskIdentity(
        _hash_prior(task), simulator, compute_digest(probe.output), hash_layout(task), hash_observation(task)
    )


def hash_posterior_inputs(task: Task, probe: Probe) -> str:
    """All that the exact posterior depends on. `probe` is from `probe_likelihood(task)`."""
    definition = probe.hash_definition(task.model.get_definition(likelihood=True))
    return compute_digest(_hash_prior(task), hash_layout(task), hash_observation(task), definition, probe.output)


def outputs_match(first: Tensor, second: Tensor) -> bool:
    """Whether two sets of outputs [n, ...] are equal, but for rounding on another kind of CPU."""
    if first.shape != second.shape or not torch.equal(first.isfinite(), second.isfinite()):
        return False
    first, second = first.nan_to_num(0.0, 0.0, 0.0), second.nan_to_num(0.0, 0.0, 0.0)
    spread = (first - first.median(0).values).abs().median(0).values
    return bool(((first - second).abs() <= 1e-4 * spread + math.ulp(1e3) * first.abs()).all())


def verify_simulator(task: Task, key: str, expected: Probe) -> None:
    """Raise InferenceError unless the simulator does in this process what it did in the driver's."""
    if key in _verified_simulators:
        return
    different_files = [path for path, digest in expected.files.items() if hash_file(path) not in (digest, None)]
    if different_files or not outputs_match(expected.output, simulate_probes(task)):
        cause = f"its copy of {different_files[0]} differs" if different_files else "a file or a library may differ"
        raise InferenceError(f"A worker's simulator does not match the driver's: {cause}.")
    _verified_simulators.add(key)
