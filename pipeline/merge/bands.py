"""Bands of raster indices, each with few enough regions for one task to hold their sums."""

import math
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.chunk import Recipe
from pipeline.geometry import Box, Vec, ceil_div

_MOST_SUMS = 2**24  # integers in a band's sums, if every region had the least size


@dataclass(frozen=True)
class Bands:
    shape: Vec
    pixels: int  # in each but the last

    @classmethod
    def of(cls, recipe: Recipe) -> "Bands":
        return cls(recipe.shape, _MOST_SUMS // recipe.layout.width * min(max(recipe.meanshift.min_size, 1), 64))

    def __len__(self) -> int:
        return ceil_div(math.prod(self.shape), self.pixels)

    def span(self, band: int) -> tuple[int, int]:
        return band * self.pixels, min((band + 1) * self.pixels, math.prod(self.shape))

    def box(self, band: int) -> Box:
        """A box round the band: its rows if it lies in one plane, else its planes."""
        start, stop = self.span(band)
        (first_z, first_y), (last_z, last_y) = (
            divmod(pixel // self.shape[2], self.shape[1]) for pixel in (start, stop - 1)
        )
        top, bottom = (first_y, last_y + 1) if first_z == last_z else (0, self.shape[1])
        return Box((first_z, top, 0), (last_z + 1, bottom, self.shape[2]))

    def count(self, pixels: np.ndarray) -> np.ndarray:
        return np.bincount(pixels // self.pixels, minlength=len(self))
