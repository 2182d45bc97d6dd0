"""The kinds of array that Python callers pass (NumPy, CuPy, Dask and Zarr), and the GPU that a call works on."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pipeline.base.device import DeviceChoice


def on_gpu(array: Any) -> bool:
    """Whether an array is a CuPy array. It does not import CuPy."""
    return type(array).__module__.partition(".")[0] == "cupy"


@contextmanager
def callers_gpu(array: Any, choice: DeviceChoice) -> Iterator[int]:
    """Give the number of the CUDA GPU that a call should use: that of a CuPy array, or else the current one.

    A CuPy array's GPU is current within the block, and the work that the caller has queued on it is complete.
    """
    if not on_gpu(array) and (choice not in ("auto", "cuda") or sys.modules.get("cupy") is None):
        yield 0
        return
    from pipeline.backends.gpu import cuda

    if on_gpu(array):
        with array.device:
            cuda.wait_for_stream()
            yield array.device.id
    else:
        yield cuda.current_gpu()


def to_host(array: Any, gpu: int = 0) -> np.ndarray:
    """Any array as a NumPy array. A worker thread passes the caller's `gpu`, since a new thread starts on GPU 0."""
    if gpu:
        from pipeline.backends.gpu import cuda

        with cuda.using_gpu(gpu):
            return to_host(array)
    if hasattr(array, "__dask_graph__"):
        array = array.compute(scheduler="synchronous")
    if not on_gpu(array):
        return np.asarray(array)
    with array.device:
        return array.get()


def like(given: Any, result: np.ndarray) -> Any:
    """A result as the kind of array that was given: for a CuPy array, a CuPy array on the same GPU."""
    if not on_gpu(given):
        return result
    with given.device:
        return np.asarray(result, like=given)
