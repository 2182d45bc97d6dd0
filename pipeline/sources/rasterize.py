"""Rasterize geometries. Each pixel is decided in the image's coordinates, so no result depends on the box asked for."""

import numpy as np
import shapely

from pipeline.base.geometry import Box


def fill(polygon: shapely.Polygon, box: Box) -> np.ndarray:
    """The (y, x) pixels of a box whose centres lie inside. A centre on an upper or left edge is inside."""
    (_, top, left), (_, bottom, right) = box.start, box.stop
    points, ring = shapely.get_coordinates(shapely.get_rings(polygon), return_index=True)
    a, b = points[:-1][ring[:-1] == ring[1:]], points[1:][ring[:-1] == ring[1:]]
    a, b = np.where(a[:, 1:] < b[:, 1:], (a, b), (b, a))  # neighbours then round a shared edge alike
    first, last = (np.clip(np.ceil(end[:, 1] - 0.5), top, bottom).astype(np.int64) for end in (a, b))
    counts = last - first
    edge = np.repeat(np.arange(len(a)), counts)
    rows = np.arange(len(edge)) - (np.cumsum(counts) - counts - first)[edge]
    (x, y), (dx, dy) = a[edge].T, (b - a)[edge].T
    columns = np.clip(np.ceil(x + (rows + 0.5 - y) * dx / dy - 0.5), left, right).astype(np.int64)
    # Each row has an even number of crossings, so in raster order the runs between them alternate: out, in, out.
    crossings = np.sort((rows - top) * (right - left) + columns - left)
    runs = np.diff(crossings, prepend=0, append=(bottom - top) * (right - left))
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(box.shape[1:])


def trace(geometry: shapely.Geometry, box: Box) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns, within a box, of the pixels that hold a point or that a line runs through."""
    columns, rows = np.floor(shapely.get_coordinates(shapely.segmentize(geometry, 0.5))).astype(np.int64).T
    rows, columns = rows - box.start[1], columns - box.start[2]
    inside = (rows >= 0) & (rows < box.shape[1]) & (columns >= 0) & (columns < box.shape[2])
    return rows[inside], columns[inside]
