"""From the `meanshift` section to the integers that decide the regions, and `range_radius: auto`."""

import statistics
from collections.abc import Sequence

import numpy as np

from pipeline.algorithms.chunk import RegionSpec
from pipeline.algorithms.features import Pixels
from pipeline.algorithms.meanshift import RANGE_STEPS, MeanShift
from pipeline.algorithms.sums import SumLayout
from pipeline.backends import get_backend
from pipeline.base.errors import UserError
from pipeline.base.limits import MAX_MIN_SIZE, MAX_RADIUS
from pipeline.base.redaction import logger_for
from pipeline.config.schema import MeanShiftConfig
from pipeline.sources.image import Image
from pipeline.sources.info import ImageInfo
from pipeline.sources.placement.units import per_axis, radii_in_pixels, to_pixels
from pipeline.sources.survey import survey_neighbours
from pipeline.sources.survey.scaling import Scaling

log = logger_for(__name__)

_LARGEST_LUV = 180  # no 8-bit colour has a larger L*, u* or v*


def with_range_radius(config: MeanShiftConfig, image: Image, scaling: Scaling, shared: float | None) -> MeanShiftConfig:
    """Put a number in place of `range_radius: auto`."""
    if config.range_radius != "auto":
        return config
    radius = shared or common_radius([automatic_radius(image, scaling)])
    log.info("range radius: %g%s", radius, ", the median of all inputs" if shared else "")
    return config.model_copy(update={"range_radius": radius})


def make_region_spec(
    image: ImageInfo, scaling: Scaling, config: MeanShiftConfig, has_graph: bool = False
) -> RegionSpec:
    """Round the mean-shift settings for an image, and check them. With `has_graph`, the sums are those of a graph."""
    radius, axes = config.spatial_radius, "yx" if config.per_plane else image.axes
    key = "meanshift.spatial_radius"
    if isinstance(radius, tuple):
        given = per_axis(key, radius[-len(axes) :] if len(radius) == image.ndim else radius, axes)
        radii = tuple(to_pixels(key, each, image, axis) for each, axis in zip(given, axes, strict=True))
    else:
        radii = radii_in_pixels(key, radius, image)[-len(axes) :]
    if max(radii) > MAX_RADIUS:
        raise UserError(
            f"meanshift.spatial_radius comes to {max(radii):.6g} pixels along one axis, past the limit of {MAX_RADIUS}"
        )
    min_size = round(to_pixels("meanshift.min_size", config.min_size, image, axes))
    if min_size > MAX_MIN_SIZE:
        raise UserError(f"meanshift.min_size comes to {min_size:,} pixels, past the limit of {MAX_MIN_SIZE:,}")
    link_radius = None if config.link_radius == "auto" else config.link_radius
    meanshift = MeanShift.from_radii(radii, config.known_range_radius, link_radius, min_size)
    features = scaling.feature_map(image, RANGE_STEPS / config.known_range_radius)
    if scaling.space == "luv" and _LARGEST_LUV * features.steps_per_unit > features.limit:
        raise UserError(
            f"meanshift.range_radius is under the limit of {_LARGEST_LUV * RANGE_STEPS / features.limit:.2g}"
        )
    layout = SumLayout.choose(image.ndim, np.dtype(image.dtype), features, has_graph, image.measured_grids)
    return RegionSpec(image.shape, features, meanshift, layout)


_LEAST, _MOST = 2.0, 6.5


def automatic_radius(image: Image, scaling: Scaling) -> float | None:
    """The mean feature distance of x-neighbours, to a tenth and within bounds. None if the survey finds no pair."""
    if scaling.space == "raw":
        raise UserError("meanshift.range_radius auto is for features.space luv or scaled: with raw, give a number")
    fixed = scaling.fixed_point(image).exact_for(image.info.channels, 1)
    pairs = [np.ascontiguousarray(values)[None, None] for values in survey_neighbours(image)]
    if not pairs[0].size:
        return None
    left, right = (get_backend("cpu").features(Pixels(values), fixed.pixels).values for values in pairs)
    distances = np.sqrt(np.square(right.astype(np.int64) - left).sum(axis=0)).astype(np.int64)
    return min(max(round(int(distances.sum()) / distances.size * fixed.step, 1), _LEAST), _MOST)


def common_radius(radii: Sequence[float | None]) -> float:
    """The median of several images' radii."""
    return statistics.median_low([radius for radius in radii if radius] or [_MOST])
