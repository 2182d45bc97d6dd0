"""A raster as the pipeline sees it: one time point, chosen channels, a resolution, a crop, and the axes z, y, x, c."""

import copy
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from pipeline.algorithms.features import Pixels, Stain
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, Vec, vec
from pipeline.base.limits import MAX_CHANNELS
from pipeline.config.input import Selection
from pipeline.sources.channels import ChannelTable
from pipeline.sources.channels.correction import Correction, ModelView
from pipeline.sources.info import ImageInfo
from pipeline.sources.placement import cropped, placement, resampled, resampler_for
from pipeline.sources.raster import HOST, Destination, Raster, check_size, is_data, name_axes

_BLOCK_BYTES = 2**19  # of pixels that stay in the processor's cache
_PLAIN_BYTES = 6  # in a pixel, up to which reading it is not most of a run


class Image:
    """The part of a raster that the `input` keys select, read as (z, y, x, channel) with its masked pixels.

    Of several time points in `selection`, it is the first. A pixel is resampled, then its colours are corrected, and
    then the added channels are computed from it.
    """

    has_mask = False  # whether the `mask` key applies
    mask_reach: Vec = (0, 0, 0)  # how far past a box its mask reads the file

    def __init__(self, raster: Raster, selection: Selection, correction: Correction | None = None) -> None:
        self.raster, self.correction = raster, correction
        self.stored_axes = name_axes(raster, selection.axes)
        self.lengths = lengths = dict(zip(self.stored_axes, raster.shape, strict=True))
        if not math.prod(raster.shape):
            raise UserError(f"{raster.name} has no pixels")
        times = lengths.get("t", 1)
        if (last := selection.time_points(times)[-1]) >= times:
            raise UserError(f"input.time is {last}, but {raster.name} has {times} time points")
        self._order = sorted(range(len(raster.shape)), key=lambda a: "qtzyxcs".index(self.stored_axes[a]))
        self.stored_dtype = _working_dtype(raster)
        self._choose_channels(selection)
        self.nodata = raster.nodata if selection.nodata is None else selection.nodata  # one, or one for each channel
        # In 8-bit RGB, a dark colour has 0 in some bands.
        is_picture = self.stored_dtype == np.uint8 and set(self.sources) <= set(self.table.colours or ())
        self._dark_is_data = is_picture and selection.nodata_in == "auto"
        self.masks_any_nodata = self.nodata is not None and selection.nodata_in != "all" and not self._dark_is_data
        self.dtype = self.table.dtype(self.channels)

        self.stored_shape = shape = vec(lengths.get(axis, 1) for axis in "zyx")
        axes = "zyx" if shape[0] > 1 else "yx"
        calibration = tuple(self.table.calibration.get(c, (1.0, 0.0)) for c in self.channels)
        info = ImageInfo(
            axes=axes,
            shape=shape,
            origin=(0, 0, 0),
            channels=len(self.channels),
            dtype=self.dtype.name,
            rgb=self.table.is_rgb and self.channels == [0, 1, 2],
            time=selection.time_points(times)[0],
            channel_names=self.table.names(self.channels),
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
        self._is_planar = tile.get("c", 1) == tile.get("s", 1) == 1  # each channel has tiles of its own
        self.tile = vec(math.ceil(tile.get(axis, 1) / ratio) for axis, ratio in zip("zyx", self.ratios, strict=True))

    def _choose_channels(self, selection: Selection) -> None:
        raster = self.raster
        self.stored_channels = stored = self.lengths.get("c", 1) * self.lengths.get("s", 1)
        self.table = ChannelTable(raster, selection, stored, self.stored_dtype)
        chosen = [self.channel_index("input.channels", channel) for channel in selection.channels or ()]
        # What is tagged as alpha is data if it is asked for, as near infrared may be, or if `input.axes` calls it c.
        used = self.table.used_by([*chosen, *range(stored, stored + len(self.table.added))])
        is_channel = raster.alpha in used or ("s" in raster.axes and "s" not in self.stored_axes)
        self.alpha = raster.alpha if stored > (raster.alpha or 1) and not is_channel else None
        if (count := len(chosen) or stored - (self.alpha is not None)) > MAX_CHANNELS:
            raise UserError(
                f"{raster.name} has {count} channels, past the limit of {MAX_CHANNELS}: "
                "set input.channels or input.axes"
            )
        self.channels = chosen or [channel for channel in range(stored) if channel != self.alpha]
        self.sources = self.table.sources(self.channels)  # the file's channels that are read for them

    @property
    def effort(self) -> int:
        """How many pixels of a plain colour image take about as long to read."""
        depth = max(len(self.sources) * self.stored_dtype.itemsize // _PLAIN_BYTES, 1)
        return int(self.crop.size * max(math.prod(self.ratios), 1) * depth)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.raster.close()

    def open(self) -> "Image":
        """An open image is its own source, for tasks that stay in this process."""
        return self

    def as_seen(self, view: ModelView | None) -> Self:
        """The image as a model sees it. A mask by threshold is still decided on the image's own values."""
        if view is None:
            return self
        seen = copy.copy(self)
        seen.correction = self.correction or view.correction
        seen.table = copy.copy(self.table)
        seen.table.applied = view.applied
        return seen

    def read(self, box: Box, into: Destination = HOST) -> Pixels:
        """Read a box, given in the coordinates of the crop."""
        return self.read_uncropped(box.shift(self.crop.start), into)

    def read_uncropped(self, box: Box, into: Destination = HOST) -> Pixels:
        """Read a box, given in the coordinates of the uncropped image."""
        return self.read_channels(box, self.channels, into)

    def read_channels(self, box: Box, channels: list[int], into: Destination = HOST) -> Pixels:
        """Read any channels in a box of the uncropped image. The `mask` key is not applied."""
        return self.from_file(self.read_file(box, self.table.sources(channels), into), channels, into)

    def read_masked(
        self, box: Box, channels: list[int], selected: Pixels | None = None, into: Destination = HOST
    ) -> Pixels:
        """Read any channels in a box of the uncropped image, masked also where the selected ones are.

        `selected` are the box's pixels in the selected channels, if they have been read.
        """
        if channels == self.channels:
            return selected or self.read_uncropped(box, into)
        sources = self.table.sources(channels)
        if selected is None and self.may_mask:
            selected = self.read_uncropped(box, into)
        if selected is None:
            return self.read_channels(box, channels, into)
        if self._serve(sources):
            places = list(map(self.channels.index, sources))
            own = selected.values if sources == self.channels else selected.values[..., places]
            return self.from_file(Pixels(own, selected.valid), channels, into, is_corrected=True)
        others = self.read_channels(box, channels, into)
        return with_validity(others.values, [each.valid for each in (selected, others) if each.valid is not None])

    @property
    def may_mask(self) -> bool:
        """Whether any pixel can be masked in the selected channels."""
        return self.has_mask or self.alpha is not None or self._masks_by_channel or self.dtype.kind == "f"

    @property
    def _masks_by_channel(self) -> bool:
        """Whether one of the file's channels can lack a value where another has one."""
        return self.raster.has_gaps or self.nodata is not None or self.stored_dtype.kind == "f"

    def _serve(self, sources: list[int]) -> bool:
        """Tell whether the selected channels hold some of the file's channels as a read of those would give them."""
        if self.sources != self.channels or not set(sources) <= set(self.channels):
            return False
        return set(sources) == set(self.channels) or not self._masks_by_channel

    def is_quicker_alone(self, channel: int) -> bool:
        """Tell whether one channel takes far less to read than the selected ones, as in a multiplexed image."""
        return self._is_planar and not self.may_mask and 4 * len(self.table.sources([channel])) <= len(self.sources)

    def stain(self, channel: int) -> Stain | None:
        """Describe a channel that is a stain of the selected channels, and has a value wherever they have."""
        is_served = self._serve(self.table.sources([channel])) and self.nodata is None
        return self.table.stain(channel, self.channels) if is_served else None

    def read_apart(self, box: Box, channels: list[int], selected: Pixels | None = None) -> Iterator[np.ndarray]:
        """Read each channel as (z, y, x) of floats, which are NaN only where that very channel has no value.

        `selected` are the box's pixels in the selected channels. Where they can spare a read, their mask applies too.
        """
        together = self.table.sources(channels)
        if self.nodata is not None and self._dark_is_data and set(together) <= set(self.table.colours or ()):
            together = self.table.colours or []
        elif self._masks_by_channel and any(self.table.sources([channel]) != together for channel in channels):
            together = []  # one source could mask a channel that does not use it
        sources = []
        pixels = None
        if selected and together and self._serve(together) and self.nodata is None:
            pixels = selected
            sources = together = self.channels
        for channel in channels:
            needed = self.table.sources([channel])
            if pixels is None or sources != (together or needed):
                sources = together or needed
                pixels = self.read_file(box, sources)
            own = pixels.values if needed == sources else pixels.values[..., [sources.index(c) for c in needed]]
            yield _as_floats(self.from_file(Pixels(own, pixels.valid), [channel], is_corrected=pixels is selected))

    def is_plain(self, channels: list[int]) -> bool:
        """Whether some channels have the values that the file gives."""
        return self.correction is None and max(channels) < self.stored_channels

    def from_file(
        self, pixels: Pixels, channels: list[int], into: Destination = HOST, is_corrected: bool = False
    ) -> Pixels:
        """Compute channels from the pixels that `read_file` gave. A value that is not finite masks its pixel.

        With `is_corrected`, the pixels have had the correction already.
        """
        if self.is_plain(channels):
            return pixels
        values = pixels.values
        sources = self.table.sources(channels)
        if self.correction and not is_corrected:
            values = (into if sources == channels else HOST).host_array(values.shape, values.dtype)
            self.correction.apply(pixels.values, sources, values)
        if sources != channels:
            stored = values
            values = into.host_array((*values.shape[:3], len(channels)), self.table.dtype(channels))
            self.table.compute(stored, sources, channels, values)
        conditions = [] if pixels.valid is None else [pixels.valid]
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            conditions.append(finite.all(axis=-1))
        return with_validity(values, conditions)

    def read_file(self, box: Box, channels: list[int], into: Destination = HOST) -> Pixels:
        """Read some of the file's own channels in a box of the uncropped image, with no correction and no `mask`."""
        if self.resampler is None:
            return self.read_stored(box, channels, into)
        read = partial(self.read_stored, channels=channels, into=into)
        return self.resampler.read(box, read, len(channels), self.stored_dtype, into)

    def read_stored(self, box: Box, channels: list[int], into: Destination = HOST) -> Pixels:
        """Read some of the file's channels in a box of the file's own pixels, before any resampling."""
        slices = dict(zip("zyx", box.slices, strict=True), t=slice(self.info.time, self.info.time + 1))
        wanted = channels if self.alpha is None else [*channels, self.alpha]
        first = 0
        axes = self.lengths.keys() & "cs"
        if axes == {"c"} or (axes == {"s"} and self._is_planar):
            first = min(wanted)
            slices[axes.pop()] = slice(first, max(wanted) + 1)
        lengths = zip(self.stored_axes, self.raster.shape, strict=True)
        stored, present = self.raster.read(tuple(slices.get(axis, slice(0, n)) for axis, n in lengths), into)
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
        if self.stored_dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            conditions.append(finite.all(axis=-1))
        return with_validity(_interleaved(values, self.stored_dtype, into), conditions)

    def nodata_of(self, channel: int) -> float | None:
        """The nodata value of a channel. An added one has none."""
        if channel >= self.stored_channels:
            return None
        return self.nodata[channel] if isinstance(self.nodata, tuple) else self.nodata

    def data_in(self, values: np.ndarray, channels: list[int]) -> list[np.ndarray]:
        """Mark the pixels that are not nodata, in each channel of some (z, y, x, channel) values."""
        return [is_data(values[..., at], self.nodata_of(channel)) for at, channel in enumerate(channels)]

    def channel_index(self, key: str, channel: int | str) -> int:
        """The number of a channel that the config key `key` gives by number or name."""
        return self.table.index(key, channel)


def with_validity(values: np.ndarray, conditions: list[np.ndarray]) -> Pixels:
    """Pixels that are masked wherever one of the boolean `conditions` is false."""
    valid = reduce(np.logical_and, conditions) if conditions else None
    return Pixels(values, None if valid is None or valid.all() else np.ascontiguousarray(valid))


def _interleaved(values: np.ndarray, dtype: np.dtype, into: Destination) -> np.ndarray:
    """Make (z, y, x, channel) values contiguous. Planes are copied some rows at a time, which the cache holds."""
    if values.flags.c_contiguous or values.strides[3] < values.strides[2]:
        return np.ascontiguousarray(values, dtype)
    if into.decode_tiles and values.dtype == dtype and np.moveaxis(values, 3, 0).flags.c_contiguous:
        return values  # a GPU does it as it takes them
    out = into.host_array(values.shape, dtype)
    rows = max(_BLOCK_BYTES // out.strides[1], 1)
    for z, y in itertools.product(range(len(out)), range(0, out.shape[1], rows)):
        for channel in range(out.shape[3]):
            out[z, y : y + rows, :, channel] = values[z, y : y + rows, :, channel]
    return out


def _as_floats(pixels: Pixels) -> np.ndarray:
    """Give the one channel of some pixels in the narrowest floats that hold it, with NaN where they are masked."""
    values = pixels.values[..., 0].astype(np.result_type(pixels.values, np.float32), copy=False)
    return values if pixels.valid is None else np.where(pixels.valid, values, np.nan)


def _working_dtype(raster: Raster) -> np.dtype:
    dtype = raster.dtype.newbyteorder("=")
    if dtype.kind not in "buif" or dtype.itemsize > 8:
        raise UserError(f"{raster.name} holds values of type {dtype}; only integers and real numbers can be segmented")
    return np.dtype({"bool": "uint8", "float16": "float32"}.get(dtype.name, dtype.name))
