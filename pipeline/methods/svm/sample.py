"""The training sample: annotated pixels, chosen by a seeded priority, and their features or those of their regions.

Each class gives at most `svm.samples` pixels, round-robin from the images and within each from the shapes, so a small
correction counts as much as a large outline. The tiles are fixed and the CPU makes the features, so the sample depends
on no compute setting.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pipeline.algorithms.sampling import priorities, raster_indices, round_robin
from pipeline.backends import get_backend
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, Grid, Vec
from pipeline.base.redaction import logger_for
from pipeline.cluster.executor import Executor, map_with_progress
from pipeline.config.methods import THINGS, SvmConfig
from pipeline.labels.connect.sums import groups
from pipeline.labels.phenotypes import table_columns
from pipeline.methods.svm.annotations import (
    Annotations,
    LabelTile,
    Patches,
    ShapeTile,
    check_classes,
    check_count,
    coarsen,
)
from pipeline.methods.svm.spec import FeatureSpec
from pipeline.results.omezarr import LayerReader
from pipeline.results.result import Result
from pipeline.results.table import Table, read_part
from pipeline.sources import Source
from pipeline.store.files import StoredFile

log = logger_for(__name__)

ROW = np.dtype([(name, np.int64) for name in ("image", "pixel", "shape", "class", "key")])
_TILES = {2: (1, 512, 512), 3: (64, 64, 64)}  # by the image's axes; a task describes the pixels of one
_DENSE = 0.8  # the share of an image's unmasked pixels that dense annotations cover; borders may be left out
_MIXED = 0.05  # the share of a class's sample that may lie in regions of other classes before a warning


@dataclass(frozen=True)
class TrainingSample:
    """The annotated pixels that an SVM is trained on."""

    rows: np.ndarray  # of ROW; `pixel` is a raster index, and `class` an index in `classes`
    classes: tuple[str, ...]
    values: np.ndarray  # each class's number in the result
    annotated: np.ndarray  # each class's count of annotated pixels, in all images
    dense: bool  # whether the annotations cover whole images; then `annotated` counts in those images alone


class Regions(NamedTuple):
    """A label set of an image, as training reads it."""

    table: Table
    labels_at: Callable[[np.ndarray], np.ndarray]  # gives those of rows of z, y and x, in a task
    cell: Vec | None = None  # of a grid, if it is quickest for pixels of one such cell

    @classmethod
    def stored(cls, result: Result, name: str) -> "Regions":
        """Open a label set of a finished result."""
        return cls(result.rows(name), partial(_stored_labels, result.reader(name)))


def draw_sample(annotations: Sequence[Annotations], svm: SvmConfig, executor: Executor) -> TrainingSample:
    """Choose the training pixels from the annotations of one or more images."""
    by_image, marked, covered = zip(
        *(_sample_image(each, number, svm, executor) for number, each in enumerate(annotations)), strict=True
    )
    found = {
        each.class_of(code)
        for each, rows in zip(annotations, by_image, strict=True)
        for code in np.unique(rows["class"]).tolist()
    }
    where = annotations[0].path if len(annotations) == 1 else "the annotations"
    for lost in sorted({name for each in annotations for name in each.classes} - found, key=str):
        log.warning("the class %r is left out: its shapes are masked, under other shapes or too thin for a pixel", lost)
    numbered = all(isinstance(name, int) for name in found)
    classes = sorted({str(name) for name in found}, key=int if numbered else str)
    check_classes(classes, where)

    for each, rows in zip(annotations, by_image, strict=True):
        codes, places = np.unique(rows["class"], return_inverse=True)
        rows["class"] = np.array([classes.index(str(each.class_of(code))) for code in codes.tolist()])[places]
        rows["key"] = np.arange(len(rows))  # keeps the round-robin order of this image's shapes
    rows = _thin(np.concatenate(by_image), "image", svm.samples)
    values = np.array([int(name) for name in classes]) if numbered else np.arange(1, len(classes) + 1)
    counts = np.array([[each[name] for name in classes] for each in marked])
    dense = bool(counts[list(covered)].sum(axis=0).all())
    annotated = counts[list(covered) if dense else slice(None)].sum(axis=0)
    return TrainingSample(rows, tuple(classes), values.astype(np.min_scalar_type(values.max())), annotated, dense)


def _sample_image(
    annotations: Annotations, number: int, svm: SvmConfig, executor: Executor
) -> tuple[np.ndarray, Counter[str], bool]:
    """One image's rows, each class's count of annotated pixels, and whether those cover the image."""
    annotated = Counter[str]()
    for skipped in annotations.skipped:
        log.warning("%s: skipping %s", annotations.path, skipped)
    rows, patches = np.empty(0, ROW), Patches(annotations.image.info.shape)
    context = annotations.source, svm.seed + (number << 32), svm.samples, patches.side
    tiles = list(annotations.tiles())
    unmasked = {}
    for tile, (more, cells, sizes, pixels) in map_with_progress(executor, "pick", _sample_tile, context, tiles):
        if pixels is not None:
            unmasked[tile.box] = pixels
        for code, size in sizes:
            annotated[str(annotations.class_of(code))] += size
        rows = _thin(np.concatenate([rows, more]), "shape", svm.samples)
        check_count(len(np.unique(rows["class"])), annotations.path)
        patches.add(tile.box, cells)
    if not len(rows):
        raise UserError(f"{annotations.path} marks no pixel: its annotations are empty, masked or outside the image")
    if annotations.shapes is None:
        rows["shape"] = patches.number(rows["pixel"], rows["class"])
    rows["image"] = number
    return rows, annotated, _is_covered(annotations, annotated.total(), unmasked)


def _is_covered(annotations: Annotations, annotated: int, unmasked: dict[Box, int]) -> bool:
    """Whether so many pixels cover an image. `unmasked` counts in the tiles that were read so far."""
    pixels = sum(unmasked.values())
    for box in map(annotations.grid.box, range(len(annotations.grid))):
        if annotated < _DENSE * pixels:
            return False
        if box not in unmasked:
            pixels += _count_unmasked(annotations.image.read(box).valid, box)
    return annotated >= _DENSE * pixels


def _count_unmasked(valid: np.ndarray | None, box: Box) -> int:
    return box.size if valid is None else int(valid.sum())


def _sample_tile(
    context: tuple[Source, int, int, int], tile: ShapeTile | LabelTile
) -> tuple[np.ndarray, dict[int, np.ndarray], list[tuple[int, int]], int | None]:
    """A task: a tile's rows, its cells for `Patches`, and the class and the count of pixels of each of its marks.

    Last comes its count of unmasked pixels, or None if it has no mark and was not read.
    """
    source, seed, samples, side = context
    image, (indices, marks, codes) = source.open(), tile.read()
    cells = {}
    if isinstance(tile, LabelTile):
        cells = {int(marks[i]): coarsen(indices == i, tile.box.start, side) for i in range(1, len(marks))}
    unmasked = None
    if indices.any():
        valid = image.read(tile.box).valid
        unmasked = _count_unmasked(valid, tile.box)
        indices = indices if valid is None else indices * valid
    marked = indices > 0
    pixels, indices = raster_indices(tile.box, image.info.shape)[marked], indices[marked]
    keys, sizes = priorities(pixels, seed), np.bincount(indices, minlength=len(codes))
    # Sort fewer keys: a shape's lowest ones lie under this bound, except with a probability below 1e-100.
    near = keys < (2 * samples + 500) * 2.0**63 / np.maximum(sizes, 1)[indices]
    rows = np.zeros(near.sum(), ROW)
    rows["pixel"], rows["key"] = pixels[near], keys[near]
    rows["shape"], rows["class"] = marks[indices[near]], codes[indices[near]]
    by_mark = list(zip(codes[1:].tolist(), sizes[1:].tolist(), strict=True))
    return _thin(rows, "shape", samples), cells, by_mark, unmasked


def _thin(rows: np.ndarray, group: str, samples: int) -> np.ndarray:
    """Keep at most `samples` rows of each class, round-robin over the values of the column `group`."""
    by_class = (rows[rows["class"] == code] for code in np.unique(rows["class"]))
    return np.concatenate([rows[:0], *(each[round_robin(each[group], each["key"], samples)] for each in by_class)])


def sample_features(
    drawn: TrainingSample,
    image: int,
    source: Source,
    spec: FeatureSpec,
    regions: Regions | None,
    executor: Executor,
) -> np.ndarray:
    """The features of one image's rows, as (pixel, feature). NaN for a pixel that stands for no label."""
    info, own = source.open().info, drawn.rows[drawn.rows["image"] == image]
    pixels = own["pixel"]
    tiles = Grid(info.shape, (regions and regions.cell) or _TILES[info.ndim])
    places = np.transpose(np.unravel_index(pixels, info.shape))
    members = defaultdict(list)
    for row, tile in enumerate(tiles.boxes_of(pixels).tolist()):
        members[tile].append(row)
    items = [(rows, places[rows]) for rows in members.values()]
    features = np.full((len(pixels), spec.features), np.nan)
    if spec.over == "pixels":
        for (rows, _), found in map_with_progress(executor, "describe", _pixel_features, (source, spec), items):
            features[rows] = found
        return features
    assert regions is not None
    labels = np.zeros(len(pixels), np.int64)
    for (rows, _), found in map_with_progress(executor, "describe", _find_regions, regions, items):
        labels[rows] = found
    if spec.over in THINGS:
        labels = _one_row_for_each_cell(labels, own, regions.table, spec.over, source.open().raster.name)
    else:
        _warn_of_mixed_regions(labels, own["class"], drawn.classes, spec, source.open().raster.name)
    for _, (rows, found) in map_with_progress(
        executor, "describe", _region_features, (labels, spec), regions.table.parts
    ):
        features[rows] = found
    return features


