"""The fragments of a chunk whose links come from elsewhere than mean shift. The host labels them."""

import numpy as np

from pipeline.algorithms.backend import ChunkBoxes, Fragments
from pipeline.algorithms.features import Pixels
from pipeline.backends import get_backend
from pipeline.base.geometry import Box
from pipeline.plan.measures import MeasureSpec
from pipeline.stages.runner import TaskContext


def label_components(
    context: TaskContext, spec: MeasureSpec, core: Box, pixels: Pixels, links: np.ndarray
) -> Fragments:
    """The connected components of the links among a core's valid pixels. Their modes are unfiltered features."""
    backend = get_backend("cpu")
    features = backend.features(pixels, spec.features)
    boxes = ChunkBoxes(context.plan.image.shape, core, core, core)
    return backend.label(features, features.values, links, boxes, spec.layout)
