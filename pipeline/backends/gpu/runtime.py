"""What the shared GPU code needs from CUDA or OpenCL: memory, and a way to launch the kernels in `cuda_kernels`."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from queue import LifoQueue
from typing import Any

import numpy as np
import numpy.typing as npt

import cuda_kernels
from pipeline.base.device import Device, DeviceMemoryError
from pipeline.base.geometry import Vec, ceil_div

_VEC = np.dtype([("z", np.int32), ("y", np.int32), ("x", np.int32)])


def c_type(dtype: np.dtype) -> str:
    """The preludes' name for a NumPy type."""
    return {"f4": "float", "f8": "double"}.get(f"{dtype.kind}{dtype.itemsize}", f"{dtype.kind}{8 * dtype.itemsize}")


@dataclass(frozen=True)
class Program:
    """Source files, and the constants that specialize them."""

    files: tuple[str, ...]
    defines: tuple[tuple[str, object], ...]
    threads: int
    shared_bytes: int = 0  # of its SHARED_LARGE array

    def source(self, language: cuda_kernels.Language, **more: object) -> str:
        return cuda_kernels.source(language, self.files, {**dict(self.defines), "THREADS": self.threads, **more})


@dataclass(frozen=True)
class Buffer:
    """A C-contiguous array on the device. Its memory goes back to the runtime's pool with the last reference."""

    memory: Any
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class Capabilities:
    shared_bytes: int  # the most that one group can have
    group_threads: int
    processors: int
    doubles: bool


class Runtime(ABC):
    """Work is queued in order on the calling thread's turn. Only `download` waits for it."""

    def __init__(self, device: Device, capabilities: Capabilities, queues: list[Any]) -> None:
        self.device = device
        self.capabilities = capabilities
        self._idle: LifoQueue[Any] = LifoQueue()
        for queue in queues:
            self._idle.put(queue)
        self._kernels: dict[tuple[Program, str], Any] = {}
        self._modules: dict[Program, Any] = {}
        self._compiling = threading.Lock()

    @contextmanager
    def stream(self) -> Iterator[None]:
        """Take one of the device's queues. There are few, so that the device's memory bounds the work in flight."""
        queue = self._idle.get()
        try:
            with self._using(queue):
                yield
        finally:
            self._idle.put(queue)

    def program(self, *files: str, threads: int = 256, shared_bytes: int = 0, **defines: object) -> Program:
        return Program(files, tuple(defines.items()), min(threads, self.capabilities.group_threads), shared_bytes)

    def launch(self, program: Program, name: str, items: int, *arguments: Any) -> None:
        """Run a kernel on `items` threads or a few more. A Python int is passed as int, and a tuple as Vec."""
        if (program, name) not in self._kernels:
            with self._compiling:
                if program not in self._modules:
                    self._modules[program] = self._compile(program)
                self._kernels[program, name] = self._kernel(self._modules[program], program, name)
        if items:
            converted = tuple(_CONVERSIONS.get(type(value), _same)(value) for value in arguments)
            self._launch(self._kernels[program, name], program, ceil_div(items, program.threads), converted)

    def filling(self, items: int) -> int:
        """The threads for a kernel that strides over its items: enough to fill the device."""
        return min(items, self.capabilities.processors * 4096)

    def empty(self, shape: tuple[int, ...] | int, dtype: npt.DTypeLike) -> Buffer:
        shape, dtype = (shape,) if isinstance(shape, int) else shape, np.dtype(dtype)
        return Buffer(self._allocate(max(_bytes(shape, dtype), 16)), shape, dtype)

    def zeros(self, shape: tuple[int, ...] | int, dtype: npt.DTypeLike) -> Buffer:
        buffer = self.empty(shape, dtype)
        if size := _bytes(buffer.shape, buffer.dtype):
            self._clear(buffer.memory, size)
        return buffer

    def upload(self, array: np.ndarray) -> Buffer:
        """An array from `host_array` must stay as it is until the next `download`."""
        buffer = self.empty(array.shape, array.dtype)
        if array.size:
            self._write(buffer.memory, np.ascontiguousarray(array))
        return buffer

    def download(self, buffer: Buffer) -> np.ndarray:
        """Waits for the work before it."""
        array = self.host_array(buffer.shape, buffer.dtype)
        if array.size:
            self._read(buffer.memory, array)
        return array

    def host_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.empty(shape, dtype)

    @abstractmethod
    def _using(self, queue: Any) -> AbstractContextManager[object]: ...

    @abstractmethod
    def _compile(self, program: Program) -> Any: ...

    @abstractmethod
    def _kernel(self, module: Any, program: Program, name: str) -> Any: ...

    @abstractmethod
    def _launch(self, kernel: Any, program: Program, groups: int, arguments: tuple[Any, ...]) -> None: ...

    @abstractmethod
    def _allocate(self, size: int) -> Any: ...

    @abstractmethod
    def _clear(self, memory: Any, size: int) -> None: ...

    @abstractmethod
    def _write(self, memory: Any, array: np.ndarray) -> None: ...

    @abstractmethod
    def _read(self, memory: Any, array: np.ndarray) -> None: ...


def streams_for(memory: int) -> int:
    """Two chunks in flight keep a GPU busy while one waits for the host. A third helps where there is room."""
    return 3 if memory >= 24 * 2**30 else 2


def out_of_memory(device: Device) -> DeviceMemoryError:
    return DeviceMemoryError(f"a chunk does not fit the memory of {device.name}: lower compute.chunk")


def _bytes(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


@lru_cache(maxsize=1024)
def _vec(value: Vec) -> np.ndarray:
    return np.array([value], _VEC)


def _same(value: Any) -> Any:
    return value


_CONVERSIONS: dict[type, Any] = {Buffer: lambda buffer: buffer.memory, int: np.int32, bool: np.int32, tuple: _vec}