def _one_row_for_each_cell(labels: np.ndarray, rows: np.ndarray, table: Table, over: str, image: str) -> np.ndarray:
    """Keep the label of one row for each cell that a shape marks, so that a point weighs as much as an outline.

    A shape does not mark a cell that it only grazes: one that has, both in count and as a share of its size, under half
    as many of the shape's rows as is usual for that shape. Of several shapes on a cell, the one with most rows wins.
    """
    on_cell = np.flatnonzero(labels)
    if missed := len(set(rows["shape"].tolist()) - set(rows["shape"][on_cell].tolist())):
        log.warning("in %s, %d of the annotated shapes lie on none of the %s, and are not used", image, missed, over)
    pairs = np.column_stack([rows["shape"], labels])[on_cell]
    pairs, firsts, hits = np.unique(pairs, axis=0, return_index=True, return_counts=True)
    cells, places = np.unique(pairs[:, 1], return_inverse=True)
    shares = hits / table.take(cells, ["size"])["size"][places]
    marked = np.zeros(len(pairs), bool)
    for _, own in groups(pairs[:, 0]):
        for amounts in (hits[own], shares[own]):
            marked[own] |= 2 * amounts >= np.median(amounts.repeat(hits[own]))
    order = np.flatnonzero(marked)[np.argsort(-hits[marked], kind="stable")]
    chosen = on_cell[firsts[order[np.unique(pairs[order, 1], return_index=True)[1]]]]
    return np.where(np.isin(np.arange(len(labels)), chosen), labels, 0)


