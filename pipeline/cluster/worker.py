"""The Dask worker, the functions that run on it, and how every process of a cluster sets Dask up."""

import asyncio
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from distributed import Worker, get_worker
from distributed.diagnostics import nvml

from pipeline.backends import get_backend, why_unavailable
from pipeline.base import compiling
from pipeline.base.device import DeviceChoice, DeviceKind, Hardware
from pipeline.base.errors import RunError, UserError
from pipeline.base.idle_threads import IdleThreads
from pipeline.base.machine import allowed_memory
from pipeline.cluster.dashboard import PrivatePages
from pipeline.cluster.launch import LOOPBACK, Origin
from pipeline.cluster.resources import WorkerSlot

ALLOWED_CRASHES = 5  # a worker's crash counts against every task that it had
CALLER = "caller"  # the resource of a worker that calls a user's function

SETTINGS = {
    "distributed.worker.profile.enabled": False,  # the sampling profiler takes the GIL a hundred times a second
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.interval": "500ms",  # at 20 ms, timing the idle event loop takes a twentieth of a core
    "distributed.scheduler.allowed-failures": ALLOWED_CRASHES,
    "distributed.worker.use-file-locking": False,  # each node has its own folder, maybe on a filesystem with no locks
}


@contextmanager
def dask_log_level(level: int) -> Iterator[None]:
    """Hide Dask's log lines below `level`. Dask sets its own level to INFO, whatever the caller has configured."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("distributed", "distributed.client", "distributed.gc")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(max(level, logger.level))
        yield


@contextmanager
def gpu_monitor_if_it_works() -> Iterator[None]:
    """Turn off Dask's GPU monitor if it cannot read this process's GPU. Its error would stop a scheduler or worker."""
    working = True
    try:
        if nvml.device_get_count():
            nvml.one_time()
            nvml.real_time()
    except Exception:  # any of NVML's errors, or Dask's own for an entry in CUDA_VISIBLE_DEVICES that it cannot parse
        working = False
    if working:
        yield
        return
    # Dask's setting for this has no effect once NVML is initialized.
    before, nvml.NVML_STATE = nvml.NVML_STATE, nvml.NVMLState.DISABLED_CONFIG
    try:
        yield
    finally:
        nvml.NVML_STATE = before


class SlotWorker(PrivatePages, Worker):
    """A Dask worker in a `WorkerSlot`. It has no memory limit, since tasks leave no data that it could spill."""

    def __init__(self, address: str, slot: WorkerSlot, origin: Origin, **options: Any) -> None:
        options["resources"] = {CALLER: slot.threads} if slot.calls else {}
        super().__init__(address, nthreads=slot.threads, memory_limit=0, dashboard_address=f"{LOOPBACK}:0", **options)
        self.slot = slot
        self.idle_threads = IdleThreads(slot.threads)
        self.startup_information["origin"] = lambda _: asdict(origin)


@dataclass(frozen=True)
class Probed:
    """What a worker got when it opened a device."""

    host: str
    hardware: Hardware


@dataclass(frozen=True)
class Unfit:
    """A worker's answer, in place of a result, when it cannot open the device that the run uses."""

    address: str
    host: str
    reason: str


@dataclass(frozen=True)
class Failure:
    """An expected error, returned as a task's result. If it were raised, the worker would log it with a traceback."""

    error: Exception

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle calls an error's class with its `args`, which fails if `__init__` takes other arguments."""
        if isinstance(self.error, OSError):
            return Failure, (self.error,)
        return _restore_failure, (type(self.error), self.error.args, vars(self.error))


def _restore_failure(kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Failure:
    error = kind.__new__(kind, *args)
    vars(error).update(attributes)
    return Failure(error)


def run_task(kind: DeviceKind | None, topic: str, task: Callable[[Any, Any], Any], context: Any, item: Any) -> Any:
    """Run a task, if this worker can open the run's `kind` of device. Returns its result, `Unfit` or `Failure`.

    Meanwhile, events under the `topic` tell the client when this process compiles.
    """
    worker = get_worker()
    name = f"{worker.address} {threading.get_ident()}"
    with compiling.HERE.watched(lambda is_compiling: worker.log_event(topic, (name, is_compiling))):
        return _run_task(worker, kind, task, context, item)


def _run_task(worker: Worker, kind: DeviceKind | None, task: Callable[[Any, Any], Any], context: Any, item: Any) -> Any:
    if kind is not None:
        try:
            get_backend(kind)
        except UserError as error:
            return Unfit(worker.address, _host(), str(error))
    try:
        # An external worker does not lend its idle threads, since other clients may need them.
        return worker.idle_threads.run(task, context, item) if isinstance(worker, SlotWorker) else task(context, item)
    except (UserError, RunError, OSError) as error:
        error.__cause__ = error.__context__ = None
        return Failure(error.with_traceback(None))


async def probe(choice: DeviceChoice, dask_worker: Worker) -> Probed | Unfit:
    """Open a device, for `Client.run`. The work has a thread of its own, so a busy worker answers too."""
    return await asyncio.to_thread(_probe, choice, dask_worker)


def _probe(choice: DeviceChoice, worker: Worker) -> Probed | Unfit:
    if isinstance(worker, SlotWorker):
        slot = worker.slot
    else:
        slot = WorkerSlot(worker.state.nthreads, worker.memory_manager.memory_limit or allowed_memory())
    try:
        device = get_backend("cpu" if choice == "auto" and slot.cpu_reason else choice).device
    except UserError as error:
        return Unfit(worker.address, _host(), str(error))
    if choice == "auto" and device.kind == "cpu":
        reason = slot.cpu_reason or device.reason or (slot.expects_gpu and why_unavailable("cuda"))
        device = replace(device, reason=reason or "")
    return Probed(_host(), slot.hardware(device))


def _host() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()
