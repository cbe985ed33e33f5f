"""The results of jobs, one file each, named by their keys. Only the driver process writes them."""

import io
import os
from pathlib import Path

from sbicompare.core.errors import DamagedFileError
from sbicompare.core.storage import Record, load_record, write_bytes

STORE_DIRECTORY = "pieces"
_PROVISIONAL_SUFFIX = "-retry"
"""Marks a failure, or a result that lacks a part that failed. Every run tries those again."""


class Store:
    """A damaged file is renamed when it is read, and raises DamagedFileError. Its job is then unfinished."""

    def __init__(self, run_directory: Path) -> None:
        self.directory = run_directory.resolve() / STORE_DIRECTORY
        files = os.listdir(self.directory) if self.directory.is_dir() else []
        self._names = {name.removesuffix(".npz") for name in files}

    def is_final(self, key: str) -> bool:
        return key in self._names

    def __contains__(self, key: str) -> bool:
        return key in self._names or key + _PROVISIONAL_SUFFIX in self._names

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key if self.is_final(key) else key + _PROVISIONAL_SUFFIX}.npz"

    def refresh_key(self, key: str) -> bool:
        """Whether it is final now, as another run in the same directory may have finished it."""
        if (self.directory / f"{key}.npz").exists():
            self._names.add(key)
        return self.is_final(key)

    def write(self, key: str, contents: bytes, final: bool) -> None:
        name = key if final else key + _PROVISIONAL_SUFFIX
        write_bytes(self.directory / f"{name}.npz", contents)
        self._names.add(name)

    def read(self, key: str, header_only: bool = False) -> Record:
        try:
            return load_record(self._get_path(key), header_only)
        except DamagedFileError as error:
            raise self._quarantine_file(key) from error

    def read_bytes(self, key: str) -> bytes:
        """The encoded record, once it is known to be readable."""
        try:
            contents = self._get_path(key).read_bytes()
            load_record(io.BytesIO(contents))
        except (FileNotFoundError, DamagedFileError) as error:
            raise self._quarantine_file(key) from error
        return contents

    def _quarantine_file(self, key: str) -> DamagedFileError:
        path = self._get_path(key)
        self._names.discard(path.stem)
        if path.exists():
            path.replace(path.with_suffix(".damaged"))
        return DamagedFileError(f"{path} is damaged or missing. Run the study again to replace it.")
