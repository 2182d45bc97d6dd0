"""The settings of the mean-shift filter and the region rule, rounded once to the integers that back ends use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np

from pipeline.base.geometry import Vec, ceil_div, vec

SUBPIXEL_BITS = 4
SUBPIXELS = 2**SUBPIXEL_BITS  # positions and radii are in 1/16 pixel
RANGE_STEPS = 64  # feature steps in one range radius
MAX_ITERATIONS = 100
CONVERGED = 2  # a centre stops when the squares of its changes sum to this or less


@dataclass(frozen=True)
class MeanShift:
    """The integer settings of the filter, and of the rule that groups filtered pixels into regions."""

    axes: int  # windows and edges span the last 2 or 3 axes
    radii: Vec  # in 1/16 pixel; 1 along z where `axes` is 2
    link_weight: int  # an edge whose squared feature distance is under this is a link
    min_size: int  # a region of fewer pixels joins a neighbour

    @classmethod
    def from_radii(
        cls, spatial_radii: Sequence[float], range_radius: float, link_radius: float | None, min_size: int
    ) -> "MeanShift":
        """Round the user's settings. Spatial radii are in pixels, and the other two in feature units."""
        axes = len(spatial_radii)
        if link_radius is None:
            ratio = Fraction(1, 2 if axes == 2 else 4)
        else:
            ratio = Fraction(str(link_radius)) / Fraction(str(range_radius))
        radii = vec(max(1, math.floor(radius * SUBPIXELS + 0.5)) for radius in spatial_radii)
        return cls(axes, radii, min(math.ceil((ratio * RANGE_STEPS) ** 2), 2**63 - 1), min_size)

    def along_axes(self, pixels: int) -> Vec:
        """A margin of `pixels` along each axis that windows span, and of 0 along the other."""
        return vec([pixels] * self.axes, fill=0)

    @property
    def reach(self) -> Vec:
        """The distance within which a pixel can affect a filtered pixel: two radii of drift, and one of window."""
        return vec((ceil_div(3 * radius, SUBPIXELS) + 1 for radius in self.radii[-self.axes :]), fill=0)

    @property
    def spans(self) -> Vec:
        """The most pixels that a window covers along each axis."""
        return vec(ceil_div(2 * radius - 1, SUBPIXELS) for radius in self.radii)

    @property
    def ellipsoid(self) -> tuple[Vec, int]:
        """The window as weights and a bound: it holds an offset d, in 1/16 pixel, if sum(weights * d**2) < bound."""
        common = math.lcm(*self.radii)
        return vec((common // radius) ** 2 for radius in self.radii), common**2

    def half_lengths(self, axis: int) -> np.ndarray:
        """The window as lines along `axis`.

        Indexed by the absolute offsets along the other two axes, it gives the largest offset along `axis` that is
        inside, or -1. All are in 1/16 pixel. The last row and column stand for every offset of a radius or more.
        """
        return _half_lengths(self.radii, *self.ellipsoid, axis)


@lru_cache(maxsize=16)
def _half_lengths(radii: Vec, weights: Vec, bound: int, axis: int) -> np.ndarray:
    rows, columns, line = (weights[a] * np.arange(radii[a] + 1) ** 2 for a in (*sorted({0, 1, 2} - {axis}), axis))
    return (np.searchsorted(line, bound - rows[:, None] - columns) - 1).astype(np.int16)
