"""`regions_from`: take over the regions of an earlier result. They are copied, so that the new result stands alone."""

from functools import partial

from pipeline.algorithms.run_lengths import LabelledChunk
from pipeline.base.geometry import Box
from pipeline.config import Config
from pipeline.learning.reused import ReusedRegions
from pipeline.results.layers import REGIONS
from pipeline.results.segmentation import Segmentation
from pipeline.stages.layers import NumberedLayer, label_dtype, paint_chunks
from pipeline.stages.runner import StageRunner, TaskContext


def reuse_regions(runner: StageRunner, config: Config) -> NumberedLayer:
    """Copy the labels. The table is copied when its rows get their clusters and classes."""
    reused = ReusedRegions.open(config)
    open_chunks = partial(_read_reused, regions=reused.segmentation)
    tally = paint_chunks(runner, REGIONS, label_dtype(reused.regions), open_chunks)
    return NumberedLayer(reused.segmentation, reused.regions, tally, open_chunks)


def _read_reused(context: TaskContext, block: Box, regions: Segmentation) -> list[LabelledChunk]:
    return [LabelledChunk.encode(regions.read(block), block)]
