"""Slabs: runs of raster indices, each with few enough regions for one task to hold their sums.

A *stripe* is a run of raster indices of a fixed length. Fragments are stored and counted by stripe, and a slab is as
many stripes as give it enough regions.
"""

from dataclasses import dataclass

import numpy as np

from pipeline.base.geometry import Box, Vec

_MOST_SUMS = 2**23  # integers in the sums of a stripe's regions, or of a leaf's members


def most_rows(width: int) -> int:
    """How many rows of sums of this width one task of the reduction is meant to hold."""
    return max(_MOST_SUMS // width, 2)


def slab_bytes(regions: int, width: int) -> int:
    """The peak memory of numbering a slab: its sums twice over, and their columns as they are and encoded."""
    return 28 * width * regions


@dataclass(frozen=True)
class Stripes:
    """How an image's raster is divided."""

    pixels: int  # in each stripe
    enough: int  # regions for a slab

    @classmethod
    def of(cls, width: int, min_size: int) -> "Stripes":
        """For sums of this width. Islands in a mask can be under `min_size`, so no more than 8 of it are counted on."""
        return cls(most_rows(width) * min(max(min_size, 1), 8), max(most_rows(width) // 3, 1))

    def slabs(self, stripes: np.ndarray, regions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stripes at the edges of the slabs, and the count of regions before each edge.

        `stripes` are those that have regions, in order, and `regions` says how many.
        """
        if not len(stripes):
            return np.array([0, 1]), np.array([0, 0])
        before = np.concatenate([[0], np.cumsum(regions)])
        starts = np.flatnonzero(np.diff(before[:-1] // self.enough, prepend=-1))
        return np.append(stripes[starts], stripes[-1] + 1), before[[*starts, -1]]

    def box(self, start: int, stop: int, shape: Vec) -> Box:
        """A box around some stripes: their rows if they lie in one plane, else their planes."""
        ends = start * self.pixels, stop * self.pixels - 1
        (first_z, first_y), (last_z, last_y) = (divmod(pixel // shape[2], shape[1]) for pixel in ends)
        last_z, last_y = min((last_z, last_y), (shape[0] - 1, shape[1] - 1))
        top, bottom = (first_y, last_y + 1) if first_z == last_z else (0, shape[1])
        return Box((first_z, top, 0), (last_z + 1, bottom, shape[2]))
