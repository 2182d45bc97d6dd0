"""The interface between the algorithms and a device, and the data that crosses it."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from pipeline.algorithms.detection import DetectRule, LevelTables
from pipeline.algorithms.features import FeatureMap, Pixels, Stain
from pipeline.algorithms.growth import Growth
from pipeline.algorithms.meanshift import MeanShift
from pipeline.algorithms.run_lengths import WORD, LabelledChunk, RunLengths
from pipeline.algorithms.splitting import SplitRule
from pipeline.algorithms.sums import SumLayout
from pipeline.algorithms.svm import Kernel, LocalStatistics, SvmWeights
from pipeline.algorithms.tiles import Resample, TileDecoder
from pipeline.base.device import Device
from pipeline.base.geometry import Box, Grid, Vec, ceil_div, vec

DeviceArray = Any  # whatever array type a back end keeps its data in


@dataclass(frozen=True)
class Features:
    """The pixels of a window and their integer features, on the device."""

    pixels: DeviceArray  # (z, y, x, channel), as they were read
    values: DeviceArray  # (channel, z, y, x) of int32; MASKED in channel 0 where a pixel is masked
    lowest: int  # the lowest feature, over all channels of the pixels that are not masked
    highest: int
    first_lowest: int = 0  # the lowest of channel 0 alone, which only a GPU finds


@dataclass(frozen=True)
class ChunkBoxes:
    """The three nested boxes of a chunk, in the image's coordinates."""

    image: Vec  # the image's shape
    window: Box  # what is read: the extended box plus the filter's reach
    extended: Box  # what is filtered and linked: the core plus the link halo
    core: Box  # what is labelled: the chunk itself

    @property
    def inner(self) -> Box:
        """The core, in the extended box's coordinates."""
        return self.core.within(self.extended)

    def inside_rim(self, axes: int) -> Box:
        """The extended box without its rim, in its own coordinates.

        The rim is the pixels that have a neighbour in the image outside the box, along the last `axes` axes.
        """
        cut = [a >= 3 - axes for a in range(3)]
        start = vec(cut[a] and self.extended.start[a] > 0 for a in range(3))
        stop = vec(self.extended.shape[a] - (cut[a] and self.extended.stop[a] < self.image[a]) for a in range(3))
        return Box(start, stop)


@dataclass(frozen=True)
class Fragments:
    """The fragments of one core: the connected components of the links within it.

    They are numbered from 1 in raster order of their first pixel.
    """

    runs: RunLengths  # each pixel's fragment number, run-length encoded; 0 where masked
    firsts: np.ndarray  # each fragment's first pixel, as a raster index in the whole image
    sums: np.ndarray  # (fragments, SumLayout.width)
    crossings: tuple[np.ndarray, ...]  # for each axis: which pixels of the core's last layer link to the next chunk
    contacts: np.ndarray | None = None  # as `adjacency.contacts` gives them, in any order, if a GPU found them

    @classmethod
    def masked(cls, shape: Vec, layout: SumLayout) -> "Fragments":
        """The result for a core in which every pixel is masked."""
        starts = np.ones((*shape[:2], ceil_div(shape[2], WORD)), np.uint32)
        crossings = tuple(np.broadcast_to(False, Box.of(shape).section(axis, 0).shape) for axis in range(3))
        runs = RunLengths(starts, np.zeros(starts.size, np.uint32))
        return cls(runs, np.empty(0, np.int64), np.empty((0, layout.width), np.int64), crossings)


class Outlines(NamedTuple):
    """Where the numbered things of one core lie."""

    runs: RunLengths
    sums: np.ndarray  # (thing, column) as `measuring.add_places` fills them in
    contacts: np.ndarray | None  # as in `Fragments`


@dataclass(frozen=True)
class Tiles:
    """One pyramid level of a block of labels, and the tiles that it is stored in."""

    step: Vec  # the level holds every `step`th label along each axis
    grid: Grid  # its tiles, which may reach past the block


Frames = dict[int, Any]  # the bytes of a Zstandard frame, by its tile's number; none for a tile of zeros


class Packed(NamedTuple):
    """A block of labels, compressed."""

    frames: list[Frames]  # of each level
    coarse: np.ndarray | None  # every `next_step`th label, uncompressed
    tally: list[int]  # the count of labels that are not 0, and the sum of all


