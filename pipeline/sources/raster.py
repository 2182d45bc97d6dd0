"""`Raster`, which every reader returns, and helpers for writing a reader."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.base.errors import UserError
from pipeline.base.limits import MAX_AXIS, MAX_PIXELS

Allocator = Callable[[tuple[int, ...], np.dtype], np.ndarray]
# Reads a slice along each axis, where it can into an array from the allocator. The second array, if any, has the shape
# of the first and is False where the file holds no data.
ReadWindow = Callable[[tuple[slice, ...], Allocator], tuple[np.ndarray, np.ndarray | None]]

MICROMETRES = {
    "angstrom": 1e-4,
    "nanometer": 1e-3,
    "micrometer": 1.0,
    "millimeter": 1e3,
    "centimeter": 1e4,
    "meter": 1e6,
}
_SHORT_UNITS = {"å": "angstrom", "nm": "nanometer", "mm": "millimeter", "cm": "centimeter", "m": "meter"}
_SHORT_UNITS |= dict.fromkeys(("µm", "μm", "um", "micron", "microns", "\\u00b5m"), "micrometer")


def micrometres(unit: str | None) -> float | None:
    """The length of a unit as files spell it, or None if it is no length."""
    name = (unit or "").strip().lower()
    return MICROMETRES.get(_SHORT_UNITS.get(name, name))


def scanned_sizes(resolution: Sequence[float], unit: float) -> dict[str, float]:
    """Pixel sizes in micrometres, from a resolution: the (x, y) pixels in a length of `unit` micrometres.

    A resolution under 1,500 dots an inch describes a screen or a printer, and gives no size.
    """
    if not unit or not all(count * 25_400 > 1500 * unit for count in resolution):
        return {}
    return {axis: unit / float(count) for axis, count in zip("xy", resolution, strict=True)}


@dataclass(frozen=True)
class Raster:
    """One level of one series of a file: an array with any axes that is read by window, and its metadata."""

    name: str  # for messages
    axes: str  # t, z, y, x; c and s for channels and their samples; q where the file does not say
    shape: tuple[int, ...]
    dtype: np.dtype
    tile: tuple[int, ...]  # the piece that is decoded at once
    read: ReadWindow
    close: Callable[[], object] = lambda: None  # releases what the reader holds open
    files: tuple[str, ...] = ()  # the files, folders or URLs that it is read from
    series: int = 1  # how many the file has
    levels: int = 1  # how many this series has
    has_gaps: bool = False  # whether `read` can find no data
    palette: np.ndarray | None = None  # the grey, RGB or RGBA that each stored value stands for
    rgb: bool | None = None  # None where the format has no way to say
    alpha: int | None = None  # which channel
    channel_names: tuple[str, ...] = ()
    nodata: float | None = None
    # By spatial axis. A pixel's centre lies at index * scale + translation, in `unit` or else level-0 pixels.
    downsample: dict[str, float] = field(default_factory=dict)
    scale: dict[str, float] = field(default_factory=dict)
    translation: dict[str, float] = field(default_factory=dict)
    unit: str | None = None  # a key of MICROMETRES
    crs: str | None = None
    transform: tuple[float, ...] | None = None  # as in ImageInfo, for the whole of this level


def check_size(name: str, shape: Sequence[int]) -> None:
    """Refuse an image that is past the size limits. `shape` has the spatial axes only."""
    if math.prod(shape) > MAX_PIXELS or max(shape) > MAX_AXIS:
        raise UserError(
            f"{name} has the shape {tuple(shape[shape[0] == 1 :])}, past the limit of "
            f"{MAX_AXIS:,} pixels along an axis and {MAX_PIXELS:,} in all"
        )


def coarsened(transform: Sequence[float], downsample: dict[str, float]) -> tuple[float, ...]:
    """The map transform of a level, from that of level 0."""
    (a, b, c, d, e, f), x, y = transform, downsample["x"], downsample["y"]
    return a * x, b * y, c, d * x, e * y, f


def overlaps(start: int, stop: int, length: int) -> list[tuple[int, slice, slice]]:
    """The tiles of side `length` that a span meets: each one's number, and the overlap within it and in the span."""
    found = []
    for piece in range(start // length, (stop - 1) // length + 1):
        low, high = max(start, piece * length), min(stop, (piece + 1) * length)
        found.append((piece, slice(low - piece * length, high - piece * length), slice(low - start, high - start)))
    return found


def guess_axes(shape: tuple[int, ...]) -> str:
    """The axes of an array that names none: a last axis of 1, 3 or 4 is channels, and others before y are unknown."""
    last = "yxc" if len(shape) > 2 and shape[-1] in (1, 3, 4) else "yx"
    return last.rjust(len(shape), "q")[-len(shape) :]


def array_raster(name: str, array: Any, axes: str, fetch: Callable[[Any], Any] = np.asarray, **facts: Any) -> Raster:
    """A raster over any array that can be sliced. `fetch` turns a slice of it into a NumPy array."""

    def read(selection: tuple[slice, ...], allocate: Allocator) -> tuple[np.ndarray, None]:
        return fetch(array[selection]), None

    tile = getattr(array, "chunksize", None) or getattr(array, "chunks", None) or (1,) * len(array.shape)
    return Raster(name, axes, tuple(array.shape), np.dtype(array.dtype), tuple(tile), read, **facts)
