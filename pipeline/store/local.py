"""The store in a folder, which may be on a shared filesystem. Files appear by renaming.

NFS remembers for up to a minute that a name was absent, even after another machine has made it. So nothing here looks
up a name that may not exist yet: it lists the folder, or makes the name.
"""

import errno
import io
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from pipeline.base.retry import retried
from pipeline.store import folders_of, holds
from pipeline.store.lock import Lock

PARTIAL = ".partial"
_THREADS = 16  # they wait for the storage, not for a core


@dataclass(frozen=True)
class LocalStore:
    """A `Store` whose keys are paths below `root`."""

    root: Path
    repair_waits = (0, 0, 0.1, 0.2, 0.5, 1, 2, 4, *[8] * 14)  # together they outlast the memory of NFS

    def at(self, key: str) -> Self:
        return type(self)(self.root / key)

    def temporary(self, key: str = "") -> Self:
        return self.at(key)

    def afresh(self) -> Self:
        return self

    def path(self, key: str = "") -> Path:
        return self.root / key

    def exists(self) -> bool:
        return os.path.lexists(self.root)

    def has_file(self, key: str) -> bool:
        return holds(self, key)

    @retried
    def create(self, key: str = "") -> None:
        self.path(key).mkdir(parents=True, exist_ok=True)

    @retried
    def write(self, key: str, fill: Callable[[IO[bytes]], object], sync: bool = False) -> None:
        with atomic_path(self.path(key), self.root, sync) as partial, partial.open("wb", 2**15) as file:
            fill(file)

    def put(self, key: str, *blocks: Any, sync: bool = False) -> None:
        self.write(key, lambda file: file.writelines(blocks), sync)

    def sync(self, keys: Iterable[str]) -> None:
        paths = list(map(self.path, keys))
        with ThreadPoolExecutor(_THREADS) as pool:
            list((pool.map if len(paths) > 1 else map)(retried(flush), paths))

    @retried
    def get(self, key: str) -> bytes:
        return self.path(key).read_bytes()

    def open(self, key: str) -> io.FileIO:
        return io.FileIO(self.path(key))  # a buffer would make more calls of the system, each of which drops the GIL

    @retried
    def stamp(self, key: str) -> object:
        state = self.path(key).stat()
        return state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns

    @retried
    def names(self, key: str = "") -> list[str]:
        folder = self.root
        for name in Path(key).parts:
            if name not in os.listdir(folder):
                return []
            folder /= name
        return os.listdir(folder)

    def walk(self, entries: Iterable[str]) -> Iterator[str]:
        for entry in entries:
            path = self.path(entry)
            if path.is_dir() and not path.is_symlink():
                yield from self.walk(f"{entry}/{name}" for name in retried(os.listdir)(path))
            elif os.path.lexists(path):
                yield entry

    @retried
    def delete(self, keys: Collection[str]) -> None:
        for key in keys:
            self.path(key).unlink(missing_ok=True)
        self._delete_empty_folders(keys)

    @retried
    def delete_tree(self, key: str = "") -> None:
        path = self.path(key)
        if path.is_dir() and not path.is_symlink():
            with ThreadPoolExecutor(_THREADS) as pool:  # freeing gigabytes of scratch takes the system seconds
                pool.map(Path.unlink, path.glob("*/*/*"))
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    def delete_if_empty(self, key: str = "") -> None:
        with suppress(OSError):
            self.path(key).rmdir()

    def commit(self, source: Self, keys: Collection[str]) -> None:
        folders = folders_of(keys)
        self._move(source, "", {*keys, *folders})
        source._delete_empty_folders([key for key in keys if "/" in key])
        self.sync(["", *folders])

    @retried
    def lock(self, key: str) -> Lock:
        make_folders(self.root, self.path(key))
        return Lock(self.path(key))

    def _move(self, source: Self, folder: str, wanted: set[str]) -> None:
        """Move the wanted keys below a folder. A folder that is new here and holds nothing else moves in one step."""
        there = set(self.names(folder))
        for name in source.names(folder):
            if (key := f"{folder}/{name}".lstrip("/")) not in wanted:
                continue
            is_folder = source.path(key).is_dir() and not source.path(key).is_symlink()
            if is_folder and (name in there or not wanted.issuperset(source.walk([key]))):
                make_folders(self.root, self.path(key))
                self._move(source, key, wanted)
            else:
                retried(os.replace)(source.path(key), self.path(key))

    def _delete_empty_folders(self, keys: Iterable[str]) -> None:
        for folder in sorted(folders_of(keys), reverse=True):
            parent, _, name = folder.rpartition("/")
            if name in self.names(parent):
                self.delete_if_empty(folder)


@contextmanager
def atomic_path(path: Path, within: Path | None = None, sync: bool = False) -> Iterator[Path]:
    """Give a path to write to, which becomes `path` if the block ends well. Two writers of one path cannot collide.

    Missing folders are made, but with `within` only below that one. With `sync`, the file is on the disk when the block
    ends. An error of the system names `path`.
    """
    if within is None:
        path.parent.mkdir(parents=True, exist_ok=True)
    else:
        make_folders(within, path.parent)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL}")
    try:
        yield partial
        if sync:
            flush(partial)
        os.replace(partial, path)
        if sync:
            flush(path.parent)
    except BaseException as error:
        with suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, partial, str(partial)):
            # If it vanished under us, a second try is likely to work.
            number = errno.ESTALE if error.errno == errno.ENOENT and error.filename else error.errno
            raise OSError(number, error.strerror, str(path)) from error
        raise


def make_folders(root: Path, folder: Path) -> None:
    """Make the folders from below `root` down to `folder`. A task whose run has ended cannot bring `root` back."""
    for name in folder.relative_to(root).parts:
        root /= name
        with suppress(FileExistsError):
            os.mkdir(root)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # the filesystem has no such operation
            raise
    finally:
        os.close(descriptor)
