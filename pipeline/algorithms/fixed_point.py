"""The fixed-point features of k-means and of an SVM over pixels. Their step depends on the feature range alone."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.features import CLAMP, FeatureMap, Range, Space

STEPS = 256  # in a unit of L*u*v*, in a hundredth of a channel's range, or in a level of a raw 8- or 16-bit image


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
        origin, unit = (0.0,) * channels, 1.0
        if space == "raw" and ranges:
            widest = max(max(high - low, abs(low) * 2.0**-40) for low, high in ranges)
            unit = math.ldexp(0.5, math.frexp(widest / 100)[1])
            origin = tuple(math.floor(low / unit) * unit for low, _ in ranges)
            space, ranges = "scaled", tuple((low, low + 100 * unit) for low in origin)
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
