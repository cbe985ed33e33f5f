"""A study's results, read from its manifest and its store."""

import functools
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from sbicompare.core.layout import Layout
from sbicompare.core.storage import Record, StoredPosterior, record_to_posterior
from sbicompare.engine.store import Store
from sbicompare.results.entry import UNFINISHED, Entry
from sbicompare.results.metrics.registry import METRICS
from sbicompare.results.scorecard import Comparison, Results
from sbicompare.results.trajectories import TrajectoryBands
from sbicompare.study.stages import from_record

_UNFINISHED = Record({"status": "failed", "reason": UNFINISHED}, {})
_MANIFEST_ONLY_KEYS = ("pieces", "seed", "trajectories")


def read_results(manifest: dict[str, Any], store: Store, lazy: bool = True) -> Results:
    """The results that `store` holds for the study that `manifest` describes, finished or not.

    If `lazy`, the draws stay in the store until they are used.
    """
    comparisons = []
    for problem in manifest["problems"]:
        data = torch.from_numpy(np.array(problem["data"], np.float64))
        layout_fields: Any = {
            name: tuple(value) if isinstance(value, list) else value for name, value in problem["layout"].items()
        }
        layout, by_seed, versions = (
            Layout(~data.isnan(), **layout_fields),
            defaultdict(list),
            defaultdict[str, set[str]](set),
        )
        read = functools.partial(_read_entry, store, versions, lazy)
        reference = read(problem["reference"])
        for description in problem["entries"]:
            by_seed[description["seed"]].append(read(description, has_reference=reference.posterior is not None))
        library_versions = {name: ", ".join(sorted(values)) for name, values in versions.items()}
        comparisons += [
            Comparison(
                problem["task"], problem["observation"], seed, layout, data, reference, entries, library_versions
            )
            for seed, entries in by_seed.items()
        ]
    return Results(manifest["name"], comparisons)


def _read_entry(
    store: Store, versions: dict[str, set[str]], lazy: bool, description: dict[str, Any], has_reference: bool = True
) -> Entry:
    """If the reference failed, its own row reports that, and the metrics that need it are skipped."""
    entry = Entry(**{name: value for name, value in description.items() if name not in _MANIFEST_ONLY_KEYS})
    for name, key in description["pieces"].items():
        if name != "posterior" and METRICS[name].needs_reference and not has_reference:
            continue
        record = store.read(key, header_only=lazy and name == "posterior") if key in store else _UNFINISHED
        for library, version in record.header.get("versions", {}).items():
            versions[library].add(version)
        entry.incomplete |= not store.is_final(key)
        status, reason = record.header["status"], record.header.get("reason", "")
        if name == "posterior":
            if status != "ok":
                entry.status, entry.reason = status, reason
                break
            arrays = functools.partial(_read_arrays, store, key)
            entry.posterior = StoredPosterior(record.header, arrays) if lazy else record_to_posterior(record)
        elif status == "ok":
            setattr(entry, name, from_record(METRICS[name].record_type, record))
        else:
            entry.remarks.append(f"No {METRICS[name].title}: {reason}")
    if entry.posterior and (key := description.get("trajectories")) and key in store:
        record = store.read(key)
        entry.trajectories = record.header.get("reason") or from_record(TrajectoryBands, record)
    return entry


def _read_arrays(store: Store, key: str) -> dict[str, torch.Tensor]:
    return store.read(key).arrays
