"""The CUDA runtime, through CuPy. No other module imports CuPy."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

from pipeline.backends.gpu.runtime import Capabilities, Program, Runtime, out_of_memory, streams_for
from pipeline.base.device import Device, UnavailableError


def _wait() -> None:
    """Sleep until this thread's stream is done. A stream's own `synchronize` would spin on a core that could decode."""
    if not cupy.cuda.get_current_stream().done:
        done = cupy.cuda.Event(block=True, disable_timing=True)
        done.record()
        done.synchronize()


class CudaRuntime(Runtime):
    def __init__(self) -> None:
        try:
            properties = cupy.cuda.runtime.getDeviceProperties(0)
            free, _ = cupy.cuda.runtime.memGetInfo()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise UnavailableError(f"there is no usable CUDA GPU ({error})") from error
        device = Device("cuda", properties["name"].decode(), free, streams_for(free))
        capabilities = Capabilities(
            shared_bytes=properties["sharedMemPerBlockOptin"],
            group_threads=properties["maxThreadsPerBlock"],
            processors=properties["multiProcessorCount"],
            doubles=True,
        )
        super().__init__(device, capabilities, [cupy.cuda.Stream(non_blocking=True) for _ in range(device.streams)])

    def host_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        count = math.prod(shape)
        pinned = cupy.cuda.alloc_pinned_memory(max(count * dtype.itemsize, 1))
        return np.frombuffer(pinned, dtype, count).reshape(shape)

    @contextmanager
    def _using(self, stream: Any) -> Iterator[None]:
        with stream:
            try:
                yield
            except cupy.cuda.memory.OutOfMemoryError as error:
                raise out_of_memory(self.device) from error
            finally:
                _wait()

    def _compile(self, program: Program) -> Any:
        return cupy.RawModule(code=program.source("cuda"))

    def _kernel(self, module: Any, program: Program, name: str) -> Any:
        kernel = module.get_function(name)
        if program.shared_bytes:
            kernel.max_dynamic_shared_size_bytes = program.shared_bytes
        return kernel

    def _launch(self, kernel: Any, program: Program, groups: int, arguments: tuple[Any, ...]) -> None:
        kernel((groups,), (program.threads,), arguments, shared_mem=program.shared_bytes)

    def _allocate(self, size: int) -> Any:
        return cupy.empty(size, np.uint8)

    def _clear(self, memory: Any, size: int) -> None:
        memory.data.memset_async(0, size)

    def _write(self, memory: Any, array: np.ndarray) -> None:
        memory.data.copy_from_host_async(array.ctypes.data, array.nbytes)

    def _read(self, memory: Any, array: np.ndarray) -> None:
        _wait()
        memory.data.copy_to_host_async(array.ctypes.data, array.nbytes)
        cupy.cuda.get_current_stream().synchronize()  # a copy ends sooner than a sleeping thread wakes
