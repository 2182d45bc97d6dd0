"""Start the cluster that a config asks for."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from pipeline.cluster.executor import Executor
from pipeline.cluster.launch import Launcher, NodeSpec, ProcessLauncher, machine_count, srun_commands
from pipeline.cluster.resources import JobRequest, plan_workers
from pipeline.cluster.startup import drop_early_node, wake_cuda
from pipeline.config import Config
from pipeline.config.compute import ClusterConfig, ComputeConfig

Start = Callable[[int], AbstractContextManager[Executor]]  # gives a cluster for about so many pixels

LARGE = 2**29  # pixels; on fewer, starting several workers for each GPU costs more than it gains


def is_host_bound(config: Config, pixels: int) -> bool:
    """Whether a run spends so long on its tables, which is work for the host, that it gains by more workers."""
    learns_rows = any(section and section.over != "pixels" for section in (config.kmeans, config.svm))
    if config.instances:  # a user's function needs the threads of its one worker
        return pixels >= LARGE and not config.instances.function
    return pixels >= 4 * LARGE and bool(config.objects or learns_rows)


def pixels_for_workers(config: Config, pixels: int) -> int:
    """Give the size by which to plan a run's workers. For several calls at once, one has all threads of a GPU."""
    return 0 if config.instances and config.instances.function and config.compute.calls > 1 else pixels


def choose_launcher(
    compute: ComputeConfig, cluster: ClusterConfig, large: bool, host_bound: bool = False
) -> Launcher | None:
    """The launcher for `cluster.kind`. None for an external cluster, and for one worker in this process."""
    compute = compute.model_copy(update={"scratch": None})  # nodes do not need the path, and it may not be valid JSON
    node_spec = NodeSpec(compute=compute, large=large, host_bound=host_bound, interface=cluster.interface)
    if cluster.kind != "local":
        drop_early_node()
    if cluster.kind == "external":
        return None
    if cluster.kind == "local":
        slots = plan_workers(compute, large, host_bound=host_bound)
        if (len(slots) == 1 and slots[0].default_device) or not hasattr(os, "fork"):
            drop_early_node()
            wake_cuda(compute.device)
            return None
        return ProcessLauncher([[]], NodeSpec(compute=compute, large=large, slots=tuple(slots)), remote=False)
    if cluster.kind == "allocation":
        nodes = machine_count()
        return ProcessLauncher(srun_commands(), node_spec, nodes)
    from dask.utils import parse_bytes  # a local node must not wait for the import of Dask

    from pipeline.cluster.jobs import JobLauncher

    job = JobRequest(cluster.cores, parse_bytes(cluster.memory), cluster.gpus)
    return JobLauncher(cluster, node_spec.model_copy(update={"job": job}))


@contextmanager
def start_cluster(
    compute: ComputeConfig, cluster: ClusterConfig, pixels: int, host_bound: bool = False
) -> Iterator[Executor]:
    """Start a cluster for a run of about this many pixels, and stop it when the block ends."""
    with ExitStack() as stack:
        launcher = choose_launcher(compute, cluster, pixels >= LARGE, host_bound)
        if launcher is not None:
            stack.callback(launcher.stop)
            launcher.prepare()
        # Dask is imported after the node has started, so that both processes load their libraries at once.
        from pipeline.cluster.scheduler import connect

        yield stack.enter_context(connect(compute, cluster, launcher))
