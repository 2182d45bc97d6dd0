"""Label sets that are found in the pixels. A *labeller* says which pixels of a chunk belong together.

1. each chunk: the labeller's links, and their fragments with their sums
2. the reduction, as for regions
3. each slab: which things have a size within the limits
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pipeline.algorithms.backend import Fragments
from pipeline.algorithms.features import FeatureMap
from pipeline.backends import get_backend
from pipeline.base.geometry import Box, vec
from pipeline.labels import LabelSet
from pipeline.labels.connect import Connected, SumsTable, connect, slab_sizes
from pipeline.labels.connect.roots import Reduction
from pipeline.labels.fragments import Linked, fragments_of
from pipeline.labels.measure import MeasureSpec
from pipeline.labels.ranks import Ranking, ranked_set, store_ranks
from pipeline.results.layers import Layer
from pipeline.sources.info import ImageInfo
from pipeline.sources.placement.geodesy import ground_of
from pipeline.tasks.runner import StageRunner, TaskContext
from pipeline.tasks.sizing import Stripes


class SizeLimit(NamedTuple):
    """A limit to the size of things."""

    pixels: int
    ground: float | None = None  # square metres; it takes the place of `pixels` where those differ in area


class Sizes(NamedTuple):
    """The sizes of the things that are kept. Both limits are inclusive."""

    least: SizeLimit = SizeLimit(1)
    most: SizeLimit | None = None

    def admit(self, image: ImageInfo, pixels: np.ndarray, sum_y: np.ndarray, sum_x: np.ndarray) -> np.ndarray:
        """Tell which things are kept, from their counts of pixels and the sums of those pixels' coordinates."""

        def reach(limit: SizeLimit, counts: np.ndarray) -> np.ndarray:
            if limit.ground and (ground := ground_of(image)):
                return ground.reaches(limit.ground, counts, sum_y / pixels, sum_x / pixels)
            return counts >= limit.pixels

        kept = reach(self.least, pixels)
        return kept & ~reach(self.most, pixels - 1) if self.most else kept


# It gives None for a chunk with no thing in it, and `Fragments` if it has labelled the chunk itself.
Labeller = Callable[[TaskContext, Box], Linked | Fragments | None]


def find_things(
    runner: StageRunner,
    layer: Layer,
    labeller: Labeller,
    spec: MeasureSpec,
    sizes: Sizes = Sizes(),  # noqa: B008 - it is a tuple
    stage: str | None = None,
) -> LabelSet:
    """Make a label set of the linked pixels that a labeller gives. `stage` names the work on the chunks."""
    stage = stage or f"find {layer.name}"
    reduction = ranked_reduction(stage, spec)
    connected, key = connect_linked(runner, reduction, labeller, spec.features, []), reduction.key("kept")
    task = partial(_keep, connected=connected, sizes=sizes, key=key)
    kept = runner.complete("number", task, len(connected.firsts) - 1, key=key)
    return ranked_set(runner, layer, Ranking.of(connected, key, kept.facts), spec.adjacency)


def ranked_reduction(stage: str, spec: MeasureSpec) -> Reduction:
    """Describe the reduction of a stage whose patches become things."""
    stripes = Stripes.of(spec.layout.width, 1)
    return Reduction(stage, spec.adjacency.ndim, spec.layout, stripes, has_graph=True, is_ranked=True, rim=spec.rim)


def connect_linked(
    runner: StageRunner, reduction: Reduction, labeller: Labeller, features: FeatureMap, tables: Sequence[SumsTable]
) -> Connected:
    """Run the reduction on the links of a labeller. The modes in its sums are those of the unfiltered features."""
    return connect(
        runner, reduction, partial(_label, reduction=reduction, labeller=labeller, features=features), tables
    )


def linked_where_equal(
    context: TaskContext, core: Box, read: Callable[[Box], np.ndarray], axes: int | None = None
) -> Linked | None:
    """A labeller that links neighbours with the same number. `read` gives a box's numbers, with 0 for no thing.

    Only neighbours along the last `axes` axes are linked; by default, along all.
    """
    window = Box(core.start, vec(stop + 1 for stop in core.stop)) & Box.of(context.image.shape)
    if not (numbers := read(window))[Box.of(core.shape).slices].any():
        return None
    values = context.source.open().read(core, get_backend(context.device)).values
    return Linked(values, numbers, axes or context.image.ndim)


def _label(context: TaskContext, index: int, reduction: Reduction, labeller: Labeller, features: FeatureMap) -> None:
    """A task: the fragments of one chunk."""
    core = context.chunks.box(index)
    found = labeller(context, core)
    if not isinstance(found, Fragments):
        found = fragments_of(context, core, found, features, reduction.layout)
    reduction.store(context, index, found)


def _keep(context: TaskContext, slab: int, connected: Connected, sizes: Sizes, key: str) -> None:
    """A task: rank those things of a slab that are kept."""
    kept = sizes.admit(context.image, *slab_sizes(context, connected.reduction, slab))
    store_ranks(context, key, slab, int(connected.firsts[slab]), kept)
