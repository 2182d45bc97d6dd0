"""Features: pixel values as fixed-point integers, in which all distances and sums are exact."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from pipeline.base.errors import UserError
from pipeline.base.geometry import Box
from pipeline.base.limits import MASKED

Space = Literal["luv", "scaled", "raw"]
Range = tuple[float, float]

CLAMP = 2**30  # back ends report a larger feature as this one, which is past every limit
_MEDIAN_DIFFERENCE = 0.954  # of two samples of normal noise, in standard deviations

STEPS = 256  # in a unit of L*u*v*, in a hundredth of a channel's range, or in a level of a raw 8- or 16-bit image


@dataclass(frozen=True)
class Pixels:
    """The pixel values of a window of an image, and its mask."""

    values: np.ndarray  # (z, y, x, channel) in native byte order. It is C-contiguous, but a GPU may get planes
    valid: np.ndarray | None = None  # (z, y, x) of bool, False where masked; None when no pixel is masked

    def crop(self, box: Box) -> "Pixels":
        """View a box of the window. Its arrays are not contiguous."""
        return Pixels(self.values[box.slices], None if self.valid is None else self.valid[box.slices])


class Stain(NamedTuple):
    """A channel that is the sum of one entry for each of red, green and blue: in float64, and rounded to float32."""

    places: tuple[int, ...]  # of those colours among the pixels' channels
    tables: np.ndarray  # (colour, value)


@dataclass(frozen=True)
class FeatureMap:
    """The conversion of pixel values to integer features.

    Outside `luv`, feature = floor((value - offset) * gain + 0.5), with each operation rounded once in float64.
    """

    space: Space
    channels: int
    steps_per_unit: float
    limit: int  # the largest magnitude of a feature, in steps
    ranges: tuple[Range, ...] | None = None  # for `scaled` only: the values that become 0 and 100

    @property
    def offsets(self) -> np.ndarray:
        """The pixel value that becomes feature 0, for each channel."""
        return np.array([low for low, _ in self.ranges]) if self.ranges else np.zeros(self.channels)

    @property
    def gains(self) -> np.ndarray:
        """The feature steps in one unit of pixel value, for each channel."""
        units = [100 / (high - low) for low, high in self.ranges] if self.ranges else [1.0] * self.channels
        return np.array(units) * self.steps_per_unit

    def check(self, lowest: int, highest: int) -> None:
        """Raise `UserError` if a feature is past the limit, so that sums would not be exact."""
        if max(-lowest, highest) > self.limit:
            raise UserError(
                f"a pixel's feature is past the limit of {self.limit / self.steps_per_unit:.6g} units: "
                "set input.nodata if such pixels are fill, or widen features.range"
            )

    def to_pixels(self, features: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Convert features, channel first, back to the image's own colours and type. Masked pixels become 0."""
        if self.space == "luv":
            from pipeline.algorithms.luv import to_rgb  # it loads numba

            return to_rgb(features, self.steps_per_unit).astype(dtype, copy=False)
        values = (features.T / self.gains + self.offsets).T
        if dtype.kind != "f":
            values = np.clip(np.floor(values + 0.5), np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.where(features[0] == MASKED, 0, values).astype(dtype)


def automatic_range(values: np.ndarray, differences: np.ndarray, channels: int) -> Range:
    """One channel's range, from its sampled values and the absolute differences of x-neighbours among them.

    The range spans at least 20 standard deviations of the noise times the square root of `channels`, so that the noise
    of an empty channel does not break the image into tiny regions.
    """
    low, high = np.percentile(values.astype(np.float64), [0.1, 99.9])
    noise = float(np.median(differences)) / _MEDIAN_DIFFERENCE if differences.size else 0.0
    if values.dtype.kind != "f":
        noise = max(noise, 0.5)
    span = max(high - low, 20 * noise * math.sqrt(channels))
    # Only floats without noise get this far with no span: a few objects on a flat background, or no objects at all.
    span = span or float(values.max()) - float(values.min()) or max(abs(low), 1.0)
    return float(low), float(low + span)


def otsu(values: np.ndarray) -> tuple[float, float]:
    """Split a sample by Otsu's method. Returns the highest value of the lower class, and the lowest of the upper.

    Each distinct value is a bin. A sample that cannot be split gives bounds that none of it passes.
    """
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) < 2:
        return (float(levels[0]),) * 2 if len(levels) else (0.0, 0.0)
    sizes, sums = np.cumsum(counts, dtype=float), np.cumsum((levels.astype(float) - float(levels[0])) * counts)
    lower, upper = sizes[:-1], sizes[-1] - sizes[:-1]
    gaps = (sums[-1] - sums[:-1]) / upper - sums[:-1] / lower
    best = np.argmax(gaps * np.sqrt(lower * upper))
    return float(levels[best]), float(levels[best + 1])


@dataclass(frozen=True)
class FixedPoint:
    """A fixed-point scale: a feature in its own units is `origin + steps * step`."""

    pixels: FeatureMap  # converts pixel values to steps
    origin: tuple[float, ...]
    step: float

    @classmethod
    def of(cls, space: Space, channels: int, ranges: tuple[Range, ...] | None) -> "FixedPoint":
        """The scale of a feature space.

        Raw features with `ranges` get a step that is a power of two, and that gives the widest range about as many
        steps as a scaled range has.
        """
        origin = (0.0,) * channels
        unit = 1.0
        if space == "raw" and ranges:
            widest = max(max(high - low, abs(low) * 2.0**-40) for low, high in ranges)
            unit = math.ldexp(0.5, math.frexp(widest / 100)[1])
            origin = tuple(math.floor(low / unit) * unit for low, _ in ranges)
            space = "scaled"
            ranges = tuple((low, low + 100 * unit) for low in origin)
        return cls(FeatureMap(space, channels, STEPS, CLAMP - 1, ranges), origin, unit / STEPS)

    def exact_for(self, squares: int, terms: int) -> "FixedPoint":
        """A copy with a limit at which int64 holds a sum of `squares` squared differences, or of `terms` features."""
        limit = min(CLAMP - 1, math.isqrt((2**63 - 1) // squares) // 2, (2**63 - 1) // terms)
        return dataclasses.replace(self, pixels=dataclasses.replace(self.pixels, limit=limit))

    def to_steps(self, features: np.ndarray) -> np.ndarray:
        """Features, channel last, as steps in float64. They may be past the limit."""
        return np.floor((features - self.origin) / self.step + 0.5)

    def to_units(self, steps: np.ndarray) -> np.ndarray:
        """Steps, channel last, as features in their own units."""
        return steps * self.step + self.origin
