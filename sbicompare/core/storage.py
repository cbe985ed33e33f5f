"""Files of arrays and JSON, written whole or not at all. Nothing stored is a pickle."""

import functools
import io
import json
import os
import secrets
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import platformdirs
import torch
from torch import Tensor

from sbicompare.core.errors import DamagedFileError, InputError
from sbicompare.core.migrations import migrate_from_format_1
from sbicompare.core.posterior import Posterior

FORMAT = 2
_POSTERIOR_FIELDS = ("names", "chains", "ess", "info", "simulations", "seconds", "warnings")


class Record(NamedTuple):
    """The contents of one stored file: JSON values, and arrays by name."""

    header: dict[str, Any]
    arrays: dict[str, Tensor]


def get_cache_directory(name: str) -> Path:
    """A writable directory in the user's cache or, if that is read-only, one that lasts as long as this process."""
    directory = Path(os.environ.get("SBICOMPARE_CACHE") or platformdirs.user_cache_path("sbicompare")) / name
    try:
        return require_writable_directory(directory)
    except OSError:
        return require_writable_directory(Path(_make_temporary_cache().name) / name)


@functools.cache
def _make_temporary_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="sbicompare-")


def require_writable_directory(directory: Path) -> Path:
    """Create it if need be. Raises OSError unless a file can be written there."""
    directory.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=directory).close()
    return directory


@functools.cache
def get_versions() -> dict[str, str]:
    """Those of the libraries that results depend on."""
    return {name: metadata.version(name) for name in ("sbicompare", "torch", "sbi", "numba", "numpy", "scipy")}


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """A temporary path that is renamed to `path` once the block has written it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{secrets.token_hex(6)}{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, contents: bytes) -> None:
    """Write a file whole or not at all."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(contents)


def _convert_to_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def encode_record(record: Record) -> bytes:
    """An npz file with an entry for each array, and one for the header as JSON."""
    header = record.header | {"format": FORMAT, "versions": get_versions(), "arrays": list(record.arrays)}
    text = json.dumps(header, default=_convert_to_json)
    contents: dict[str, Any] = {name: array.detach().cpu().numpy() for name, array in record.arrays.items()}
    np.savez(file := io.BytesIO(), header=np.frombuffer(text.encode(), np.uint8), **contents)
    return file.getvalue()


def load_record(source: Path | IO[bytes], header_only: bool = False) -> Record:
    """A record of any format up to `FORMAT`. Raises DamagedFileError if it is missing or a checksum fails."""

    def read_array(name: str) -> np.ndarray:
        return np.load(io.BytesIO(archive.read(f"{name}.npy")))

    try:
        with zipfile.ZipFile(source) as archive:
            header = json.loads(read_array("header").tobytes())
            names = header.get("arrays") or [name.removesuffix(".npy") for name in archive.namelist()]
            arrays = {
                name: torch.from_numpy(read_array(name)) for name in names if name != "header" and not header_only
            }
    except (PermissionError, MemoryError) as error:
        raise InputError(f"Cannot read {source}: {error}") from error
    except Exception as error:  # zipfile raises many types, according to which byte is wrong
        raise DamagedFileError(f"Cannot read {source}: {error}") from error
    check_format(header, source)
    return Record(*migrate_from_format_1(header, arrays)) if header["format"] == 1 else Record(header, arrays)


def check_format(header: dict[str, Any], source: object) -> None:
    """Raise InputError if `source` is in a newer format than this version reads."""
    if header["format"] > FORMAT:
        raise InputError(f"{source} was written by a newer sbicompare. Upgrade to open it.")


def posterior_to_record(posterior: Posterior) -> Record:
    """Its draws, weights and derived quantities as arrays, and its other attributes in the header."""
    header = {name: getattr(posterior, name) for name in _POSTERIOR_FIELDS}
    arrays = {"draws": posterior.draws, "weights": posterior.weights}
    if derived := posterior.derived:
        header["derived_names"], arrays["derived"] = list(derived), torch.stack(list(derived.values()))
    return Record(header, arrays)


class StoredPosterior(Posterior):
    """Its draws are read when they are used, and not kept, so that thousands of these fit in memory."""

    def __init__(self, header: dict[str, Any], arrays: Callable[[], dict[str, Tensor]]) -> None:
        vars(self).update({name: header[name] for name in _POSTERIOR_FIELDS}, names=tuple(header["names"]))
        self._arrays, self._derived_names = arrays, header.get("derived_names")

    def __getattr__(self, name: str) -> Any:
        if name == "derived":
            return dict(zip(self._derived_names, self._arrays()[name])) if self._derived_names else {}
        if name not in ("draws", "weights"):
            raise AttributeError(name)
        return self._arrays()[name].double()


def record_to_posterior(record: Record) -> Posterior:
    """The inverse of `posterior_to_record`."""
    return StoredPosterior(record.header, record.arrays.copy)


def save_posterior(path: Path, posterior: Posterior) -> None:
    """Write an npz file for `load_posterior`."""
    write_bytes(path, encode_record(posterior_to_record(posterior)))


def load_posterior(path: str | os.PathLike[str]) -> Posterior:
    """The posterior in an npz file from a run directory's `draws/`, of any release."""
    return record_to_posterior(load_record(Path(path)))
