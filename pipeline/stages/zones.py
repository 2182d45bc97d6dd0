"""Zones: for each shape, the pixels of each class and cluster and of the instances, and their sums.

1. zones  each part of the instances' table: the pixel of each centroid, sent to its cell
2. zones  each cell of a grid that a zone meets: a row of integer sums for each zone and category
3. zones  here: those rows added up, as zones.csv
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from pipeline.algorithms.measuring import add_values
from pipeline.algorithms.sums import MEASURED_WIDTH
from pipeline.base.geometry import Box, Grid, vec
from pipeline.results.layers import CLASSES, CLUSTERS, INSTANCES, ZONES
from pipeline.results.manifest import OutputWriter, StoredFile
from pipeline.results.record import Findings
from pipeline.results.segmentation import Segmentation
from pipeline.results.table import read_part
from pipeline.results.zones import CENTROIDS, CHANNELS_AT, PIXELS, ZoneRow, zones_csv
from pipeline.sources import fingerprint
from pipeline.sources.image import ImageInfo, as_floats
from pipeline.sources.measured import read_measured, too_large
from pipeline.sources.zones import Zones, read_zones
from pipeline.stages.layers import NumberedLayer
from pipeline.stages.runner import StageRunner, TaskContext
from pipeline.stages.shuffle import Shuffle

CELLS = {2: (1, 1024, 1024), 3: (64, 128, 128)}  # by the image's axes; they hold whole tiles of the layers
_MOST_VALUES = 2**24  # in a cell, over all channels
_CENTROIDS = Shuffle("zones.centroids")


@dataclass(frozen=True)
class _Counting:
    """What the tasks need to know. A zone's sums have a row for all its unmasked pixels, and then `rows`."""

    path: str
    fingerprint: str
    layers: list[Segmentation]
    rows: list[ZoneRow]
    cells: Grid

    def zones(self, context: TaskContext) -> tuple[Zones, list[tuple[int, list[int]]]]:
        """The zones, and each cell that any meets with those that do."""
        return _open(self.path, self.fingerprint, context.plan.image, self.cells)


def count_zones(runner: StageRunner, path: str, found: Findings, instances: NumberedLayer | None) -> int:
    """All three steps, once the layers are written. Returns the number of zones."""
    folder, image = runner.context.folder, runner.context.plan.image
    rows = [
        ZoneRow(layer.name, value, name)
        for layer in (CLASSES, CLUSTERS)
        for value, name, _ in (layer.categories(found) if layer.categories else ())
    ]
    rows += [ZoneRow(INSTANCES.name, 1, INSTANCES.name)] if instances else []
    counted = (layer for layer in (CLASSES, CLUSTERS, INSTANCES) if any(row.layer == layer.name for row in rows))
    layers = [Segmentation(folder, layer, None, runner.manifest(layer.path(folder))) for layer in counted]
    counting = _Counting(path, fingerprint(path), layers, rows, _cells(image))
    zones, cells = counting.zones(runner.context)
    if cells and instances:
        parts = instances.stored.parts
        _CENTROIDS.run(runner, "zones", partial(_send_centroids, parts=parts, cells=counting.cells), len(parts))
    if cells:
        runner.complete("zones", partial(_count, counting=counting), len(cells))
    runner.complete("zones", partial(_write, counting=counting), 1, key="zones.table", here=True)
    return len(zones.names)