class GraphPart(NamedTuple):
    """Some consecutive regions, and the edges from them to regions with lower labels."""

    first: int  # label
    sums: np.ndarray  # (1 + channel, region) of int64: sizes, then the sums of the unfiltered features
    lows: np.ndarray  # each edge's lower label, or 0 for the outside; these three are int64
    highs: np.ndarray
    areas: np.ndarray


@runtime_checkable
class Merger(Protocol):
    """A back end that merges a graph of regions faster than the host does."""

    def can_merge(self, regions: int, edges: int, channels: int) -> bool:
        """Tell whether the device has the arithmetic and the memory for such a graph."""

    def merge(self, parts: Iterable[GraphPart], regions: int, edges: int, unit: float) -> tuple[np.ndarray, np.ndarray]:
        """The parent and the rung of each region, by the rule in `algorithms.hierarchy`."""


class Backend(Protocol):
    """The steps that a device computes.

    Every back end gives the same integers, and the same floats within rounding. Many threads share one.
    """

    device: Device

    def host_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An empty array in the memory that the device reads fastest."""

    @property
    def decode_tiles(self) -> TileDecoder | None:
        """A GPU's decoder of tiles. It takes a stream, so read no image for a back end inside `stream`."""

    @property
    def resample(self) -> Resample | None:
        """A GPU's resampling, which takes a stream too."""

    def stream(self, alone: bool = False) -> AbstractContextManager[object]:
        """Wait for a free stream (a queue of work on the device), and hold it for a `with` block.

        Call the methods below, and use the device arrays that they return, only inside such a block. It raises
        `DeviceMemoryError` if the device runs out of memory. With `alone`, no other thread of this process uses the
        device meanwhile.
        """

    def zeros(self, count: int, dtype: np.dtype, /) -> DeviceArray:
        """A new device array. It may be kept from one `stream` block to the next."""

    def to_device(self, array: np.ndarray) -> DeviceArray:
        """A host array as a device array."""

    def to_host(self, array: DeviceArray) -> np.ndarray:
        """A device array as a host array."""

    def features(self, pixels: Pixels, feature_map: FeatureMap) -> Features:
        """Convert a window's pixels to integer features. Here and in `detect`, their arrays may be on the device."""

    def to_rgb(self, features: DeviceArray, box: Box, steps_per_unit: float) -> np.ndarray:
        """A box of L*u*v* features as a host array of 8-bit sRGB, by `algorithms.luv`."""

    def filter(self, features: Features, box: Box, meanshift: MeanShift) -> DeviceArray:
        """Filter a box of the window by mean shift. The result is laid out like `Features.values`."""

    def link(self, filtered: DeviceArray, boxes: ChunkBoxes, meanshift: MeanShift) -> DeviceArray | None:
        """Find the links of the extended box: the edges between neighbours that are in the same region.

        Returns (z, y, x, axis) of uint8 for the last `meanshift.axes` axes, with 1 where a pixel links to the next one.
        Returns None if the halo is too narrow: a small region on the extended box's rim chose a link that starts in the
        core.
        """

    def label(
        self, features: Features, filtered: DeviceArray, links: DeviceArray, boxes: ChunkBoxes, layout: SumLayout
    ) -> Fragments:
        """Label the core's fragments, and add up their pixels."""

    def link_equal(self, numbers: DeviceArray, shape: Vec, axes: int) -> tuple[DeviceArray, DeviceArray]:
        """Link the neighbours of a core that have the same number, and mark its pixels whose number is not 0.

        The (z, y, x) `numbers` start at the core, and may reach past its end.
        """

    def outline(self, numbers: DeviceArray, inner: Box, core: Box, count: int, layout: SumLayout) -> Outlines:
        """Describe the things 1 to `count` in the box `inner` of some uint32. `core` is that box in the image."""

    def crop(self, array: DeviceArray, box: Box) -> DeviceArray:
        """Take a box of an array whose first axes are z, y and x. Where that is all of it, this is no copy."""

    def stain(self, values: DeviceArray, stain: Stain) -> DeviceArray:
        """Compute a stain from (z, y, x, channel) values, as (z, y, x, 1) of float32. It needs fp64."""

    def between(self, pixels: Pixels, above: float, below: float) -> DeviceArray:
        """Mark the (z, y, x) pixels of a stain that are not masked, and lie strictly between two bounds."""

    def paint_runs(self, pieces: Sequence[LabelledChunk], block: Box) -> DeviceArray:
        """The (z, y, x) labels of a block, from the chunks that cover it."""

    def detect(self, pixels: Pixels, tables: LevelTables, rule: DetectRule) -> DeviceArray:
        """Find a window's foreground by `algorithms.detection`, as (z, y, x) of bool."""

    def split(self, rule: SplitRule, foreground: DeviceArray, core: Box) -> DeviceArray:
        """Find the links of a core within a window's foreground, as `splitting.instance_links` does."""

    def grow(self, instances: DeviceArray, box: Box, growth: Growth, allowed: DeviceArray | None) -> DeviceArray:
        """Give each pixel of a box the number of the nearest instance within reach, by `algorithms.growth`, or 0.

        `instances` is a window's (z, y, x) of uint32. Where the box's bool array `allowed` is false, nothing grows.
        """

    def mark_compartments(
        self, cells: DeviceArray, instances: DeviceArray, box: Box, core: Box, ndim: int
    ) -> DeviceArray:
        """Mark the cells that `grow` gave for a box, with 0 outside a core. Both boxes are in the window's coordinates.

        What lies beyond the box counts as no cell. The marks may be kept from one `stream` block to the next.
        """

    def sum_compartments(
        self, marks: DeviceArray, values: DeviceArray, grids: tuple[float, ...], count: int
    ) -> np.ndarray:
        """Add up the (z, y, x, channel) values under the marks of `count` cells, as (cell, channel, `CELL_WIDTH`).

        Each channel is rounded to its grid. NaN counts nowhere.
        """

    def sum_rows(
        self,
        labels: DeviceArray,
        rows: np.ndarray,
        values: DeviceArray,
        grids: tuple[float, ...],
        place: Box,
        inside: DeviceArray,
    ) -> np.ndarray:
        """Add up a block's (z, y, x, channel) values where `inside` marks its box `place`, as (row, channel, column).

        `rows` has each label's row from 1, or 0 for none. The columns are the count of values, two limbs of their sum
        in steps of their grid, and the count of those that are too large for the limbs.
        """

    def count_colours(self, pixels: Pixels, histogram: DeviceArray) -> None:
        """Add the pixels that are not masked to a histogram of uint32 or int64, by `algorithms.colours`."""

    def nearest(self, points: DeviceArray, centres: np.ndarray, planar: bool) -> tuple[DeviceArray, DeviceArray]:
        """Each point's nearest centre as int32, the first in a tie, and its squared distance.

        `points` has the features first if `planar`, else last. Of int32 points the distances are exact, in int64.
        """

    def tally(self, points: DeviceArray, weights: DeviceArray | None, centres: np.ndarray) -> np.ndarray:
        """The cluster sums of one k-means pass over planar int32 points. `algorithms.kmeans` gives the columns."""

    def pixel_features(self, features: Features, box: Box, statistics: LocalStatistics) -> DeviceArray:
        """The local statistics of a box of the window, as (feature, pixel) of float32; 0 where masked."""

    def kernel_matrix(self, a: np.ndarray, b: np.ndarray, kernel: Kernel) -> np.ndarray:
        """The SVM kernel of each row of `a` with each row of `b`. Both are float32 or both float64."""

    def predict(self, points: DeviceArray, weights: SvmWeights, dtype: np.dtype) -> np.ndarray:
        """The SVM's class, from 0 and as uint8, of each column of (feature, point), computed in `dtype`."""


@runtime_checkable
class Packer(Backend, Protocol):
    """A back end that paints and compresses final labels faster than the host does."""

    def paint_clusters(self, features: DeviceArray, centres: np.ndarray, dtype: np.dtype) -> DeviceArray:
        """Give each pixel of `Features.values` the number of its nearest centre from 1, or 0 where masked."""

    def pack(self, labels: DeviceArray, levels: Sequence[Tiles], next_step: Vec | None) -> Packed:
        """Compress each level's tiles of a block of labels of up to 32 bits. A tile must fill 32-bit words."""
