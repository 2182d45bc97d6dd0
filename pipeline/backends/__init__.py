"""Back ends: the kernels of each kind of device, behind the interface in `algorithms.backend`."""

import dataclasses
import shutil
import threading
from functools import cache
from typing import TYPE_CHECKING

from pipeline.base.device import AbsentError, DeviceChoice, DeviceKind, UnavailableError
from pipeline.base.errors import SetupError

if TYPE_CHECKING:
    from pipeline.algorithms.backend import Backend

_OPENING = threading.Lock()


def get_backend(choice: DeviceChoice) -> "Backend":
    """This process's back end. `auto` takes CUDA, then an OpenCL GPU, then the CPU; a named kind never falls back."""
    with _OPENING:
        return _choose(choice)


def why_unavailable(kind: DeviceKind) -> str | None:
    """Why this process cannot use a kind of device, or None if it can."""
    try:
        with _OPENING:
            _open(kind, gpu_only=False)
    except UnavailableError as error:
        return str(error)
    return None


@cache
def _choose(choice: DeviceChoice) -> "Backend":
    errors: list[UnavailableError] = []
    for kind in ("cuda", "opencl", "cpu") if choice == "auto" else (choice,):
        try:
            backend = _open(kind, gpu_only=choice == "auto" and kind == "opencl")
        except UnavailableError as error:
            errors.append(error)
        else:
            if reasons := [str(error) for error in errors if not isinstance(error, AbsentError)]:
                backend.device = dataclasses.replace(backend.device, reason="; ".join(reasons))
            return backend
    raise SetupError(f"compute.device is {choice}, but {errors[0]}")


@cache
def _open(kind: str, gpu_only: bool) -> "Backend":
    """Each kind's libraries are imported here: they are slow to load, and those of GPUs are optional."""
    if kind == "cpu":
        from pipeline.backends.cpu import CpuBackend

        return CpuBackend()
    from pipeline.backends.gpu import GpuBackend

    if kind == "cuda":
        failure = UnavailableError if shutil.which("nvidia-smi") else AbsentError  # it comes with NVIDIA's driver
        try:
            from pipeline.backends.gpu.cuda import CudaRuntime

            return GpuBackend(CudaRuntime())
        except ImportError as error:
            raise failure(f"CuPy is missing ({error}): install the cuda12 or cuda13 extra") from error
        except UnavailableError as error:
            raise failure(str(error)) from error
    try:
        from pipeline.backends.gpu.opencl import OpenClRuntime
    except ImportError as error:
        raise AbsentError(f"pyopencl is missing ({error}): install the opencl extra") from error
    return GpuBackend(OpenClRuntime(gpu_only))
