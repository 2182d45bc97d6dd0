"""The plan: all that is decided before the first chunk runs. It is plain data, and is stored with the run."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pipeline.algorithms.chunk import RegionSpec
from pipeline.algorithms.fixed_point import FixedPoint
from pipeline.base.device import Hardware
from pipeline.base.errors import UserError
from pipeline.base.geometry import Grid, Vec
from pipeline.base.limits import MAX_WINDOW, check_chunk_count
from pipeline.config.learning import KMeansConfig
from pipeline.config.schema import Config, MeanShiftConfig
from pipeline.plan.measures import InstanceSpec, MeasureSpec, make_instance_spec
from pipeline.plan.regions import make_region_spec
from pipeline.plan.sizing import Costs, choose_chunk
from pipeline.sources.image import Image, ImageInfo
from pipeline.sources.scaling import Scaling, choose_scaling


@dataclass(frozen=True)
class Plan:
    """All that decides a run's result, and the chunk."""

    image: ImageInfo
    scaling: Scaling
    region_spec: RegionSpec | None  # None where mean shift does not run
    chunk: Vec
    meanshift: MeanShiftConfig | None = None  # of the run's regions, whether it makes them or takes them over
    kmeans: FixedPoint | None = None
    objects: MeasureSpec | None = None
    instances: InstanceSpec | None = None

    @cached_property
    def chunks(self) -> Grid:
        """The chunk grid."""
        return Grid(self.image.shape, self.chunk)

    @property
    def costs(self) -> Costs:
        """The memory that its stages take."""
        return Costs(self.image, self.region_spec, self.objects, self.instances)


def make_plan(config: Config, image: Image, hardware: Hardware) -> Plan:
    """Resolve a config against its image and the workers, and refuse what cannot run."""
    if config.svm or config.regions_from:
        from pipeline.plan.inherit import check_annotations, resolve_settings  # only a run that learns loads it

        scaling, meanshift = resolve_settings(config, image)
        check_annotations(config, image)
    else:
        scaling, meanshift = choose_scaling(image, config.features), config.meanshift
    region_spec, objects = (
        plan_regions(image.info, scaling, meanshift, bool(config.objects)) if meanshift else (None, None)
    )
    region_spec = None if config.regions_from else region_spec
    instances = make_instance_spec(image, scaling, config.instances) if config.instances else None
    costs = Costs(image.info, region_spec, objects, instances)
    chunk = choose_chunk(config.compute.chunk, costs, image.tile, hardware)
    if math.prod(chunk) > MAX_WINDOW:
        raise UserError(f"compute.chunk holds {math.prod(chunk):,} pixels, past the limit of {MAX_WINDOW:,}")
    if instances and (window := costs.pixels(chunk, instances.rule.halo)) > MAX_WINDOW:
        raise UserError(
            f"a chunk and its halo hold {window:,} pixels, past the limit of {MAX_WINDOW:,}: "
            "lower compute.chunk or instances.diameter"
        )
    check_chunk_count(image.info.shape, chunk)
    kmeans = _for_kmeans(config.kmeans, image, scaling) if config.kmeans else None
    return Plan(image.info, scaling, region_spec, chunk, meanshift, kmeans, objects, instances)


def plan_regions(
    image: ImageInfo, scaling: Scaling, meanshift: MeanShiftConfig, objects: bool
) -> tuple[RegionSpec, MeasureSpec | None]:
    """The specs of mean shift and, with `objects`, of the regions' graph."""
    spec = make_region_spec(image, scaling, meanshift)
    if not objects:
        return spec, None
    measures = MeasureSpec.of(image, spec.features, spec.meanshift.axes)
    return replace(spec, layout=measures.layout), measures


def _for_kmeans(config: KMeansConfig, image: Image, scaling: Scaling) -> FixedPoint:
    info = image.info
    fixed = scaling.fixed_point(image)
    origin = fixed.origin * ("mode" in config.features) + (0.0, 0.0) * ("shape" in config.features)
    fixed = replace(fixed, origin=origin).exact_for(len(origin), math.prod(info.shape))
    for centre in config.centres or ():
        if len(centre) != len(origin):
            has = "kmeans.features come to {} numbers" if "shape" in config.features else "the image has {} channels"
            raise UserError(f"kmeans.init holds {list(centre)}, but {has.format(len(origin))}")
        if np.abs(fixed.to_steps(np.array(centre))).max() > fixed.pixels.limit:
            raise UserError(
                f"kmeans.init holds {list(centre)}, past the limit of {fixed.pixels.limit * fixed.step:.6g}"
            )
    return fixed
