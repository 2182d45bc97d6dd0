"""The GPUs that this process may use, and how a machine's cores and GPUs are divided among its workers."""

import os
from dataclasses import dataclass, replace
from importlib.util import find_spec

from pipeline.base.device import OPENCL_DEVICE, Device, Hardware
from pipeline.base.machine import allowed_cores, allowed_memory
from pipeline.config.compute import ComputeConfig

_THREADS_ON_A_GPU = 4  # for each worker; more threads would wait for the GIL while they decode tiles
_GPU_BYTES = 8 * 2**30  # the least GPU memory for each of several workers on one GPU


@dataclass(frozen=True)
class WorkerSlot:
    """One worker's share of a machine."""

    environment: dict[str, str]  # the variables that select its device
    threads: int
    on_device: int  # how many workers use its device
    on_machine: int  # how many workers the machine has

    def hardware(self, device: Device) -> Hardware:
        """This worker's share of the device and of the host's memory."""
        memory = device.memory and device.memory // self.on_device
        return Hardware(
            replace(device, memory=memory), self.threads, allowed_memory() // self.on_machine, self.on_machine
        )


def cuda_gpus() -> dict[str, int]:
    """The NVIDIA GPUs that this process may use: entries for CUDA_VISIBLE_DEVICES, with free bytes (0 if unknown).

    An inherited entry (a number, a UUID or a MIG id) is kept as it is. No CUDA context is opened.
    """
    sizes = _installed_gpus()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return sizes
    entries = [entry.strip() for entry in visible.split(",")]
    # CUDA stops at the first entry that is not valid, such as -1 or SLURM's NoDevFiles.
    stop = next((i for i, e in enumerate(entries) if not (e.isdecimal() or e.startswith(("GPU-", "MIG-")))), None)
    return {entry: 0 if entry.startswith("MIG-") else min(sizes.values(), default=0) for entry in entries[:stop]}


def _installed_gpus() -> dict[str, int]:
    if find_spec("cupy") is None or find_spec("pynvml") is None:
        return {}
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return {pynvml.nvmlDeviceGetUUID(handle): pynvml.nvmlDeviceGetMemoryInfo(handle).free for handle in handles}
    except pynvml.NVMLError:
        return {}


def _opencl_gpus() -> dict[str, int]:
    if find_spec("pyopencl") is None:
        return {}
    from pipeline.backends.gpu.opencl import list_devices

    return {str(number): device.global_mem_size for number, device in enumerate(list_devices(gpu_only=True))}


def plan_workers(compute: ComputeConfig, large: bool, cores: int | None = None) -> list[WorkerSlot]:
    """Plan this machine's workers: one for the CPU, or one for each GPU, or several for each if the run is `large`."""
    cores = cores or allowed_cores()
    variable, gpus = "CUDA_VISIBLE_DEVICES", cuda_gpus() if compute.device in ("auto", "cuda") else {}
    if not gpus and compute.device in ("auto", "opencl"):
        variable, gpus = OPENCL_DEVICE, _opencl_gpus()
    devices = [{variable: entry} for entry in gpus] or [{}]
    if compute.workers != "auto":
        count = compute.workers
    elif gpus and large:
        count = len(gpus) * max(min(cores // len(gpus) // _THREADS_ON_A_GPU, min(gpus.values()) // _GPU_BYTES), 1)
    else:
        count = len(devices)
    slots = []
    for number in range(count):
        threads = max(len(range(number, cores, count)), 1) if compute.threads == "auto" else compute.threads
        device = number % len(devices)
        slots.append(WorkerSlot(devices[device], threads, len(range(device, count, len(devices))), count))
    return slots
