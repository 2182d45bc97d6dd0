"""A Dask cluster on this machine. It listens on loopback alone, and where tasks travel over a port, with TLS."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dask
from distributed import Client, Nanny, Scheduler, Security, SpecCluster, Worker

from pipeline.cluster.dask_executor import DaskExecutor
from pipeline.cluster.resources import allowed_cores
from pipeline.config.compute import ClusterConfig, ComputeConfig

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
SETTINGS = {
    "distributed.worker.profile.enabled": False,  # the sampling profiler takes the GIL a hundred times a second
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**30,  # each chunk reuses the last one's memory
}


@contextmanager
def local_cluster(compute: ComputeConfig, cluster: ClusterConfig) -> Iterator[DaskExecutor]:
    """One worker runs inside this process, which spares the imports of another. More are separate processes."""
    count = 1 if compute.workers == "auto" else compute.workers
    threads = max(allowed_cores() // count, 1) if compute.threads == "auto" else compute.threads
    security = Security.temporary() if count > 1 else Security()
    network: dict[str, Any] = {"protocol": "tls", "host": LOOPBACK} if count > 1 else {"protocol": "inproc"}
    # Tasks keep nothing in a worker, so it has nothing to spill, and pausing it at a memory limit would free nothing.
    options = {
        "nthreads": threads,
        "memory_limit": 0,
        "dashboard_address": f"{LOOPBACK}:0",
        "security": security,
        **network,
    }
    worker = (
        {"cls": Nanny, "options": options | {"silence_logs": logging.ERROR}}
        if count > 1
        else {"cls": Worker, "options": options}
    )
    served = {"dashboard": cluster.dashboard is not None, "dashboard_address": cluster.dashboard or f"{LOOPBACK}:0"}
    scheduler = {"cls": Scheduler, "options": {"port": 0, "security": security, **served, **network}}
    with dask.config.set(SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Port .* is already in use")
        with (
            SpecCluster(
                dict.fromkeys(range(count), worker), scheduler, security=security, silence_logs=logging.ERROR
            ) as spec,
            Client(spec, set_as_default=False) as client,
        ):
            if cluster.dashboard is not None:
                host = cluster.dashboard.rpartition(":")[0]
                log.info("dashboard: http://%s:%d/status", host, spec.scheduler.http_server.port)
            yield DaskExecutor(client, count)
