"""The store: the one way by which a run writes, lists and deletes its scratch and its result.

A *key* names a file in a store, with forward slashes. `local` is the store in a folder, and `bucket` the one in
object storage. `pieces` is the format of scratch, and `files` keeps the checksums of a result.
"""

import io
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, Protocol, Self

from pipeline.store.urls import Location

if TYPE_CHECKING:
    from pipeline.store.lock import Lock


class Store(Protocol):
    """Files by key. A file appears complete or not at all, and an error that may pass is tried again."""

    @property
    def repair_waits(self) -> tuple[float, ...]:
        """The seconds to wait before each new try at a file that should be there and is not."""

    def at(self, key: str) -> Self:
        """Give the store of the keys below one."""

    def temporary(self, key: str = "") -> Self:
        """Give the store below a key, for tasks to write in. It takes files only between `create` and its deletion."""

    def afresh(self) -> Self:
        """Give the same store, of which no process has kept anything that it read or wrote."""

    def path(self, key: str = "") -> Location:
        """Spell out a key, for a message."""

    def exists(self) -> bool:
        """Tell whether anything stands at the store's root."""

    def has_file(self, key: str) -> bool:
        """Tell whether there is a file at a key."""

    def create(self, key: str = "") -> None:
        """Make room for files below a key. Nothing else makes a temporary store, so a deleted one stays deleted."""

    def write(self, key: str, fill: Callable[[IO[bytes]], object], sync: bool = False) -> None:
        """Store what `fill` writes. With `sync`, the file then outlasts a crash of the machine."""

    def put(self, key: str, *blocks: Any, sync: bool = False) -> None:
        """Store some bytes or arrays as one file."""

    def sync(self, keys: Iterable[str]) -> None:
        """Wait until some files, or the lists of names below some keys, would outlast a crash."""

    def get(self, key: str) -> bytes:
        """Read a file. An absent one raises `FileNotFoundError`."""

    def open(self, key: str) -> Any:
        """Open a file, to read ranges of it by `seek` and `readinto`. It may be as this process last saw it."""

    def stamp(self, key: str) -> object:
        """Give a value that changes whenever the file that `open` gives does."""

    def names(self, key: str = "") -> list[str]:
        """List the names directly below a key, if it has any."""

    def walk(self, entries: Iterable[str]) -> Iterator[str]:
        """List the files at or below some keys. No link is followed."""

    def delete(self, keys: Collection[str]) -> None:
        """Delete some files, and the folders that they leave empty."""

    def delete_tree(self, key: str = "") -> None:
        """Delete all at or below a key, as far as it can: a late task may still be writing there."""

    def delete_if_empty(self, key: str = "") -> None:
        """Undo `create`, unless there are files below the key."""

    def commit(self, source: Self, keys: Collection[str]) -> None:
        """Move some files of another store here, under the same keys. They then outlast a crash."""

    def lock(self, key: str) -> "Lock":
        """Give the lock at a key. It holds between processes and machines."""


def holds(store: Store, key: str) -> bool:
    """Tell whether a store has a file or a folder at a key."""
    folder, _, name = key.rpartition("/")
    return name in store.names(folder)


def read_json(store: Store, key: str) -> dict[str, Any]:
    """Read a JSON object. It is empty if the file is absent, or holds none."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        if store.has_file(key) and isinstance(data := json.loads(store.get(key)), dict):
            return data
    return {}


def write_text(store: Store, key: str, fill: Callable[[io.TextIOWrapper], object], sync: bool = False) -> None:
    """Store the text that `fill` writes, as UTF-8. A file's name in it may hold bytes that are no text."""

    def encode(file: Any) -> None:
        fill(text := io.TextIOWrapper(file, "utf-8", "backslashreplace", newline=""))
        text.detach()

    store.write(key, encode, sync)


def json_bytes(data: Any) -> bytes:
    """Encode plain data as the content of an indented JSON file."""
    return json.dumps(data, indent=2).encode() + b"\n"


def folders_of(keys: Iterable[str]) -> set[str]:
    """List the folders that hold some files, at any depth."""
    folders = {key.rpartition("/")[0] for key in keys} - {""}
    return folders | folders_of(folders) if folders else set()
