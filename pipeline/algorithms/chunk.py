"""Segment one chunk, so that its links are those of the whole image.

Three nested boxes take part. The *core* is the chunk. The *field* adds the link halo: it is filtered and linked. The
*window* adds the filter's reach: it is read.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.features import FeatureMap, Pixels
from pipeline.algorithms.meanshift import MeanShift
from pipeline.algorithms.sums import SumLayout
from pipeline.backends.base import Backend, Field, Parts
from pipeline.errors import UserError
from pipeline.geometry import Box, Vec
from pipeline.limits import MAX_WINDOW


@dataclass(frozen=True)
class Recipe:
    """All that decides an image's labels and sums. The chunk grid is no part of it."""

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
        """The field and the window of a core."""
        image = Box.of(self.shape)
        field = core.grow(self.meanshift.along_axes(halo)) & image
        window = field.grow(self.meanshift.reach) & image
        if window.size > MAX_WINDOW:
            raise UserError(
                f"a chunk and its halo hold {window.size:,} pixels, past the limit of {MAX_WINDOW:,}: "
                "lower compute.chunk, meanshift.min_size or meanshift.spatial_radius"
            )
        return field, window


def segment_chunk(
    backend: Backend, recipe: Recipe, core: Box, read: Callable[[Box], Pixels], keep_filtered: bool = False
) -> tuple[Parts, np.ndarray | None]:
    """The core's parts of regions, and on request its filtered features. Widens the halo until it is certified."""
    halo = recipe.first_halo
    while True:
        field_box, window = recipe.boxes(core, halo)
        pixels = read(window)
        if pixels.valid is not None and not pixels.valid[core.within(window).slices].any():
            return Parts.masked(core.shape, recipe.layout), None
        field = Field(recipe.shape, window, field_box, core)
        with backend.turn():
            features = backend.features(pixels, recipe.features)
            filtered = backend.filter(features, field_box.within(window), recipe.meanshift)
            links = backend.link(filtered, field, recipe.meanshift)
            if links is not None:
                parts = backend.label(features, filtered, links, field, recipe.layout)
                inner = (slice(None), *core.within(field_box).slices)
                return parts, backend.to_host(filtered)[inner] if keep_filtered else None
        halo = min(2 * halo, recipe.meanshift.min_size + 1)
