"""`svm.features: auto`: try some features and values of C, simplest first, and keep the simplest that scores as well.

Annotations avoid the borders between classes, where boxes mislead. A held-out score cannot see that, so a small gain
does not justify a larger box.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.config.learning import SvmConfig

_VALUES_OF_C = (0.1, 1.0, 10.0)
_TIE = 0.01  # scores that are closer than this, or than the best one's standard error, count as equal
_MOST_ROWS, _LEAST_PER_CLASS = 1200, 100  # of the sample, on which candidates are scored
_MEANS, _ALL = ("value", "mean"), ("value", "mean", "std")
_NEAR = [(("value",), None), (_MEANS, (2,)), (_MEANS, (2, 6)), (_ALL, (2, 6))]
_OVER_PIXELS = {2: [*_NEAR, (_MEANS, (8, 32)), (_ALL, (8, 32))], 3: [*_NEAR, (_ALL, (3, 9))]}  # by the image's axes
_OVER_REGIONS = [("mode",), ("mode", "std"), ("mode", "mean", "std", "size")]
_OVER_OBJECTS = [("mode",), ("mode", "std"), ("mode", "shape"), ("mode", "mean", "std", "size", "shape")]


@dataclass(frozen=True)
class Trial:
    """A candidate, and its score on held-out pixels."""

    svm: SvmConfig
    score: float
    standard_error: float


def candidates(svm: SvmConfig, ndim: int) -> list[SvmConfig]:
    """The sections with no `auto` that a section leaves open, simplest first."""
    recipes: list = [(svm.chosen_features, svm.scales)]
    if svm.searches:
        tables = _OVER_OBJECTS if svm.over == "objects" else _OVER_REGIONS
        recipes = _OVER_PIXELS[ndim] if svm.over == "pixels" else [(features, None) for features in tables]
    values = (svm.C,) if svm.C != "auto" else _VALUES_OF_C if svm.searches else (1.0,)
    return [
        svm.model_copy(update={"features": features, "scales": scales, "C": C})
        for (features, scales), C in itertools.product(recipes, values)
    ]


def union(svm: SvmConfig, ndim: int) -> SvmConfig:
    """A section whose features include those of all its candidates."""
    if not svm.searches:
        return svm
    scales = dict.fromkeys(scale for each in candidates(svm, ndim) for scale in each.scales or ())
    return svm.model_copy(update={"features": svm.known_features, "scales": tuple(scales) or None})


def subsample(labels: np.ndarray) -> np.ndarray:
    """The rows on which candidates are scored: the first of each class, which take from its shapes in rotation."""
    classes = np.unique(labels)
    most = max(_MOST_ROWS // len(classes), _LEAST_PER_CLASS)
    return np.concatenate([np.flatnonzero(labels == each)[:most] for each in classes])


def trials(
    options: list[SvmConfig], hits: Callable[[SvmConfig], np.ndarray], weights: np.ndarray, shapes: np.ndarray
) -> Iterator[Trial]:
    """Score candidates in turn, until one cannot be beaten.

    `hits` says which held-out pixels a candidate gets right. `weights` and `shapes` are those of these pixels. The
    standard error is taken over shapes, since the pixels of one are alike.
    """
    shares, places = weights / weights.sum(), np.unique(shapes, return_inverse=True)[1]
    for svm in options:
        right = hits(svm)
        score = float((shares * right).sum())
        error = float(np.sqrt((np.bincount(places, shares * (right - score)) ** 2).sum()))
        yield Trial(svm, round(score, 4), round(error, 4))
        if score >= 1 - _TIE / 2:
            return


def simplest(tried: list[Trial]) -> Trial:
    """The first that ties with the best."""
    best = max(tried, key=lambda trial: trial.score)
    return next(trial for trial in tried if trial.score >= best.score - max(_TIE, best.standard_error))
