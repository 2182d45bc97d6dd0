"""Tasks that tests run on workers in other processes. Importing this module is quick."""

import errno
import os
import signal
import time
import uuid
from dataclasses import replace
from types import SimpleNamespace

from pipeline.base.device import Device
from pipeline.base.errors import RunError, SetupError, UserError
from pipeline.cluster import worker


class DamagedError(RunError):
    def __init__(self, stage, *, index):
        super().__init__(f"{stage} {index} is damaged")
        self.stage, self.index = stage, index


def fail(_, kind):
    raise {
        "run": DamagedError("merge", index=3),
        "user": UserError("no such key"),
        "setup": SetupError("cannot write"),
        "disk": OSError(errno.ENOSPC, "No space left", "/a/file"),
    }[kind]


def crash(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def process_id(*_):
    time.sleep(0.01)
    return os.getpid()


def kill_own_job_once(marks, number):
    """Leaves a mark for each call. The first call with 3 waits for the other three, and kills its process group."""
    first = not list(marks.glob(f"{number} *"))
    (marks / f"{number} {uuid.uuid4().hex}").touch()
    if number == 3 and first:
        time.sleep(0.5)  # the client fetches the other results
        os.killpg(0, signal.SIGKILL)
    return number * number


def pretend(host, gpu_memory, host_memory=None, dask_worker=None):
    """Give this worker's process a name, and a CUDA GPU with this much memory, or with None a GPU that fails."""

    def get_backend(choice):
        if choice != "cpu" and gpu_memory:
            return SimpleNamespace(device=Device("cuda", f"GPU of {host}", gpu_memory))
        if choice == "cuda":
            raise SetupError("compute.device is cuda, but the GPU fell off the bus")
        return SimpleNamespace(device=Device("cpu", "a CPU"))

    os.environ["SLURMD_NODENAME"], worker.get_backend = host, get_backend
    if host_memory:
        dask_worker.slot = replace(dask_worker.slot, memory=host_memory)
    return os.getpid()
