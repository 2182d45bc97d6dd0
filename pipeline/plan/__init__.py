"""The plan: all that is decided before the first chunk runs. It is plain data, and is stored with the run."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.algorithms.chunk import Recipe
from pipeline.algorithms.features import FeatureMap, Range, Space
from pipeline.algorithms.fixed_point import FixedPoint
from pipeline.algorithms.meanshift import RANGE_STEPS, MeanShift
from pipeline.algorithms.sums import SumLayout
from pipeline.config.learning import KMeansConfig
from pipeline.config.schema import Config, FeaturesConfig, MeanShiftConfig
from pipeline.errors import UserError
from pipeline.geometry import Grid, Vec
from pipeline.limits import MAX_FEATURE, MAX_RADIUS, MAX_WINDOW
from pipeline.plan.sizing import Costs, Hardware, choose_chunk
from pipeline.plan.survey import survey_ranges
from pipeline.sources.image import Image, ImageInfo, per_axis

_LARGEST_LUV = 180  # no 8-bit colour has a larger L*, u* or v*


@dataclass(frozen=True)
class Scaling:
    """The feature space, and for `scaled` each channel's range."""

    space: Space
    ranges: tuple[Range, ...] | None

    def feature_map(self, image: ImageInfo, steps_per_unit: float) -> FeatureMap:
        limit = min(MAX_FEATURE, (2**63 - 1) // math.prod(image.shape))
        return FeatureMap(self.space, image.channels, steps_per_unit, limit, self.ranges)

    def fixed_point(self, image: Image) -> FixedPoint:
        """Raw values that are no small integers have no scale but the one that a survey finds."""
        surveyed = self.space == "raw" and image.dtype.itemsize > 2
        return FixedPoint.of(self.space, image.info.channels, survey_ranges(image) if surveyed else self.ranges)


@dataclass(frozen=True)
class Plan:
    image: ImageInfo
    scaling: Scaling
    recipe: Recipe | None  # None where mean shift does not run
    chunk: Vec
    meanshift: MeanShiftConfig | None = None  # of the run's regions, whether it makes them or takes them over
    kmeans: FixedPoint | None = None

    @cached_property
    def chunks(self) -> Grid:
        return Grid(self.image.shape, self.chunk)


def make_plan(config: Config, image: Image, hardware: Hardware) -> Plan:
    if config.svm or config.regions_from:
        from pipeline.learning.planning import check_annotations, settle

        scaling, meanshift = settle(config, image)
        check_annotations(config, image)
    else:
        scaling, meanshift = choose_scaling(image, config.features), config.meanshift
    recipe = make_recipe(image.info, scaling, meanshift) if meanshift and not config.regions_from else None
    chunk = choose_chunk(config.compute.chunk, Costs(image.info, recipe), image.tile, hardware)
    if math.prod(chunk) > MAX_WINDOW:
        raise UserError(f"compute.chunk holds {math.prod(chunk):,} pixels, past the limit of {MAX_WINDOW:,}")
    kmeans = _for_kmeans(config.kmeans, image, scaling) if config.kmeans else None
    return Plan(image.info, scaling, recipe, chunk, meanshift, kmeans)


def _for_kmeans(config: KMeansConfig, image: Image, scaling: Scaling) -> FixedPoint:
    info = image.info
    fixed = scaling.fixed_point(image).exact_for(info.channels, math.prod(info.shape))
    for centre in config.centres or ():
        if len(centre) != info.channels:
            raise UserError(f"kmeans.init holds {list(centre)}, but the image has {info.channels} channels")
        if np.abs(fixed.to_steps(np.array(centre))).max() > fixed.pixels.limit:
            raise UserError(
                f"kmeans.init holds {list(centre)}, past the limit of {fixed.pixels.limit * fixed.step:.6g}"
            )
    return fixed


def choose_scaling(image: Image, config: FeaturesConfig) -> Scaling:
    info = image.info
    colour = info.channels == 3 and info.dtype == "uint8"
    space = config.space
    if space == "auto":
        space = "luv" if colour and info.rgb and config.range == "auto" else "scaled"
    if space == "luv" and not colour:
        raise UserError(
            f"features.space luv needs 3 channels of uint8, but the image has {info.channels} of {info.dtype}"
        )
    if config.range == "auto":
        return Scaling(space, survey_ranges(image) if space == "scaled" else None)
    if space != "scaled":
        raise UserError(f"features.range is for features.space scaled, not {space}")
    ranges = np.array(config.range, float)
    if (ranges.ndim > 1 and len(ranges) not in (1, info.channels)) or not ranges.size:
        raise UserError(f"features.range has {len(ranges)} pairs, but the image has {info.channels} channels")
    return Scaling(space, tuple((low, high) for low, high in np.broadcast_to(ranges, (info.channels, 2)).tolist()))


def radii_along(image: ImageInfo, radius: float) -> tuple[float, ...]:
    """A radius in pixels along x, as pixels along each axis."""
    sizes = image.pixel_size or (1.0,) * image.ndim
    return tuple(radius * (sizes[-1] / size) for size in sizes)


def make_recipe(image: ImageInfo, scaling: Scaling, config: MeanShiftConfig) -> Recipe:
    radius, axes = config.spatial_radius, "yx" if config.per_plane else image.axes
    if isinstance(radius, tuple):
        radius = radius[-len(axes) :] if len(radius) == image.ndim else radius
        radii = per_axis("meanshift.spatial_radius", radius, axes)
    else:
        radii = radii_along(image, radius)[-len(axes) :]
    if max(radii) > MAX_RADIUS:
        raise UserError(
            f"meanshift.spatial_radius comes to {max(radii):.6g} pixels along one axis, past the limit of {MAX_RADIUS}"
        )
    link_radius = None if config.link_radius == "auto" else config.link_radius
    meanshift = MeanShift.from_radii(radii, config.range_radius, link_radius, config.min_size)
    features = scaling.feature_map(image, RANGE_STEPS / config.range_radius)
    if scaling.space == "luv" and _LARGEST_LUV * features.steps_per_unit > features.limit:
        raise UserError(
            f"meanshift.range_radius is under the limit of {_LARGEST_LUV * RANGE_STEPS / features.limit:.2g}"
        )
    return Recipe(image.shape, features, meanshift, SumLayout.choose(image.ndim, np.dtype(image.dtype), features))
