"""The interface between the algorithms and a device."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from pipeline.algorithms.features import FeatureMap, Pixels
from pipeline.algorithms.local_statistics import LocalStatistics
from pipeline.algorithms.meanshift import MeanShift
from pipeline.algorithms.run_lengths import WORD, LabelledChunk, RunLengths
from pipeline.algorithms.sums import SumLayout
from pipeline.algorithms.svm import Kernel, SvmWeights
from pipeline.base.device import Device
from pipeline.base.geometry import Box, Grid, Vec, ceil_div, vec

DeviceArray = Any  # whatever array type a back end keeps its data in


@dataclass(frozen=True)
class Features:
    """A window on the device."""

    pixels: DeviceArray  # (z, y, x, channel), as they were read
    values: DeviceArray  # (channel, z, y, x) of int32; MASKED in channel 0 where a pixel does not count
    lowest: int  # over all channels of the pixels that count
    highest: int


@dataclass(frozen=True)
class ChunkBoxes:
    """Where a chunk's boxes lie in the image."""

    image: Vec
    window: Box
    extended: Box
    core: Box

    @property
    def inner(self) -> Box:
        """The core, in the extended box's coordinates."""
        return self.core.within(self.extended)

    def inside_rim(self, axes: int) -> Box:
        """The pixels of the extended box that have no neighbour in the image outside it, in its own coordinates."""
        cut = [a >= 3 - axes for a in range(3)]
        start = vec(cut[a] and self.extended.start[a] > 0 for a in range(3))
        stop = vec(self.extended.shape[a] - (cut[a] and self.extended.stop[a] < self.image[a]) for a in range(3))
        return Box(start, stop)


@dataclass(frozen=True)
class Fragments:
    """The connected fragments of regions in one core, numbered from 1 in raster order of their first pixel."""

    runs: RunLengths  # of fragment numbers, 0 where masked
    firsts: np.ndarray  # each fragment's first pixel, as a raster index in the whole image
    sums: np.ndarray  # (fragments, SumLayout.width)
    crossings: tuple[np.ndarray, ...]  # for each axis: which pixels of the core's last layer link to the next chunk

    @classmethod
    def masked(cls, shape: Vec, layout: SumLayout) -> "Fragments":
        starts = np.ones((*shape[:2], ceil_div(shape[2], WORD)), np.uint32)
        crossings = tuple(np.zeros(Box.of(shape).section(axis, 0).shape, bool) for axis in range(3))
        runs = RunLengths(starts, np.zeros(starts.size, np.uint32))
        return cls(runs, np.empty(0, np.int64), np.empty((0, layout.width), np.int64), crossings)


@dataclass(frozen=True)
class Tiles:
    """One level of a block of labels."""

    step: Vec  # it holds every such label
    grid: Grid  # its tiles, which may reach past the block


Frames = dict[int, Any]  # the bytes of a Zstandard frame, by its tile's number; none for a tile of zeros


@runtime_checkable
class Packer(Protocol):
    """A back end that compresses final labels faster than the host does."""

    def pack(
        self, pieces: Iterable[LabelledChunk], block: Box, levels: Sequence[Tiles], next_step: Vec | None
    ) -> tuple[list[Frames], np.ndarray | None]:
        """Each level's tiles of uint32 labels, and every `next_step`th label as it is."""


class Backend(Protocol):
    """Every back end gives the same integers, and floats within rounding. Many threads share one."""

    device: Device

    def host_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An empty array in the memory that the device reads fastest."""

    def stream(self) -> AbstractContextManager[object]:
        """Wait for room on the device. The calls below, and the arrays that they return, belong inside one turn."""

    def to_device(self, array: np.ndarray) -> DeviceArray: ...

    def to_host(self, array: DeviceArray) -> np.ndarray: ...

    def features(self, pixels: Pixels, feature_map: FeatureMap) -> Features: ...

    def filter(self, features: Features, box: Box, meanshift: MeanShift) -> DeviceArray:
        """The filtered features of a box of the window, laid out like `Features.values`."""

    def link(self, filtered: DeviceArray, boxes: ChunkBoxes, meanshift: MeanShift) -> DeviceArray | None:
        """(z, y, x, axis) of uint8 for the last `meanshift.axes` axes: 1 where a pixel links to the next one.

        None if the halo is too narrow: a small region on the extended box's rim chose a link that starts in the core.
        """

    def label(
        self, features: Features, filtered: DeviceArray, links: DeviceArray, boxes: ChunkBoxes, layout: SumLayout
    ) -> Fragments: ...

    def nearest(self, points: DeviceArray, centres: np.ndarray, planar: bool) -> tuple[DeviceArray, DeviceArray]:
        """Each point's nearest centre as int32, the first in a tie, and its squared distance.

        `points` has the features first if `planar`, else last. Of int32 points the distances are exact, in int64.
        """

    def tally(self, points: DeviceArray, weights: DeviceArray | None, centres: np.ndarray) -> np.ndarray:
        """The table of `algorithms.kmeans` for planar int32 points."""

    def pixel_features(self, features: Features, box: Box, statistics: LocalStatistics) -> DeviceArray:
        """(feature, pixel) of float32 for a box of the window; 0 where a pixel is masked."""

    def kernel_matrix(self, a: np.ndarray, b: np.ndarray, kernel: Kernel) -> np.ndarray:
        """Each row of `a` against each row of `b`. Both are float32 or both float64."""

    def predict(self, points: DeviceArray, weights: SvmWeights, dtype: np.dtype) -> np.ndarray:
        """The class from 0, as uint8, of each column of (feature, point), computed in `dtype`."""
