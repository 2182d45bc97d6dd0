"""The CPU back end, compiled by numba. Each call runs on its caller's thread, and releases the GIL."""

import platform
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from pipeline.algorithms import colours
from pipeline.algorithms.features import Pixels, Stain
from pipeline.algorithms.luv import to_rgb
from pipeline.algorithms.pixel_loops import add_entries
from pipeline.algorithms.run_lengths import paint_chunks
from pipeline.algorithms.splitting import instance_links
from pipeline.backends.cpu import cells, points
from pipeline.backends.cpu.detection import detect
from pipeline.backends.cpu.features import compute_features, pixel_features
from pipeline.backends.cpu.filter import filter_features
from pipeline.backends.cpu.labels import label_core, link_equal, outline
from pipeline.backends.cpu.links import find_links
from pipeline.backends.cpu.zones import sum_rows
from pipeline.base.device import Device
from pipeline.base.geometry import Box


class CpuBackend:
    """`Backend` for the CPU. Its device arrays are NumPy arrays."""

    decode_tiles = resample = None
    host_array: Any = staticmethod(np.empty)
    zeros: Any = staticmethod(np.zeros)
    to_device = staticmethod(np.ascontiguousarray)
    to_host = staticmethod(np.asarray)
    features = staticmethod(compute_features)
    filter = staticmethod(filter_features)
    link = staticmethod(find_links)
    label = staticmethod(label_core)
    link_equal = staticmethod(link_equal)
    outline = staticmethod(outline)
    sum_rows = staticmethod(sum_rows)
    grow = staticmethod(cells.grow)
    mark_compartments = staticmethod(cells.mark_compartments)
    sum_compartments = staticmethod(cells.sum_compartments)
    paint_runs = staticmethod(paint_chunks)
    detect = staticmethod(detect)
    split = staticmethod(instance_links)
    count_colours = staticmethod(colours.count)
    nearest = staticmethod(points.nearest)
    tally = staticmethod(points.tally)
    pixel_features = staticmethod(pixel_features)
    kernel_matrix = staticmethod(points.kernel_matrix)
    predict = staticmethod(points.predict)

    def __init__(self) -> None:
        self.device = Device("cpu", platform.machine())

    def stream(self, alone: bool = False) -> AbstractContextManager[object]:
        return nullcontext()

    def crop(self, array: np.ndarray, box: Box) -> np.ndarray:
        return np.ascontiguousarray(array[box.slices])

    def stain(self, values: np.ndarray, stain: Stain) -> np.ndarray:
        amounts = np.empty((*values.shape[:3], 1), np.float32)
        add_entries(values.reshape(-1, values.shape[3]), *stain, amounts.reshape(-1))
        return amounts

    def between(self, pixels: Pixels, above: float, below: float) -> np.ndarray:
        kept = (pixels.values[..., 0] > above) & (pixels.values[..., 0] < below)
        return kept if pixels.valid is None else kept & pixels.valid

    def to_rgb(self, features: np.ndarray, box: Box, steps_per_unit: float) -> np.ndarray:
        return to_rgb(features[:, *box.slices], steps_per_unit)
