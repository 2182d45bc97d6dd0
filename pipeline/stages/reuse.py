"""`regions_from`: take over the regions of an earlier result. They are copied, so that the new result stands alone."""

from functools import partial

from pipeline.base.geometry import Box
from pipeline.config import Config
from pipeline.learning.reused import ReusedRegions
from pipeline.results.layers import REGIONS
from pipeline.results.omezarr import ReadBox, reader_of
from pipeline.results.segmentation import Segmentation
from pipeline.stages.layers import NumberedLayer, label_dtype, paint
from pipeline.stages.runner import StageRunner, TaskContext


def reuse_regions(runner: StageRunner, config: Config) -> NumberedLayer:
    """Copy the labels. The table is copied when its rows get their clusters and classes."""
    reused = ReusedRegions.open(config)
    open_labels = partial(_read_reused, regions=reused.segmentation)
    paint(runner, REGIONS, label_dtype(reused.regions), open_labels)
    return NumberedLayer(reused.segmentation, reused.regions, open_labels)


def _read_reused(context: TaskContext, block: Box, regions: Segmentation) -> ReadBox:
    return reader_of(regions.read(block)[None], block)
