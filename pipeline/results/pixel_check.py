"""Compare an image with the regions of a result, pixel by pixel, where its files cannot tell whether it has changed.

The labelled pixels must be the valid ones, and the sums of their values and of their squares must be those that the
table implies. Regions are added up in groups, so the memory does not grow with their number.
"""

from functools import lru_cache
from typing import Literal

import numpy as np

from pipeline.algorithms.meanshift import RANGE_STEPS
from pipeline.algorithms.measuring import add_values
from pipeline.algorithms.sums import MEASURED_WIDTH, SumLayout, measured_mean_and_std
from pipeline.base.geometry import Grid, vec
from pipeline.base.idle_threads import map_ahead
from pipeline.base.redaction import logger_for
from pipeline.config.schema import MeanShiftConfig
from pipeline.results.layers import REGIONS, SUMMARY
from pipeline.results.omezarr import LayerReader
from pipeline.results.record import RunRecord
from pipeline.results.result import Result
from pipeline.results.table import Table, read_part
from pipeline.sources import FileSource
from pipeline.sources.fingerprints import Scan
from pipeline.sources.image import Image
from pipeline.sources.survey.scaling import Scaling
from pipeline.store.urls import Location

log = logger_for(__name__)

Difference = Literal["mask", "values"]

_GROUPS = 4096  # of regions, by the remainder of their labels
_TOLERANCE = 1e-12  # for the rounding of the table's floats, as a share of a group's sum


def difference_from(result: Result, source: FileSource, files: Scan) -> Difference | None:
    """Say what differs between an image and the regions of a result of its shape, if anything does.

    `files` is the state of the image's files. Where that would show a change, a process reads the image only once.
    """
    compare = _difference.__wrapped__ if files.covers == "metadata" else _difference
    return compare(result.path, source, (files, result.store.stamp(SUMMARY)))


def meanshift_of(record: RunRecord) -> MeanShiftConfig:
    """The settings that made a result's regions."""
    return record.meanshift or MeanShiftConfig(**record.config["meanshift"])


@lru_cache(maxsize=4096)
def _difference(folder: Location, source: FileSource, _stamp: object) -> Difference | None:
    log.info("comparing the pixels of the input with the regions in %s", folder)
    result = Result(folder)
    record = result.record
    scaling = Scaling(record.features.space, record.features.range)
    features = scaling.feature_map(record.image, RANGE_STEPS / meanshift_of(record).known_range_radius)
    grids = SumLayout.choose(record.image.ndim, np.dtype(record.image.dtype), features).grids
    sums = _sums_of_pixels(source.open(), result.reader(REGIONS.name), grids)
    if isinstance(sums, str):
        return sums
    for channel, (grid, expected) in enumerate(
        zip(grids, _sums_of_table(result.rows(REGIONS.name), len(grids)), strict=True)
    ):
        sizes = sums[channel, :, 0]
        found = np.nan_to_num(_sums(sizes, *measured_mean_and_std(sums[channel].T, grid)))
        magnitudes = np.array([np.sqrt(sizes * expected[1]), expected[1]])
        if not (np.abs(found - expected) <= _TOLERANCE * magnitudes).all():
            return "values"
    return None


def _sums_of_pixels(image: Image, reader: LayerReader, grids: tuple[float, ...]) -> np.ndarray | Difference:
    """Add up the pixels as (channel, group, column of a measured channel), unless they already show a difference."""
    shape = image.info.shape
    boxes = Grid(shape, vec(np.clip(image.tile, (1, 1024, 1024) if shape[0] == 1 else (8, 512, 512), (64, 2048, 2048))))
    total = np.zeros((len(grids), _GROUPS, MEASURED_WIDTH), np.int64)

    def add_up(index: int) -> np.ndarray | Difference:
        labels, pixels = reader.read(boxes.box(index)), image.read(boxes.box(index))
        labelled = labels != 0
        if (labelled != (True if pixels.valid is None else pixels.valid)).any():
            return "mask"
        groups, sums = (labels % _GROUPS + 1) * labelled, np.zeros_like(total)
        fit = (add_values(groups, pixels.values[..., c], grid, sums[c], 0) for c, grid in enumerate(grids))
        return sums if all(fit) else "values"

    for sums in map_ahead(add_up, range(len(boxes))):
        if isinstance(sums, str):
            return sums
        total += sums
    return total


def _sums_of_table(regions: Table, channels: int) -> np.ndarray:
    """Add up the table as (channel, values or squares, group)."""
    total = np.zeros((channels, 2, _GROUPS))
    names = [f"{kind}_{c}" for kind in ("mean", "std") for c in range(channels)]
    for part in regions.parts:
        table = read_part(part, ["label", "size", *names])
        groups = (table["label"] % _GROUPS).astype(np.intp)
        for c in range(channels):
            sums = _sums(table["size"], table[f"mean_{c}"], table[f"std_{c}"])
            total[c] += [np.bincount(groups, each, _GROUPS) for each in sums]
    return total


def _sums(sizes: np.ndarray, means: np.ndarray, stds: np.ndarray) -> np.ndarray:
    """The sums of some sets of values, and the sums of their squares."""
    return np.array([sizes * means, sizes * (means**2 + stds**2)])
