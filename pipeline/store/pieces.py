"""A *piece*: the one file of named arrays that a task leaves. It proves that it is intact, and whose it is.

The file starts with a line that holds a checksum and a JSON header. The header has the piece's *tag*, which names its
run and task, and the place and checksum of each array. Every read is checked, so damage raises `DamagedError`, and
never gives wrong numbers.
"""

import io
import itertools
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from pipeline.base.errors import DamagedError
from pipeline.store import Store
from pipeline.store.files import crc

_LONGEST_HEADER = 2**26
_HEAD = 2**15  # bytes that are read when a piece is opened
_MOST_PACKED = 2**30  # bytes of an array; LZ4 takes no more than twice that
_LEAST_NARROWED = 2**16  # bytes of an array in sections


class _Rows(NamedTuple):
    """An array in sections, as it is stored."""

    dtype: str
    shape: tuple[int, ...]
    widths: list[int] | None  # the bytes of each column, if it is narrowed
    stored: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray) -> "_Rows":
        array = np.ascontiguousarray(array)
        if array.dtype != np.int64 or array.nbytes < _LEAST_NARROWED:
            return cls(array.dtype.str, array.shape, None, array)
        from pipeline.store.narrowing import narrow  # `info` must not import numba

        return cls(array.dtype.str, array.shape, *narrow(array.reshape(len(array), -1)))


class Sections:
    """Arrays with the same number of rows, cut into *sections* that have keys in ascending order.

    Each section has the checksum of all rows up to its end, so any range of keys is read alone, and checked in one go.
    """

    def __init__(self, keys: np.ndarray, stops: np.ndarray, *arrays: np.ndarray) -> None:
        """Cut the arrays at `stops`, the row before which each key's section ends."""
        self.arrays = list(map(_Rows.of, arrays))
        spans = list(itertools.pairwise([0, *stops.tolist()]))
        checksums = (_running_checksums(array.stored, spans) for array in self.arrays)
        self.index = np.column_stack([np.asarray(column, np.int64) for column in (keys, stops, *checksums)])

    @classmethod
    def grouped(cls, keys: np.ndarray, *arrays: np.ndarray) -> "Sections":
        """Cut the arrays wherever the key of a row changes."""
        stops = np.flatnonzero(np.append(keys[1:] != keys[:-1], len(keys) > 0)) + 1
        return cls(keys[stops - 1], stops, *arrays)


def _running_checksums(array: np.ndarray, spans: list[tuple[int, int]]) -> list[int]:
    checksum = 0
    return [checksum := crc(array[start:stop], checksum) for start, stop in spans]


Arrays = Mapping[str, np.ndarray | Sections]


def write_piece(
    store: Store, key: str, tag: str, arrays: Arrays, packed: Collection[str] = (), facts: Any = None
) -> None:
    """Write a piece. The arrays in `packed` are compressed. `facts` is a little JSON data."""
    blocks: list[tuple[Any, list[Any]]] = []

    def add(array: np.ndarray, pack: bool = False) -> list[Any]:
        block: Any = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        pack = pack and 0 < len(block) <= _MOST_PACKED
        block = imagecodecs.lz4_encode(block) if pack else block
        blocks.append((block, [array.dtype.str, array.shape, 0, len(block), pack, crc(block)]))
        return blocks[-1][1]

    def add_rows(rows: _Rows) -> list[Any]:
        block = rows.stored.reshape(-1).view(np.uint8)
        blocks.append((block, [rows.dtype, rows.shape, 0, len(block), rows.widths]))
        return blocks[-1][1]

    entries = {
        name: [add(item.index), *map(add_rows, item.arrays)]
        if isinstance(item, Sections)
        else [add(item, name in packed)]
        for name, item in arrays.items()
    }
    blocks.sort(key=lambda each: len(each[0]))  # so that a reader gets the small ones together with the header
    size = 0
    for block, entry in blocks:
        entry[2], size = size, size + len(block)
    header = json.dumps({"tag": tag, "size": size, "facts": facts, "arrays": entries}).encode() + b"\n"
    store.put(key, b"%08x " % crc(header), header, *(block for block, _ in blocks))


