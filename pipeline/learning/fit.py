"""Fit an SVM to a sample with scikit-learn, and score it on whole images or shapes that were left out."""

import logging
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from pipeline.algorithms.svm import SvmWeights
from pipeline.backends import get_backend
from pipeline.base.errors import UserError
from pipeline.base.machine import allowed_cores
from pipeline.config.learning import SvmConfig
from pipeline.learning.model import FeatureSpec, Model, Score
from pipeline.learning.sample import TrainingSample
from pipeline.results.record import HeldOut

log = logging.getLogger(__name__)

_FOLDS = 5
_MOST_STEPS = 1_000_000  # of libsvm's solver, for each pair of classes


def train(drawn: TrainingSample, features: np.ndarray, spec: FeatureSpec, svm: SvmConfig) -> Model:
    """Fit and score a model. `features` has a row for each sampled pixel, which is NaN if it is in no region."""
    usable = ~np.isnan(features).any(axis=1)
    rows, features = drawn.rows[usable], features[usable]
    labels, classes = rows["class"], len(drawn.classes)
    if lost := sorted(set(range(classes)) - set(labels.tolist())):
        raise UserError(f"the class {drawn.classes[lost[0]]!r} lies only on pixels that are in no region")
    unit, folds = _held_out(rows, classes)

    def without(held: np.ndarray) -> tuple[SvmWeights, bool]:
        return _fit(features[~held], labels[~held], spec, svm)

    with warnings.catch_warnings(), ThreadPoolExecutor(allowed_cores()) as pool:
        warnings.simplefilter("ignore", ConvergenceWarning)
        (weights, converged), *others = pool.map(without, [np.zeros(len(rows), bool), *folds])
    if not converged:
        log.warning("the SVM did not converge in %d steps: lower svm.C, or use svm.kernel rbf", _MOST_STEPS)
    if not folds:
        log.warning("there is no held-out score: it needs two classes that have two or more shapes each")
    confusion = np.zeros((classes, classes), int)
    for held, (other, _) in zip(folds, others, strict=True):
        predicted = get_backend("cpu").predict(features[held].T, other, np.dtype(svm.precision))
        np.add.at(confusion, (labels[held], predicted), 1)
    score = Score(unit, tuple(map(tuple, confusion.tolist())) if folds else None)
    return Model(weights, drawn.classes, drawn.values, spec, score)


def _fit(features: np.ndarray, classes: np.ndarray, spec: FeatureSpec, svm: SvmConfig) -> tuple[SvmWeights, bool]:
    """Fit one SVM, and say whether it converged.

    Every class weighs the same. Equal rows, such as the pixels of one region, become one row with their weight.
    """
    scaler = StandardScaler().fit(features)
    offsets, scales = scaler.mean_, np.maximum(scaler.scale_, spec.least_scales)
    points, length = (features - offsets) / scales, features.shape[1]
    gamma = {"scale": 1 / (length * (points.var() or 1)), "auto": 1 / length}.get(str(svm.gamma), svm.gamma)
    rows, repeats = np.unique(np.column_stack([classes, points]), axis=0, return_counts=True)
    labels, sizes = rows[:, 0].astype(int), np.bincount(classes)
    svc = SVC(kernel=svm.kernel, C=svm.C, gamma=gamma, degree=svm.degree, coef0=svm.coef0, max_iter=_MOST_STEPS)
    try:
        svc.fit(rows[:, 1:], labels, sample_weight=repeats * (sizes.mean() / sizes)[labels])
    except ValueError as error:
        raise UserError(f"the {svm.kernel} kernel overflows in training: lower svm.degree or svm.gamma") from error
    return SvmWeights.of(svc, offsets, scales), not svc.fit_status_


def _held_out(rows: np.ndarray, classes: int) -> tuple[HeldOut | None, list[np.ndarray]]:
    """The folds for cross-validation, and their unit: images if those test two classes or more, else shapes."""
    units: dict[HeldOut, np.ndarray] = {"images": rows["image"], "shapes": rows["image"] << 32 | rows["shape"]}
    for unit, groups in units.items():
        folds = list(_folds(groups, rows["class"], classes))
        if len({place for held in folds for place in rows["class"][held].tolist()}) >= 2:
            return unit, folds
    return None, []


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
