"""The kinds of array that Python callers pass: NumPy, CuPy, Dask and Zarr."""

from typing import Any

import numpy as np


def on_gpu(array: Any) -> bool:
    """Whether an array is a CuPy array. It does not import CuPy."""
    return type(array).__module__.partition(".")[0] == "cupy"


def to_host(array: Any) -> np.ndarray:
    """Any array as a NumPy array."""
    if hasattr(array, "__dask_graph__"):
        array = array.compute(scheduler="synchronous")
    return array.get() if on_gpu(array) else np.asarray(array)


def like(given: Any, result: np.ndarray) -> Any:
    """A result as a CuPy array if `given` is one."""
    return np.asarray(result, like=given) if on_gpu(given) else result
