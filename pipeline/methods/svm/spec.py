"""What a model needs from an image: its kind, its channels, its features, and values like those in training."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from pipeline.algorithms.features import FeatureMap, FixedPoint
from pipeline.algorithms.markers import MarkerScale
from pipeline.algorithms.svm import LocalStatistics, Neighbourhood
from pipeline.base.errors import UserError
from pipeline.base.geometry import Vec, vec
from pipeline.base.redaction import logger_for
from pipeline.config import Config
from pipeline.config.channels import Derive, Stains, White, parse_formula, stain_vectors
from pipeline.config.input import InputConfig
from pipeline.config.methods import MAX_SCALE, THINGS, ObjectsConfig, Over, SvmConfig
from pipeline.config.schema import MeanShiftConfig
from pipeline.labels.phenotypes import feature_columns, feature_values
from pipeline.methods.svm.search import candidates
from pipeline.sources.channels.correction import BrightField, Colours
from pipeline.sources.image import Image
from pipeline.sources.info import ImageInfo
from pipeline.sources.placement.units import describe_sides, radii_in_pixels
from pipeline.sources.survey import survey_bright_field, survey_percentiles
from pipeline.sources.survey.scaling import Scaling

PERCENTS = (0.1, 1.0, 5.0, 25.0, 50.0, 75.0, 95.0, 99.0, 99.9)
UNSTATED = (1.0, 0.0)  # the scale and offset of a band that states none
log = logger_for(__name__)

_SAME_SIZE = 1.15  # pixel sizes within this ratio are one magnification on two scanners


@dataclass(frozen=True)
class ImageValues:
    """A summary of one image's selected channels."""

    percentiles: tuple[tuple[float, ...], ...]  # for each channel, at `PERCENTS`; empty if all pixels are masked
    calibration: tuple[tuple[float, float], ...]  # each channel's stated (scale, offset)
    colours: Colours | None = None  # models of seamfree 0.1 have none
    bright_field: BrightField | None = None  # of RGB that shows stains on glass

    @classmethod
    def of(cls, image: Image, colours: bool = True) -> "ImageValues":
        """From surveys of the uncropped image."""
        found = survey_bright_field(image) if colours else (None, None)
        return cls(survey_percentiles(image, PERCENTS), stated_calibration(image), *found)

    def fits(self, channels: int) -> bool:
        """Whether it has the right lengths, as one from a file may not."""
        lengths = [len(each) for each in self.percentiles]
        if self.colours and not self.colours.is_valid:
            return False
        if self.bright_field and not (self.colours and self.colours.density and self.bright_field.is_valid):
            return False
        return len(self.calibration) == channels and lengths in ([], [len(PERCENTS)] * channels)

    def from_format_1(self, rgb: bool) -> "ImageValues":
        """Add what the percentiles tell of a bright-field image. `rgb` says that they are of red, green and blue."""
        if not (self.colours and self.colours.density):
            return self
        if not (rgb and self.percentiles):
            return replace(self, bright_field=BrightField(self.colours.high))
        median, brightest = np.array(self.percentiles)[:, [PERCENTS.index(50), PERCENTS.index(99)]].T
        if not BrightField.is_translucent(median, self.colours.high):
            return self
        return replace(self, bright_field=BrightField(tuple(brightest.clip(1).tolist())))


def stated_calibration(image: Image) -> tuple[tuple[float, float], ...]:
    """The (scale, offset) of each selected channel."""
    return image.info.calibration or (UNSTATED,) * image.info.channels


