"""The Dask worker, its settings, and the functions that run on it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed import Worker, get_worker

from pipeline.backends import get_backend
from pipeline.base.device import DeviceChoice, Hardware
from pipeline.base.errors import UserError
from pipeline.base.idle_threads import IdleThreads
from pipeline.base.machine import allowed_memory
from pipeline.cluster.launch import LOOPBACK
from pipeline.cluster.resources import WorkerSlot

SETTINGS = {
    "distributed.worker.profile.enabled": False,  # the sampling profiler takes the GIL a hundred times a second
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.interval": "500ms",  # at 20 ms, timing the idle event loop takes a twentieth of a core
    "distributed.scheduler.allowed-failures": 5,  # a worker's death counts against every task that it had
}


class SlotWorker(Worker):
    """A Dask worker in a `WorkerSlot`. It has no memory limit, since tasks leave no data that it could spill."""

    def __init__(self, address: str, slot: WorkerSlot, **options: Any) -> None:
        super().__init__(address, nthreads=slot.threads, memory_limit=0, dashboard_address=f"{LOOPBACK}:0", **options)
        self.slot, self.idle_threads = slot, IdleThreads(slot.threads)


def warm_up(choice: DeviceChoice) -> None:
    """Open the device and load numba, at the same time, before the first task needs them."""

    def open_device() -> None:
        with suppress(UserError):  # the probe reports it
            get_backend(choice)

    threading.Thread(target=open_device).start()
    from pipeline.base.jit import load_numba

    load_numba()


def run_task(task: Callable[..., Any], *arguments: Any) -> Any:
    """Run a task. It may use a `SlotWorker`'s idle threads, but not an external worker's, which others may need."""
    worker = get_worker()
    return worker.idle_threads.run(task, *arguments) if isinstance(worker, SlotWorker) else task(*arguments)


def probe(choice: DeviceChoice, _: object) -> Hardware:
    """A task that returns its worker's device, threads and memory."""
    worker, device = get_worker(), get_backend(choice).device
    if isinstance(worker, SlotWorker):
        return worker.slot.hardware(device)
    return Hardware(device, worker.state.nthreads, worker.memory_manager.memory_limit or allowed_memory())
