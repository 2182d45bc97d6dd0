"""Open Zeiss CZI through pylibCZIrw, which composes a mosaic's tiles. A scene is a series."""

import math
from typing import Any
from xml.etree import ElementTree

import numpy as np

from pipeline.base.errors import UserError
from pipeline.base.extras import require
from pipeline.sources.paths import locate
from pipeline.sources.raster import Raster, check_choice, level_grid
from pipeline.sources.readers.assemble import by_cells
from pipeline.sources.readers.handles import Handles

_DTYPES = {"Gray8": "u1", "Gray16": "u2", "Gray32Float": "f4", "Bgr24": "u1", "Bgr48": "u2", "Bgr96Float": "f4"}


def open_raster(path: str, series: int, level: int) -> Raster:
    """Each view, phase, rotation and illumination of a scene is a series of its own too."""
    file, library = str(locate(path)), require("pylibCZIrw.czi", f"reading {path}")
    handles = Handles(lambda: library.CziReader(file))
    with handles.take() as czi:
        lengths = {axis: stop - start for axis, (start, stop) in czi.total_bounding_box.items()}
        scenes = sorted(czi.scenes_bounding_rectangle_no_pyramid.items())
        scenes = scenes or [(None, czi.total_bounding_rectangle_no_pyramid)]
        others = {axis: length for axis, length in lengths.items() if axis not in "TCZYX"}
        counts = (len(scenes), *others.values())
        check_choice(path, "series", series, math.prod(counts))
        check_choice(path, "level", level, 1)
        number, *indices = map(int, np.unravel_index(series, counts))
        (scene, bounds), fixed = scenes[number], dict(zip(others, indices, strict=True))
        tiles = _tiles(czi, bounds, fixed if scene is None else fixed | {"S": scene})
        kinds, xml = set(czi.pixel_types.values()), ElementTree.fromstring(czi.raw_metadata)
    if not kinds <= set(_DTYPES) or len({kind[:3] for kind in kinds}) > 1 or not tiles:
        raise UserError(f"{path} has no pixels, or pixels of a kind that cannot be read: {', '.join(sorted(kinds))}")
    dtype, samples = np.result_type(*(_DTYPES[kind] for kind in kinds)), 3 if "Bgr" in min(kinds) else 1

    def read(selection: tuple[slice, ...]) -> tuple[np.ndarray, np.ndarray]:
        plane, (rows, columns) = tuple(part.start for part in selection[:3]), selection[3:5]
        height, width = rows.stop - rows.start, columns.stop - columns.start
        roi = bounds.x + columns.start, bounds.y + rows.start, width, height
        with handles.take() as czi:
            values = czi.read(roi, fixed | dict(zip("TCZ", plane, strict=True)), scene)
        covered = np.zeros((height, width, 1), bool)
        boxes = np.clip(np.reshape(tiles.get(plane, ()), (-1, 2, 2)) - (rows.start, columns.start), 0, (height, width))
        for (top, left), (bottom, right) in boxes[(boxes[:, 0] < boxes[:, 1]).all(axis=1)].astype(int):
            covered[top:bottom, left:right] = True
        return (values[..., ::-1][..., selection[5]], covered) if samples == 3 else (values, covered[..., 0])

    ndim = 6 if samples == 3 else 5
    shape = (lengths["T"], lengths["C"], lengths["Z"], bounds.h, bounds.w, 3)[:ndim]
    largest = np.max([np.diff(boxes, axis=1).max(axis=(0, 1)) for boxes in tiles.values()], axis=0).tolist()
    steps = {item.get("Id", "").lower(): item.findtext("Value") for item in xml.iterfind(".//Scaling/Items/Distance")}
    sizes = {axis: float(f"{1e6 * float(steps.get(axis) or 0):.12g}") for axis in "zyx"}
    channels = xml.iterfind("Metadata/Information/Image/Dimensions/Channels/Channel")
    return Raster(
        name=path,
        axes="tczyxs"[:ndim],
        shape=shape,
        dtype=dtype,
        tile=(1, 1, 1, *largest, 3)[:ndim],
        read=by_cells(read, shape, dtype, (1, 1, 1, None, None, None)[:ndim]),
        close=handles.close,
        files=(path,),
        series=math.prod(counts),
        has_gaps=True,
        rgb=samples == 3 and lengths["C"] == 1,
        channel_names=tuple(channel.get("Name", "") for channel in channels),
        **level_grid({axis: size for axis, size in sizes.items() if size > 0}, {}),
    )


def _tiles(czi: Any, bounds: Any, series: dict[str, int]) -> dict[tuple[int, ...], np.ndarray]:
    """By (t, c, z), the ((top, left), (bottom, right)) of each full-resolution tile of a series."""
    found: dict[tuple[int, ...], list] = {}

    def note(_: int, tile: Any) -> bool:
        at, box = tile.coordinate.to_dict(), tile.logicalRect
        if all(at.get(axis, index) == index for axis, index in series.items()):
            top, left = box.y - bounds.y, box.x - bounds.x
            found.setdefault(tuple(at.get(axis, 0) for axis in "TCZ"), []).append(
                [(top, left), (top + box.h, left + box.w)]
            )
        return True

    czi.enumerate_subblocks_subset(note, roi=bounds, only_layer0=True)
    return {plane: np.array(boxes) for plane, boxes in found.items()}
