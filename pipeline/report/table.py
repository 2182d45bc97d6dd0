"""What the report takes from the region table. It reads a bounded number of parts, and few of their columns."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from pipeline.geometry import ceil_div

MOST_PARTS = 128


def size_histogram(parts: list[Path], each: Callable[..., Any]) -> np.ndarray:
    """Item i counts the regions of 2**i to 2**(i + 1) - 1 pixels, in evenly spaced parts if there are many."""
    return np.sum(list(each(_count_sizes, parts[:: ceil_div(len(parts), MOST_PARTS)])), axis=0)


def _count_sizes(part: Path) -> np.ndarray:
    sizes = pq.ParquetFile(part).read(["size"], use_threads=False)["size"].to_numpy()
    return np.bincount((sizes.astype(np.float64).view(np.int64) >> 52) - 1023, minlength=64)  # the exponents


def mean_colours(parts: list[Path], labels: np.ndarray, channels: int, each: Callable[..., Any]) -> np.ndarray | None:
    """The mean of each pixel's region, as (y, x, channel) and NaN where masked. None if there are too many parts."""
    if len(parts) > MOST_PARTS:
        return None
    wanted, places = np.unique(labels, return_inverse=True)
    means = np.full((len(wanted), channels), np.nan, np.float32)
    list(each(partial(_look_up, wanted.astype(np.int64), means), parts))
    return means[places]


def _look_up(wanted: np.ndarray, means: np.ndarray, part: Path) -> None:
    file = pq.ParquetFile(part, memory_map=True)
    if not file.metadata.num_rows:
        return
    first = file.metadata.row_group(0).column(0).statistics.min
    here = slice(*np.searchsorted(wanted, [first, first + file.metadata.num_rows]))
    for channel in range(means.shape[1] if here.stop > here.start else 0):
        column = file.read([f"mean_{channel}"], use_threads=False).column(0).to_numpy()
        means[here, channel] = column[wanted[here] - first]
