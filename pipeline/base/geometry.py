"""Boxes and grids. Inside the package every image has the three axes z, y and x; a 2-D image is one plane deep."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

Vec = tuple[int, int, int]


def vec(values: Iterable[int], fill: int = 1) -> Vec:
    """Two or three values as (z, y, x); `fill` stands in for a missing z."""
    *z, y, x = map(int, values)
    return (z[0] if z else fill, y, x)


def ceil_div(a: int, b: int) -> int:
    """The quotient, rounded up."""
    return -(-a // b)


@dataclass(frozen=True)
class Box:
    """The pixels from `start` up to but not including `stop`."""

    start: Vec
    stop: Vec

    @classmethod
    def of(cls, shape: Iterable[int]) -> "Box":
        """The box of a whole array."""
        return cls((0, 0, 0), vec(shape))

    @classmethod
    def around(cls, places: np.ndarray) -> "Box":
        """The bounding box of some pixels, given as rows of z, y and x."""
        return cls(vec(axis.min() for axis in places.T), vec(axis.max() + 1 for axis in places.T))

    @property
    def shape(self) -> Vec:
        (z0, y0, x0), (z1, y1, x1) = self.start, self.stop
        return (max(z1 - z0, 0), max(y1 - y0, 0), max(x1 - x0, 0))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(a, b) for a, b in zip(self.start, self.stop, strict=True))

    def __and__(self, other: "Box") -> "Box":
        return Box(vec(map(max, self.start, other.start)), vec(map(min, self.stop, other.stop)))

    def grow(self, margin: Vec) -> "Box":
        """This box with a margin on every side."""
        return Box(
            vec(a - m for a, m in zip(self.start, margin, strict=True)),
            vec(b + m for b, m in zip(self.stop, margin, strict=True)),
        )

    def shift(self, offset: Iterable[int]) -> "Box":
        """This box, moved."""
        z, y, x = offset
        (z0, y0, x0), (z1, y1, x1) = self.start, self.stop
        return Box((z0 + z, y0 + y, x0 + x), (z1 + z, y1 + y, x1 + x))

    def within(self, outer: "Box") -> "Box":
        """This box in the coordinates of an array that holds `outer`."""
        return self.shift(-a for a in outer.start)

    def section(self, axis: int, position: int) -> "Box":
        """The cross-section of this box, one pixel thick, at `position` along `axis`."""
        return Box(
            vec(position if a == axis else self.start[a] for a in range(3)),
            vec(position + 1 if a == axis else self.stop[a] for a in range(3)),
        )


@dataclass(frozen=True)
class Grid:
    """An image cut into boxes, which are numbered in raster order. The last box along an axis may be short."""

    shape: Vec
    box_shape: Vec

    @cached_property
    def counts(self) -> Vec:
        """The number of boxes along each axis."""
        return vec(map(ceil_div, self.shape, self.box_shape))

    @cached_property
    def strides(self) -> Vec:
        """The step in number from a box to the next one along each axis."""
        return (self.counts[1] * self.counts[2], self.counts[2], 1)

    def __len__(self) -> int:
        return math.prod(self.counts)

    def position(self, index: int) -> Vec:
        """A box's place along each axis."""
        return vec(index // stride % count for stride, count in zip(self.strides, self.counts, strict=True))

    def box(self, index: int) -> Box:
        """The box with this number."""
        start = (p * c for p, c in zip(self.position(index), self.box_shape, strict=True))
        return Box.of(self.box_shape).shift(start) & Box.of(self.shape)

    def overlapping(self, box: Box) -> Iterator[int]:
        """The numbers of the grid's boxes that a box meets, in raster order."""
        spans = (range(a // c, ceil_div(b, c)) for a, b, c in zip(box.start, box.stop, self.box_shape, strict=True))
        for z, y, x in itertools.product(*spans):
            yield z * self.strides[0] + y * self.strides[1] + x

    def boxes_of(self, pixels: np.ndarray) -> np.ndarray:
        """The number of the box that holds each pixel, given by its raster index."""
        z, y, x = (p // c for p, c in zip(np.unravel_index(pixels, self.shape), self.box_shape, strict=True))
        return z * self.strides[0] + y * self.strides[1] + x
