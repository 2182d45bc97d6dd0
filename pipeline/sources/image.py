"""A raster as the pipeline sees it: one time point, chosen channels, a crop, and the axes z, y, x and channel."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np

from pipeline.algorithms.features import Pixels
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, Vec, vec
from pipeline.base.limits import MAX_CHANNELS
from pipeline.config.input import Selection
from pipeline.sources.raster import MICROMETRES, Allocator, Raster, check_size


@dataclass(frozen=True)
class ImageInfo:
    """An image's shape, type and position, as plain data. The tuples of floats have a value for each of `axes`."""

    axes: str  # yx or zyx
    shape: Vec  # of the crop
    origin: Vec  # of the crop, in pixels of its level
    channels: int
    dtype: str
    rgb: bool
    pixel_size: tuple[float, ...] | None  # micrometres
    downsample: tuple[float, ...]  # level-0 pixels in one pixel
    scale: tuple[float, ...]  # in a viewer, a pixel's centre lies at index * scale + translation
    translation: tuple[float, ...]
    unit: str | None
    time: int = 0
    channel_names: tuple[str, ...] | None = None  # of the selected channels
    crs: str | None = None  # EPSG:code or WKT
    # Map x = a * column + b * row + c and y = d * column + e * row + f, from the corners of the crop's pixels.
    transform: tuple[float, ...] | None = None

    @property
    def ndim(self) -> int:
        return len(self.axes)

    def radii_along(self, radius: float) -> tuple[float, ...]:
        """A radius in pixels along x, as pixels along each axis."""
        sizes = self.pixel_size or (1.0,) * self.ndim
        return tuple(radius * (sizes[-1] / size) for size in sizes)


class Image:
    """The part of a raster that the `input` keys select, read as (z, y, x, channel) with its masked pixels."""

    def __init__(self, raster: Raster, selection: Selection) -> None:
        self.raster = raster
        self._axes = _name_axes(raster, selection.axes)
        self.lengths = lengths = dict(zip(self._axes, raster.shape, strict=True))
        if selection.time >= lengths.get("t", 1):
            raise UserError(f"input.time is {selection.time}, but {raster.name} has {lengths.get('t', 1)} time points")
        self._order = sorted(range(len(self._axes)), key=lambda a: "qtzyxcs".index(self._axes[a]))
        self.stored_channels = stored = lengths.get("c", 1) * lengths.get("s", 1)
        self._names = raster.channel_names if len(raster.channel_names) == stored and any(raster.channel_names) else ()
        chosen = [self.channel_index("input.channels", channel) for channel in selection.channels or ()]
        # A band that is tagged as alpha but asked for, such as near infrared, is data.
        self.alpha = raster.alpha if stored > (raster.alpha or 1) and raster.alpha not in chosen else None
        _check_channels(raster.name, len(chosen) or stored - (self.alpha is not None))
        self.channels = chosen or [channel for channel in range(stored) if channel != self.alpha]
        self.nodata = raster.nodata if selection.nodata is None else selection.nodata
        self.dtype = _working_dtype(raster)
        self.whole = Box.of(lengths.get(axis, 1) for axis in "zyx")
        self.tile = vec(dict(zip(self._axes, raster.tile, strict=True)).get(axis, 1) for axis in "zyx")
        axes = "zyx" if self.whole.shape[0] > 1 else "yx"
        self.crop = _crop(raster.name, self.whole, selection)
        if not math.prod(raster.shape):
            raise UserError(f"{raster.name} has no pixels")
        check_size(raster.name, self.crop.shape)

        is_rgb = stored == 3 and self.dtype == np.uint8 if raster.rgb is None else raster.rgb
        downsample = [raster.downsample.get(axis, 1.0) for axis in axes]
        scale, translation, unit = _placement(raster, selection, axes, downsample)
        measured = unit is not None and (selection.pixel_size is not None or set(axes) <= set(raster.scale))
        self.info = ImageInfo(
            axes=axes,
            shape=self.crop.shape,
            origin=self.crop.start,
            channels=len(self.channels),
            dtype=self.dtype.name,
            rgb=is_rgb and self.channels == [0, 1, 2],
            pixel_size=tuple(size * MICROMETRES[unit] for size in scale) if unit and measured else None,
            downsample=tuple(downsample),
            scale=tuple(scale),
            translation=tuple(
                t + s * at for t, s, at in zip(translation, scale, self.crop.start[-len(axes) :], strict=True)
            ),
            unit=unit if measured else None,
            time=selection.time,
            channel_names=tuple(self._names[channel] for channel in self.channels) if self._names else None,
            crs=raster.crs,
            transform=raster.transform and _cropped(raster.transform, self.crop),
        )
        self.guessed_z = selection.axes is None and self._axes != raster.axes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.raster.close()

    def open(self) -> "Image":
        """An open image is its own source, for tasks that stay in this process."""
        return self

    def read(self, box: Box, allocate: Allocator = np.empty) -> Pixels:
        """Read a box, given in the coordinates of the crop."""
        return self.read_uncropped(box.shift(self.crop.start), allocate)

    def read_uncropped(self, box: Box, allocate: Allocator = np.empty) -> Pixels:
        """Read a box, given in the coordinates of the uncropped image."""
        return self.read_channels(box, self.channels, allocate)

    def read_channels(self, box: Box, channels: list[int], allocate: Allocator = np.empty) -> Pixels:
        """Read any of the file's channels in a box of the uncropped image. The `mask` key is not applied."""
        slices = dict(zip("zyx", box.slices, strict=True), t=slice(self.info.time, self.info.time + 1))
        wanted = channels if self.alpha is None else [*channels, self.alpha]
        first = 0
        if "c" in self.lengths and "s" not in self.lengths:
            first = min(wanted)
            slices["c"] = slice(first, max(wanted) + 1)
        selection = tuple(slices.get(axis, slice(0, n)) for axis, n in zip(self._axes, self.raster.shape, strict=True))
        stored, present = self.raster.read(selection, allocate)
        stored = stored.transpose(self._order).reshape(*box.shape, -1)
        picks = [channel - first for channel in channels]
        values = stored if picks == list(range(stored.shape[-1])) else stored[..., picks]

        conditions: list[Any] = []
        if present is not None:
            present = present.transpose(self._order).reshape(stored.shape)
            conditions += [present[..., pick] for pick in picks]
        if self.alpha is not None:
            conditions.append(stored[..., self.alpha - first] != 0)
        if self.nodata is not None:
            with np.errstate(over="ignore"):  # a Python number is compared in the pixels' own type
                nodata = int(self.nodata) if self.dtype.kind != "f" and self.nodata % 1 == 0 else self.nodata
                conditions.append(reduce(np.logical_or, np.moveaxis(values != nodata, -1, 0)))
        if self.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            conditions.append(finite.all(axis=-1))
        return with_validity(np.ascontiguousarray(values, self.dtype), conditions)

    def channel_index(self, key: str, channel: int | str) -> int:
        """The index in the file of a channel that the config key `key` gives by index or name."""
        names, text = self._names, str(channel)
        is_index = text.isdecimal() and int(text) < self.stored_channels
        if text in names and (isinstance(channel, str) or not is_index):  # YAML reads the name 488 as a number
            return names.index(text)
        if is_index:
            return int(text)
        named = f", named {', '.join(names)}" if names else ""
        raise UserError(f"{key} holds {channel!r}, but {self.raster.name} has {self.stored_channels} channels{named}")


