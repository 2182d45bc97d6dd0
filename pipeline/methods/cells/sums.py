"""The sums of cells: what one chunk adds to them, and the columns of the table that follow from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.algorithms.adjacency import Adjacency, contacts, merge_edges
from pipeline.algorithms.backend import Outlines
from pipeline.algorithms.growth import NUCLEUS_AT, TOO_LARGE_AT
from pipeline.algorithms.sums import MEASURED_WIDTH, SumLayout, mean_of_limbs
from pipeline.base.geometry import Box
from pipeline.sources.info import Measured

_COMPARTMENT_WIDTH = TOO_LARGE_AT - NUCLEUS_AT  # the columns of the nucleus and the membrane in one channel

Faces = list[tuple[int, list[np.ndarray | None]]]


@dataclass(frozen=True)
class CellSums:
    """The layout of a cell's row of sums: those of its compartments, and then those that any label has."""

    channels: tuple[Measured, ...]  # the selected ones, and then those that are only measured
    adjacency: Adjacency

    @cached_property
    def layout(self) -> SumLayout:
        """The sums of the whole cell. Cells have no features, so every channel counts as a measured one."""
        return SumLayout(self.adjacency.ndim, 2, 4, (), True, tuple(each.grid for each in self.channels))

    @property
    def whole_at(self) -> int:
        return _COMPARTMENT_WIDTH * len(self.channels)

    @property
    def width(self) -> int:
        return self.whole_at + self.layout.width

    @property
    def bounds_at(self) -> tuple[int, int]:
        """The columns at which the lowest coordinates start, and the highest."""
        return self.whole_at + self.layout.lowest_at, self.whole_at + self.layout.highest_at

    @property
    def places(self) -> SumLayout:
        """The columns of `layout` that do not depend on a channel."""
        return SumLayout(self.adjacency.ndim, 1, 1, (), True)

    def rows(self, places: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Make a row for each cell of a chunk, from `Outlines.sums` and from `sum_compartments` of all channels."""
        compartments, whole = values[..., NUCLEUS_AT:TOO_LARGE_AT], values[..., :MEASURED_WIDTH]
        before, bounds = np.split(places, [self.places.lowest_at], axis=1)
        return np.hstack([compartments.reshape(len(values), -1), before, whole.reshape(len(values), -1), bounds])

    def faces(self, inner: Box, core: Box, extended: Box) -> list[tuple[int, list[Box | None]]]:
        """List the faces whose edges a chunk finds: its far ones, and those at the image's edge.

        Each is an axis, with the layers of the extended box before and after it. A layer past the image is None.
        """
        return [
            (axis, [inner.section(axis, at) if 0 <= at < extended.shape[axis] else None for at in (after - 1, after)])
            for axis in range(3 - self.adjacency.ndim, 3)
            for after in ((inner.stop[axis], 0) if core.start[axis] == 0 else (inner.stop[axis],))
        ]

    def edges(self, outlines: Outlines, faces: Faces, labels: np.ndarray, core: Box) -> np.ndarray:
        """Find a chunk's edges. `faces` has the numbers in the layers that `faces` lists."""
        adjacency, touching = self.adjacency, outlines.contacts
        if touching is None:
            touching = contacts(outlines.runs, core.shape[2], len(labels) - 1, adjacency.ndim, adjacency.ndim)
        found = [adjacency.inside(touching, labels)]
        for axis, layers in faces:
            outside = np.zeros(core.section(axis, 0).shape, np.int64)
            before, after = (outside if numbers is None else labels[numbers] for numbers in layers)
            found.append(adjacency.across(before, after, axis))
        return merge_edges(np.concatenate(found))

    def compartment_columns(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        """Make the columns of the nucleus, the cytoplasm and the membrane from sums of (column, cell)."""
        columns = {"nucleus_size": sums[0]}  # the first channel has a value in every pixel of a cell
        for compartment, parts in self._compartments(sums):
            for c, (channel, (count, low, high)) in enumerate(zip(self.channels, parts, strict=True)):
                columns[f"{compartment}_mean_{c}"] = mean_of_limbs(count, low, high, channel.grid)
        return columns

    def _compartments(self, sums: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Give each compartment's sums as (channel, column, cell), with a count and two limbs of values."""
        channels, cells = len(self.channels), sums.shape[1]
        nucleus, membrane = np.split(sums[: self.whole_at].reshape(channels, _COMPARTMENT_WIDTH, cells), 2, axis=1)
        whole = sums[self.whole_at :][self.layout.measured_at : self.layout.lowest_at]
        yield "nucleus", nucleus
        yield "cytoplasm", whole.reshape(channels, MEASURED_WIDTH, cells)[:, :3] - nucleus
        yield "membrane", membrane
