"""A checkpoint holds the likelihood values that a run has computed.

A sampler is a deterministic function of its seed and those values, so replaying them restores its state exactly.
"""

import contextlib
import hashlib
import time

import torch
from torch import Tensor

from sbicompare.core.errors import InputError
from sbicompare.core.storage import (
    Record,
    encode_record,
    get_cache_directory,
    get_versions,
    load_record,
    write_bytes,
)
from sbicompare.tasks.identity import (
    LIKELIHOOD_PROBES,
    compute_digest,
    evaluate_likelihood_probes,
    hash_observation,
    hash_package,
    hash_posterior_inputs,
    probe_likelihood,
)
from sbicompare.tasks.task import Task

SAVE_INTERVAL_SECONDS = 20.0


def hash_call(theta: Tensor, particle_count: int, seed: int) -> str:
    """Return a hash of the arguments that determine a likelihood's values."""
    return hashlib.sha256(repr((particle_count, seed)).encode() + theta.numpy().tobytes()).hexdigest()[:32]


class Checkpoint:
    """The values of one run by `hash_call`, saved in the user's cache if the run is long.

    Arguments:
        task: The stored values are ignored if its likelihood has changed.
        run_key: JSON values that distinguish runs on one observation, such as the method and the seed.

    Attributes:
        restored_seconds: The time that earlier attempts spent on the values that were loaded.
    """

    def __init__(self, task: Task, *run_key: object) -> None:
        name = compute_digest(task.name, task.prior.names, hash_observation(task), run_key)
        self.path = get_cache_directory("checkpoints") / f"{name}.npz"
        self.values: dict[str, Tensor] = {}
        self._task, self.restored_seconds = task, 0.0
        self._started_at = self._saved_at = time.monotonic()
        if self.path.exists():
            with contextlib.suppress(InputError):
                self._load_values()

    def _hash_likelihood(self, theta: Tensor) -> str:
        """Prior samples can all miss an edit that matters only where the sampler is, so `theta` is probed too."""
        inputs = hash_posterior_inputs(self._task, probe_likelihood(self._task))
        return compute_digest(inputs, evaluate_likelihood_probes(self._task, theta), hash_package(), get_versions())

    def _load_values(self) -> None:
        header, arrays = load_record(self.path)
        if header["likelihood"] == self._hash_likelihood(arrays["theta"]):
            self.values = dict(zip(header["calls"], arrays["values"].split(list(header["calls"].values()))))
            self.restored_seconds = header["seconds"]

    def add_values(self, call_hash: str, theta: Tensor, values: Tensor) -> None:
        """Record the log-likelihoods [n] at theta [n, parameters], and save if `SAVE_INTERVAL_SECONDS` have passed."""
        self.values[call_hash], theta = values.clone(), theta[:LIKELIHOOD_PROBES]
        if time.monotonic() - self._saved_at < SAVE_INTERVAL_SECONDS:
            return
        calls = {key: len(values) for key, values in self.values.items()}
        seconds = self.restored_seconds + time.monotonic() - self._started_at
        header = {"calls": calls, "seconds": seconds, "likelihood": self._hash_likelihood(theta)}
        record = Record(header, {"theta": theta, "values": torch.cat(list(self.values.values()))})
        with contextlib.suppress(OSError):  # a full disk must not end the run
            write_bytes(self.path, encode_record(record))
        self._saved_at = time.monotonic()

    def remove_file(self) -> None:
        """Delete the saved values, once the run has finished."""
        self.path.unlink(missing_ok=True)
