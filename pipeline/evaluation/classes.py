"""Scores of a layer of classes or clusters: the confusion matrix, and what follows from it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.base.errors import UserError
from pipeline.base.geometry import Box
from pipeline.base.redaction import logger_for
from pipeline.config.methods import MAX_CLASSES
from pipeline.evaluation.areas import estimate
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
from pipeline.results.layers import CLASSES, Layer
from pipeline.results.record import RunRecord, hectares_of
from pipeline.results.result import Result
from pipeline.sources.masks.overlay import Overlay
from pipeline.sources.shapes import is_shapes, read_features
from pipeline.sources.shapes.placed import Shapes, check_field, class_of, place_shapes

log = logger_for(__name__)

_NOT_CLASSES = "to score single objects, pass --layer instances"


@dataclass
class Counts:
    """The truth of one result, counted in points or in pixels."""

    names: dict[int, str]  # of the result's classes, by value
    mapped: dict[str, float]  # each one's area in the result
    area_unit: str
    are_points: bool = False
    confusion: Counter[tuple[str, str]] = field(default_factory=Counter)  # by the true and the found name
    masked: int = 0  # where the layer is 0
    outside: int = 0  # shapes, or points, beyond the result
    has_numbers: bool = False  # whether the truth gives a named class by its number

    def add(self, overlaps: Overlaps, true_class: Callable[[Any], str | int | None]) -> None:
        """Count some pairs. `true_class` gives the name or the number that a true value stands for."""
        values = {name: value for value, name in self.names.items()}
        for true, found, count in zip(*(column.tolist() for column in overlaps), strict=True):
            if not true:
                continue
            given = true_class(true)
            if isinstance(given, str) and given not in values and given.isdecimal():
                given = int(given)
            name = self.names.get(given, str(given)) if isinstance(given, int) else str(given)
            self.has_numbers |= not name.endswith(str(given))  # a cluster's name has its number
            if found:
                self.confusion[name, self.names[found]] += count
            else:
                self.masked += count


def count(result: Result, layer: Layer, path: str, class_field: str | None) -> Counts:
    """Count the true and the found class of each point, or of each pixel that the truth gives a class."""
    reader, image = result.reader(layer.name), result.record.image
    names = {value: name for value, name, _ in result.record.categories(layer)}
    areas, unit = _mapped_areas(result.record, layer)
    counts = Counts(names, dict(zip(names.values(), areas, strict=True)), unit)
    if not is_shapes(path):
        if class_field:
            raise UserError(f"--class-field names a field of shapes, but {path} is a label image")
        overlay = Overlay(path, source_of(result, needs_mask=False).open())
        for overlaps in for_each_block(lambda box: Overlaps.of(overlay.read(box), reader.read(box)), blocks_of(image)):
            _check_values(path, np.unique(overlaps.true))
            counts.add(overlaps, int)
        return counts

    shapes = _classified_shapes(result, path, class_field)
    counts.are_points = bool(are_points(shapes.geometries).all())
    if counts.are_points:
        pixels, owners, counts.outside = pixels_of_points(path, shapes)
        parts = [Overlaps.of(owners + 1, values_at(reader.read, pixels, reader.tiles))]
    else:

        def in_block(box: Box) -> Overlaps:
            return Overlaps.of(shapes.rasterize(box, smallest_wins=True), reader.read(box))

        counts.outside = sum(not shapes.bounds(shape).size for shape in range(len(shapes)))
        parts = list(for_each_block(in_block, blocks_of(image, shapes)))
    counts.add(Overlaps.total(parts), lambda number: shapes.classes[number - 1])
    return counts


def _mapped_areas(record: RunRecord, layer: Layer) -> tuple[list[float], str]:
    """Give the area of each class in the result, and their unit."""
    if hectares := hectares_of(record).get(layer.name):
        return hectares, "ha"
    found: Any = record.svm if layer == CLASSES else record.kmeans
    for unit, areas in (("mm2", found.areas_mm2), ("mm3", found.volumes_mm3)):
        if areas:
            return list(areas.values() if layer == CLASSES else areas), unit
    return [area for _, _, area in record.categories(layer)], "pixels"


def _check_values(path: str, values: np.ndarray) -> None:
    if values[0] < 0 or (values % 1).any():
        raise UserError(f"{path} is not a label image: its values should be whole numbers, with 0 for no class")
    _check_count(path, len(values[values != 0]))


def _check_count(path: str, classes: int) -> None:
    if classes > MAX_CLASSES:
        raise UserError(f"{path} has {classes:,} classes or more, past the limit of {MAX_CLASSES}: {_NOT_CLASSES}")


def _classified_shapes(result: Result, path: str, class_field: str | None) -> Shapes:
    """Read the shapes that have a class. By default it is in the field that the run trained on, if they have that."""
    features = read_features(path, result.record.image)
    check_field("--class-field", class_field, path, features)
    fields = dict.fromkeys(name for properties in features.properties for name in properties)
    trained = (result.record.config.get("svm") or {}).get("class_field")
    chosen = class_field or (trained if trained in fields else "classification")
    given = [class_of(properties.get(chosen)) for properties in features.properties]
    if given and set(given) == {None}:
        raise UserError(f"{path} has no shape with a class: give --class-field one of {list(fields)}")
    if None in given:
        log.warning("%s: skipping %d of %d shapes, which have no class", path, given.count(None), len(given))
    _check_count(path, len(set(given) - {None}))
    shapes, _ = place_shapes(path, features, result.record.image, given)
    named = {name for _, name, _ in result.record.categories(CLASSES)}
    return shapes.select([name not in (None, 0) and (name != "0" or name in named) for name in shapes.classes])


def check(counts: Sequence[Counts], truth: str, is_shared: bool) -> None:
    """Refuse truth that does not meet the results or their classes, and say what of it is not scored as it seems."""
    known = dict.fromkeys(name for each in counts for name in each.mapped)
    true = dict.fromkeys(name for each in counts for name, _ in each.confusion)
    if not true:
        raise UserError(f"{truth} gives no class to any unmasked pixel of the result: is it for another image?")
    if len({each.are_points for each in counts if each.confusion}) > 1:
        raise UserError(f"{truth} holds points for some inputs and areas for others, which cannot be pooled")
    _check_count(truth, len(true))
    unknown = ", ".join(repr(name) for name in true if name not in known)
    if not true.keys() & known.keys():
        raise UserError(f"{truth} has the classes {unknown}, but those of the result are {list(known)}")
    if unknown:
        log.warning("the result has no class %s, so all such truth counts as an error; it has %s", unknown, list(known))
    if numbered := next((each for each in counts if each.has_numbers), None):
        meanings = ", ".join(f"{value} {name}" for value, name in numbered.names.items())
        log.info("the truth's numbers are taken as the result's: %s", meanings)
    if not is_shared and (outside := sum(each.outside for each in counts)):
        noun = "points" if counts[0].are_points else "shapes"
        log.warning("%s: skipping the %s that lie outside the result (%d)", truth, noun, outside)


def score(counts: Sequence[Counts], is_one_sample: bool) -> dict[str, Any]:
    """Score the pooled counts. `is_one_sample` says that points were drawn over all results at once, not in each."""
    mapped = [name for each in counts for name in each.mapped]
    names = list(dict.fromkeys([*mapped, *sorted(true for each in counts for true, _ in each.confusion)]))
    matrices = np.array([[[each.confusion[true, found] for found in names] for true in names] for each in counts])
    matrix = matrices.sum(axis=0)
    is_sample = all(each.are_points for each in counts if each.confusion)
    classes = {}
    for name, right, true, found in zip(names, matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0), strict=True):
        shares = {"precision": ratio(right, found), "recall": ratio(right, true), "f1": ratio(2 * right, true + found)}
        classes[name] = shares | {"true": int(true), "found": int(found)}
    scores: dict[str, Any] = {
        "counted": "points" if is_sample else "pixels",
        "scored": int(matrix.sum()),
        "masked": sum(each.masked for each in counts),
        "accuracy": ratio(matrix.trace(), matrix.sum()),
        "confusion": {
            name: dict(zip(names, row, strict=True)) for name, row in zip(names, matrix.tolist(), strict=True)
        },
        "classes": classes,
    }
    if is_sample and len({each.area_unit for each in counts}) == 1:
        areas = np.array([[each.mapped.get(name, 0) for name in names] for each in counts], float)
        if is_one_sample:
            matrices, areas = matrix[None], areas.sum(axis=0, keepdims=True)
        scores["areas"] = {"unit": counts[0].area_unit} | estimate(names, matrices, areas)
    return scores
