"""How a machine's cores, memory and GPUs are divided among its workers."""

import logging
from dataclasses import dataclass, field, replace

from pipeline.base.device import Device, Hardware
from pipeline.base.machine import allowed_cores, allowed_memory
from pipeline.cluster.gpus import Gpu, find_gpus, granted_gpus
from pipeline.config.compute import ComputeConfig

log = logging.getLogger(__name__)

_THREADS_ON_A_GPU = {False: 4, True: 2}  # of a worker, by whether the host bounds the run; more would wait for the GIL
_GPU_BYTES = 8 * 2**30  # the least GPU memory for each of several workers on one GPU


@dataclass(frozen=True)
class JobRequest:
    """What a submitted job asked for. The job's node uses no more, even if the scheduler does not enforce that."""

    cores: int
    memory: int  # bytes
    gpus: int


@dataclass(frozen=True)
class WorkerSlot:
    """One worker's share of a machine."""

    threads: int
    memory: int  # bytes of host memory
    environment: dict[str, str] = field(default_factory=dict)  # the variables that select its device
    default_device: bool = True  # whether a process gets that device without those variables
    on_device: int = 1  # how many workers use its device
    on_machine: int = 1  # how many workers the machine has
    expects_gpu: bool = False  # if so, and `auto` gives it the CPU, the run says why
    calls: bool = True  # whether it calls a user's function, which each caller loads on its GPU
    cpu_reason: str = ""  # why `auto` must not use the GPUs that the worker can see

    def hardware(self, device: Device) -> Hardware:
        """This worker's share of the device and of the host."""
        memory = device.memory and device.memory // self.on_device
        return Hardware(replace(device, memory=memory), self.threads, self.memory, self.on_machine)


def plan_workers(
    compute: ComputeConfig, large: bool, job: JobRequest | None = None, host_bound: bool = False
) -> list[WorkerSlot]:
    """Plan this machine's workers: one for the CPU, or one for each GPU, or several for each if the run is `large`."""
    cores = allowed_cores()
    memory = allowed_memory()
    gpus = find_gpus(compute.device)
    cpu_reason = ""
    if job is not None:
        cores = min(cores, job.cores)
        memory = min(memory, job.memory)
        if gpus and granted_gpus() is None:  # the scheduler did not say which GPUs are ours
            if job.gpus:
                gpus = sorted(gpus, key=lambda gpu: -gpu.memory)[: job.gpus]
            elif compute.device == "auto":
                gpus = []
                cpu_reason = "the job did not ask for a GPU: set cluster.gpus"
    most = max(cores // _THREADS_ON_A_GPU[host_bound], min(cores // 2, 2)) if large else 0
    devices = _device_of_each_worker(compute, gpus or [Gpu({}, 0, default=True)], most)
    count = len(devices)
    return [
        WorkerSlot(
            threads=max(len(range(number, cores, count)), 1) if compute.threads == "auto" else compute.threads,
            memory=memory // count,
            environment=device.environment,
            default_device=device.default,
            on_device=devices.count(device),
            on_machine=count,
            expects_gpu=bool(gpus or (job and job.gpus)),
            calls=compute.workers != "auto" or devices.index(device) == number,
            cpu_reason=cpu_reason,
        )
        for number, device in enumerate(devices)
    ]


def _device_of_each_worker(compute: ComputeConfig, devices: list[Gpu], most: int) -> list[Gpu]:
    """Deal out the devices. With `compute.workers: auto`, each gets as many workers as fit, up to `most` in all."""
    if compute.workers == "auto":
        counts = [max(min(most // len(devices), device.memory // _GPU_BYTES), 1) for device in devices]
    else:
        counts = [len(range(number, compute.workers, len(devices))) for number in range(len(devices))]
    chosen = [
        device
        for turn in range(max(counts))
        for device, count in zip(devices, counts, strict=True)
        if turn < count and not (turn and device.exclusive)
    ]
    if compute.workers not in ("auto", len(chosen)):
        log.warning("compute.workers is lowered to %d: a GPU in exclusive-process mode takes one worker", len(chosen))
    return chosen
