"""Read the plain Zstandard shards that results and `convert` have, in 40% of the CPU time that zarr-python takes."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
import imagecodecs
import numpy as np
import zarr

from pipeline.sources.raster import Destination, Raster, overlapping

_ABSENT = 2**64 - 1  # in a shard's index, a tile that has no bytes
_LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}


def with_own_reading(raster: Raster, array: Any) -> Raster:
    """Give the raster of a Zarr array a quicker `read`, if the array is in a folder and has such shards."""
    if not (isinstance(array.store, zarr.storage.LocalStore) and _has_plain_shards(array.metadata.to_dict())):
        return raster

    def read(selection: tuple[slice, ...], into: Destination) -> tuple[np.ndarray, None]:
        out = into.host_array(tuple(span.stop - span.start for span in selection), raster.dtype)
        for shard, in_shard, in_out in overlapping(selection, array.shards):
            path = Path(array.store.root, array.path, array.metadata.encode_chunk_key(shard))
            tiles, places, targets = zip(*overlapping(in_shard, array.chunks), strict=True)
            for tile, place, target in zip(_read_tiles(array, path, tiles), places, targets, strict=True):
                out[in_out][target] = array.fill_value if tile is None else tile[place]
        return out, None

    return dataclasses.replace(raster, read=read)


def _has_plain_shards(metadata: dict[str, Any]) -> bool:
    if [codec["name"] for codec in metadata.get("codecs", ())] != ["sharding_indexed"]:
        return False
    sharding, is_regular = metadata["codecs"][0]["configuration"], metadata["chunk_grid"]["name"] == "regular"
    (first, *others), index = sharding["codecs"], list(sharding["index_codecs"])
    is_plain = is_regular and first in (_LITTLE, {"name": "bytes"}) and [codec["name"] for codec in others] == ["zstd"]
    return is_plain and index == [_LITTLE, {"name": "crc32c"}] and sharding["index_location"] == "end"


def _read_tiles(array: Any, path: Path, tiles: Sequence[tuple[int, ...]]) -> Iterator[np.ndarray | None]:
    """Decode the tiles at some positions in a shard. One that holds only the fill value may be None."""
    counts = np.floor_divide(array.shards, array.chunks).tolist()
    try:
        file = path.open("rb")
    except FileNotFoundError:
        yield from itertools.repeat(None, len(tiles))
        return
    with file:
        file.seek(-16 * math.prod(counts) - 4, 2)
        stored = file.read()
        if google_crc32c.value(stored[:-4]) != int.from_bytes(stored[-4:], "little"):
            raise ValueError("the index of its shard is damaged")
        index = np.frombuffer(stored[:-4], "<u8").reshape(*counts, 2)
        for offset, size in (index[tile].tolist() for tile in tiles):
            if offset == _ABSENT:
                yield None
            else:
                file.seek(offset)
                yield np.frombuffer(imagecodecs.zstd_decode(file.read(size)), array.dtype).reshape(array.chunks)
