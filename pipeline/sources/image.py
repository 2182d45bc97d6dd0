"""A raster as the pipeline sees it: one time point, chosen channels, a crop, and the axes z, y, x and channel."""

import logging
import math
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.features import Pixels
from pipeline.config.input import Selection
from pipeline.errors import UserError
from pipeline.geometry import Box, Vec, vec
from pipeline.limits import MAX_AXIS, MAX_CHANNELS, MAX_PIXELS
from pipeline.sources.raster import MICROMETRES, Allocator, Raster

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageInfo:
    """An image as plain data. The tuples of floats run along `axes`."""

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
    channel_names: tuple[str, ...] | None = None  # of the selected channels
    crs: str | None = None  # EPSG:code or WKT
    # Map x = a * column + b * row + c and y = d * column + e * row + f, from the corners of the crop's pixels.
    transform: tuple[float, ...] | None = None

    @property
    def ndim(self) -> int:
        return len(self.axes)


class Image:
    def __init__(self, raster: Raster, selection: Selection) -> None:
        self.raster = raster
        self._axes = _name_axes(raster, selection.axes)
        lengths = dict(zip(self._axes, raster.shape, strict=True))
        if selection.time >= lengths.get("t", 1):
            raise UserError(f"input.time is {selection.time}, but {raster.name} has {lengths.get('t', 1)} time points")
        self._time = selection.time
        self._order = sorted(range(len(self._axes)), key=lambda a: "qtzyxcs".index(self._axes[a]))
        self._stored_channels = lengths.get("c", 1) * lengths.get("s", 1)
        self._alpha = raster.alpha if self._stored_channels > 1 else None
        self._channels = _choose_channels(raster, selection, self._stored_channels, self._alpha)
        self._nodata = raster.nodata if selection.nodata is None else selection.nodata
        self.dtype = _working_dtype(raster)
        self.whole = Box.of(lengths.get(axis, 1) for axis in "zyx")
        self.tile = vec(dict(zip(self._axes, raster.tile, strict=True)).get(axis, 1) for axis in "zyx")
        axes = "zyx" if self.whole.shape[0] > 1 else "yx"
        self.crop = _crop(raster.name, self.whole, selection)
        _check_limits(raster.name, self.crop, len(self._channels))

        is_rgb = self._stored_channels == 3 and self.dtype == np.uint8 if raster.rgb is None else raster.rgb
        downsample = [raster.downsample.get(axis, 1.0) for axis in axes]
        scale, translation, unit = _placement(raster, selection, axes, downsample)
        measured = unit is not None and (selection.pixel_size is not None or set(axes) <= set(raster.scale))
        self.info = ImageInfo(
            axes=axes,
            shape=self.crop.shape,
            origin=self.crop.start,
            channels=len(self._channels),
            dtype=self.dtype.name,
            rgb=is_rgb and self._channels == [0, 1, 2],
            pixel_size=tuple(size * MICROMETRES[unit] for size in scale) if unit and measured else None,
            downsample=tuple(downsample),
            scale=tuple(scale),
            translation=tuple(
                t + s * at for t, s, at in zip(translation, scale, self.crop.start[-len(axes) :], strict=True)
            ),
            unit=unit if measured else None,
            channel_names=_names(raster, self._channels),
            crs=raster.crs,
            transform=raster.transform and _cropped(raster.transform, self.crop),
        )

    def open(self) -> "Image":
        """An open image is its own source, for tasks that stay in this process."""
        return self

    def read(self, box: Box, allocate: Allocator = np.empty) -> Pixels:
        """A box of the crop."""
        return self.read_uncropped(box.shift(self.crop.start), allocate)

    def read_uncropped(self, box: Box, allocate: Allocator = np.empty) -> Pixels:
        slices = dict(zip("zyx", box.slices, strict=True), t=slice(self._time, self._time + 1))
        wanted = self._channels if self._alpha is None else [*self._channels, self._alpha]
        first = 0
        if "c" in self._axes and "s" not in self._axes:
            first = min(wanted)
            slices["c"] = slice(first, max(wanted) + 1)
        selection = tuple(slices.get(axis, slice(0, n)) for axis, n in zip(self._axes, self.raster.shape, strict=True))
        stored, present = self.raster.read(selection, allocate)
        stored = stored.transpose(self._order).reshape(*box.shape, -1)
        picks = [channel - first for channel in self._channels]
        values = stored if picks == list(range(stored.shape[-1])) else stored[..., picks]

        conditions = []
        if present is not None:
            conditions.append(present.transpose(self._order).reshape(stored.shape)[..., picks].all(axis=-1))
        if self._alpha is not None:
            conditions.append(stored[..., self._alpha - first] != 0)
        if self._nodata is not None:
            with np.errstate(over="ignore"):  # a Python float is compared in the pixels' own precision
                conditions.append((values != self._nodata).any(axis=-1))
        if self.dtype.kind == "f":
            conditions.append(np.isfinite(values).all(axis=-1))
        valid = np.logical_and.reduce(conditions) if conditions else None
        return Pixels(np.ascontiguousarray(values, self.dtype), None if valid is None or valid.all() else valid)


