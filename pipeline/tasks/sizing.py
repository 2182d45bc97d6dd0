"""The sizes of tasks. A chunk is as large as pays, within the memory of device and host, and shaped to the tiles."""

import math
from dataclasses import dataclass

import numpy as np

from pipeline.algorithms.chunk import RegionSpec
from pipeline.base.device import Device, Hardware
from pipeline.base.geometry import Box, Grid, Vec, vec
from pipeline.base.limits import MIN_CHUNK
from pipeline.sources.info import ImageInfo
from pipeline.sources.placement.units import per_axis

_USABLE = 0.6  # of a memory: the rest is for pools, widened halos and the libraries
# By whether it is a GPU and the axes, as powers of two: the pixels above which a chunk gains nothing, and the fewest
# that are worth the halo when threads would otherwise idle.
_SIZES = {(True, 2): (24, 22), (True, 3): (26, 25), (False, 2): (22, 18), (False, 3): (24, 20)}
_MOST_PINNED = 2**28  # bytes of a chunk's pixels for a GPU; pinning more for each thread takes longer than it saves
_LABELLING_BYTES = 40  # for each pixel: distances, links, labels, and the sums of a fragment for every 16 pixels
_GRAPH_BYTES = 400  # for each pixel, if each were a region

_MOST_SUMS = 2**23  # integers in the sums of a stripe's regions, or of a leaf's members
PROCESS_BYTES = 450 * 10**6  # of a worker with its libraries, before any task
REDUCTION_BYTES = 2 * 10**9  # the most that the tasks of one worker take together once the chunks are done


