"""The rule that splits instances, as docs/algorithm.md states it, on a complete image in plain NumPy and SciPy."""

import math
from fractions import Fraction

import numpy as np
from scipy import ndimage

DIAMETER = 2**14  # in units of height


def height_map(foreground, diameter, spacing):
    """The heights, the holes, and the size of a pixel along each axis in units of height."""
    patches, _ = ndimage.label(~foreground)
    holes = np.zeros_like(foreground)
    for label, box in enumerate(ndimage.find_objects(patches), 1):
        if all(s.stop - s.start <= math.ceil(diameter / size / 4) for s, size in zip(box, spacing, strict=True)):
            holes |= patches == label
    steps = [round(DIAMETER * size / diameter) for size in spacing]
    steps = [min(step, DIAMETER) for step in steps]
    filled = foreground | holes
    distances = np.full(filled.shape, np.inf) if filled.all() else ndimage.distance_transform_edt(filled, steps)
    heights = np.minimum(distances, DIAMETER).astype(int)
    for axis, size in enumerate(spacing):
        width = 2 * round(math.ceil(diameter / 10) / size) + 1
        heights = ndimage.correlate1d(heights, np.ones(width), axis, mode="nearest") // width
    return heights, holes, steps


def split_links(foreground, diameter, spacing):
    """The links of a 2-D or 3-D mask, in an array of shape (*foreground.shape, axes)."""
    pixels = set(map(tuple, np.argwhere(foreground).tolist()))
    links = np.zeros((*foreground.shape, foreground.ndim), np.uint8)

    def neighbours(pixel, among=pixels):
        around = ((*pixel[:a], pixel[a] + side, *pixel[a + 1 :]) for a in range(len(pixel)) for side in (-1, 1))
        return [other for other in around if other in among]

    def axis_between(a, b):
        return [i != j for i, j in zip(a, b, strict=True)].index(True)

    def link_all(group):
        for pixel in group:
            for other in neighbours(pixel, group):
                links[min(pixel, other)][axis_between(pixel, other)] = 1

    if diameter is None:
        link_all(pixels)
        return links

    heights, holes, steps = height_map(foreground, diameter, spacing)
    holes = set(map(tuple, np.argwhere(holes).tolist()))
    quarter = np.ceil(diameter / np.array(spacing) / 4)
    rank = {pixel: (int(heights[pixel]), pixel) for pixel in pixels}

    def slope(pixel, other):
        return Fraction(rank[other][0] - rank[pixel][0], steps[axis_between(pixel, other)])

    def search(peak, reach, lowest):
        taken, around, last = {peak}, set(), peak
        while rank[last] <= rank[peak]:
            for other in neighbours(last):
                near = all(abs(a - b) <= r for a, b, r in zip(other, peak, reach, strict=True))
                if near and heights[other] >= lowest and other not in taken:
                    around.add(other)
            if not around:
                return taken, False
            last = max(around, key=rank.get)
            around.remove(last)
            taken.add(last)
        return taken, True

    link_all({pixel for pixel in pixels if heights[pixel] == DIAMETER})
    for pixel in pixels:
        if higher := [(slope(pixel, other), other) for other in neighbours(pixel) if rank[other] > rank[pixel]]:
            link_all({pixel, max(higher)[1]})
            continue
        taken, found = search(pixel, 2 * quarter, heights[pixel] - DIAMETER // 40)
        link_all(taken)
        if not found:
            taken, found = search(pixel, quarter + 1 if neighbours(pixel, holes) else [1] * len(pixel), 0)
            if found:
                link_all(taken)
    return links
