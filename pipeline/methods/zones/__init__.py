"""Zones: for each shape, the pixels of each class, cluster and set of things, their sums, and the count of things.

1. zones  each part of a table of things: each centroid's pixel, with its class and cluster, sent to its chunk
2. zones  each chunk, and each group of the zones in it: a row of integer sums for each zone and category
3. zones  on the client: those rows added up a group at a time, as zones.csv
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, TextIO

import numpy as np

from pipeline.algorithms.backend import Backend, DeviceArray
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, Grid, vec
from pipeline.base.redaction import logger_for
from pipeline.config import Config
from pipeline.config.methods import MAX_CLASSES
from pipeline.labels import Columns, LabelSet, Measured
from pipeline.labels.fragments import on_device_or_host
from pipeline.labels.paint import Painted
from pipeline.labels.runs import OpenChunks
from pipeline.methods.zones.sums import CHANNEL_WIDTH, CHANNELS_AT, COUNT, GRADES, Plane, add_pixels
from pipeline.methods.zones.writer import RULES, ZoneRow, ZonesWriter
from pipeline.results.layers import ZONES, Layer
from pipeline.results.omezarr import LayerReader
from pipeline.results.table import ZONE_NUMBER, grade_column, read_part
from pipeline.sources import info
from pipeline.sources.fingerprints import fingerprint
from pipeline.sources.image import Image
from pipeline.sources.info import ImageInfo
from pipeline.sources.shapes.placed import check_on_image
from pipeline.sources.shapes.zones import ZoneFile, place_zones, read_zone_features
from pipeline.sources.survey.scaling import with_grids
from pipeline.store import write_text
from pipeline.store.files import StoredFile, checksum_of_file
from pipeline.tasks import Setup, Step
from pipeline.tasks.runner import StageRunner, TaskContext
from pipeline.tasks.shuffle import Shuffle

log = logger_for(__name__)

MAX_SUMS = 2**24  # zones, times the rows of each, times the channels
_MOST_SUMS = 2**19  # of a group of zones
_CENTROIDS = Shuffle("zones.centroids")
_SUMS = Shuffle("zones")


def steps(setup: Setup, layers: Sequence[Layer]) -> list[Step]:
    """Give the steps that add `zone_number` to each set of things among some layers, and the step `zones`."""
    config, image = setup.config, setup.image
    _check(config, image)
    file = ZoneFile(config.inputs["zones"], fingerprint(config.inputs["zones"]), config.zones_name)
    categories = sorted(layer.name for layer in layers if layer.kind == "categories")
    things = [layer.name for layer in layers if layer.is_counted]
    numbers = Columns(partial(_zone_numbers, file))
    rules = [ZoneRow(RULES, len(rule.above), name) for name, rule in (config.positive or {}).items()]
    count = partial(_count_zones, file, rules, (*with_grids(image, image.channels), *setup.info.measured))
    needs = *(f"{name}.layer" for name in categories), *things, *(f"{name}.table" for name in things)
    return [
        *(Step(f"{name}.zone", lambda _: numbers, adds_to=name) for name in things),
        Step("zones", count, needs, writes=ZONES),
    ]


def _check(config: Config, image: Image) -> None:
    """Refuse zones that cannot be read, are too many or belong to another image. Warn of those that have no pixels."""
    path = config.inputs["zones"]
    features = read_zone_features(path, image.uncropped)
    shapes = place_zones(path, features, image.uncropped, config.zones_name).shapes
    check_on_image(path, features, shapes, image.uncropped)
    rows = (
        MAX_CLASSES * bool(config.svm)
        + (config.kmeans.clusters if config.kmeans else 0)
        + max(bool(config.instances), not config.learns)
        + bool(config.cells)
        + len(config.positive or ())
    )
    most = MAX_SUMS // (rows * (image.info.channels + len(config.measure.channels or ())))
    if len(shapes) > most:
        raise UserError(f"{path} has {len(shapes):,} zones, past the limit of {most:,} for these clusters and channels")
    outside = sum(not (shapes.bounds(zone) & image.crop).size for zone in range(len(shapes)))
    if not len(shapes):
        log.warning("%s holds no shape for this image, so zones.csv has no rows", path)
    elif outside == len(shapes) or (outside and image.info.crs is None):  # one GIS layer may well span several scenes
        log.warning(
            "%s: %d of its %d zones lie outside the image or input.roi, and have no pixels", path, outside, len(shapes)
        )


def _zone_numbers(file: ZoneFile, context: TaskContext, _: int, table: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {ZONE_NUMBER: file.open(context.image).numbers_at(_centroid_pixels(table, context.image))}


def _centroid_pixels(table: Mapping[str, np.ndarray], image: ImageInfo) -> np.ndarray:
    """Find the pixel that holds each centroid of a table, as rows of z, y and x."""
    pixels = np.zeros((len(table["centroid_x"]), 3), np.int64)
    pixels[:, -image.ndim :] = np.floor(np.transpose([table[f"centroid_{axis}"] for axis in image.axes]) + 0.5)
    return pixels


@dataclass(frozen=True)
class _Counting:
    """What the tasks need to know. A zone's sums have a row for all its unmasked pixels, and then `rows`."""

    file: ZoneFile
    categories: dict[Layer, LayerReader]
    things: dict[Layer, OpenChunks]
    rows: list[ZoneRow]
    channels: tuple[info.Measured, ...]

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of one zone's sums."""
        return 1 + len(self.rows), CHANNELS_AT + CHANNEL_WIDTH * len(self.channels)

    @property
    def group(self) -> int:
        """How many zones are added up at once."""
        return max(_MOST_SUMS // math.prod(self.shape), 1)

    @property
    def rules(self) -> list[str]:
        """The names of the rules, whose rows come last."""
        return [row.name for row in self.rows if row.layer == RULES]

    def tasks(self, context: TaskContext) -> list[tuple[int, list[int]]]:
        """List each task's chunk, and its zones."""
        return _tasks(self.file, context.image, context.chunks, self.group)

    def rows_of(self, layer: Layer, values: np.ndarray) -> np.ndarray:
        """Find the row in a zone's sums, from 1, of some values of a layer. It is 0 for the value 0."""
        own = [at for at, row in enumerate(self.rows) if row.layer == layer]
        places = 0 if layer.is_counted else np.searchsorted([self.rows[at].value for at in own], values)
        return (values != 0) * np.asarray(2 + own[0] + places, np.uint32)


def _count_zones(
    file: ZoneFile,
    rules: list[ZoneRow],
    channels: tuple[info.Measured, ...],
    runner: StageRunner,
    *made: Painted | LabelSet | Measured,
) -> None:
    """Run all three stages, on the painted categories, the sets of things and their tables."""
    painted = [each for each in made if isinstance(each, Painted)]
    things = {each.layer: each.open_chunks for each in made if isinstance(each, LabelSet)}
    rows = [ZoneRow(each.layer, value, name) for each in painted for value, name, _ in each.categories]
    rows += [*(ZoneRow(layer, 1, layer.name) for layer in things), *rules]
    counting = _Counting(file, {each.layer: each.reader for each in painted}, things, rows, channels)
    tables = zip(things, (each.table for each in made if isinstance(each, Measured)), strict=True)
    parts = [(layer, part) for layer, table in tables for part in table.parts]
    if tasks := counting.tasks(runner.context):
        if parts:
            _CENTROIDS.run(runner, "zones", partial(_send_centroids, parts=parts, counting=counting), len(parts))
        _SUMS.run(runner, "zones", partial(_count, counting=counting), len(tasks))
    runner.complete("zones", partial(_write, counting=counting), 1, key="zones.table", on_client=True)
    runner.entries["zones"] = len(file.open(runner.context.image).names)


@lru_cache(maxsize=2)
def _tasks(file: ZoneFile, image: ImageInfo, chunks: Grid, group: int) -> list[tuple[int, list[int]]]:
    """The zones of a task lie close together, so that a chunk with several tasks is still read about once."""
    shapes, near = file.open(image).shapes, defaultdict(list)
    for zone, bounds in sorted(enumerate(map(shapes.bounds, range(len(shapes)))), key=lambda each: each[1].start):
        for chunk in chunks.overlapping(bounds) if bounds.size else ():
            near[chunk].append(zone)
    return [(chunk, own[at : at + group]) for chunk, own in sorted(near.items()) for at in range(0, len(own), group)]


def _send_centroids(
    context: TaskContext, index: int, parts: list[tuple[Layer, StoredFile]], counting: _Counting
) -> None:
    """A task: for each thing, its centroid's pixel, the rows of the sums that it counts in, and its grades.

    Only the first set of things is also counted by category and by grade.
    """
    image, (layer, part) = context.image, parts[index]
    nouns = [each.noun for each in counting.categories]
    table = read_part(part, [*(f"centroid_{axis}" for axis in image.axes), *nouns, *map(grade_column, counting.rules)])
    pixels = _centroid_pixels(table, image)
    is_first = layer == parts[0][0]
    rows = [counting.rows_of(each, table[each.noun] * is_first) for each in counting.categories]
    rows.append(counting.rows_of(layer, np.ones(len(pixels))))
    grades = [table[grade_column(name)] * is_first for name in counting.rules]
    chunks = context.chunks.boxes_of(np.ravel_multi_index(tuple(pixels.T), image.shape))
    _CENTROIDS.send(context, index, {"things": (chunks, np.column_stack([pixels, *rows, *grades]))})


def _count(context: TaskContext, index: int, counting: _Counting) -> None:
    """A task: the sums of some zones in one chunk. It keeps the rows that are not empty, by their number among all."""
    shapes = counting.file.open(context.image).shapes
    chunk, zones = counting.tasks(context)[index]
    places = {zone: shapes.bounds(zone) & context.chunks.box(chunk) for zone in sorted(zones)}
    box = Box(vec(np.min([p.start for p in places.values()], 0)), vec(np.max([p.stop for p in places.values()], 0)))
    planes = [_plane_of_categories(counting, layer) for layer in counting.categories]
    planes += [_plane_of_things(context, counting, layer, box) for layer in counting.things]
    add = partial(add_pixels, context, shapes, places, box, planes, counting.channels, counting.shape[0])
    sums = on_device_or_host(context, add)
    if counting.things:
        _add_centroids(context, counting, chunk, places, sums)

    rows = np.concatenate([*sums.values()])
    height, kept = counting.shape[0], rows.any(axis=1)
    numbers = np.add.outer(height * np.array([*sums]), np.arange(height)).reshape(-1)[kept]
    _SUMS.send(context, index, {"sums": (numbers // (height * counting.group), numbers, rows[kept])})


def _plane_of_categories(counting: _Counting, layer: Layer) -> Plane:
    def read(box: Box) -> Callable[[Backend], DeviceArray]:
        labels = counting.categories[layer].read(box)
        return lambda backend: backend.to_device(labels)

    highest = max(row.value for row in counting.rows if row.layer == layer)
    return Plane(read, counting.rows_of(layer, np.arange(highest + 1)))


def _plane_of_things(context: TaskContext, counting: _Counting, layer: Layer, box: Box) -> Plane:
    chunks = [replace(each, labels=(each.labels != 0).view(np.uint8)) for each in counting.things[layer](context, box)]

    def read(block: Box) -> Callable[[Backend], DeviceArray]:
        return lambda backend: backend.paint_runs(chunks, block)

    return Plane(read, counting.rows_of(layer, np.arange(2)))


def _add_centroids(
    context: TaskContext, counting: _Counting, chunk: int, places: dict[int, Box], sums: dict[int, np.ndarray]
) -> None:
    """Count the things whose centroids lie in some zones' places in a chunk, and add up their grades."""
    shapes, height = counting.file.open(context.image).shapes, counting.shape[0]
    grades_at, rules = 4 + len(counting.categories), len(counting.rules)
    things = _CENTROIDS.gather(context, "things", chunk, grades_at + rules)
    things = things[np.argsort(things[:, 1])]
    ys = things[:, 1].copy()
    for zone, place in places.items():
        own = things[slice(*ys.searchsorted([place.start[1], place.stop[1]]))]
        own = own[((own[:, :3] >= place.start) & (own[:, :3] < place.stop)).all(axis=1)]
        own = own[shapes.holds(zone, own[:, :3])] if len(own) else own
        sums[zone][:, COUNT] = np.bincount(own[:, 3:grades_at].reshape(-1), minlength=1 + height)[1:]
        sums[zone][height - rules :, COUNT] = np.count_nonzero(own[:, grades_at:], axis=0)
        sums[zone][height - rules :, GRADES] = own[:, grades_at:].sum(axis=0)


def _write(context: TaskContext, _: int, counting: _Counting) -> None:
    """A task: zones.csv."""
    image = context.image
    zones = counting.file.open(image)
    height, width = counting.shape

    def fill(file: TextIO) -> None:
        writer = ZonesWriter(file, counting.rows, [channel.grid for channel in counting.channels], image)
        writer.write_header()
        for group, first in enumerate(range(0, len(zones.names), counting.group)):
            some = slice(first, first + counting.group)
            sums = np.zeros((len(zones.names[some]) * height, width), np.int64)
            for numbers, rows in _SUMS.receive(context, "sums", group) if counting.tasks(context) else ():
                sums[numbers - first * height] += rows
            writer.write(zones.names[some], zones.numbers[some], sums.reshape(-1, height, width))

    write_text(context.store, ZONES, fill)
    context.scratch.write("zones.table", 0, {}, files={ZONES: checksum_of_file(context.store, ZONES)})
