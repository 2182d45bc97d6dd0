"""Scores of a label set: which of its labels match a true one.

Two match if their intersection is over half of their union, so neither can match another. A true point matches the
label under it, and a label matches one point at most.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.errors import UserError
from pipeline.base.geometry import Box
from pipeline.base.redaction import logger_for
from pipeline.evaluation.truth import (
    Overlaps,
    are_points,
    blocks_of,
    for_each_block,
    pixels_of_points,
    ratio,
    source_of,
    values_at,
)
from pipeline.results.layers import Layer
from pipeline.results.omezarr import LayerReader
from pipeline.results.result import Result
from pipeline.sources import Source
from pipeline.sources.image import Image
from pipeline.sources.label_files import LabelFile
from pipeline.sources.shapes import is_shapes, read_features
from pipeline.sources.shapes.placed import Shapes, check_on_image, place_shapes

log = logger_for(__name__)


class Matches(NamedTuple):
    """The counts of one result."""

    true: int
    found: int
    matched: int
    masked: int  # true ones that lie wholly on masked pixels, and are not among `true`
    iou: float | None  # the sum over the matches; None for points


def match(result: Result, layer: Layer, path: str, within: str | None) -> Matches:
    """Match a layer's labels with the truth. Both are first cut to the shapes in the file `within`."""
    reader = result.reader(layer.name)
    source = source_of(result, needs_mask=True)
    image = source.open()
    if within and not is_shapes(within):
        raise UserError(f"--within should be shapes, such as GeoJSON, not {within}")
    limits = _read_shapes(within, image) if within else None
    if is_shapes(path) and len(shapes := _read_shapes(path, image)):
        is_point = are_points(shapes.geometries)
        if is_point.all():
            return _match_points(reader, image, pixels_of_points(path, shapes)[0], limits)
        if is_point.any():
            raise UserError(f"{path} holds both points and outlines: keep one kind. An area to score goes in --within")
    return _match_outlines(reader, source, path, limits)


def _read_shapes(path: str, image: Image) -> Shapes:
    features = read_features(path, image.info)
    shapes, _ = place_shapes(path, features, image.info)
    whole = shapes if image.crop == image.whole else place_shapes(path, features, image.uncropped)[0]
    check_on_image(path, features, whole, image.uncropped)
    return shapes


def _unmasked(image: Image, box: Box) -> np.ndarray:
    """Mark the pixels of a box that the run could label. The input is read only if it can have masked ones."""
    valid = image.read(box).valid if image.may_mask else None
    return np.ones(box.shape, bool) if valid is None else valid


def _match_outlines(reader: LayerReader, source: Source, path: str, limits: Shapes | None) -> Matches:
    image = source.open()
    ids = LabelFile.of(path).open(source)
    for warning in ids.warnings:
        log.warning("%s", warning)
    under_mask = [np.zeros(0, ids.dtype)]

    def in_block(box: Box) -> Overlaps:
        true, found = ids.read(box), reader.read(box)
        if limits is not None:
            inside = limits.cover(box)
            true, found = true * inside, found * inside
        if true.any():
            unmasked = _unmasked(image, box)
            under_mask.append(np.unique(true[~unmasked]))
            true = true * unmasked
        return Overlaps.of(true, found)

    overlaps = Overlaps.total(list(for_each_block(in_block, blocks_of(image.info, limits))))
    true_ids, true_sizes = _sizes(overlaps.true, overlaps.pixels)
    labels, found_sizes = _sizes(overlaps.found, overlaps.pixels)
    unions = true_sizes + found_sizes - overlaps.pixels
    is_match = (overlaps.true != 0) & (overlaps.found != 0) & (2 * overlaps.pixels > unions)
    return Matches(
        true=int(np.count_nonzero(true_ids)),
        found=int(np.count_nonzero(labels)),
        matched=int(is_match.sum()),
        masked=int(np.count_nonzero(np.setdiff1d(np.concatenate(under_mask), true_ids))),
        iou=float((overlaps.pixels[is_match] / unions[is_match]).sum()),
    )


def _sizes(values: np.ndarray, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List the distinct values on one side of some pairs, and for each pair all pixels of its value."""
    distinct, places = np.unique(values, return_inverse=True)
    return distinct, np.bincount(places, pixels).astype(np.int64)[places]


def _match_points(reader: LayerReader, image: Image, pixels: np.ndarray, limits: Shapes | None) -> Matches:
    if limits is not None:
        pixels = pixels[values_at(limits.cover, pixels, reader.tiles) != 0]
    unmasked = values_at(lambda box: _unmasked(image, box), pixels, reader.tiles) != 0
    matched = np.count_nonzero(np.unique(values_at(reader.read, pixels, reader.tiles)))

    def in_block(box: Box) -> Overlaps:
        found = reader.read(box) if limits is None else reader.read(box) * limits.cover(box)
        return Overlaps.of(found, found)

    labels = Overlaps.total(list(for_each_block(in_block, blocks_of(image.info, limits)))).found
    return Matches(int(unmasked.sum()), int(np.count_nonzero(labels)), int(matched), int((~unmasked).sum()), None)


def score(matches: Sequence[Matches]) -> dict[str, Any]:
    """Score the pooled counts."""
    total = Matches(*(sum(filter(None, column)) for column in zip(*matches, strict=True)))
    kinds = {each.iou is None for each in matches if each.true}
    if len(kinds) > 1:
        raise UserError("the truth is points for some inputs and outlines for others, which cannot be pooled")
    by_points = kinds == {True}
    return {
        "matched_by": "points" if by_points else "iou",
        "f1": ratio(2 * total.matched, total.true + total.found),
        "precision": ratio(total.matched, total.found),
        "recall": ratio(total.matched, total.true),
        "true": total.true,
        "found": total.found,
        "matched": total.matched,
        "masked": total.masked,
        "count_error": (total.found - total.true) / total.true if total.true else None,
        "mean_iou": total.iou / total.matched if total.iou else None,
    }
