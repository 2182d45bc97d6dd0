"""JPEG tiles as a GPU decodes them: which ones it takes, and where their tables and scans lie.

It takes baseline tiles of 8 bits with one scan and no restart markers, in grey or in three components as 4:4:4, 4:2:2
or 4:2:0. It gives the values that libjpeg-turbo gives. Any other tile, and any damaged one, is left to that library.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pipeline.algorithms.tiles import StoredTiles

_BASELINE, _HUFFMAN, _START, _END, _SCAN, _QUANTIZERS, _RESTARTS = 0xC0, 0xC4, 0xD8, 0xD9, 0xDA, 0xDB, 0xDD
_JFIF, _ADOBE, _COMMENT = 0xE0, 0xEE, 0xFE
_SAMPLINGS = {b"\x11": (1, 1), b"\x11\x11\x11": (1, 1), b"\x21\x11\x11": (2, 1), b"\x22\x11\x11": (2, 2)}
_MOST_SCAN, _MOST_STORED = 2**24, 2**30  # bytes
_PADDING = bytes(16 + 256)  # the kernel reads a table at its greatest length

_Tables = dict[tuple[int, int], int]  # where each lies, by its marker and its number


class Coding(NamedTuple):
    """The components and sampling that all tiles of one launch share."""

    components: int
    across: int  # blocks of the first component in a unit of the scan
    down: int
    ycbcr: bool


class Scans(NamedTuple):
    """Some tiles, as the kernels read them."""

    coding: Coding
    stored: np.ndarray  # all their bytes
    places: np.ndarray  # the rows of the kernels' `Scan`; zeros for a tile that is not taken


class _Header(NamedTuple):
    coding: Coding
    data: bytes  # all before the scan
    places: list[int]  # of three quantizers and six Huffman tables


def find_scans(tiles: StoredTiles, components: int) -> Scans | None:
    """Read the tiles' headers. None if a GPU takes none of them."""
    parts = []
    size = 0
    rows = []
    shared = None
    known = _Tables()
    header = None
    coding = None
    for data, tables in tiles.streams:
        if tables != shared:
            shared = tables
            known = _shared_tables(tables or b"", size)
            header = None
            parts.append(tables or b"")
            size += len(parts[-1])
        if header is None or not data.startswith(header.data):
            header = _header(data, size, dict(known), tiles, components)
        coding = coding or (header and header.coding)
        stop = data.rfind(b"\xff\xd9")
        if header and header.coding == coding and len(header.data) < stop < _MOST_SCAN and size < _MOST_STORED:
            rows.append([size + len(header.data), size + stop, *header.places])
            parts.append(data)
            size += len(data)
        else:
            rows.append([0] * 11)
            header = None  # its tables are not stored
    stored = np.frombuffer(b"".join([*parts, _PADDING]), np.uint8)
    return Scans(coding, stored, np.array(rows, np.int32)) if coding else None


def _segments(data: bytes, place: int, known: _Tables) -> Iterator[tuple[int, bytes, int]]:
    """Yield each segment's marker, content and end, up to the scan. Note its tables in `known`, offset by `place`.

    It raises `ValueError` or `IndexError` where they are irregular.
    """
    _require(data[0] == 0xFF and data[1] == _START)
    at, marker = 2, 0
    while marker != _SCAN and (marker := data[at + 1]) != _END:
        start, stop = at + 4, at + 2 + int.from_bytes(data[at + 2 : at + 4])
        _require(data[at] == 0xFF and start <= stop <= len(data))
        if marker in (_QUANTIZERS, _HUFFMAN):
            while start < stop:
                _require(data[start] & (0xEC if marker == _HUFFMAN else 0xFC) == 0)
                known[marker, data[start]] = place + start + 1
                length = 16 + sum(data[start + 1 : start + 17]) if marker == _HUFFMAN else 64
                _require(length <= len(_PADDING) and (start := start + 1 + length) <= stop)
        elif marker == _RESTARTS:
            _require(data[start:stop] == b"\0\0")
        else:
            _require(marker in (_BASELINE, _SCAN, _COMMENT) or marker >> 4 == _JFIF >> 4)
            yield marker, data[start:stop], stop
        at = stop


def _shared_tables(data: bytes, place: int) -> _Tables:
    known = _Tables()
    with suppress(ValueError, IndexError):
        _require(all(marker not in (_BASELINE, _SCAN) for marker, _, _ in _segments(data, place, known)))
        return known
    return {}


def _header(data: bytes, place: int, known: _Tables, tiles: StoredTiles, components: int) -> _Header | None:
    """The header of a tile that is stored at `place`, if a GPU takes it."""
    with suppress(ValueError, LookupError):
        *others, (last, scan, length) = _segments(data, place, known)
        [frame] = (content for marker, content, _ in others if marker == _BASELINE)
        names = frame[6::3]
        (_, height, width) = tiles.grid.box_shape
        across, down = _SAMPLINGS[frame[7::3]]
        _require(len(frame) == 6 + 3 * components and len(set(names)) == components)
        _require(frame[:6] == bytes([8, *divmod(height, 256), *divmod(width, 256), components]))
        _require(height % (8 * down) == width % (8 * across) == 0)
        _require(last == _SCAN and len(scan) == 4 + 2 * components and scan[0] == components)
        _require(scan[1:-3:2] == names and scan[-3:] == b"\0\x3f\0")
        quantizers = [known[_QUANTIZERS, number] for number in frame[8::3]]
        codes = [known[_HUFFMAN, number] for both in scan[2:-3:2] for number in (both >> 4, 16 + both % 16)]
        ycbcr = components == 3 and not tiles.rgb and _says_ycbcr(others, names)
        places = [*quantizers, *[0] * (3 - components), *codes, *[0] * (6 - 2 * components)]
        return _Header(Coding(components, across, down, ycbcr), data[:length], places)
    return None


def _says_ycbcr(segments: list[tuple[int, bytes, int]], names: bytes) -> bool:
    """Whether three components are YCbCr, by JFIF's marker, or else by Adobe's, or else by their names."""
    if any(marker == _JFIF and content.startswith(b"JFIF\0") and len(content) >= 14 for marker, content, _ in segments):
        return True
    transforms = [content[11] for marker, content, _ in segments if marker == _ADOBE and content.startswith(b"Adobe")]
    return transforms[-1] != 0 if transforms else names != b"RGB"


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError
