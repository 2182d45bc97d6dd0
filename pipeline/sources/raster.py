"""`Raster`, which every reader returns: its axes, its nodata, and helpers for writing a reader."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from pipeline.algorithms.tiles import Resample, TileDecoder
from pipeline.base.errors import UserError
from pipeline.base.limits import MAX_AXIS, MAX_PIXELS

_MOST_CALIBRATED = 2**16  # channels

Allocator = Callable[[tuple[int, ...], np.dtype], np.ndarray]


class Destination(Protocol):
    """The device that pixels are read for. Every back end is one."""

    def host_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray: ...

    @property
    def decode_tiles(self) -> TileDecoder | None: ...

    @property
    def resample(self) -> Resample | None: ...


HOST: Destination = SimpleNamespace(host_array=np.empty, decode_tiles=None, resample=None)  # it is no device

# Reads a slice along each axis, where it can into the destination's `host_array`. The second array, if any, has the
# shape of the first and is False where the file holds no data.
ReadWindow = Callable[[tuple[slice, ...], Destination], tuple[np.ndarray, np.ndarray | None]]

_EPSILON = float(np.finfo(np.float32).eps)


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
    reader: str = ""  # its name in the table of readers
    warnings: tuple[str, ...] = ()  # for the user; each names the file
    series: int = 1  # how many the file has
    series_names: tuple[str, ...] = ()
    auxiliary: int = 0  # how many of the series are labels, thumbnails or masks
    level: int = 0
    levels: int = 1  # how many this series has
    averaged_levels: bool = True  # whether `input.resolution` may start from a coarser level
    has_gaps: bool = False  # whether `read` can find no data
    slow_tiles: bool = False  # whether decoding a tile takes far longer than storing it, and fetching it does not
    palette: np.ndarray | None = None  # the grey, RGB or RGBA that each stored value stands for
    rgb: bool | None = None  # None where the format has no way to say
    alpha: int | None = None  # which channel
    channel_names: tuple[str, ...] = ()
    channel_aliases: tuple[str, ...] = ()  # a second name for each channel, such as its filter's
    bits: int | None = None  # how many bits of an integer the file says that its values use, if fewer than all
    nodata: float | tuple[float | None, ...] | None = None  # a tuple where it differs between channels
    calibration: tuple[tuple[float, float], ...] = ()  # each channel's (scale, offset), which `read` does not apply
    orientation: int = 1  # the tag of TIFF and EXIF, by which some viewers turn or mirror the stored pixels
    has_icc_profile: bool = False  # it is not applied
    # By spatial axis. A pixel's centre lies at index * scale + translation, in `unit` or else level-0 pixels.
    downsample: dict[str, float] = field(default_factory=dict)
    scale: dict[str, float] = field(default_factory=dict)
    translation: dict[str, float] = field(default_factory=dict)
    unit: str | None = None  # a key of `pipeline.config.units.MICROMETRES`
    crs: str | None = None
    transform: tuple[float, ...] | None = None  # as in ImageInfo, for the whole of this level
    ground: tuple[float, ...] | None = None  # `ImageInfo.ground_size` of level 0

    def length(self, axes: str) -> int:
        """The product of the lengths of some axes. An axis that the raster lacks counts as 1."""
        return math.prod(length for axis, length in zip(self.axes, self.shape, strict=True) if axis in axes)


def check_choice(name: str, key: str, index: int, count: int) -> None:
    """Refuse an `input.series` or `input.level` that the file lacks. `key` is `series` or `level`."""
    if index >= count:
        noun = "levels" if key == "level" and count > 1 else key
        raise UserError(f"input.{key} is {index}, but {name} has {count} {noun}")


def level_grid(sizes: Mapping[str, float], downsample: dict[str, float], unit: str = "micrometer") -> dict[str, Any]:
    """The fields of `Raster` that place a pyramid level, from the pixel sizes of level 0. Those may be empty."""
    return {
        "downsample": downsample,
        "scale": {axis: size * downsample.get(axis, 1) for axis, size in sizes.items()},
        "translation": {axis: (factor - 1) / 2 * sizes.get(axis, 1) for axis, factor in downsample.items()},
        "unit": unit if sizes else None,
    }


def orientation_of(tag: object) -> int:
    """Give `Raster.orientation` for the value of an orientation tag, which may be absent or invalid."""
    return int(tag) if isinstance(tag, int) and 1 <= tag <= 8 else 1


def for_all_channels(scale: float, offset: float, shape: Sequence[int]) -> tuple[tuple[float, float], ...]:
    """Repeat one calibration for as many channels as the longest axis has, since `input.axes` may choose any axis."""
    return () if (scale, offset) == (1, 0) else ((scale, offset),) * min(max(shape), _MOST_CALIBRATED)


def common_nodata(values: Sequence[float | None]) -> float | tuple[float | None, ...] | None:
    """Give `Raster.nodata` for the channels' values: one value if they all agree."""
    return values[0] if len(set(map(str, values))) == 1 else tuple(values)


def other_meaning(one: Raster, other: Raster) -> str:
    """Say why the values of two files do not mean the same, or nothing if they do."""
    for key in ("nodata", "alpha", "calibration", "channel_names", "orientation"):
        values = [getattr(raster, key) for raster in (one, other)]
        if key == "calibration":
            values = [() if set(value) == {(1, 0)} else value for value in values]
        elif key == "channel_names":
            values = [value if any(value) else () for value in values]
        if str(values[0]) != str(values[1]):  # as text, NaN equals itself
            return f"they have the {key.replace('_', ' ')} {values[0]} and {values[1]}"
    return ""


def check_size(name: str, shape: Sequence[int]) -> None:
    """Refuse an image that is past the size limits. `shape` has the spatial axes only."""
    if math.prod(shape) > MAX_PIXELS or max(shape) > MAX_AXIS:
        raise UserError(
            f"{name} has the shape {tuple(shape[shape[0] == 1 :])}, past the limit of "
            f"{MAX_AXIS:,} pixels along an axis and {MAX_PIXELS:,} in all"
        )


def coarsened(transform: Sequence[float], downsample: Mapping[str, float | Fraction]) -> tuple[float, ...]:
    """The map transform of a level, from that of level 0."""
    x, y = Fraction(downsample["x"]), Fraction(downsample["y"])
    return tuple(
        float(Fraction(term) * factor) for term, factor in zip(transform, (x, y, Fraction(1)) * 2, strict=True)
    )


def overlaps(start: int, stop: int, length: int) -> list[tuple[int, slice, slice]]:
    """The tiles of side `length` that a span meets: each one's number, and the overlap within it and in the span."""
    found = []
    for piece in range(start // length, (stop - 1) // length + 1):
        low, high = max(start, piece * length), min(stop, (piece + 1) * length)
        found.append((piece, slice(low - piece * length, high - piece * length), slice(low - start, high - start)))
    return found


def overlapping(box: Sequence[slice], sides: Sequence[int]) -> Iterator[tuple[tuple[int, ...], tuple, tuple]]:
    """Yield the position of each tile that a box meets, and their overlap within the tile and within the box."""
    spans = (overlaps(span.start, span.stop, side) for span, side in zip(box, sides, strict=True))
    for along_axes in itertools.product(*spans):
        position, in_tile, in_box = zip(*along_axes, strict=True)
        yield position, in_tile, in_box


def array_raster(name: str, array: Any, axes: str, fetch: Callable[[Any], Any] = np.asanyarray, **facts: Any) -> Raster:
    """A raster over any array that can be sliced. `fetch` turns a slice into a NumPy array, whose mask is kept."""

    def read(selection: tuple[slice, ...], into: Destination) -> tuple[np.ndarray, np.ndarray | None]:
        return with_presence(fetch(array[selection]))

    tile = getattr(array, "chunksize", None) or getattr(array, "chunks", None) or (1,) * len(array.shape)
    return Raster(name, axes, tuple(array.shape), np.dtype(array.dtype), tuple(tile), read, **facts)


def with_presence(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Split a NumPy array, which may be masked, into the two that `Raster.read` gives."""
    mask = getattr(values, "mask", None)
    return np.asarray(values), ~mask if isinstance(mask, np.ndarray) else None


def name_axes(raster: Raster, given: str | None) -> str:
    """The axes that `input.axes` gives, or else the file's. One unknown axis is taken as z, and more are refused."""
    if given is not None:
        if len(given) != len(raster.shape):
            raise UserError(f"input.axes is {given}, but {raster.name} has the shape {raster.shape}")
        return given
    lengths = list(zip(raster.axes, raster.shape, strict=True))
    unknown = [a for a, (axis, length) in enumerate(lengths) if axis == "q" and length > 1]
    if not {"y", "x"} <= set(raster.axes):
        raise UserError(
            f"{raster.name} has the shape {raster.shape}, with no axes y and x: it is not an image, or needs input.axes"
        )
    if not unknown:
        return raster.axes
    width, height = map(raster.length, "xy")
    channels_last = raster.axes.endswith("qyx") and width <= 16 and 8 * width <= min(height, raster.shape[unknown[0]])
    if len(unknown) > 1 or "z" in raster.axes or channels_last:
        raise UserError(
            f"{raster.name} does not name the axes of its shape {raster.shape}: "
            f"set input.axes, such as {'yxc' if len(raster.shape) == 3 else 'tzcyx'[-len(raster.shape) :]}"
        )
    return "".join("z" if a == unknown[0] else axis for a, axis in enumerate(raster.axes))


def is_data(values: np.ndarray, nodata: float | None) -> np.ndarray:
    """Mark the values of one channel that differ from its nodata value.

    Files store that value as text, often rounded, so floats are compared with GDAL's tolerance. As in GDAL, the sum may
    overflow, which makes `-3.40282e+38` match the lowest float32.
    """
    if nodata is None:
        return np.ones(values.shape, bool)
    if values.dtype.kind != "f":
        return values != (int(nodata) if nodata % 1 == 0 else nodata)  # a Python int is compared exactly
    if nodata == 0:
        return values != 0
    with np.errstate(over="ignore", invalid="ignore"):
        largest = np.finfo(values.dtype).max
        fill = values.dtype.type(nodata)
        if abs(nodata) / 1.00001 <= float(largest):  # the text may have been rounded to just past the type's range
            fill = fill.clip(-largest, largest)
        return (values != fill) & ~(np.abs(values - fill) < _EPSILON * np.abs(values + fill) * 2)
