"""Segment one chunk, so that its links are those of the whole image.

Three nested boxes take part. The *core* is the chunk. The *extended* box adds the link halo: it is filtered and
linked. The *window* adds the filter's reach: it is read.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.backend import Backend, ChunkBoxes, Fragments
from pipeline.algorithms.features import FeatureMap, Pixels
from pipeline.algorithms.meanshift import MeanShift
from pipeline.algorithms.sums import SumLayout
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, Vec
from pipeline.base.limits import MAX_WINDOW


@dataclass(frozen=True)
class RegionSpec:
    """Everything that decides an image's labels and sums. The chunk grid is not part of it."""

    shape: Vec
    features: FeatureMap
    meanshift: MeanShift
    layout: SumLayout

    @property
    def first_halo(self) -> int:
        """The link halo to try first. One of min_size + 1 pixels is always enough."""
        size, axes = self.meanshift.min_size, self.meanshift.axes
        return min(size + 1, round(16 + 3 * size**0.5) if axes == 2 else round(6.5 * size ** (1 / 3)))

    def boxes(self, core: Box, halo: int) -> tuple[Box, Box]:
        """The extended box and the window of a core."""
        image = Box.of(self.shape)
        extended = core.grow(self.meanshift.along_axes(halo)) & image
        window = extended.grow(self.meanshift.reach) & image
        if window.size > MAX_WINDOW:
            raise UserError(
                f"a chunk and its halo hold {window.size:,} pixels, past the limit of {MAX_WINDOW:,}: "
                "lower compute.chunk, meanshift.min_size or meanshift.spatial_radius"
            )
        return extended, window


def segment_chunk(
    backend: Backend, spec: RegionSpec, core: Box, read: Callable[[Box], Pixels], keep_filtered: bool = False
) -> tuple[Fragments, np.ndarray | None]:
    """The core's fragments of regions, and on request its filtered features. Widens the halo until it is certified."""
    halo = spec.first_halo
    while True:
        extended, window = spec.boxes(core, halo)
        pixels = read(window)
        if pixels.valid is not None and not pixels.valid[core.within(window).slices].any():
            return Fragments.masked(core.shape, spec.layout), None
        boxes = ChunkBoxes(spec.shape, window, extended, core)
        with backend.stream():
            features = backend.features(pixels, spec.features)
            filtered = backend.filter(features, extended.within(window), spec.meanshift)
            links = backend.link(filtered, boxes, spec.meanshift)
            if links is not None:
                fragments = backend.label(features, filtered, links, boxes, spec.layout)
                inner = (slice(None), *core.within(extended).slices)
                return fragments, backend.to_host(filtered)[inner] if keep_filtered else None
        halo = min(2 * halo, spec.meanshift.min_size + 1)
