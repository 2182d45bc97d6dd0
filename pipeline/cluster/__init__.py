"""Dask clusters: starting them, and running tasks on them. No other package does either.

Except for the kind `external`, a cluster is a Dask scheduler in the command's process and a *node* on each machine. A
node (`pipeline.cluster.node`) is a process that starts that machine's workers. The kinds differ only in the *launcher*
that starts the nodes. A local run with one worker needs no node: the worker runs in the command's process.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.cluster.dask_executor import DaskExecutor
    from pipeline.cluster.executor import Executor
    from pipeline.config import Config
    from pipeline.config.compute import ClusterConfig, ComputeConfig

Start = Callable[[int], AbstractContextManager["Executor"]]  # gives a cluster for about so many pixels

LARGE = 2**29  # pixels; on fewer, starting several workers for each GPU costs more than it gains


def is_host_bound(config: "Config", pixels: int) -> bool:
    """Whether a run spends so long on its regions, which is work for the host, that it gains by more workers."""
    learns_rows = any(section and section.over != "pixels" for section in (config.kmeans, config.svm))
    return pixels >= 4 * LARGE and bool(config.objects or learns_rows)


@contextmanager
def start_cluster(
    compute: "ComputeConfig", cluster: "ClusterConfig", pixels: int, host_bound: bool = False
) -> Iterator["DaskExecutor"]:
    """Start a cluster for a run of about this many pixels, and stop it when the block ends."""
    from pipeline.cluster.launch import choose_launcher  # `node_process` must be quick to import

    with ExitStack() as stack:
        launcher = choose_launcher(compute, cluster, pixels >= LARGE, host_bound)
        if launcher is not None:
            stack.callback(launcher.stop)
            launcher.prepare()
        # Dask is imported after the node has started, so that both processes load their libraries at once.
        from pipeline.cluster.scheduler import connect

        yield stack.enter_context(connect(compute, cluster, launcher))