def with_validity(values: np.ndarray, conditions: list[np.ndarray]) -> Pixels:
    """Pixels that are masked wherever one of the boolean `conditions` is false."""
    valid = reduce(np.logical_and, conditions) if conditions else None
    return Pixels(values, None if valid is None or valid.all() else np.ascontiguousarray(valid))


def _name_axes(raster: Raster, given: str | None) -> str:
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
    width, height = (raster.shape[raster.axes.index(axis)] for axis in "xy")
    channels_last = raster.axes.endswith("qyx") and width <= 16 and 8 * width <= min(height, raster.shape[unknown[0]])
    if len(unknown) > 1 or "z" in raster.axes or channels_last:
        raise UserError(
            f"{raster.name} does not name the axes of its shape {raster.shape}: "
            f"set input.axes, such as {'yxc' if len(raster.shape) == 3 else 'tzcyx'[-len(raster.shape) :]}"
        )
    return "".join("z" if a == unknown[0] else axis for a, axis in enumerate(raster.axes))


def _cropped(transform: tuple[float, ...], crop: Box) -> tuple[float, ...]:
    (a, b, c, d, e, f), (_, row, column) = transform, crop.start
    return a, b, a * column + b * row + c, d, e, d * column + e * row + f


def _working_dtype(raster: Raster) -> np.dtype:
    dtype = raster.dtype.newbyteorder("=")
    if dtype.kind not in "buif" or dtype.itemsize > 8:
        raise UserError(f"{raster.name} holds values of type {dtype}; only integers and real numbers can be segmented")
    return np.dtype({"bool": "uint8", "float16": "float32"}.get(dtype.name, dtype.name))


def _crop(name: str, whole: Box, selection: Selection) -> Box:
    roi: dict = selection.roi or {}
    spans = [roi.get(axis, (0, length)) for axis, length in zip("zyx", whole.shape, strict=True)]
    for axis, (_, stop), length in zip("zyx", spans, whole.shape, strict=True):
        if stop > length:
            raise UserError(
                f"input.roi ends at {axis} = {stop}, but {name} ends at {length} on level {selection.level}"
            )
    return Box(vec(start for start, _ in spans), vec(stop for _, stop in spans))


def _check_channels(name: str, channels: int) -> None:
    if channels > MAX_CHANNELS:
        raise UserError(
            f"{name} has {channels} channels, past the limit of {MAX_CHANNELS}: set input.channels or input.axes"
        )


def _placement(
    raster: Raster, selection: Selection, axes: str, downsample: list[float]
) -> tuple[list[float], list[float], str | None]:
    scale = [raster.scale.get(axis, factor) for axis, factor in zip(axes, downsample, strict=True)]
    translation = [raster.translation.get(axis, 0.0) for axis in axes]
    if selection.pixel_size is None:
        return scale, translation, raster.unit if all(math.isfinite(size) and size > 0 for size in scale) else None
    sizes = per_axis("input.pixel_size", selection.pixel_size, axes)
    given = [size * factor for size, factor in zip(sizes, downsample, strict=True)]
    return given, [t / old * new for t, old, new in zip(translation, scale, given, strict=True)], "micrometer"


def per_axis(key: str, value: float | tuple[float, ...], axes: str) -> tuple[float, ...]:
    """A value for each spatial axis, from a config value that is one number or a list."""
    if not isinstance(value, tuple):
        return (value,) * len(axes)
    if len(value) != len(axes):
        raise UserError(f"{key} has {len(value)} values, but the image has the axes {axes}")
    return value
