"""A raster as the pipeline sees it: one time point, chosen channels, a resolution, a crop, and the axes z, y, x, c."""

import math
from fractions import Fraction
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from pipeline.algorithms.features import Pixels
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, vec
from pipeline.base.limits import MAX_CHANNELS
from pipeline.config.input import Selection
from pipeline.sources.axes import name_axes
from pipeline.sources.info import ImageInfo
from pipeline.sources.nodata import is_data
from pipeline.sources.placement import cropped, placement, resampled, resampler_for
from pipeline.sources.raster import Allocator, Raster, check_size
from pipeline.sources.units import per_axis

__all__ = ["Image", "ImageInfo", "per_axis", "with_validity"]


class Image:
    """The part of a raster that the `input` keys select, read as (z, y, x, channel) with its masked pixels.

    Of several time points in `selection`, it is the first.
    """

    def __init__(self, raster: Raster, selection: Selection) -> None:
        self.raster = raster
        self.stored_axes = name_axes(raster, selection.axes)
        self.lengths = lengths = dict(zip(self.stored_axes, raster.shape, strict=True))
        if not math.prod(raster.shape):
            raise UserError(f"{raster.name} has no pixels")
        times = lengths.get("t", 1)
        if (last := selection.time_points(times)[-1]) >= times:
            raise UserError(f"input.time is {last}, but {raster.name} has {times} time points")
        self._order = sorted(range(len(raster.shape)), key=lambda a: "qtzyxcs".index(self.stored_axes[a]))
        self._choose_channels(selection)
        self.nodata = raster.nodata if selection.nodata is None else selection.nodata  # one, or one for each channel
        self.masks_any_nodata = self.nodata is not None and selection.nodata_in == "any"
        self.dtype = _working_dtype(raster)

        shape = vec(lengths.get(axis, 1) for axis in "zyx")
        axes = "zyx" if shape[0] > 1 else "yx"
        is_rgb = self.stored_channels == 3 and self.dtype == np.uint8 if raster.rgb is None else raster.rgb
        calibration = tuple(raster.calibration[c] if c < len(raster.calibration) else (1.0, 0.0) for c in self.channels)
        info = ImageInfo(
            axes=axes,
            shape=shape,
            origin=(0, 0, 0),
            channels=len(self.channels),
            dtype=self.dtype.name,
            rgb=is_rgb and self.channels == [0, 1, 2],
            time=selection.time_points(times)[0],
            channel_names=tuple(self._names[channel] for channel in self.channels) if self._names else None,
            calibration=None if set(calibration) == {(1, 0)} else calibration,
            **placement(raster, selection, axes),
        )
        self.resampler = resampler_for(raster.name, selection, info)
        self.uncropped = info if self.resampler is None else resampled(info, self.resampler)
        self.info = cropped(raster.name, selection, self.uncropped)
        check_size(raster.name, self.info.shape)
        self.whole, self.crop = Box.of(self.uncropped.shape), Box.of(self.info.shape).shift(self.info.origin)
        # The file's pixels in one of ours, and its size in ours, which `whole` rounds.
        self.ratios = self.resampler.ratios if self.resampler else (Fraction(1),) * 3
        self.extent = tuple(length / ratio for length, ratio in zip(shape, self.ratios, strict=True))
        tile = dict(zip(self.stored_axes, raster.tile, strict=True))
        self.tile = vec(math.ceil(tile.get(axis, 1) / ratio) for axis, ratio in zip("zyx", self.ratios, strict=True))

    def _choose_channels(self, selection: Selection) -> None:
        raster = self.raster
        self.stored_channels = stored = self.lengths.get("c", 1) * self.lengths.get("s", 1)
        self._names = raster.channel_names if len(raster.channel_names) == stored and any(raster.channel_names) else ()
        chosen = [self.channel_index("input.channels", channel) for channel in selection.channels or ()]
        # What is tagged as alpha is data if it is asked for, as near infrared may be, or if `input.axes` calls it c.
        is_channel = raster.alpha in chosen or ("s" in raster.axes and "s" not in self.stored_axes)
        self.alpha = raster.alpha if stored > (raster.alpha or 1) and not is_channel else None
        if (count := len(chosen) or stored - (self.alpha is not None)) > MAX_CHANNELS:
            raise UserError(
                f"{raster.name} has {count} channels, past the limit of {MAX_CHANNELS}: "
                "set input.channels or input.axes"
            )
        self.channels = chosen or [channel for channel in range(stored) if channel != self.alpha]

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
        if self.resampler is None:
            return self.read_stored(box, channels, allocate)
        read = partial(self.read_stored, channels=channels)
        return self.resampler.read(box, read, len(channels), self.dtype, allocate)

    def read_stored(self, box: Box, channels: list[int], allocate: Allocator = np.empty) -> Pixels:
        """As `read_channels`, but in the file's own pixels, before any resampling."""
        slices = dict(zip("zyx", box.slices, strict=True), t=slice(self.info.time, self.info.time + 1))
        wanted = channels if self.alpha is None else [*channels, self.alpha]
        first = 0
        if "c" in self.lengths and "s" not in self.lengths:
            first = min(wanted)
            slices["c"] = slice(first, max(wanted) + 1)
        lengths = zip(self.stored_axes, self.raster.shape, strict=True)
        stored, present = self.raster.read(tuple(slices.get(axis, slice(0, n)) for axis, n in lengths), allocate)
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
            join = np.logical_and if self.masks_any_nodata else np.logical_or
            conditions.append(reduce(join, self.data_in(values, channels)))
        if self.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            conditions.append(finite.all(axis=-1))
        return with_validity(np.ascontiguousarray(values, self.dtype), conditions)

    def nodata_of(self, channel: int) -> float | None:
        """The nodata value of one of the file's channels."""
        return self.nodata[channel] if isinstance(self.nodata, tuple) else self.nodata

    def data_in(self, values: np.ndarray, channels: list[int]) -> list[np.ndarray]:
        """For each channel of some (z, y, x, channel) values, where it is not nodata."""
        return [is_data(values[..., at], self.nodata_of(channel)) for at, channel in enumerate(channels)]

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


def _working_dtype(raster: Raster) -> np.dtype:
    dtype = raster.dtype.newbyteorder("=")
    if dtype.kind not in "buif" or dtype.itemsize > 8:
        raise UserError(f"{raster.name} holds values of type {dtype}; only integers and real numbers can be segmented")
    return np.dtype({"bool": "uint8", "float16": "float32"}.get(dtype.name, dtype.name))
