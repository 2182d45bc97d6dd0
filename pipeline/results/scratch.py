"""Scratch: where each task leaves its result, as one file of named arrays. A file that exists is a finished task."""

import json
import mmap
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np

from pipeline.base.files import atomic_path

_PER_FOLDER = 4096  # files; shared filesystems slow down in larger folders
_ALIGN = 64


class ArrayFile:
    """A line of JSON that lists the arrays, then their bytes. Packed arrays are compressed; others can be mapped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self._entries = json.loads(file.readline())
            self._start = file.tell()

    @staticmethod
    def write(path: Path, arrays: Mapping[str, np.ndarray], packed: Collection[str] = ()) -> None:
        entries, blocks, offset = {}, [], 0
        for name, array in arrays.items():
            block: Any = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            block = imagecodecs.zstd_encode(block, level=1) if name in packed and array.size else block
            entries[name] = (array.dtype.str, array.shape, offset, len(block), name in packed)
            blocks += [block, bytes(-len(block) % _ALIGN)]
            offset += len(block) + len(blocks[-1])
        header = json.dumps(entries).encode()
        with atomic_path(path) as partial, partial.open("wb") as file:
            file.writelines([header, b" " * (-(len(header) + 1) % _ALIGN), b"\n", *blocks])

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> np.ndarray:
        dtype, shape, offset, size, packed = self._entries[name]
        out = np.empty(shape, dtype)
        if size:
            raw = out.reshape(-1).view(np.uint8)
            with self.path.open("rb") as file:
                file.seek(self._start + offset)
                got = len(imagecodecs.zstd_decode(file.read(size), out=raw)) if packed else file.readinto(raw.data)
            if got != len(raw):
                raise OSError(f"the scratch file {self.path} is cut off; delete it and run again")
        return out

    def map(self, name: str) -> np.ndarray:
        """An array that is read only where it is indexed."""
        dtype, shape, offset, size, _ = self._entries[name]
        if not size:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, self._mapping, self._start + offset)

    @cached_property
    def _mapping(self) -> mmap.mmap:
        """Numbering maps a hundred thousand files, and `np.memmap` costs several times as much."""
        with self.path.open("rb", buffering=0) as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@dataclass(frozen=True)
class Scratch:
    root: Path

    def path(self, stage: str, index: int) -> Path:
        return self.root / f"{stage}/{index // _PER_FOLDER}/{index}"

    def write(self, stage: str, index: int, arrays: Mapping[str, np.ndarray], packed: Collection[str] = ()) -> None:
        ArrayFile.write(self.path(stage, index), arrays, packed)

    def open(self, stage: str, index: int = 0) -> ArrayFile:
        return ArrayFile(self.path(stage, index))

    def unfinished(self, stage: str, count: int) -> list[int]:
        names = (name for folder in (self.root / stage).glob("*") for name in os.listdir(folder))
        finished = {int(name) for name in names if name.isdecimal()}
        return [index for index in range(count) if index not in finished]