@dataclass(frozen=True)
class ChannelRecipe:
    """The `input` keys that select a model's channels, and those that they are computed from."""

    channels: tuple[int | str, ...]
    stains: Stains | None
    white: White | None
    derive: Derive
    derive_from: str = "stored"  # as in the models of format 1, which lack this key

    @classmethod
    def of(cls, keys: InputConfig, image: Image) -> "ChannelRecipe | None":
        """That of an image's selected channels. None if they are all the file's own."""
        used = {image.table.name(c) for c in image.table.used_by(image.channels) if c >= image.stored_channels}
        if not used or keys.channels is None:
            return None
        derive = {name: formula for name, formula in (keys.derive or {}).items() if name in used}
        has_stains = bool(used - set(derive))
        stains, white = (keys.stains, keys.white) if has_stains else (None, None)
        return cls(keys.channels, stains, white, derive, keys.derive_from)

    def added_to(self, keys: InputConfig, model: str) -> InputConfig:
        """An `input` section with this recipe. It may add more channels, and its `white` is that of its own scanner."""

        def refuse(key: str, ours: object, theirs: object) -> None:
            raise UserError(f"input.{key} is {ours} in the config, but {theirs} in {model}: they must be the same")

        if self.stains and keys.stains and stain_vectors(self.stains) != stain_vectors(keys.stains):
            refuse("stains", keys.stains, self.stains)
        own = keys.derive or {}
        for name, formula in self.derive.items():
            if parse_formula(own.get(name, formula)) != parse_formula(formula):
                refuse(f"derive.{name}", own[name], formula)
        brought = {"channels": self.channels, "stains": self.stains, "white": self.white}
        changes = {key: getattr(keys, key) or value for key, value in brought.items()}
        return keys.model_copy(update=changes | {"derive": (self.derive | own) or keys.derive})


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
    recipe: ChannelRecipe | None = None  # where it uses added channels
    markers: MarkerScale | None = None  # over cells or instances, the scale of the columns; training fills it in
    grow: float | str | None = None  # over cells

    @classmethod
    def of(cls, config: Config, image: Image, scaling: Scaling, meanshift: MeanShiftConfig | None) -> "FeatureSpec":
        """The features that the `svm` section asks for on this image; with `auto`, all that training may choose."""
        info, svm = image.info, config.svm
        assert svm is not None
        return cls(
            *(svm.over, info.axes, info.channels, info.channel_names, info.dtype, info.pixel_size),
            scaling,
            svm.precision,
            pixels=scaling.fixed_point(image).pixels if svm.over == "pixels" else None,
            meanshift=meanshift if svm.over in ("regions", "objects") else None,
            grow=config.cells.grow if config.cells and svm.over == "cells" else None,
            objects=config.objects if svm.over == "objects" else None,
            trained_on=(ImageValues.of(image),),
            recipe=ChannelRecipe.of(config.input, image),
        ).with_features(candidates(svm, info.ndim), info)

    def with_features(self, sections: Sequence[SvmConfig], info: ImageInfo) -> "FeatureSpec":
        """A copy with every feature of some `svm` sections."""
        if self.pixels is None:
            chosen = dict.fromkeys(name for svm in sections for name in svm.chosen_features)
            return dataclasses.replace(self, columns=feature_columns(list(chosen), info.channels))
        boxes = [box for svm in sections for box in neighbourhoods(svm, info)]
        boxes = boxes if len(sections) == 1 else list(dict.fromkeys(boxes))
        statistics = LocalStatistics(info.channels, tuple(boxes))
        largest = math.prod(2 * radius + 1 for radius in statistics.halo)
        pixels = FixedPoint(self.pixels, (), 1).exact_for(largest, 1).pixels
        return dataclasses.replace(self, pixels=pixels, statistics=statistics)

    def row_features(self, table: Mapping[str, np.ndarray]) -> np.ndarray:
        """Make a table's features, as (feature, row). Sizes span powers of ten, so regions give their logarithm."""
        values = feature_values(table, self.columns)
        if self.markers:
            return self.markers.apply(values)
        if "size" in self.columns:
            values[self.columns.index("size")] = np.log(table["size"])
        return values

    def columns_in(self, wider: "FeatureSpec") -> list[int]:
        """The place of each of its features among those of a spec that has them all."""
        places = {name: place for place, name in enumerate(wider._feature_names)}
        return [places[name] for name in self._feature_names]

    @property
    def _feature_names(self) -> list[object]:
        if self.statistics is None:
            return list(self.columns)
        return list(self.statistics.names())

    @property
    def features(self) -> int:
        """The number of features."""
        return self.statistics.features if self.statistics else len(self.columns)

    @property
    def least_scales(self) -> np.ndarray:
        """The smallest standard deviation by which each feature may be divided.

        Among a few regions a feature may vary by noise alone, which standardizing would amplify. So a colour's scale is
        at least half the range radius, that of the logarithm of size at least 1, and that of shape 0.1. The
        features of cells are on their scale already.
        """
        if self.over in THINGS:
            return np.ones(self.features)
        if self.meanshift is None:
            return np.zeros(self.features)
        half, ranges = self.meanshift.known_range_radius / 2, self.scaling.ranges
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

    def check_fit(self, own: Image, image: str, other: str) -> None:
        """Refuse an image of another kind. In the message, `image` names it and `other` the owner of this spec."""
        info = own.info

        def refuse(what: str, ours: object, theirs: object, advice: str = "") -> None:
            raise UserError(f"{image} does not fit {other}: its {what} {ours}, not {theirs}{advice}")

        if info.axes != self.axes:
            refuse("axes are", info.axes, self.axes)
        if info.channels != self.channels:
            refuse("number of channels is", info.channels, self.channels, "; see input.channels")
        if info.dtype != self.dtype and {info.dtype, self.dtype} != {"float32", "float64"}:
            refuse("pixels are", info.dtype, self.dtype)
        trained = self.channel_names or ()
        if not all(map(own.table.answers_to, own.channels, trained)):
            advice = "; see input.channels, or if they are the same under other names, input.channel_names"
            refuse("channels are", list(info.channel_names or ()), list(trained), advice)
        if info.pixel_size and self.pixel_size:
            if self.has_other_pixel_size(info):
                ours, theirs = describe_sides(info.pixel_size), describe_sides(self.pixel_size)
                refuse("pixel size is", ours, theirs, "; see input.resolution, input.level and input.pixel_size")
        elif info.pixel_size or self.pixel_size:
            log.warning("only one of %s and %s has a pixel size, so their scales are not compared", image, other)


def neighbourhoods(svm: SvmConfig, image: ImageInfo) -> list[Neighbourhood]:
    """The boxes of a section's features over pixels."""
    chosen, radii = svm.chosen_features, _box_radii(svm, image)
    boxes = [Neighbourhood((0, 0, 0), mean=True, std=False)] if "value" in chosen else []
    if "mean" in chosen or "std" in chosen:
        boxes += [Neighbourhood(each, "mean" in chosen, "std" in chosen) for each in radii]
    if "contrast" in chosen:
        *inner, surround = sorted(set(radii))
        if not inner:
            raise UserError("svm.features holds contrast, which needs two or more svm.scales")
        boxes += [Neighbourhood(each, mean=True, std=False, surround=surround) for each in inner]
    return boxes


def _box_radii(svm: SvmConfig, image: ImageInfo) -> list[Vec]:
    """For each of `svm.scales`, the radii of a pixel's box along z, y and x. Empty if no feature needs a box."""
    found = []
    for scale in svm.chosen_scales or ():
        radii = [math.floor(radius + 0.5) for radius in radii_in_pixels("svm.scales", scale, image)]
        if not 1 <= radii[-1] <= MAX_SCALE:
            raise UserError(f"svm.scales holds {scale}, which is {radii[-1]} pixels: it should be 1 to {MAX_SCALE}")
        found.append(vec((min(radius, MAX_SCALE) for radius in radii), fill=0))
    return found
