"""Back ends: the kernels of each kind of device, behind the interface in `base`."""

import dataclasses
import threading
from functools import cache
from typing import TYPE_CHECKING

from pipeline.backends.device import DeviceChoice, UnavailableError
from pipeline.errors import SetupError

if TYPE_CHECKING:
    from pipeline.backends.base import Backend

_OPENING = threading.Lock()


def get_backend(choice: DeviceChoice) -> "Backend":
    """This process's back end. `auto` takes CUDA, then an OpenCL GPU, then the CPU; a named kind never falls back."""
    with _OPENING:
        return _choose(choice)


@cache
def _choose(choice: DeviceChoice) -> "Backend":
    reasons: list[str] = []
    for kind in ("cuda", "opencl", "cpu") if choice == "auto" else (choice,):
        try:
            backend = _open(kind, gpu_only=choice == "auto" and kind == "opencl")
        except UnavailableError as error:
            reasons.append(str(error))
        else:
            if reasons:
                backend.device = dataclasses.replace(backend.device, reason="; ".join(reasons))
            return backend
    raise SetupError(f"compute.device is {choice}, but {reasons[0]}")


@cache
def _open(kind: str, gpu_only: bool) -> "Backend":
    if kind == "cpu":
        from pipeline.backends.cpu import CpuBackend

        return CpuBackend()
    from pipeline.backends.gpu import GpuBackend

    if kind == "cuda":
        try:
            from pipeline.backends.gpu.cuda import CudaRuntime
        except ImportError as error:
            raise UnavailableError(f"CuPy is missing ({error}): install the cuda12 or cuda13 extra") from error
        return GpuBackend(CudaRuntime())
    try:
        from pipeline.backends.gpu.opencl import OpenClRuntime
    except ImportError as error:
        raise UnavailableError(f"pyopencl is missing ({error}): install the opencl extra") from error
    return GpuBackend(OpenClRuntime(gpu_only))
