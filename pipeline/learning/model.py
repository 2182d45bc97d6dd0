"""A trained SVM, the features that it needs from an image, and its file, model.npz."""

import dataclasses
import logging
import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, TypeAdapter

from pipeline.algorithms.features import FeatureMap
from pipeline.algorithms.local_statistics import LocalStatistics, Neighbourhood
from pipeline.algorithms.shapes import SHAPE_COLUMNS, shape_features
from pipeline.algorithms.svm import Kernel, SvmWeights
from pipeline.base.errors import UserError
from pipeline.base.files import atomic_path
from pipeline.base.geometry import Vec, vec
from pipeline.config.learning import MAX_CLASSES, MAX_SCALE, KernelSettings, Over, SvmConfig
from pipeline.config.objects import ObjectsConfig
from pipeline.config.schema import MeanShiftConfig
from pipeline.learning.values import ImageValues
from pipeline.results.record import HeldOut, ModelRecord, SvmRecord, real_sizes
from pipeline.sources.image import Image, ImageInfo
from pipeline.sources.scaling import Scaling
from pipeline.sources.units import describe_sides, radii_in_pixels

log = logging.getLogger(__name__)

FORMAT = 1
_SAME_SIZE = 1.15  # pixel sizes within this ratio are one magnification on two scanners
_OF_NO_CHANNEL = {"size": ("size",), "shape": ("compactness", "aspect")}  # the features of each such name
_ARRAYS = ("offsets", "scales", "vectors", "counts", "coefficients", "intercepts")


@dataclass(frozen=True)
class FeatureSpec:
    """The kind of image that a model was trained on, and how its features are computed."""

    over: Over
    axes: str
    channels: int
    channel_names: tuple[str, ...] | None
    dtype: str
    pixel_size: tuple[float, ...] | None
    scaling: Scaling
    precision: Literal["float32", "float64"]
    pixels: FeatureMap | None = None  # these two over pixels
    statistics: Annotated[LocalStatistics | None, Field(alias="context")] = None  # model.npz stores the alias
    meanshift: MeanShiftConfig | None = None  # and these over regions or objects
    columns: tuple[str, ...] = ()
    objects: ObjectsConfig | None = None
    trained_on: tuple[ImageValues, ...] = ()  # one for each training image; empty in the first released models

    @classmethod
    def of(
        cls,
        svm: SvmConfig,
        image: Image,
        scaling: Scaling,
        meanshift: MeanShiftConfig | None,
        objects: ObjectsConfig | None,
    ) -> "FeatureSpec":
        """The features that the `svm` section asks for, on this image."""
        info, chosen = image.info, svm.chosen_features
        kind = cls(
            svm.over, info.axes, info.channels, info.channel_names, info.dtype, info.pixel_size, scaling, svm.precision
        )
        kind = dataclasses.replace(kind, trained_on=(ImageValues.of(image),))
        if svm.over != "pixels":
            columns = [f"{name}_{c}" for name in chosen if name not in _OF_NO_CHANNEL for c in range(info.channels)]
            columns += [column for name in chosen for column in _OF_NO_CHANNEL.get(name, ())]
            objects = objects if svm.over == "objects" else None
            return dataclasses.replace(kind, meanshift=meanshift, columns=tuple(columns), objects=objects)
        boxes = [Neighbourhood((0, 0, 0), mean=True, std=False)] if "value" in chosen else []
        boxes += [Neighbourhood(radii, "mean" in chosen, "std" in chosen) for radii in box_radii(svm, info)]
        statistics = LocalStatistics(info.channels, tuple(boxes))
        largest = math.prod(2 * radius + 1 for radius in statistics.halo)
        return dataclasses.replace(
            kind, pixels=scaling.fixed_point(image).exact_for(largest, 1).pixels, statistics=statistics
        )

    @property
    def features(self) -> int:
        """The number of features."""
        return self.statistics.features if self.statistics else len(self.columns)

    @property
    def least_scales(self) -> np.ndarray:
        """The smallest standard deviation by which each feature may be divided.

        Among a few regions a feature may vary by noise alone, which standardizing would amplify. So a colour's scale is
        at least half the range radius, that of the logarithm of size at least 1, and that of shape 0.1.
        """
        if self.meanshift is None:
            return np.zeros(self.features)
        half, ranges = self.meanshift.range_radius / 2, self.scaling.ranges
        spans = (
            [high - low for low, high in ranges]
            if ranges
            else [255 if self.scaling.space == "luv" else 100] * self.channels
        )
        least = {"size": 1.0, "compactness": 0.1, "aspect": 0.1}
        for c, span in enumerate(spans):
            least |= {f"mode_{c}": half, f"mean_{c}": half * span / 100, f"std_{c}": half * span / 100}
        return np.array([least[name] for name in self.columns])

    def has_other_pixel_size(self, info: ImageInfo) -> bool:
        """Whether both pixel sizes are known, and differ by more than two scanners do at one magnification."""
        pairs = zip(info.pixel_size or (), self.pixel_size or (), strict=False)
        return info.axes == self.axes and any(max(a / b, b / a) > _SAME_SIZE for a, b in pairs)

    def check_fit(self, info: ImageInfo, image: str, other: str) -> None:
        """Refuse an image of another kind. In the message, `image` names it and `other` the owner of this spec."""

        def refuse(what: str, ours: object, theirs: object, advice: str = "") -> None:
            raise UserError(f"{image} does not fit {other}: its {what} {ours}, not {theirs}{advice}")

        if info.axes != self.axes:
            refuse("axes are", info.axes, self.axes)
        if info.channels != self.channels:
            refuse("number of channels is", info.channels, self.channels, "; see input.channels")
        if info.dtype != self.dtype and {info.dtype, self.dtype} != {"float32", "float64"}:
            refuse("pixels are", info.dtype, self.dtype)
        names, trained = info.channel_names, self.channel_names
        if names and trained and names != trained:
            if any(name in trained and name != theirs for name, theirs in zip(names, trained, strict=True)):
                refuse("channels are", list(names), list(trained), "; see input.channels")
            log.warning("%s has the channels %s, and %s has %s", image, list(names), other, list(trained))
        if info.pixel_size and self.pixel_size:
            if self.has_other_pixel_size(info):
                ours, theirs = describe_sides(info.pixel_size), describe_sides(self.pixel_size)
                refuse("pixel size is", ours, theirs, "; see input.resolution, input.level and input.pixel_size")
        elif info.pixel_size or self.pixel_size:
            log.warning("only one of %s and %s has a pixel size, so their scales are not compared", image, other)


