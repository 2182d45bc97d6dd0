"""The work of reading an image that a GPU can take over: decoding its tiles, and resampling its pixels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from pipeline.base.geometry import Grid, Vec

Codec = Literal["jpeg", "deflate"]


class Stream(NamedTuple):
    """One tile's bytes."""

    data: bytes
    tables: bytes | None  # a JPEG stream of tables that many tiles share


@dataclass(frozen=True)
class StoredTiles:
    """The tiles that a window meets."""

    streams: Sequence[Stream]  # in raster order
    grid: Grid
    start: Vec  # of the window in the grid
    codec: Codec = "jpeg"
    rgb: bool = False  # whether three components of JPEG are red, green and blue, whatever their stream says
    differenced: bool = False  # whether a deflated row holds each sample's difference from the one before it


class Resampling(NamedTuple):
    """A box of new pixels on a window of old ones. Lengths are in units of which both have a whole number."""

    shape: Vec
    offsets: Vec  # at which the box starts in the window
    sides: Vec  # of a new pixel
    old_sides: Vec


# Both wait for a free stream.
# It fills a (z, y, x, sample) window, and says for each tile whether it did so there.
TileDecoder = Callable[[StoredTiles, np.ndarray], np.ndarray]
# It gives the new (z, y, x, channel) values from those of the window, or None if it cannot.
Resample = Callable[[np.ndarray, Resampling], np.ndarray | None]