def _warn_of_mixed_regions(
    labels: np.ndarray, classes: np.ndarray, names: Sequence[str], spec: FeatureSpec, image: str
) -> None:
    """Warn if much of a class lies in regions that hold more of another, since a region gets only one class."""
    regions, places = np.unique(labels, return_inverse=True)
    counts = np.zeros((len(regions), len(names)), int)
    np.add.at(counts, (places, classes), labels != 0)
    winners = counts.argmax(axis=1)
    lost = np.where(np.arange(len(names)) == winners[:, None], 0, counts)
    shares = lost.sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
    if shares[worst := int(shares.argmax())] >= _MIXED:
        rival = names[winners[lost[:, worst].argmax()]]
        keys = "objects.scale" if spec.objects else "meanshift.range_radius or meanshift.min_size"
        log.warning(
            "in %s, %s lie under two classes: %.0f%% of the training pixels of %r are in %s that hold more of another "
            "class, such as %r. Lower %s, or set svm.over to pixels",
            image, spec.over, 100 * shares[worst], names[worst], spec.over, rival, keys,
        )  # fmt: skip


def _bounding_box(places: np.ndarray) -> tuple[Box, tuple[np.ndarray, ...]]:
    """The bounding box of some pixels, and their index in it."""
    box = Box.around(places)
    return box, tuple((places - box.start).T)


def _pixel_features(context: tuple[Source, FeatureSpec], item: tuple[Any, np.ndarray]) -> np.ndarray:
    (source, spec), (box, index) = context, _bounding_box(item[1])
    assert spec.statistics and spec.pixels
    image, backend = source.open(), get_backend("cpu")
    window = box.grow(spec.statistics.halo) & Box.of(image.info.shape)
    features = backend.pixel_features(
        backend.features(image.read(window), spec.pixels), box.within(window), spec.statistics
    )
    return features[:, np.ravel_multi_index(index, box.shape)].T


def _find_regions(regions: Regions, item: tuple[Any, np.ndarray]) -> np.ndarray:
    return regions.labels_at(item[1])


def _stored_labels(layer: LayerReader, places: np.ndarray) -> np.ndarray:
    box, index = _bounding_box(places)
    return layer.read(box)[index]


def _region_features(context: tuple[np.ndarray, FeatureSpec], part: StoredFile) -> tuple[np.ndarray, np.ndarray]:
    labels, spec = context
    table = read_part(part, ["label", *table_columns(spec.columns)])
    places = labels - (int(table["label"][0]) if len(table["label"]) else 0)
    rows = np.flatnonzero((places >= 0) & (places < len(table["label"])))
    return rows, spec.row_features({name: column[places[rows]] for name, column in table.items()}).T
