"""The windows that a survey reads. They depend only on the image's shape, and so on no crop or chunk."""

import itertools
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pipeline.base.geometry import Box, Vec, vec

Found = TypeVar("Found")


def survey_windows(shape: Vec, budget: int) -> list[Box]:
    """The whole image if it has no more than `budget` pixels, else an even lattice of windows with about as many."""
    if math.prod(shape) <= budget:
        return [Box.of(shape)]
    window = vec(map(min, shape, (8, 64, 64) if shape[0] > 1 else (1, 128, 128)))
    counts = [1, 1, 1]
    while 2 * math.prod(counts) * math.prod(window) <= budget:
        axis = max(range(3), key=lambda a: shape[a] / (counts[a] * window[a]))
        if 2 * counts[axis] * window[axis] > shape[axis]:
            break
        counts[axis] *= 2
    starts = (
        [(2 * i + 1) * length // (2 * count) - side // 2 for i in range(count)]
        for length, side, count in zip(shape, window, counts, strict=True)
    )
    return [Box.of(window).shift(start) for start in itertools.product(*starts)]


def read_each(read: Callable[[Box], Found], windows: Iterable[Box]) -> list[Found]:
    """Call `read` for each window on several threads, and return the results in order."""
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(read, windows))
