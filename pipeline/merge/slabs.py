"""Slabs of raster indices, each with few enough regions for one task to hold their sums.

Chunks count their fragments by *stripe*, a fixed run of indices. A slab is as many stripes as bring it enough regions.
"""

import math
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.chunk import RegionSpec
from pipeline.base.geometry import Box, Vec, ceil_div

_MOST_SUMS = 2**24  # integers in a stripe's sums, if every region had the least size


@dataclass(frozen=True)
class Stripes:
    total: int  # pixels in the image
    pixels: int  # in each stripe but the last
    enough: int  # regions for a slab

    @classmethod
    def of(cls, spec: RegionSpec) -> "Stripes":
        most = _MOST_SUMS // spec.layout.width
        return cls(math.prod(spec.shape), most * min(max(spec.meanshift.min_size, 1), 64), most // 8)

    def __len__(self) -> int:
        return ceil_div(self.total, self.pixels)

    def count(self, pixels: np.ndarray) -> np.ndarray:
        return np.bincount(pixels // self.pixels, minlength=len(self))

    def slabs(self, regions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From each stripe's count of regions: the edges of the slabs, and the count of regions before each edge."""
        before = np.concatenate([[0], np.cumsum(regions)])
        starts = np.flatnonzero(np.diff(before[:-1] // self.enough, prepend=-1))
        edges = np.append(starts[(starts == 0) | (before[starts] < before[-1])], len(self))
        return np.minimum(edges * self.pixels, self.total), before[edges]


def box_round(start: int, stop: int, shape: Vec) -> Box:
    """The rows of a run of raster indices if it lies in one plane, else its planes."""
    (first_z, first_y), (last_z, last_y) = (divmod(pixel // shape[2], shape[1]) for pixel in (start, stop - 1))
    top, bottom = (first_y, last_y + 1) if first_z == last_z else (0, shape[1])
    return Box((first_z, top, 0), (last_z + 1, bottom, shape[2]))
