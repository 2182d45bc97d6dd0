"""The plan: all that is decided before the first chunk runs. It is plain data, and is stored with the run."""

import math
from dataclasses import dataclass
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

    @cached_property
    def chunks(self) -> Grid:
        """The chunk grid."""
        return Grid(self.image.shape, self.chunk)


def make_plan(config: Config, image: Image, hardware: Hardware) -> Plan:
    """Resolve a config against its image and the workers, and refuse what cannot run."""
    if config.svm or config.regions_from:
        from pipeline.plan.inherit import check_annotations, resolve_settings  # only a run that learns loads it

        scaling, meanshift = resolve_settings(config, image)
        check_annotations(config, image)
    else:
        scaling, meanshift = choose_scaling(image, config.features), config.meanshift
    region_spec = make_region_spec(image.info, scaling, meanshift) if meanshift and not config.regions_from else None
    chunk = choose_chunk(config.compute.chunk, Costs(image.info, region_spec), image.tile, hardware)
    if math.prod(chunk) > MAX_WINDOW:
        raise UserError(f"compute.chunk holds {math.prod(chunk):,} pixels, past the limit of {MAX_WINDOW:,}")
    check_chunk_count(image.info.shape, chunk)
    kmeans = _for_kmeans(config.kmeans, image, scaling) if config.kmeans else None
    return Plan(image.info, scaling, region_spec, chunk, meanshift, kmeans)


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
