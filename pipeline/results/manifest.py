"""The files that a run wrote, with their checksums: how they are written, and how a reader checks them."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from pipeline.base.checksums import checksum_of, checksum_of_file
from pipeline.base.errors import DamagedError
from pipeline.base.files import atomic_path, flush

Checksums = dict[str, str]  # by a file's path within its result, with forward slashes

_LARGE = 2**18  # bytes of a file that is sent on its way to the disk at once
_FLUSHERS = ThreadPoolExecutor(4, "flush")
_READERS = 16  # threads; they wait for storage, not for a core


@dataclass(frozen=True)
class StoredFile:
    """A file of a result, and the checksum that it should have. In a result of format 1 it has none."""

    path: Path
    checksum: str | None

    def checked(self, again: bool = False) -> Path:
        """Its path, once it is known to be intact. Unless asked `again`, a process reads it once until it changes."""
        try:
            state = self.path.stat()
            if self.checksum is not None:
                stamp = state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns
                (_compare.__wrapped__ if again else _compare)(self, stamp)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise DamagedError(self.path, "missing") from None
        return self.path


@lru_cache(maxsize=2**16)
def _compare(file: StoredFile, _stamp: object) -> None:
    if checksum_of_file(file.path) != file.checksum:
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
    """The files of a result. A result of format 1 has no checksums, so its files are those that are there."""

    root: Path
    checksums: Checksums | None

    def get(self, path: Path) -> StoredFile | None:
        """The file at a path, or None if the run wrote none there, as for a shard that is all 0."""
        if self.checksums is None:
            return StoredFile(path, None) if path.is_file() else None
        checksum = self.checksums.get(path.relative_to(self.root).as_posix())
        return None if checksum is None else StoredFile(path, checksum)

    def require(self, path: Path) -> StoredFile:
        """The file at a path where the run must have written one."""
        if (file := self.get(path)) is None:
            raise DamagedError(path, "missing")
        return file

    def under(self, folder: Path) -> list[StoredFile]:
        """The files below a folder, in the order of their names."""
        if self.checksums is None:
            return [StoredFile(path, None) for path in sorted(folder.rglob("[!.]*")) if path.is_file()]
        start = "" if folder == self.root else f"{folder.relative_to(self.root).as_posix()}/"
        names = sorted(name for name in self.checksums if name.startswith(start))
        return [StoredFile(self.root / name, self.checksums[name]) for name in names]


class OutputWriter:
    """Writes a task's files below a folder, and notes their checksums in `written` for the task's piece."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.written: Checksums = {}

    def write(self, path: Path, data: Any) -> None:
        """Write bytes as a file."""
        with atomic_path(path, self.root) as partial:
            partial.write_bytes(data)
        if memoryview(data).nbytes >= _LARGE:
            _FLUSHERS.submit(flush, path)  # no one waits: the stage `check` flushes it again, and finds little to do
        self.written[path.relative_to(self.root).as_posix()] = checksum_of(data)

    def copy(self, file: StoredFile, path: Path) -> None:
        """Copy a file of another result, which must be intact."""
        try:
            self.write(path, file.path.read_bytes())
        except FileNotFoundError:
            file.checked(again=True)
            raise
        if self.written[path.relative_to(self.root).as_posix()] != file.checksum:
            raise DamagedError(file.path)
