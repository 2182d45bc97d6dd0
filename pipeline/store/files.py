"""The files that a run wrote, with their checksums: how they are written, and how a reader checks them."""

import atexit
import hashlib
import json
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np

from pipeline.base.errors import DamagedError
from pipeline.store import Store
from pipeline.store.client import at_once
from pipeline.store.local import atomic_path
from pipeline.store.urls import Location

INTERIM = "interim"  # while a run goes on, the folder for tables that are not the result's

_KEY = "checksum"
_SHORT = 5000  # bytes
_READ_BYTES = 2**21
_UNSENT_BYTES = 2**24
_READERS = 16  # threads; they wait for storage, not for a core
_LARGE = 2**18  # bytes
_SYNCING = ThreadPoolExecutor(4, "sync")


def crc(data: Any, before: int = 0) -> int:
    """The CRC-32 of bytes or of a contiguous array. `before` is that of the bytes that come before them."""
    octets = data.reshape(-1).view(np.uint8) if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)
    # libdeflate is several times as fast, but always gives up the GIL, which takes longer than a short checksum.
    return (zlib.crc32 if len(octets) < _SHORT else imagecodecs.deflate_crc32)(octets.data, before)


def checksum_of(data: Any) -> str:
    """A file's checksum from its content: its length in bytes, a colon, and its CRC-32 in hexadecimal."""
    return f"{memoryview(data).nbytes}:{crc(data):08x}"


def checksum_of_file(store: Store, key: str) -> str:
    """Compute a stored file's checksum, reading a little at a time."""
    length = value = 0
    buffer = np.empty(_READ_BYTES, np.uint8)  # it stays in the processor's cache
    with store.open(key) as file:
        while count := file.readinto(buffer.data):
            length, value = length + count, crc(buffer[:count], value)
    return f"{length}:{value:08x}"


def sealed(document: dict[str, Any]) -> dict[str, Any]:
    """A JSON document with one more key, the checksum of all the others. Its layout in a file does not count."""
    content = {key: value for key, value in document.items() if key != _KEY}
    return content | {_KEY: checksum_of(json.dumps(content, sort_keys=True).encode())}


def is_sealed(document: dict[str, Any]) -> bool:
    """Whether a document is as `sealed` returned it."""
    return document.get(_KEY) == sealed(document)[_KEY]


@dataclass(frozen=True)
class StoredFile:
    """A file of a result, and the checksum that it should have. In a result of format 1 it has none."""

    store: Store
    key: str
    checksum: str | None

    @property
    def path(self) -> Location:
        return self.store.path(self.key)

    def checked(self, again: bool = False) -> Location:
        """Check the file, and give its path. Unless asked `again`, a process reads it once until it changes."""
        file = replace(self, store=self.store.afresh()) if again else self
        try:
            stamp = file.store.stamp(self.key)
            if self.checksum is not None:
                (_compare.__wrapped__ if again else _compare)(file, stamp)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise DamagedError(self.path, "missing") from None
        return self.path

    def open(self) -> Any:
        """Check the file, and open it."""
        self.checked()
        return self.store.open(self.key)

    def on_disk(self) -> Path:
        """Check the file, and give a local path. For an object that is a copy, which lasts as long as the process."""
        if isinstance(path := self.checked(), Path):
            return path
        copy = Path(_folder_of_copies().name, hashlib.sha256(f"{path} {self.checksum}".encode()).hexdigest(), path.name)
        if not (self.checksum and copy.exists()):
            with atomic_path(copy) as partial:
                partial.write_bytes(self.read())
        return copy

    def read(self) -> bytes:
        """Check the file, and read it."""
        with self.open() as file:
            return file.read()


@cache
def _folder_of_copies() -> "tempfile.TemporaryDirectory[str]":
    folder = tempfile.TemporaryDirectory(prefix="seamfree-")
    atexit.register(folder.cleanup)
    return folder


@lru_cache(maxsize=2**16)
def _compare(file: StoredFile, _stamp: object) -> None:
    if checksum_of_file(file.store, file.key) != file.checksum:
        raise DamagedError(file.path)


def damage_in(files: Iterable[StoredFile], again: bool = False) -> list[DamagedError]:
    """Check many files at once. Returns an error for each one that is missing or damaged."""

    def check(file: StoredFile) -> DamagedError | None:
        try:
            file.checked(again)
        except DamagedError as error:
            return error
        return None

    with ThreadPoolExecutor(_READERS) as pool:
        return [error for error in pool.map(check, files) if error]


@dataclass(frozen=True)
class Manifest:
    """Some files of a result, with their checksums by key."""

    store: Store
    checksums: Mapping[str, str | None]

    def __iter__(self) -> Iterator[StoredFile]:
        return (StoredFile(self.store, key, self.checksums[key]) for key in sorted(self.checksums))

    def __getitem__(self, key: str) -> StoredFile:
        """Give a file that the run must have written."""
        if (file := self.get(key)) is None:
            raise DamagedError(self.store.path(key), "missing")
        return file

    def get(self, key: str) -> StoredFile | None:
        """Give a file, or None if the run wrote none there, as for a shard that is all 0."""
        return StoredFile(self.store, key, self.checksums[key]) if key in self.checksums else None

    def under(self, folder: str) -> "Manifest":
        """Select the files below a folder."""
        return Manifest(self.store, {key: each for key, each in self.checksums.items() if key.startswith(f"{folder}/")})


class OutputWriter:
    """Writes a task's files, and notes their checksums for the task's piece. To a bucket, several go at once."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._checksums: dict[str, str] = {}
        self._unsent: dict[str, bytes] = {}

    @property
    def written(self) -> dict[str, str]:
        """The checksum of each file by key, once all of them are stored."""
        self._send()
        return self._checksums

    def write(self, key: str, data: Any) -> None:
        """Write bytes as a file. It is there at the latest when `written` has been read."""
        self._checksums[key] = checksum_of(data)
        if isinstance(self.store.path(), Path):
            self.store.put(key, data)
            # The last check then finds little to sync, which saves 11% at 4 gigapixels.
            if memoryview(data).nbytes >= _LARGE and not key.startswith(f"{INTERIM}/"):
                _SYNCING.submit(self.store.sync, [key])
            return
        self._unsent[key] = bytes(data)
        if sum(map(len, list(self._unsent.values()))) > _UNSENT_BYTES:
            self._send()

    def _send(self) -> None:
        unsent = [(key, self._unsent.pop(key, None)) for key in list(self._unsent)]  # other threads may be writing
        at_once(lambda file: self.store.put(*file), [file for file in unsent if file[1] is not None])

    def copy(self, file: StoredFile) -> None:
        """Copy a file of another result, which must be intact."""
        self.write(file.key, file.read())
        if self._checksums[file.key] != file.checksum:
            raise DamagedError(file.path)
