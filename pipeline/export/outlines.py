"""The outlines of a cutout: in each plane, one for each numbered label, or for each dissolved cluster or class."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import shapely

from pipeline.base.errors import UserError
from pipeline.base.geometry import ceil_div
from pipeline.export.cutout import Cutout
from pipeline.export.trace import Tracer
from pipeline.results.layers import LAYERS, Layer

MOST_CORNERS = 10_000_000  # in the outlines that are not finished yet, which is all of a dissolved layer
_TRACED_AT_ONCE = 2**22  # pixels


@dataclass(frozen=True)
class Outlines:
    """Some finished outlines of one plane, with their attributes."""

    plane: int
    shapes: np.ndarray  # of MultiPolygons
    columns: dict[str, np.ndarray]


def column_names(cutout: Cutout) -> list[str]:
    """The attributes of an outline. The table's positions are left out, since they are in other coordinates."""
    if not cutout.layer.numbered:
        return ["label", "size"]
    return [name for name in cutout.rows.dtypes if not name.startswith(("centroid_", "min_", "max_"))]


def named_by(cutout: Cutout) -> tuple[str, Layer]:
    """The column that gives a feature its name and colour, and the layer whose legend has them."""
    if cutout.layer.numbered:
        for layer in reversed(LAYERS.values()):
            if layer.categories and layer.noun in cutout.rows.dtypes:
                return layer.noun, layer
    return "label", cutout.layer


def trace_outlines(cutout: Cutout) -> Iterator[Outlines]:
    """Yield the outlines as they are finished, so that only the unfinished ones are held in memory."""
    options, regions = cutout.options, cutout.layer.numbered
    # The patches that wait for others of their label, and the row after which none can follow.
    labels, shapes, last_rows = np.empty(0, np.int64), np.empty(0, object), np.empty(0, np.int64)
    for z, row, open_corners, new_labels, new_shapes in _patches(cutout):
        if regions:
            found = cutout.rows.take(new_labels, ["size", "max_y"])
            sizes, ends = found["size"], np.minimum(found["max_y"], cutout.box.stop[1] - 1)
        else:
            sizes, ends = shapely.area(new_shapes), np.full(len(new_labels), cutout.box.stop[1] - 1)
        kept = sizes >= options.min_area
        labels, shapes, last_rows = (
            np.concatenate([old, new[kept]])
            for old, new in ((labels, new_labels), (shapes, new_shapes), (last_rows, ends))
        )
        ready = (last_rows < row) | options.split
        if not options.force and open_corners + shapely.get_num_coordinates(shapes[~ready]).sum() > MOST_CORNERS:
            raise UserError(
                f"the outlines of the {cutout.layer.name} pass the limit of {MOST_CORNERS:,} corners, more than a "
                "viewer draws: export a part with --roi, drop specks with --min-area and --min-hole, or pass --force"
            )
        if ready.any():
            yield _outlines(cutout, z, labels[ready], shapes[ready])
            labels, shapes, last_rows = labels[~ready], shapes[~ready], last_rows[~ready]


def _patches(cutout: Cutout) -> Iterator[tuple[int, int, int, np.ndarray, np.ndarray]]:
    """For each strip: its plane and last row, the count of open corners, and the finished patches in label order."""
    _, height, width = cutout.box.shape
    rows = ceil_div(_TRACED_AT_ONCE, width)
    for z, y, strip in cutout.strips():
        if y == 0:
            tracer = Tracer(width, cutout.options.min_hole)
        if y + len(strip) == height:
            strip = np.pad(strip, ((0, 1), (0, 0)))
        for start in range(0, len(strip), rows):
            labels, shapes = tracer.add(strip[start : start + rows])
            order, row = np.argsort(labels), cutout.box.start[1] + y + min(start + rows, len(strip)) - 1
            yield z, row, len(tracer.open_corners), labels[order], shapes[order]


def _outlines(cutout: Cutout, z: int, labels: np.ndarray, patches: np.ndarray) -> Outlines:
    order = np.argsort(labels, kind="stable")
    labels = labels[order]
    first = (np.diff(labels, prepend=0) != 0) | cutout.options.split
    shapes = shapely.multipolygons(patches[order], indices=np.cumsum(first) - 1)
    if cutout.layer.numbered:
        taken = cutout.rows.take(labels[first], column_names(cutout))
        columns = {cutout.heading(name): column for name, column in taken.items()}
    else:
        columns = {"label": labels[first], "size": shapely.area(shapes).astype(np.int64)}
    if cutout.options.simplify:
        # `shapely.simplify` takes time by the square of a shape's rings, and a dissolved class has millions.
        simpler = [shapely.coverage_simplify(shapely.get_parts(shape), cutout.options.simplify) for shape in shapes]
        shapes = np.array([shapely.multipolygons(patches) for patches in simpler], object)
    matrix = cutout.transform
    shapes = shapely.transform(shapes, lambda xy: xy[:, :1] * matrix[:, 0] + xy[:, 1:] * matrix[:, 1] + matrix[:, 2])
    return Outlines(cutout.plane(z), shapely.orient_polygons(shapes), columns)
