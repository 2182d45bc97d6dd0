"""Scratch: the folder in which each task leaves its piece. A task is finished if its piece is there and intact."""

import fnmatch
import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.base.files import make_folders
from pipeline.base.pieces import Arrays, Piece, write_piece

_PER_FOLDER = 1024  # files; shared filesystems slow down in larger folders


@dataclass(frozen=True)
class Scratch:
    """The pieces of a run, each named by a *key*, which is usually its stage's, and the index of its task.

    A key's folder has the key's *lineage* in its name: a digest of the run's id and of every piece of the stages before
    it. So a piece is never taken for that of another run, or for one that was made from other pieces.

    Nothing here looks up a name that may be absent. Folders are listed instead, since NFS remembers absent names.
    """

    root: Path
    lineages: dict[str, str] = field(default_factory=dict)  # by key; the runner adds each as its stage begins

    def folder(self, key: str) -> Path:
        """Where a key's pieces lie."""
        return self.root / f"{key}-{self.lineages[key]}"

    def write(self, key: str, index: int, arrays: Arrays, packed: Collection[str] = (), **facts: Any) -> None:
        """Leave a task's piece. `facts` are a few numbers for the runner; `files` names the outputs that it wrote."""
        write_piece(self._path(key, index), self.root, self._tag(key, index), arrays, packed, facts)

    def open(self, key: str, index: int = 0) -> Piece:
        """A finished task's piece."""
        return Piece(self._path(key, index), self._tag(key, index))

    def holds(self, key: str, index: int) -> bool:
        """Whether there is a file for a task. It may be damaged."""
        return index in self._numbers(self._path(key, index).parent)

    def listed(self, key: str) -> list[int]:
        """The tasks for which there is a file, in order."""
        folder = self.folder(key)
        return sorted(index for group in self._numbers(folder) for index in self._numbers(folder / str(group)))

    def keys(self, pattern: str, lineage: str) -> list[str]:
        """The keys that match a glob pattern, and have a folder of this lineage."""
        return [name.rpartition("-")[0] for name in fnmatch.filter(os.listdir(self.root), f"{pattern}-{lineage}")]

    def remove(self, key: str) -> None:
        """Delete a key's pieces, as far as it can: a late task may still be writing there."""
        shutil.rmtree(self.folder(key), ignore_errors=True)
        del self.lineages[key]

    def _numbers(self, folder: Path) -> list[int]:
        make_folders(self.root, folder)
        return [int(name) for name in os.listdir(folder) if name.isdecimal()]

    def _path(self, key: str, index: int) -> Path:
        return self.folder(key) / f"{index // _PER_FOLDER}/{index}"

    def _tag(self, key: str, index: int) -> str:
        return f"{key} {self.lineages[key]} {index}"