@dataclass(frozen=True)
class Score:
    """The cross-validation score: each fold of the training sample is predicted by a model trained without it."""

    held_out: HeldOut | None  # None where there was too little to leave any out
    confusion: tuple[tuple[int, ...], ...] | None  # a row for each true class, a column for each predicted one


@dataclass(frozen=True)
class Model:
    """A trained SVM with its classes, features and score."""

    weights: SvmWeights
    classes: tuple[str, ...]
    values: np.ndarray  # each class's number in the result
    spec: FeatureSpec
    score: Score

    def record(self) -> ModelRecord:
        """The model's entry in training.json, and most of that in run.json."""
        accuracy = f1 = None
        if self.score.confusion:
            confusion = np.array(self.score.confusion)
            hits, true, predicted = np.diag(confusion), confusion.sum(axis=1), confusion.sum(axis=0)
            accuracy = float(hits.sum() / true.sum())
            f1 = {
                name: float(2 * hits[c] / (true[c] + predicted[c])) if true[c] else None
                for c, name in enumerate(self.classes)
            }
        return ModelRecord(
            over=self.spec.over,
            classes=list(self.classes),
            class_values=self.values.tolist(),
            gamma=self.weights.kernel.gamma,
            support_vectors=len(self.weights.vectors),
            held_out=self.score.held_out,
            accuracy=accuracy,
            f1=f1,
            confusion=self.score.confusion,
        )

    def with_areas(self, image: ImageInfo, pixels: np.ndarray) -> SvmRecord:
        """The model's entry in run.json. `pixels` holds the count of each class in the image."""
        areas = dict(zip(self.classes, pixels.tolist(), strict=True))
        return SvmRecord(**dict(self.record()), areas=areas, **real_sizes(image, areas))

    def save(self, path: Path) -> None:
        """Write model.npz."""
        kernel = self.weights.kernel
        arrays: dict[str, Any] = {name: getattr(self.weights, name) for name in _ARRAYS}
        arrays |= {"kernel": kernel.name, "gamma": kernel.gamma, "coef0": kernel.coef0, "degree": kernel.degree}
        arrays |= {"training": _adapter(FeatureSpec).dump_json(self.spec, by_alias=True).decode()}
        arrays |= {"score": _adapter(Score).dump_json(self.score).decode()}
        with atomic_path(path) as partial, partial.open("wb") as file:
            np.savez(file, format=FORMAT, classes=self.classes, class_values=self.values, **arrays)

    @classmethod
    def load(cls, path: str | Path) -> "Model":
        """Read and check a model.npz. It runs no code from the file."""
        try:
            with open(path, "rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
                if file["format"].item() != FORMAT:
                    raise ValueError(f"it has the format {file['format']}, and this seamfree reads {FORMAT}")
                given = KernelSettings(**{name: file[name].item() for name in KernelSettings.model_fields})
                kernel = Kernel(given.kernel, given.gamma, given.coef0, given.degree)
                model = cls(
                    SvmWeights(kernel, *(file[name] for name in _ARRAYS)),
                    tuple(map(str, file["classes"])),
                    file["class_values"],
                    _adapter(FeatureSpec).validate_json(file["training"].item()),
                    _adapter(Score).validate_json(file["score"].item()),
                )
            model._check()
        except OSError as error:
            raise UserError(f"cannot read svm.model {path}: {error.strerror}") from error
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is not a seamfree model: {str(error).splitlines()[0]}") from error
        return model

    def _check(self) -> None:
        """Check that the arrays agree in shape, since the kernels do not check their bounds."""
        weights, spec, classes = self.weights, self.spec, len(self.classes)
        features, vectors = spec.features, int(weights.counts.sum())
        shapes = (
            (features,),
            (features,),
            (vectors, features),
            (classes,),
            (vectors, classes - 1),
            (math.comb(classes, 2),),
        )
        arrays = [getattr(weights, name) for name in _ARRAYS]
        statistics, pixels = spec.statistics, spec.pixels
        over_pixels = statistics and pixels and statistics.channels == pixels.channels == spec.channels
        if not (
            2 <= classes <= MAX_CLASSES
            and tuple(array.shape for array in arrays) == shapes
            and all(np.isfinite(array).all() for array in arrays)
            and weights.counts.dtype.kind == "i"
            and weights.counts.min() >= 0
            and all(each.fits(spec.channels) for each in spec.trained_on)
            and (self.values.shape, self.values.dtype.kind) == ((classes,), "u")
            and (over_pixels if spec.over == "pixels" else spec.meanshift)
            and (spec.over == "objects") == bool(spec.objects)
        ):
            raise ValueError("its arrays do not agree")


def box_radii(svm: SvmConfig, image: ImageInfo) -> list[Vec]:
    """For each of `svm.scales`, the radii of a pixel's box along z, y and x. Empty if no feature needs a box."""
    found = []
    for scale in svm.scales if svm.over == "pixels" and svm.chosen_features != ("value",) else ():
        radii = [math.floor(radius + 0.5) for radius in radii_in_pixels("svm.scales", scale, image)]
        if not 1 <= radii[-1] <= MAX_SCALE:
            raise UserError(f"svm.scales holds {scale}, which is {radii[-1]} pixels: it should be 1 to {MAX_SCALE}")
        found.append(vec((min(radius, MAX_SCALE) for radius in radii), fill=0))
    return found


def table_columns(columns: Sequence[str]) -> list[str]:
    """The columns of a table from which `region_features` makes these."""
    return list(dict.fromkeys(each for name in columns for each in (SHAPE_COLUMNS if name == "aspect" else [name])))


def region_features(table: Mapping[str, np.ndarray], columns: Sequence[str]) -> np.ndarray:
    """Columns of a table as (feature, region). Sizes span many powers of ten, so their logarithm is taken."""
    table = {**table, **shape_features(table)} if "aspect" in columns else table
    return np.array([np.log(table[name]) if name == "size" else table[name] for name in columns], np.float64)


_adapter = cache(TypeAdapter)
