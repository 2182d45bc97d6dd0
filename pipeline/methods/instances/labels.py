"""`instances.labels`: the things in a label image, in a layer of an earlier result, or in a file of shapes."""

from functools import partial

import numpy as np

from pipeline.backends import get_backend
from pipeline.base.geometry import Box
from pipeline.base.redaction import logger_for
from pipeline.labels.measure import MeasureSpec
from pipeline.labels.things import Sizes
from pipeline.methods.instances.ids import instances_of_ids
from pipeline.results.layers import INSTANCES
from pipeline.sources.label_files import LabelFile
from pipeline.tasks import Setup, Step
from pipeline.tasks.runner import TaskContext
from pipeline.tasks.sizing import Cost

log = logger_for(__name__)


def steps(setup: Setup, sizes: Sizes) -> list[Step]:
    """Give the step `instances`, and refuse a file that does not fit the image."""
    file = LabelFile.of(setup.config.inputs["instances.labels"])
    ids = file.open(setup.image)
    for warning in ids.warnings:
        log.warning("%s", warning)
    spec = MeasureSpec.of_values(setup)
    find = partial(instances_of_ids, read=partial(_read, file=file), spec=spec, sizes=sizes, id_dtype=ids.dtype)
    return [Step(INSTANCES.name, find, makes=INSTANCES, cost=Cost(halo=(0, 0, 0), has_graph=True))]


def _read(context: TaskContext, box: Box, file: LabelFile) -> np.ndarray:
    return file.open(context.source).read(box, get_backend(context.device))