def _name_axes(raster: Raster, given: str | None) -> str:
    if given is not None:
        if len(given) != len(raster.shape):
            raise UserError(f"input.axes is {given}, but {raster.name} has the shape {raster.shape}")
        return given
    lengths = list(zip(raster.axes, raster.shape, strict=True))
    unknown = [a for a, (axis, length) in enumerate(lengths) if axis == "q" and length > 1]
    if not {"y", "x"} <= set(raster.axes):
        raise UserError(
            f"{raster.name} has the shape {raster.shape}, with no axes y and x: it is no image, or needs input.axes"
        )
    if not unknown:
        return raster.axes
    if len(unknown) > 1 or "z" in raster.axes:
        raise UserError(
            f"{raster.name} does not name the axes of its shape {raster.shape}: set input.axes, such as zcyx"
        )
    log.info("%s does not name its axis of length %d; taking it as z", raster.name, raster.shape[unknown[0]])
    return "".join("z" if a == unknown[0] else axis for a, axis in enumerate(raster.axes))


def _choose_channels(raster: Raster, selection: Selection, stored: int, alpha: int | None) -> list[int]:
    if selection.channels is None:
        _check_limits(raster.name, Box.of((1, 1)), stored - (alpha is not None))
        return [channel for channel in range(stored) if channel != alpha]
    names = raster.channel_names
    chosen = [names.index(channel) if channel in names else channel for channel in selection.channels]
    for channel in chosen:
        if isinstance(channel, str) or channel >= stored:
            named = f", named {', '.join(names)}" if names else ""
            raise UserError(f"input.channels holds {channel!r}, but {raster.name} has {stored} channels{named}")
    return list(map(int, chosen))


def _names(raster: Raster, channels: list[int]) -> tuple[str, ...] | None:
    names = raster.channel_names
    return tuple(names[channel] for channel in channels) if any(names) and max(channels) < len(names) else None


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


def _check_limits(name: str, crop: Box, channels: int) -> None:
    if crop.size == 0 or channels == 0:
        raise UserError(f"{name} has no pixels")
    if crop.size > MAX_PIXELS or max(crop.shape) > MAX_AXIS:
        raise UserError(
            f"{name} has the shape {crop.shape[crop.shape[0] == 1 :]}, past the limit of "
            f"{MAX_AXIS:,} pixels along an axis and {MAX_PIXELS:,} in all"
        )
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
    """A config value that is one number, or one for each spatial axis."""
    if not isinstance(value, tuple):
        return (value,) * len(axes)
    if len(value) != len(axes):
        raise UserError(f"{key} has {len(value)} values, but the image has the axes {axes}")
    return value
