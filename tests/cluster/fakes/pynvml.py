"""A stand-in for NVIDIA's management library. The variable FAKE_NVML describes the machine, as JSON.

That is a list with a dict for each GPU, of `free` (GiB), `mode`, `users` and `broken`; or "mismatch" for a driver that
does not match the library.
"""

import json
import os
from types import SimpleNamespace

NVML_COMPUTEMODE_PROHIBITED, NVML_COMPUTEMODE_EXCLUSIVE_PROCESS = 2, 3


class NVMLError(Exception):
    pass


NVMLError_LibraryNotFound, NVMLError_DriverNotLoaded, NVMLError_Unknown, NVMLError_NotSupported = (
    type(name, (NVMLError,), {}) for name in ("LibraryNotFound", "DriverNotLoaded", "Unknown", "NotSupported")
)


def _gpus():
    return json.loads(os.environ["FAKE_NVML"])


def nvmlInit():
    if _gpus() == "mismatch":
        raise NVMLError("Driver/library version mismatch")


def nvmlDeviceGetCount():
    return len(_gpus())


def nvmlDeviceGetHandleByIndex(number):
    if not 0 <= number < len(_gpus()) or _gpus()[number].get("broken"):
        raise NVMLError("GPU is lost")
    return {"uuid": f"GPU-{number}0000000", "free": 80, "mode": 0, "users": []} | _gpus()[number]


def nvmlDeviceGetHandleByUUID(uuid):
    for gpu in map(nvmlDeviceGetHandleByIndex, range(len(_gpus()))):
        if gpu["uuid"] == os.fsdecode(uuid):
            return gpu
    raise NVMLError("Not Found")


def nvmlDeviceGetUUID(gpu):
    return gpu["uuid"]


def nvmlDeviceGetName(gpu):
    return "Pretend GPU"


def nvmlDeviceGetMemoryInfo(gpu):
    return SimpleNamespace(free=gpu["free"] * 2**30, used=(80 - gpu["free"]) * 2**30, total=80 * 2**30)


def nvmlDeviceGetUtilizationRates(gpu):
    return SimpleNamespace(gpu=0)


def nvmlDeviceGetComputeMode(gpu):
    return gpu["mode"]


def nvmlDeviceGetComputeRunningProcesses(gpu):
    return [SimpleNamespace(pid=pid) for pid in gpu["users"]]
