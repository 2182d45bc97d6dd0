"""The folds of cross-validation. They leave out whole images or shapes, since the pixels of one are alike."""

from collections.abc import Iterator

import numpy as np

from pipeline.results.record import HeldOut

_FOLDS = 5


def held_out(rows: np.ndarray, classes: int) -> tuple[HeldOut | None, list[np.ndarray]]:
    """The folds for the score, and their unit: images if those test two classes or more, else shapes."""
    units: dict[HeldOut, np.ndarray] = {"images": rows["image"], "shapes": _shapes(rows)}
    for unit, groups in units.items():
        folds = list(_folds(groups, rows["class"], classes))
        if len({place for held in folds for place in rows["class"][held].tolist()}) >= 2:
            return unit, folds
    return None, []


def for_search(rows: np.ndarray, classes: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each row's shape, and folds that test every class. For that, a class's only shape is cut into strips."""
    shapes = np.unique(_shapes(rows), return_inverse=True)[1] * _FOLDS
    for place in range(classes):
        own = np.flatnonzero(rows["class"] == place)
        if len(np.unique(shapes[own])) == 1:
            shapes[own[np.argsort(rows["pixel"][own])]] += np.arange(len(own)) * _FOLDS // len(own)
    by_image = list(_folds(rows["image"], rows["class"], classes))
    tested = {place for held in by_image for place in rows["class"][held].tolist()}
    return shapes, by_image if len(tested) == classes else list(_folds(shapes, rows["class"], classes))


def _shapes(rows: np.ndarray) -> np.ndarray:
    return rows["image"] << 32 | rows["shape"]


def _folds(groups: np.ndarray, labels: np.ndarray, classes: int) -> Iterator[np.ndarray]:
    """Which rows each fold holds out. Groups go to the folds in rotation, and no fold takes all of a class."""
    names, places = np.unique(groups, return_inverse=True)
    has = np.zeros((len(names), classes), bool)
    has[places, labels] = True
    left = np.tile(has.sum(axis=0), (_FOLDS, 1))  # the groups of each class that each fold trains on
    fold_of = np.full(len(names), -1)
    for turn, group in enumerate(np.argsort(has.argmax(axis=1), kind="stable")):
        for fold in np.roll(np.arange(_FOLDS), -turn):
            if (left[fold] > has[group]).all():
                left[fold] -= has[group]
                fold_of[group] = fold
                break
    for fold in np.unique(fold_of[fold_of >= 0]):
        yield fold_of[places] == fold