class Piece:
    """A piece that is open for reading. It holds no file open, so threads can share it."""

    def __init__(self, store: Store, key: str, tag: str) -> None:
        self._store, self._key = store, key
        self.path = path = store.path(key)
        with self._file() as file:
            head = file.read(_HEAD)
            while b"\n" not in head and len(head) < _LONGEST_HEADER and (more := file.read(len(head))):
                head += more
            length = file.seek(0, 2)
        line = head[: head.find(b"\n") + 1]
        self._head = np.frombuffer(head, np.uint8)[len(line) :]
        self.checksum = crc(line[9:])  # it covers the arrays too, through theirs
        if not line.endswith(b"}\n") or line[:9] != b"%08x " % self.checksum:
            raise DamagedError(path)
        header = json.loads(line[9:])
        if header["tag"] != tag:
            raise DamagedError(path, "from another run or task")
        if length != len(line) + header["size"]:
            raise DamagedError(path, "cut off")
        self.facts, self._entries, self._start = header["facts"], header["arrays"], len(line)
        self._indices: dict[str, np.ndarray] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> np.ndarray:
        """Read an array, or the index of some sections."""
        return self.read(name)

    def read(self, name: str, allocate: Callable[[tuple[int, ...], np.dtype], np.ndarray] = np.empty) -> np.ndarray:
        """Read an array into memory from `allocate`."""
        dtype, shape, offset, size, packed, checksum = self._entries[name][0]
        out = allocate(tuple(shape), np.dtype(dtype))
        raw = out.reshape(-1).view(np.uint8)
        stored = np.empty(size, np.uint8) if packed else raw
        self._read(offset, stored)
        if crc(stored) != checksum:
            raise DamagedError(self.path)
        if packed:
            imagecodecs.lz4_decode(stored, out=raw)
        return out

    def counts(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The keys of some sections, and the number of rows in each."""
        index = self._index(name)
        return index[:, 0], np.diff(index[:, 1], prepend=0)

    def rows(self, name: str, start: int = 0, stop: int = 2**63 - 1, arrays: slice = slice(None)) -> list[np.ndarray]:
        """Read the rows with `start <= key < stop`, of each array of some sections."""
        index, found = self._index(name), []
        first, last = index[:, 0].searchsorted((start, stop)).tolist()
        before, after = (index[at - 1].tolist() if at else [0] * index.shape[1] for at in (first, max(first, last)))
        for column, (dtype, shape, offset, size, widths) in list(enumerate(self._entries[name][1:], 2))[arrays]:
            count, row_bytes = after[1] - before[1], size // max(shape[0], 1)
            stored = np.empty(count * row_bytes + 7, np.uint8)
            self._read(offset + before[1] * row_bytes, raw := stored[:-7])
            if crc(raw, before[column]) != after[column]:
                raise DamagedError(self.path)
            if widths:
                from pipeline.store.narrowing import widen

                raw = widen(stored, widths)
            found.append(raw.view(dtype).reshape(count, *shape[1:]))
        return found

    def verify(self) -> None:
        """Check the whole piece, an array or a section at a time."""
        for name, entries in self._entries.items():
            if len(entries) == 1:
                self[name]
            else:
                for key in self.counts(name)[0].tolist():
                    self.rows(name, key, key + 1)

    def _index(self, name: str) -> np.ndarray:
        if name not in self._indices:
            self._indices[name] = self[name]
        return self._indices[name]

    def _read(self, offset: int, out: np.ndarray) -> None:
        if offset + len(out) <= len(self._head) or not len(out):
            out[:] = self._head[offset : offset + len(out)]
            return
        with self._file() as file:
            file.seek(self._start + offset)
            while len(out):
                if not (count := file.readinto(out.data)):
                    raise DamagedError(self.path, "cut off")
                out = out[count:]

    def _file(self) -> io.FileIO:
        try:
            return self._store.open(self._key)
        except FileNotFoundError:
            raise DamagedError(self.path, "missing") from None
