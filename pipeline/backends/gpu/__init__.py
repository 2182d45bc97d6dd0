"""The GPU back end: the host code that sequences the kernels, the same for CUDA and OpenCL."""

from functools import partial

import numpy as np

from pipeline.algorithms.tiles import StoredTiles
from pipeline.backends.gpu import cells, hierarchy, pack, points, reading, sums
from pipeline.backends.gpu.detection import detect
from pipeline.backends.gpu.features import (
    between,
    compute_features,
    compute_stain,
    count_colours,
    pixel_features,
    to_rgb,
)
from pipeline.backends.gpu.filter import filter_features
from pipeline.backends.gpu.jpeg import decode_jpeg
from pipeline.backends.gpu.labels import label_core, outline
from pipeline.backends.gpu.links import find_links
from pipeline.backends.gpu.runtime import Runtime
from pipeline.backends.gpu.splitting import crop, instance_links, link_equal


class GpuBackend:
    """`Backend`, `Packer` and `Merger` for a GPU. Its device arrays are `Buffer`s of a CUDA or OpenCL runtime."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.device = runtime.device
        self.host_array = runtime.host_array
        self.resample = partial(reading.resample, runtime)
        self.stream = runtime.stream
        self.zeros = runtime.zeros
        self.to_device = partial(reading.to_device, runtime)
        self.to_host = runtime.download
        self.features = partial(compute_features, runtime)
        self.to_rgb = partial(to_rgb, runtime)
        self.filter = partial(filter_features, runtime)
        self.link = partial(find_links, runtime)
        self.label = partial(label_core, runtime)
        self.link_equal = partial(link_equal, runtime)
        self.outline = partial(outline, runtime)
        self.sum_rows = partial(sums.sum_rows, runtime)
        self.grow = partial(cells.grow, runtime)
        self.mark_compartments = partial(cells.mark_compartments, runtime)
        self.sum_compartments = partial(sums.sum_compartments, runtime)
        self.crop = partial(crop, runtime)
        self.stain = partial(compute_stain, runtime)
        self.between = partial(between, runtime)
        self.detect = partial(detect, runtime)
        self.split = partial(instance_links, runtime)
        self.paint_runs = partial(pack.paint_runs, runtime)
        self.paint_clusters = partial(pack.paint_clusters, runtime)
        self.pack = partial(pack.pack, runtime)
        self.can_merge = partial(hierarchy.can_merge, runtime)
        self.merge = partial(hierarchy.merge, runtime)
        self.count_colours = partial(count_colours, runtime)
        self.nearest = partial(points.nearest, runtime)
        self.tally = partial(points.tally, runtime)
        self.pixel_features = partial(pixel_features, runtime)
        self.kernel_matrix = partial(points.kernel_matrix, runtime)
        self.predict = partial(points.predict, runtime)

    def decode_tiles(self, tiles: StoredTiles, out: np.ndarray) -> np.ndarray:
        return (decode_jpeg if tiles.codec == "jpeg" else reading.inflate_tiles)(self.runtime, tiles, out)
