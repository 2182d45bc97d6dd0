"""A stand-in for CuPy on a machine with two GPUs. It asserts that no call mixes them, and runs kernels on OpenCL."""

import ctypes
import threading
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA status {status}")
        self.status = status


class OutOfMemoryError(MemoryError):
    pass


class FakeCupy:
    """Stands for the module. Tests change its attributes to describe other machines."""

    def __init__(self, opencl):
        self.__spec__ = ModuleSpec("cupy", None)
        self.opencl = opencl  # a runtime
        self.capability, self.nvrtc_version, self.targets, self.driver_version = (9, 0), (13, 0), (75, 90, 120), 13000
        self.status_of_driver = self.status_of_context = 0
        self.contexts, self.launches = set(), []  # the GPUs that were opened, and the GPU of each launch
        self.thread = threading.local()
        runtime = SimpleNamespace(
            CUDARuntimeError=CUDARuntimeError,
            getDevice=lambda: self.gpu,
            setDevice=self.set_device,
            getDeviceProperties=self.properties,
            driverGetVersion=lambda: self.driver_version,
            memGetInfo=lambda: (self.set_device(self.gpu), 2**33, 2**33)[1:],
        )
        self.cuda = SimpleNamespace(
            runtime=runtime,
            driver=SimpleNamespace(CUDADriverError=CUDARuntimeError, ctxGetCurrent=lambda: len(vars(self.thread))),
            nvrtc=SimpleNamespace(getVersion=lambda: self.nvrtc_version, getSupportedArchs=lambda: self.targets),
            memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
            Device=lambda gpu: Device(self, gpu),
            Stream=lambda non_blocking: Stream(self),
            get_current_stream=lambda: SimpleNamespace(done=True, synchronize=lambda: None),
            alloc_pinned_memory=lambda size: self.set_device(self.gpu) or bytearray(size),
        )

    @property
    def gpu(self):
        return getattr(self.thread, "gpu", 0)

    def set_device(self, gpu):
        """As in CUDA 12 and later, it opens a context."""
        if self.status_of_context:
            raise CUDARuntimeError(self.status_of_context)
        self.thread.gpu = gpu
        self.contexts.add(gpu)

    def properties(self, gpu):
        if self.status_of_driver:
            raise CUDARuntimeError(self.status_of_driver)
        limits, (major, minor) = self.opencl.capabilities, self.capability
        sizes = {"sharedMemPerBlockOptin": limits.shared_bytes, "maxThreadsPerBlock": limits.group_threads}
        return {"name": b"GPU %d" % gpu, "major": major, "minor": minor, "multiProcessorCount": 2, **sizes}

    def asarray(self, values):
        array = np.array(values).view(ndarray)
        array.cupy, array.gpu = self, self.gpu
        return array

    def empty(self, size, dtype):
        return self.asarray(np.empty(size, dtype))

    def get_default_memory_pool(self):
        return SimpleNamespace(free_all_blocks=lambda: None)

    def RawModule(self, code):
        """`code` is a `Program`: the fixture skips its conversion to text."""
        gpu = self.gpu
        return SimpleNamespace(get_function=lambda name: Kernel(self, gpu, code, name))


class Device:
    def __init__(self, cupy, gpu):
        self.cupy, self.id = cupy, gpu

    def __enter__(self):
        self.previous = self.cupy.gpu
        self.cupy.set_device(self.id)

    def __exit__(self, *_):
        self.cupy.set_device(self.previous)


class Stream:
    def __init__(self, cupy):
        self.cupy, self.gpu = cupy, cupy.gpu

    def __enter__(self):
        assert self.cupy.gpu == self.gpu

    def __exit__(self, *_):
        assert self.cupy.gpu == self.gpu


class Kernel:
    def __init__(self, cupy, gpu, program, name):
        self.cupy, self.gpu, self.program = cupy, gpu, program
        self.compiled, _ = cupy.opencl._load(program, name)

    def __call__(self, groups, threads, arguments, shared_mem):
        opencl, arrays = self.cupy.opencl, {i: each for i, each in enumerate(arguments) if isinstance(each, ndarray)}
        assert {self.cupy.gpu, *(array.gpu for array in arrays.values())} == {self.gpu}
        self.cupy.launches.append(self.gpu)
        with opencl.stream():
            buffers = {i: opencl.upload(array.get()) for i, array in arrays.items()}
            passed = [buffers[i].memory if i in buffers else each for i, each in enumerate(arguments)]
            opencl._launch(self.compiled, self.program, groups[0], passed)
            for i, buffer in buffers.items():
                arrays[i][...] = opencl.download(buffer)


class ndarray(np.ndarray):
    __module__ = "cupy"

    def __array_finalize__(self, source):
        if isinstance(source, ndarray):
            self.cupy, self.gpu = source.cupy, source.gpu
            assert self.base is not None or self.cupy.gpu == self.gpu  # only a view needs no work on the GPU

    def __array_function__(self, function, types, arguments, options):
        assert function is np.asarray
        return self.cupy.asarray(*arguments)

    @property
    def device(self):
        return Device(self.cupy, self.gpu)

    @property
    def data(self):
        assert self.cupy.gpu == self.gpu
        address = self.ctypes.data
        return SimpleNamespace(
            memset_async=lambda value, size: ctypes.memset(address, value, size),
            copy_from_host_async=lambda host, size: ctypes.memmove(address, host, size),
            copy_to_host_async=lambda host, size: ctypes.memmove(host, address, size),
        )

    def get(self):
        assert self.cupy.gpu == self.gpu
        return self.view(np.ndarray).copy()
