"""A run directory: the manifest, results.csv, the draws and the report, beside the store of jobs' results."""

import csv
import json
import re
import sys
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from sbicompare.core.errors import DamagedFileError, InputError
from sbicompare.core.inspection.files import hash_file
from sbicompare.core.posterior import Posterior
from sbicompare.core.storage import (
    check_format,
    record_to_posterior,
    require_writable_directory,
    write_atomically,
    write_bytes,
)
from sbicompare.engine.store import STORE_DIRECTORY, Store
from sbicompare.results.scorecard import Results
from sbicompare.tasks.identity import compute_digest
lazy from sbicompare.reporting.page import render_report

DEFAULT_ROWS = 4000
_MANIFEST, _TABLE, _REPORT, _ARCHIVE = "run.json", "results.csv", "report.html", "earlier"


def make_file_name(text: str) -> str:
    """`text` with only letters, digits, hyphens and underscores."""
    return re.sub(r"[^\w-]+", "_", text).strip("_")[:80] or "unnamed"


def prepare_directory(directory: Path) -> Path:
    """Its absolute path. Fails now, and not after the work, if it cannot be written."""
    try:
        return require_writable_directory(directory.absolute())
    except OSError as error:
        raise InputError(f"Cannot write into {directory}: {error.strerror}.") from error


def _escape_cell(value: Any) -> Any:
    """A spreadsheet would evaluate text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"[=+\-@\t\r]", value) else value


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a CSV file atomically, with text escaped for spreadsheets."""
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_escape_cell, row) for row in (header, *rows))


def write_table(stem: Path, frame: Any) -> None:
    """A DataFrame as `stem`.csv and as a LaTeX table, `stem`.tex, with four significant figures."""
    rounded = frame.astype(object).map(lambda value: float(f"{value:.4g}") if isinstance(value, float) else value)
    write_csv(stem.with_suffix(".csv"), frame.columns, rounded.astype(object).where(frame.notna(), None).to_numpy())
    style = frame.style.hide().format(
        lambda value: f"{value:.4g}" if isinstance(value, float) else str(value), na_rep="", escape="latex"
    )
    write_bytes(stem.with_suffix(".tex"), style.format_index(escape="latex", axis=1).to_latex(hrules=True).encode())


def write_draws(path: Path, posterior: Posterior, rows: int = DEFAULT_ROWS, seed: int | None = 0) -> None:
    """Write `rows` equally weighted draws as CSV."""
    write_csv(path, posterior.names, posterior.sample(rows, seed).numpy())


def read_manifest(directory: Path) -> dict[str, Any]:
    """The contents of run.json. Raises DamagedFileError if it is missing or unreadable."""
    try:
        manifest = json.loads((directory / _MANIFEST).read_bytes())
        check_format(manifest, directory)
        _list_job_keys(manifest)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{directory} holds no study: its run.json is missing or cannot be read.") from error
    return manifest


def open_run(directory: Path) -> tuple[dict[str, Any], Store]:
    """The manifest and the store. An archived run shares the store of the directory that it was moved from."""
    manifest, path = read_manifest(directory), directory.resolve()
    archived = path.parent.name == _ARCHIVE and not (path / STORE_DIRECTORY).exists()
    store = Store(path.parents[1] if archived else path)
    if not all(key in store for key in manifest.get("written", {}).get("draws", {}).values()):
        raise InputError(
            f"{directory} lacks some of the files in {STORE_DIRECTORY}/. Run the study again to replace them."
        )
    return manifest, store


