"""Holes: the small connected patches of background, which the distance transform treats as foreground."""

import numpy as np

from pipeline.base.geometry import Vec
from pipeline.base.jit import inline, jit

# The kinds of pixel. The first two are a mask's False and True, and BORDER is one pixel of padding around the mask.
BACKGROUND, FOREGROUND, HOLE, OPEN, BORDER = range(5)


@inline
def position_of(pixel: int, shape: Vec) -> Vec:
    """The (z, y, x) of a raster index."""
    row = pixel // shape[2]
    return row // shape[1], row % shape[1], pixel % shape[2]


@jit
def find_holes(kinds: np.ndarray, shape: Vec, strides: Vec, hole: Vec) -> None:
    """Mark each connected patch of BACKGROUND as HOLE if it fits the box `hole`, and else as OPEN.

    `kinds` is flat, and padded to `shape`. Along an axis whose stride is 0, pixels are not connected.
    """
    patch = [0]
    for first in range(len(kinds)):
        if kinds[first] != BACKGROUND:
            continue
        if kinds[first - 1] == OPEN or kinds[first - strides[1]] == OPEN or kinds[first - strides[0]] == OPEN:
            kinds[first] = OPEN
            continue
        # A flood fill, which stops as soon as the patch is known to be too large.
        patch.clear()
        patch.append(first)
        kinds[first], fits, done = HOLE, True, 0
        low = high = position_of(first, shape)
        while fits and done < len(patch):
            pixel = patch[done]
            done += 1
            z, y, x = position_of(pixel, shape)
            low, high = (low[0], min(low[1], y), min(low[2], x)), (max(high[0], z), max(high[1], y), max(high[2], x))
            fits = high[0] - low[0] < max(hole[0], 1) and high[1] - low[1] < hole[1] and high[2] - low[2] < hole[2]
            for stride in strides:
                for other in (pixel - stride, pixel + stride):
                    fits &= kinds[other] != OPEN
                    if kinds[other] == BACKGROUND:
                        kinds[other] = HOLE
                        patch.append(other)
        if not fits:
            for pixel in patch:
                kinds[pixel] = OPEN