def _cells(image: ImageInfo) -> Grid:
    cell = CELLS[image.ndim]
    while math.prod(cell) * (image.channels + len(image.measured)) > _MOST_VALUES:
        cell = (cell[0], cell[1] // 2, cell[2] // 2)
    return Grid(image.shape, cell)


@lru_cache(maxsize=2)
def _open(path: str, _fingerprint: str, image: ImageInfo, cells: Grid) -> tuple[Zones, list[tuple[int, list[int]]]]:
    zones, near = read_zones(path, image), defaultdict(list)
    for zone in range(len(zones.names)):
        bounds = zones.shapes.bounds(zone)
        for cell in cells.overlapping(bounds) if bounds.size else ():
            near[cell].append(zone)
    return zones, sorted(near.items())


def _send_centroids(context: TaskContext, part: int, parts: list[StoredFile], cells: Grid) -> None:
    """A task: the raster index of the pixel that holds each centroid."""
    image = context.plan.image
    centroids = read_part(parts[part], [f"centroid_{axis}" for axis in image.axes]).values()
    places = [np.floor(each + 0.5).astype(np.int64) for each in centroids]
    pixels = np.ravel_multi_index(places, image.shape[-image.ndim :])
    _CENTROIDS.send(context, part, {"pixels": (cells.cells_of(pixels), pixels[:, None])})


def _count(context: TaskContext, index: int, counting: _Counting) -> None:
    """A task: the sums of one cell. It keeps the rows that have pixels, by their number among those of all zones."""
    (zones, cells), plan, image = counting.zones(context), context.plan, context.source.open()
    cell, near = cells[index]
    places = {zone: zones.shapes.bounds(zone) & counting.cells.box(cell) for zone in near}
    box = Box(vec(np.min([p.start for p in places.values()], 0)), vec(np.max([p.stop for p in places.values()], 0)))
    pixels, height = image.read(box), 1 + len(counting.rows)
    unmasked = np.ones(box.shape, np.uint32) if pixels.valid is None else pixels.valid.astype(np.uint32)
    planes = [unmasked, *(_rows_of(layer, box, counting.rows) for layer in counting.layers)]
    channels = (*plan.zone_channels, *plan.image.measured)
    values = [as_floats(pixels, column) for column in range(len(plan.zone_channels))]
    values += read_measured(image, box, plan.image.measured) if plan.image.measured else ()
    centroids = np.zeros(box.shape, np.int32)
    if counting.rows[-1].layer == INSTANCES.name:
        found = np.transpose(np.unravel_index(_CENTROIDS.gather(context, "pixels", cell, 1)[:, 0], plan.image.shape))
        np.add.at(centroids, tuple((found[((found >= box.start) & (found < box.stop)).all(axis=1)] - box.start).T), 1)

    numbers, kept = [], []
    for zone, place in places.items():
        inside, window = zones.shapes.cover_of(zone, place), place.within(box).slices
        sums = np.zeros((height, CHANNELS_AT + MEASURED_WIDTH * len(channels)), np.int64)
        counts = centroids[window][inside]
        rows = [plane[window][inside] for plane in planes]
        for each in rows:
            sums[:, PIXELS] += np.bincount(each, minlength=1 + height)[1:]
            sums[:, CENTROIDS] += np.bincount(each[counts > 0].repeat(counts[counts > 0]), minlength=1 + height)[1:]
        sums[0, CENTROIDS] = counts.sum()  # a ring's centroid lies in no instance, and may be masked
        for at, channel in enumerate(channels):
            own, column = values[at][window][inside], CHANNELS_AT + at * MEASURED_WIDTH
            if not all(add_values(each, own, channel.grid, sums, column) for each in rows[1:]):
                raise too_large(image, channel)
        numbers.append(zone * height + np.flatnonzero(sums.any(axis=1)))
        kept.append(sums[sums.any(axis=1)])
    context.scratch.write("zones", index, {"numbers": np.concatenate(numbers), "sums": np.concatenate(kept)})


def _rows_of(layer: Segmentation, box: Box, rows: list[ZoneRow]) -> np.ndarray:
    """For each pixel, its row in a zone's sums, from 1, by its value in a layer. It is 0 where that is 0."""
    labels, own = layer.read(box), [at for at, row in enumerate(rows) if row.layer == layer.layer.name]
    places = 0 if layer.layer.numbered else np.searchsorted([rows[at].value for at in own], labels)
    return np.where(labels != 0, 2 + own[0] + places, 0).astype(np.uint32)


def _write(context: TaskContext, _: int, counting: _Counting) -> None:
    """A task: zones.csv."""
    (zones, cells), plan, outputs = counting.zones(context), context.plan, OutputWriter(context.folder)
    channels, height = (*plan.zone_channels, *plan.image.measured), 1 + len(counting.rows)
    sums = np.zeros((len(zones.names) * height, CHANNELS_AT + MEASURED_WIDTH * len(channels)), np.int64)
    for index in range(len(cells)):
        piece = context.scratch.open("zones", index)
        sums[piece["numbers"]] += piece["sums"]
    by_zone = sums.reshape(len(zones.names), height, sums.shape[1])
    grids = [channel.grid for channel in channels]
    outputs.write(
        context.folder / ZONES, zones_csv(zones.names, zones.numbers, counting.rows, by_zone, grids, plan.image)
    )
    context.scratch.write("zones.table", 0, {}, files=outputs.written)