def most_rows(width: int) -> int:
    """How many rows of sums of this width one task of the reduction is meant to hold."""
    return max(_MOST_SUMS // width, 2)


@dataclass(frozen=True)
class Stripes:
    """How an image's raster is divided, so that one task can hold the sums of a part of it.

    A *stripe* is a run of raster indices of a fixed length. Fragments are stored and counted by stripe. A *slab* is as
    many stripes as give it enough regions.
    """

    pixels: int  # in each stripe
    enough: int  # regions for a slab

    @classmethod
    def of(cls, width: int, min_size: int) -> "Stripes":
        """For sums of this width. Islands in a mask can be under `min_size`, so no more than 8 of it are counted on."""
        return cls(most_rows(width) * min(max(min_size, 1), 8), max(most_rows(width) // 3, 1))

    def slabs(self, stripes: np.ndarray, regions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stripes at the edges of the slabs, and the count of regions before each edge.

        `stripes` are those that have regions, in order, and `regions` says how many.
        """
        if not len(stripes):
            return np.array([0, 1]), np.array([0, 0])
        before = np.concatenate([[0], np.cumsum(regions)])
        starts = np.flatnonzero(np.diff(before[:-1] // self.enough, prepend=-1))
        return np.append(stripes[starts], stripes[-1] + 1), before[[*starts, -1]]

    def box(self, start: int, stop: int, shape: Vec) -> Box:
        """A box around some stripes: their rows if they lie in one plane, else their planes."""
        ends = start * self.pixels, stop * self.pixels - 1
        (first_z, first_y), (last_z, last_y) = (divmod(pixel // shape[2], shape[1]) for pixel in ends)
        last_z, last_y = min((last_z, last_y), (shape[0] - 1, shape[1] - 1))
        top, bottom = (first_y, last_y + 1) if first_z == last_z else (0, shape[1])
        return Box((first_z, top, 0), (last_z + 1, bottom, shape[2]))


def slab_bytes(regions: int, width: int) -> int:
    """The peak memory of numbering a slab: its sums twice over, and their columns as they are and encoded."""
    return 28 * width * regions


def reduction_budget(hardware: Hardware) -> int:
    """The memory that a worker's tasks may take together from the reduction on. Those that would pass it wait."""
    return min(REDUCTION_BYTES, int(_USABLE * (hardware.memory - PROCESS_BYTES)))


@dataclass(frozen=True)
class Cost:
    """The work of one step that decides the chunk and the memory."""

    region_spec: RegionSpec | None = None  # of mean shift, which the device runs
    halo: Vec | None = None  # around the chunks of a step that labels things, on the device or else on the host
    halo_key: str = ""  # the config key that widens that halo
    has_graph: bool = False
    more_bytes: int = 0  # that the host holds for each pixel within that halo, beyond the selected channels and labels


@dataclass(frozen=True)
class Costs:
    """The memory that the steps of a run take together, and the halo of its chunks."""

    image: ImageInfo
    steps: tuple[Cost, ...]

    @property
    def region_spec(self) -> RegionSpec | None:
        return next((cost.region_spec for cost in self.steps if cost.region_spec), None)

    @property
    def link_halo(self) -> Vec:
        return self.region_spec.meanshift.along_axes(self.region_spec.first_halo) if self.region_spec else (0, 0, 0)

    @property
    def filter_halo(self) -> Vec:
        reach = self.region_spec.meanshift.reach if self.region_spec else (0, 0, 0)
        return vec(a + b for a, b in zip(self.link_halo, reach, strict=True))

    def pixels(self, chunk: Vec, halo: Vec, tile: Vec = (1, 1, 1)) -> int:
        """The pixels in the tiles that a chunk and its halo meet, on average."""
        sides = zip(self.image.shape, chunk, halo, tile, strict=True)
        return math.prod(min(length, side + 2 * margin + piece - 1) for length, side, margin, piece in sides)

    def device_bytes(self, chunk: Vec) -> int:
        """The most memory that a chunk takes on a GPU, in any step."""
        halos = (cost.halo for cost in self.steps if cost.halo)
        return max([self._filter_bytes(chunk), *(self._labelling_bytes(chunk, halo) for halo in halos)])

    def host_bytes(self, chunk: Vec, device: Device) -> int:
        """The host memory of one thread with a chunk. Pinned memory comes in powers of two."""
        window = self.pixels(chunk, self.filter_halo) * (
            2 * self.image.channels * np.dtype(self.image.dtype).itemsize + 4
        )
        sizes = [window + (self._filter_bytes(chunk) if device.memory is None else 2 * self._sum_bytes(chunk))]
        return max(
            sizes + [self._labelling_bytes(chunk, cost.halo, cost.more_bytes) for cost in self.steps if cost.halo]
        )

    def reduction_bytes(self, hardware: Hardware) -> int:
        """The most that a worker's tasks take together in the reduction, if every region has the least size."""
        if any(cost.has_graph for cost in self.steps):
            return min(reduction_budget(hardware), _GRAPH_BYTES * math.prod(self.image.shape))
        if self.region_spec is None:
            return 0
        width, min_size = self.region_spec.layout.width, max(self.region_spec.meanshift.min_size, 1)
        stripes = Stripes.of(width, min_size)
        regions = math.prod(self.image.shape) // min_size + 1
        one = slab_bytes(min(regions, stripes.enough + stripes.pixels // min_size), width)
        return max(one, min(hardware.threads * one, slab_bytes(regions, width), reduction_budget(hardware)))

    def worker_bytes(self, chunk: Vec, hardware: Hardware) -> int:
        """The most host memory that a worker takes in any stage."""
        busy = min(hardware.threads, len(Grid(self.image.shape, chunk)))
        return PROCESS_BYTES + max(busy * self.host_bytes(chunk, hardware.device), self.reduction_bytes(hardware))

    def _filter_bytes(self, chunk: Vec) -> int:
        """Pixels, two sets of features, each pixel's region and edges, and the sums."""
        image = self.image
        per_pixel = image.channels * (np.dtype(image.dtype).itemsize + 10) + 36 + 21 * image.ndim
        return self.pixels(chunk, self.filter_halo) * per_pixel + self._sum_bytes(chunk)

    def _labelling_bytes(self, chunk: Vec, halo: Vec, more: int = 0) -> int:
        per_pixel = self.image.channels * (2 * np.dtype(self.image.dtype).itemsize + 4) + _LABELLING_BYTES
        return self.pixels(chunk, halo) * (per_pixel + more)

    def _sum_bytes(self, chunk: Vec) -> int:
        if self.region_spec is None:
            return 0
        return math.prod(chunk) * 8 * self.region_spec.layout.width // max(self.region_spec.meanshift.min_size, 1)


def choose_chunk(setting: str | int | tuple[int, ...], costs: Costs, tile: Vec, hardware: Hardware) -> Vec:
    """Start from the whole image, and halve the axis that wastes the least until the chunk is small enough."""
    image, device = costs.image, hardware.device
    if not isinstance(setting, str):
        return vec(map(min, vec(map(int, per_axis("compute.chunk", setting, image.axes))), image.shape))
    on_gpu = device.memory is not None
    largest, smallest = _SIZES[on_gpu, image.ndim]
    threads = hardware.threads * hardware.workers
    pixel_bytes = image.channels * np.dtype(image.dtype).itemsize

    def too_large(chunk: Vec) -> bool:
        real = vec(map(min, chunk, image.shape))
        return (
            math.prod(real) > 2**largest
            or (on_gpu and math.prod(real) > 2**smallest and math.prod(real) * pixel_bytes > _MOST_PINNED)
            or (math.prod(real) > 2**smallest and len(Grid(image.shape, chunk)) < (2 if on_gpu else 8) * (threads - 1))
            or hardware.threads * costs.host_bytes(real, device) > _USABLE * max(hardware.memory - PROCESS_BYTES, 2**26)
            or (device.memory is not None and device.streams * costs.device_bytes(real) > _USABLE * device.memory)
        )

    def waste(chunk: Vec) -> float:
        decoding = costs.pixels(chunk, costs.filter_halo, tile) * (0.5 if on_gpu else 0.02)
        return (decoding + costs.pixels(chunk, costs.link_halo)) / math.prod(map(min, chunk, image.shape))

    # Powers of two line up with the shards of the result.
    chunk = vec(1 << (length - 1).bit_length() for length in image.shape)
    while too_large(chunk) and max(chunk) > MIN_CHUNK:
        halves = (
            vec(side >> (a == axis) for a, side in enumerate(chunk)) for axis in range(3) if chunk[axis] > MIN_CHUNK
        )
        chunk = min(halves, key=waste)
    return vec(map(min, chunk, image.shape))
