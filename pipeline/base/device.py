"""What a worker says of its device."""

from dataclasses import dataclass, field
from typing import Literal

DeviceKind = Literal["cuda", "opencl", "cpu"]
DeviceChoice = Literal["auto", "cuda", "opencl", "cpu"]

OPENCL_DEVICE = "SEAMFREE_OPENCL_DEVICE"  # the variable that numbers a worker's OpenCL device, GPUs first


@dataclass(frozen=True)
class Device:
    kind: DeviceKind
    name: str
    memory: int | None = None  # bytes of its own; None where it computes in the host's memory
    streams: int = 1  # how many chunks are in that memory at once
    reason: str = field(default="", compare=False)  # why `auto` passed over a GPU that seems to be there


@dataclass(frozen=True)
class Hardware:
    """One worker, and how many there are."""

    device: Device
    threads: int
    memory: int  # bytes of host memory
    workers: int = 1


class UnavailableError(Exception):
    """A kind of device cannot be used here. The message says why."""


class AbsentError(UnavailableError):
    """The machine shows no sign of such a device, which is nothing to tell the user of a laptop."""
