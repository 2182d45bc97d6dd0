"""Start a Dask scheduler, or join one. Whoever can reach a scheduler can run any code, so ours require TLS."""

import asyncio
import logging
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import dask
import distributed
from distributed import Client, SchedulerPlugin, Security, SpecCluster, performance_report
from distributed.utils import get_ip, get_ip_interface

from pipeline.base.errors import SetupError
from pipeline.base.machine import allowed_cores, allowed_memory
from pipeline.base.tokens import for_printing, new_token
from pipeline.cluster.dashboard import DashboardLoader, Scheduler
from pipeline.cluster.dask_executor import DaskExecutor
from pipeline.cluster.launch import LOOPBACK, Contact, Launcher, Origin, Roster
from pipeline.cluster.resources import WorkerSlot
from pipeline.cluster.startup import warm_up
from pipeline.cluster.worker import SETTINGS, SlotWorker, dask_log_level, gpu_monitor_if_it_works
from pipeline.config.compute import ClusterConfig, ComputeConfig
from pipeline.store.bucket import published, store_at
from pipeline.store.urls import Location, location

log = logging.getLogger(__name__)


class _RosterPlugin(SchedulerPlugin):
    """Keeps a roster up to date."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster

    def add_worker(self, scheduler: distributed.Scheduler, worker: str) -> None:
        self.roster.add(worker, Origin(**scheduler.workers[worker].extra["origin"]))

    def remove_worker(self, scheduler: distributed.Scheduler, worker: str, **_: Any) -> None:
        self.roster.remove(worker)


@contextmanager
def connect(
    compute: ComputeConfig, cluster: ClusterConfig, launcher: Launcher | None, client: Client | None = None
) -> Iterator[DaskExecutor]:
    """Give an executor on a new scheduler, to which the launcher's nodes connect, or on an external one.

    The caller's own `client` to an external one is left open.
    """
    is_own = client is None
    with ExitStack() as stack:
        stack.enter_context(dask.config.set({} if client else SETTINGS))
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="seamfree-dask-", ignore_cleanup_errors=True))
        if cluster.kind == "external":
            stack.enter_context(dask_log_level(logging.WARNING))
            client = client or stack.enter_context(_join(cluster))
            roster = None
            log.info("dashboard: %s", client.dashboard_link)
        else:
            stack.enter_context(dask_log_level(logging.CRITICAL))  # lost workers are reported in our own words
            stack.enter_context(gpu_monitor_if_it_works())
            roster = launcher.roster if launcher else Roster()
            token = new_token()
            spec = stack.enter_context(_start(compute, cluster, launcher, roster, folder, token))
            if launcher is not None:
                certificate, key = spec.security.tls_ca_file, spec.security.tls_worker_key
                launcher.start(Contact(address=spec.scheduler_address, certificate=certificate, key=key, token=token))
            client = stack.enter_context(Client(spec, set_as_default=False))
            if cluster.dashboard is not None:
                spec.scheduler.http_application.add_application(DashboardLoader(spec.scheduler))
                client.get_task_stream()  # starts recording, for a page that is opened later
                host = cluster.dashboard.rpartition(":")[0]
                address = f"http://{host}:{spec.scheduler.http_server.port}/{token}/status"
                log.info("dashboard: %s", stack.enter_context(for_printing(address, _log_streams())))
        if is_own:
            client.loop.asyncio_loop.set_exception_handler(_unless_timed_out)  # type: ignore[union-attr]
        if cluster.performance_report:
            stack.enter_context(_report(client, location(cluster.performance_report), folder))
        yield stack.enter_context(DaskExecutor(client, launcher, roster, cluster.timeout))


def _unless_timed_out(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Log an error of the event loop. Dask paces its messages by timeouts, one of which may pass as the loop stops."""
    if not isinstance(context.get("exception"), TimeoutError):
        loop.default_exception_handler(context)


def _log_streams() -> list[IO[str]]:
    """List the streams that a line of this module's log goes to."""
    loggers = (log, logging.getLogger("pipeline"), logging.root) if log.isEnabledFor(logging.INFO) else ()
    return [each.stream for logger in loggers for each in logger.handlers if isinstance(each, logging.StreamHandler)]


@contextmanager
def _report(client: Client, path: Location, folder: str) -> Iterator[None]:
    """Write Dask's performance report of the block, even if that fails. The file appears complete or not at all."""
    store_at(path.parent).create()
    draft = Path(folder, path.name)  # Dask compresses it if the name ends in .gz
    with client.as_current():
        report = performance_report(str(draft))
        report.__enter__()
        try:
            yield
        finally:
            report.__exit__(None, None, None)
            with published(path) as partial:
                shutil.copyfile(draft, partial)


def _join(cluster: ClusterConfig) -> Client:
    """Connect to an external scheduler. Credentials, if any, come from Dask's own configuration."""
    address = str(cluster.address)
    is_file = "://" not in address and not address.rpartition(":")[2].isdecimal()
    if is_file and not Path(address).is_file():
        raise SetupError(f"cluster.address {address} is neither a scheduler's address nor a file")
    place: dict[str, Any] = {"scheduler_file" if is_file else "address": address}
    try:
        return Client(**place, timeout=min(cluster.timeout, 10), set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(f"cannot join the scheduler at cluster.address {address}: {error}") from error


def _start(
    compute: ComputeConfig, cluster: ClusterConfig, launcher: Launcher | None, roster: Roster, folder: str, token: str
) -> SpecCluster:
    """Start a scheduler in this process, and also a worker if there is no launcher. Their files go in `folder`."""
    workers = {}
    if launcher is None:  # tasks stay in this process, so there is no port that needs TLS
        warm_up()
        security = Security()
        network = {"protocol": "inproc"}
        slot = WorkerSlot(allowed_cores() if compute.threads == "auto" else compute.threads, allowed_memory())
        options = {"slot": slot, "origin": Origin("local", 1), "security": security, "local_directory": folder}
        workers[0] = {"cls": SlotWorker, "options": options | network | {"token": token}}
    else:
        security = Security.temporary()
        network = {"protocol": "tls", "host": _host(cluster) if launcher.remote else LOOPBACK}
    # Even with no dashboard, Dask serves HTTP.
    served = {"dashboard": False, "dashboard_address": cluster.dashboard or f"{LOOPBACK}:0", "token": token}
    options = {"port": 0, "security": security, "local_directory": folder, "plugins": [_RosterPlugin(roster)]}
    scheduler = {"cls": Scheduler, "options": options | served | network}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Port .* is already in use")
        try:
            return SpecCluster(workers, scheduler, security=security, silence_logs=logging.CRITICAL)
        except RuntimeError as error:
            cause = error.__cause__.__cause__ if error.__cause__ else None
            if isinstance(cause, OSError):
                raise SetupError(
                    f"cannot open a port; check cluster.dashboard and cluster.interface: {cause}"
                ) from error
            raise


def _host(cluster: ClusterConfig) -> str:
    """The IP address at which other machines reach this one."""
    try:
        return get_ip_interface(cluster.interface) if cluster.interface else get_ip()
    except (OSError, ValueError) as error:
        raise SetupError(f"cluster.interface: {error}") from error