def _iterate_entries(manifest: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for problem in manifest["problems"]:
        yield from (problem["reference"], *problem["entries"])


def _list_job_keys(manifest: dict[str, Any]) -> set[str]:
    return {key for entry in _iterate_entries(manifest) for key in entry["pieces"].values()}


def _list_draws_files(stem: str) -> tuple[str, str]:
    return f"draws/{stem}.csv", f"draws/{stem}.npz"


class RunDirectory:
    """Writes one study's outputs. A file in their way is moved to `earlier/`, unless it is one of `input_files`.

    The manifest's "written" entry has the hash of each output, and the job key behind each file of draws.
    """

    def __init__(self, path: Path, manifest: dict[str, Any], input_files: Collection[Path] = ()) -> None:
        self.path, self.manifest, self.input_files = path.resolve(), manifest, input_files
        self._lock = FileLock(self.path / ".lock")

    def start_run(self) -> None:
        """From here on, `report` can show whatever has finished."""
        with self._lock:
            self._write_manifest(self._claim_directory())

    def write_outputs(self, store: Store, results: Results, force: bool = False) -> None:
        """Write what has changed, or is missing or damaged. `force` always writes the table and the report."""
        with self._lock:
            written = self._claim_directory()
            hashes, draws = written.get("hashes", {}), dict[str, str]()
            has_trajectories = [
                store.is_final(each.get("trajectories", "")) for each in _iterate_entries(self.manifest)
            ]
            state = compute_digest(self.manifest["name"], self.manifest["problems"], results.rows, has_trajectories)

            def is_intact(names: Iterable[str]) -> bool:
                return all(name in hashes and hash_file(self.path / name) == hashes[name] for name in names)

            for stem, key in self._list_draws():
                names = _list_draws_files(stem)
                if written.get("draws", {}).get(stem) != key or not is_intact(names):
                    if not store.is_final(key) or (record := store.read(key)).header["status"] != "ok":
                        continue
                    write_draws(self.path / names[0], record_to_posterior(record))
                    write_bytes(self.path / names[1], store.read_bytes(key))
                    hashes |= {name: hash_file(self.path / name) for name in names}
                draws[stem] = key
            if force or state != written.get("state") or not is_intact((_TABLE, _REPORT)):
                write_csv(self.path / _TABLE, list(results.rows[0]), (row.values() for row in results.rows))
                write_bytes(self.path / _REPORT, render_report(results).encode())
                hashes |= {name: hash_file(self.path / name) for name in (_TABLE, _REPORT)}
            self._write_manifest({"state": state, "draws": draws, "hashes": hashes})

    def _write_manifest(self, written: dict[str, Any]) -> None:
        write_bytes(self.path / _MANIFEST, json.dumps(self.manifest | {"written": written}).encode())

    def _list_draws(self) -> list[tuple[str, str]]:
        """The stem of each posterior's files, and its job's key."""
        problems, keys = self.manifest["problems"], dict[str, str]()
        seeds = {entry["seed"] for problem in problems for entry in problem["entries"]}
        nested = len(problems) > 1 or len(seeds) > 1
        for problem in problems:
            prefix = make_file_name(f"{problem['task']}-{problem['observation']}") + "/" if nested else ""
            for entry in (problem["reference"], *problem["entries"]):
                name = "reference"
                if entry is not problem["reference"]:
                    name = f"{make_file_name(entry['method'])}-{entry['budget'] or 'exact'}"
                    name += f"-seed{entry['seed']}" if nested else ""
                stem = (prefix + name).lower()
                if "posterior" in entry["pieces"]:
                    keys[f"{stem}-{len(keys)}" if stem in keys else stem] = entry["pieces"]["posterior"]
        return list(keys.items())

    def _claim_directory(self) -> dict[str, Any]:
        """What has been written for this study, once all that it would overwrite and did not write is archived."""
        outputs = [_TABLE, _REPORT, *(name for stem, _ in self._list_draws() for name in _list_draws_files(stem))]
        try:
            previous = read_manifest(self.path)
        except DamagedFileError:
            self._archive_files([_MANIFEST, *outputs])
            return {}
        written = previous.get("written", {})
        earlier_draws = [name for stem in written.get("draws", {}) for name in _list_draws_files(stem)]
        if not _list_job_keys(previous) <= _list_job_keys(self.manifest):
            self._archive_files([_MANIFEST, *outputs, *earlier_draws])
            return {}
        self._protect_inputs(outputs)
        edited = (name for name in outputs if name in written.get("hashes", {}) and name.endswith(".csv"))
        self._archive_files([name for name in edited if hash_file(self.path / name) != written["hashes"][name]])
        return written

    def _protect_inputs(self, names: Iterable[str]) -> None:
        for name in names:
            if self.path / name in self.input_files:
                raise InputError(
                    f"{self.path / name} is an input, and the results would replace it. Choose another out."
                )

    def _archive_files(self, names: list[str]) -> None:
        names = [name for name in dict.fromkeys(names) if (path := self.path / name).exists() and path.stat().st_size]
        self._protect_inputs(names)
        if not names:
            return
        stamp = time.strftime("%Y-%m-%d_%H%M%S_", time.localtime((self.path / names[0]).stat().st_mtime))
        archive = Path(tempfile.mkdtemp(prefix=stamp, dir=prepare_directory(self.path / _ARCHIVE)))
        for name in names:
            (archive / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).rename(archive / name)
        others = f" and {len(names) - 1} other file(s)" if len(names) > 1 else ""
        print(f"Moved {names[0]}{others} to {archive}, as this study would replace them.", file=sys.stderr)
