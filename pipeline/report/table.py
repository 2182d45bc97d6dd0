"""What the report takes from the region table. It reads a bounded number of parts, and few of their columns."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.base.geometry import ceil_div
from pipeline.results.rows import Rows
from pipeline.results.table import read_part

MOST_PARTS = 128


def size_histogram(rows: Rows, each: Callable[..., Any]) -> np.ndarray:
    """A histogram whose item i counts the regions of 2**i to 2**(i + 1) - 1 pixels. It samples a very long table."""
    return np.sum(list(each(_count_sizes, rows.parts[:: ceil_div(len(rows.parts), MOST_PARTS)])), axis=0)


def _count_sizes(part: Path) -> np.ndarray:
    _, exponents = np.frexp(read_part(part, ["size"])["size"])  # one more than the logarithm to base 2, rounded down
    return np.bincount(exponents - 1, minlength=64)


def mean_colours(rows: Rows, labels: np.ndarray, channels: int) -> np.ndarray | None:
    """The mean of each pixel's region, as (y, x, channel) and NaN where masked. None if there are too many parts."""
    if len(rows.parts) > MOST_PARTS:
        return None
    wanted, places = np.unique(labels[labels != 0], return_inverse=True)
    means = np.full((*labels.shape, channels), np.nan)
    means[labels != 0] = np.column_stack([*rows.take(wanted, [f"mean_{c}" for c in range(channels)]).values()])[places]
    return means
