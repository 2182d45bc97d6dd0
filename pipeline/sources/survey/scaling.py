"""How pixel values become integers: the space and ranges of the features, and the grids of measured channels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.features import FeatureMap, FixedPoint, Pixels, Range, Space
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box
from pipeline.base.limits import LIMB_BITS, MAX_CHANNELS, MAX_FEATURE
from pipeline.config.schema import FeaturesConfig
from pipeline.sources.image import Image
from pipeline.sources.info import ImageInfo, Measured
from pipeline.sources.survey import survey_magnitudes, survey_ranges

_BITS = 2 * LIMB_BITS - 1  # of a rounded value, without its sign
_HEADROOM = 20  # bits by which a value may pass the usual ones
_MOST_HEADROOM = 30  # where the survey finds such values; the usual ones then keep 15 bits


@dataclass(frozen=True)
class Scaling:
    """The feature space, and for `scaled` each channel's range."""

    space: Space
    ranges: tuple[Range, ...] | None

    def feature_map(self, image: ImageInfo, steps_per_unit: float) -> FeatureMap:
        """The conversion from pixel values to integer features, with this many steps in a feature unit."""
        limit = min(MAX_FEATURE, (2**63 - 1) // math.prod(image.shape))
        return FeatureMap(self.space, image.channels, steps_per_unit, limit, self.ranges)

    def fixed_point(self, image: Image, automatic: tuple[Range, ...] | None = None) -> FixedPoint:
        """The integer features for k-means and the SVM. `automatic` takes the place of the image's automatic range."""
        ranges = (automatic or survey_ranges(image)) if self.is_wide(image) else self.ranges
        return FixedPoint.of(self.space, image.info.channels, ranges)

    def is_wide(self, image: Image) -> bool:
        """Whether the values are `raw` and of over 16 bits, so that the automatic range sets their step."""
        return self.space == "raw" and image.dtype.itemsize > 2


def choose_scaling(
    image: Image, config: FeaturesConfig, automatic: tuple[Range, ...] | None = None, surveys: bool = True
) -> Scaling:
    """The scaling that the `features` section gives an image. Its automatic range is `automatic`, or from a survey.

    A run that makes no features needs no survey, and has no such range.
    """
    info = image.info
    colour = info.channels == 3 and info.dtype == "uint8"
    space = config.space
    if space == "auto":
        space = "luv" if colour and info.rgb and config.range == "auto" else "scaled"
    if space == "luv" and not colour:
        raise UserError(
            f"features.space luv needs 3 channels of uint8, but the image has {info.channels} of {info.dtype}"
        )
    if config.range == "auto":
        return Scaling(space, (automatic or survey_ranges(image)) if space == "scaled" and surveys else None)
    if space != "scaled":
        raise UserError(f"features.range is for features.space scaled, not {space}")
    ranges = np.array(config.range, float)
    if (ranges.ndim > 1 and len(ranges) not in (1, info.channels)) or not ranges.size:
        raise UserError(f"features.range has {len(ranges)} pairs, but the image has {info.channels} channels")
    return Scaling(space, tuple((low, high) for low, high in np.broadcast_to(ranges, (info.channels, 2)).tolist()))


def choose_measured(image: Image, channels: Sequence[int | str] | None) -> tuple[Measured, ...]:
    """The channels of `measure.channels`."""
    if channels and len(channels) > MAX_CHANNELS:
        raise UserError(f"measure.channels has {len(channels)} channels, past the limit of {MAX_CHANNELS}")
    return with_grids(image, [image.channel_index("measure.channels", each) for each in channels or ()])


def with_grids(image: Image, channels: list[int]) -> tuple[Measured, ...]:
    """Choose the grid of each channel. Integers of up to 32 bits stay as they are; the rest need a survey."""
    dtypes = {channel: image.table.dtype([channel]) for channel in channels}
    wide = [channel for channel, dtype in dtypes.items() if dtype.kind == "f" or dtype.itemsize > 4]
    grids = dict.fromkeys(channels, 1.0)
    for channel, (usual, largest) in zip(wide, survey_magnitudes(image, wide) if wide else (), strict=True):
        grid = math.ldexp(1.0, max(math.frexp(largest_summed(usual, largest))[1] - _BITS, -1000))
        grids[channel] = grid if dtypes[channel].kind == "f" else max(grid, 1.0)
    return tuple(Measured(channel, image.table.name(channel), grids[channel]) for channel in channels)


def largest_summed(usual: float, largest: float) -> float:
    """The magnitude that a channel's sums must hold, from that of its usual values and the largest that is known."""
    usual = usual or 1.0
    return min(max(usual * 2**_HEADROOM, 16 * largest), usual * 2**_MOST_HEADROOM)


def read_measured(
    image: Image, box: Box, measured: Sequence[Measured], selected: Pixels | None
) -> Iterator[np.ndarray]:
    """Read the measured channels in a box of the crop, as `Image.read_apart` does."""
    return image.read_apart(box.shift(image.crop.start), [each.channel for each in measured], selected)


def too_large(image: Image, measured: Measured) -> UserError:
    """The error for a value that the sums cannot hold."""
    return UserError(
        f"the channel {measured.name} of {image.raster.name} has a value past the limit of "
        f"{measured.grid * 2**_BITS:.3g}, a million times its usual ones: set input.nodata if such pixels are fill, or "
        "bound a formula with min and max"
    )
