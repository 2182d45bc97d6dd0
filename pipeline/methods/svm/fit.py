"""Fit an SVM to a sample with scikit-learn, and score it on whole images or shapes that were left out."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from pipeline.algorithms.svm import SvmWeights
from pipeline.backends import get_backend
from pipeline.base.errors import UserError
from pipeline.base.machine import allowed_cores
from pipeline.base.redaction import logger_for
from pipeline.config.methods import SvmConfig
from pipeline.methods.svm import search
from pipeline.methods.svm.model import Model, Score
from pipeline.methods.svm.sample import TrainingSample
from pipeline.methods.svm.spec import FeatureSpec
from pipeline.results.record import HeldOut, SvmSettings, TrialRecord
from pipeline.sources.info import ImageInfo

log = logger_for(__name__)

_MOST_STEPS = 1_000_000  # of libsvm's solver, for each pair of classes
_WIDER_FOR_CELLS = 4  # in `gamma: scale`; a few marked cells must reach those that are brighter in some other channel


@dataclass(frozen=True)
class _Problem:
    """Training pixels with their features."""

    rows: np.ndarray
    features: np.ndarray
    spec: FeatureSpec
    annotated: np.ndarray  # each class's count of annotated pixels
    dense: bool  # whether those cover whole images
    stands_for: float = 1  # rows of the complete sample, for each of these

    def narrowed(self, svm: SvmConfig, image: ImageInfo) -> "_Problem":
        """With the features of a candidate alone."""
        spec = self.spec.with_features([svm], image)
        features = self.features[:, spec.columns_in(self.spec)]
        return replace(self, features=np.ascontiguousarray(features), spec=spec)

    def class_weights(self, labels: np.ndarray, svm: SvmConfig) -> np.ndarray:
        """The weight of a row of each class. All classes weigh the same, or else all annotated pixels do."""
        sizes = np.bincount(labels)
        shares = 1 if svm.class_weight == "balanced" else self.annotated / self.annotated.mean()
        return sizes.mean() / sizes * shares

    def fit(self, svm: SvmConfig, held: np.ndarray) -> tuple[SvmWeights, bool]:
        """Fit one SVM without some rows, and say whether it converged.

        Equal rows, such as the pixels of one region, become one row with their weight.
        """
        features, classes = self.features[~held], self.rows["class"][~held]
        scaler = StandardScaler().fit(features)
        offsets, scales = scaler.mean_, np.maximum(scaler.scale_, self.spec.least_scales)
        points, length = (features - offsets) / scales, features.shape[1]
        width = (points.var() or 1) * (_WIDER_FOR_CELLS if self.spec.markers else 1)
        gamma = {"scale": 1 / (length * width), "auto": 1 / length}.get(str(svm.gamma), svm.gamma)
        rows, repeats = np.unique(np.column_stack([classes, points]), axis=0, return_counts=True)
        labels = rows[:, 0].astype(int)
        weights = repeats * self.class_weights(classes, svm)[labels] * self.stands_for
        svc = SVC(kernel=svm.kernel, C=svm.C, gamma=gamma, degree=svm.degree, coef0=svm.coef0, max_iter=_MOST_STEPS)
        try:
            svc.fit(rows[:, 1:], labels, sample_weight=weights)
        except ValueError as error:
            raise UserError(f"the {svm.kernel} kernel overflows in training: lower svm.degree or svm.gamma") from error
        return SvmWeights.of(svc, offsets, scales), not svc.fit_status_

    def predict(self, svm: SvmConfig, held: Sequence[np.ndarray], each: Callable[..., Any]) -> np.ndarray:
        """The class of each row by a model that was fitted without its fold, and -1 for a row in no fold."""
        predicted = np.full(len(self.rows), -1)
        for fold, (weights, _) in zip(held, each(lambda fold: self.fit(svm, fold), held), strict=True):
            predicted[fold] = get_backend("cpu").predict(self.features[fold].T, weights, np.dtype(svm.precision))
        return predicted

    def confusion(self, predicted: np.ndarray) -> np.ndarray:
        """The held-out rows by true and predicted class. Those of dense annotations stand for all their pixels."""
        labels, tested = self.rows["class"], predicted >= 0
        counts = np.zeros((len(self.annotated),) * 2, int)
        np.add.at(counts, (labels[tested], predicted[tested]), 1)
        if not self.dense:
            return counts
        return np.rint(counts * (self.annotated / counts.sum(axis=1).clip(1))[:, None]).astype(int)


def train(drawn: TrainingSample, features: np.ndarray, spec: FeatureSpec, svm: SvmConfig, image: ImageInfo) -> Model:
    """Choose, fit and score a model. `features` has a row for each sampled pixel, of NaN if it is in no region."""
    usable = ~np.isnan(features).any(axis=1)
    rows = _with_lone_shapes_split(drawn.rows[usable]) if spec.markers else drawn.rows[usable]
    problem = _Problem(rows, features[usable], spec, drawn.annotated, drawn.dense)
    if svm.class_weight == "auto":
        svm = svm.model_copy(update={"class_weight": "none" if drawn.dense else "balanced"})
    labels, classes = problem.rows["class"], len(drawn.classes)
    if lost := sorted(set(range(classes)) - set(labels.tolist())):
        raise UserError(f"the class {drawn.classes[lost[0]]!r} lies only on pixels that are in none of the {spec.over}")
    unit, held = held_out(problem.rows, classes)
    with warnings.catch_warnings(), ThreadPoolExecutor(allowed_cores()) as pool:
        warnings.simplefilter("ignore", ConvergenceWarning)
        svm, tried = _choose(problem, svm, image, pool.map)
        problem = problem.narrowed(svm, image)
        fitted = pool.submit(problem.fit, svm, np.zeros(len(labels), bool))
        predicted, (weights, converged) = problem.predict(svm, held, pool.map), fitted.result()
    if tried:
        log.info("svm.features auto takes %s, after trying %d", _settings(svm).describe(), len(tried))
    if not converged:
        log.warning("the SVM did not converge in %d steps: lower svm.C, or use svm.kernel rbf", _MOST_STEPS)
    if not held:
        log.warning("there is no held-out score: it needs two classes that have two or more shapes each")
    confusion = problem.confusion(predicted)
    records = tuple(
        TrialRecord(**_settings(each.svm).model_dump(include={"features", "scales", "C"}), score=each.score)
        for each in tried
    )
    score = Score(unit, tuple(map(tuple, confusion.tolist())) if held else None, _settings(svm), records)
    return Model(weights, drawn.classes, drawn.values, problem.spec, score)


def _with_lone_shapes_split(rows: np.ndarray) -> np.ndarray:
    """Make a shape of each cell of a class that has only one, so that some can be held out.

    QuPath saves all the points of a class as one shape.
    """
    rows = rows.copy()
    for place in np.unique(rows["class"]):
        own = np.flatnonzero(rows["class"] == place)
        if len(np.unique(_shapes(rows[own]))) == 1:
            rows["shape"][own] = rows["shape"].max() + 1 + np.arange(len(own))
    return rows


def _choose(
    problem: _Problem, svm: SvmConfig, image: ImageInfo, each: Callable[..., Any]
) -> tuple[SvmConfig, list[search.Trial]]:
    """The section to train with, and the trials that led to it."""
    options = search.candidates(svm, image.ndim, problem.dense, len(np.unique(problem.rows["image"])))
    if len(options) == 1:
        return options[0], []
    few = search.subsample(problem.rows["class"], problem.dense)
    small = replace(problem, rows=problem.rows[few], features=problem.features[few])
    small = replace(small, stands_for=len(problem.rows) / len(few))
    labels, (shapes, held) = small.rows["class"], for_search(small.rows, len(problem.annotated))
    if not held:  # a single pixel of each class
        return options[0], []
    tested = np.any(held, axis=0)

    def score(option: SvmConfig) -> tuple[float, float]:
        predicted = small.narrowed(option, image).predict(option, held, each)
        if problem.dense:
            return search.mean_f1(small.confusion(predicted)), 0
        weights = small.class_weights(labels, svm)[labels[tested]]
        return search.accuracy((predicted == labels)[tested], weights, shapes[tested])

    tried = list(search.trials(options, score))
    return search.simplest(tried).svm, tried


def _settings(svm: SvmConfig) -> SvmSettings:
    return SvmSettings.model_validate(svm.model_dump() | {"scales": svm.chosen_scales})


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
