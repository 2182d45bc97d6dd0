"""Dask's settings, logging and GPU monitor, as every process of a cluster sets them up."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from distributed.diagnostics import nvml

ALLOWED_CRASHES = 5  # a worker's crash counts against every task that it had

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
