"""Where tasks run. Only this package starts or calls a Dask cluster.

Every kind of cluster but `external` is one scheduler in the command's process, and a *node*, `pipeline.cluster.node`,
on each machine. The kinds differ only in what starts the nodes. A small local run needs none: its worker is a set of
threads in the command's process.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from pipeline.cluster.launch import choose_launcher
from pipeline.config.compute import ClusterConfig, ComputeConfig

if TYPE_CHECKING:
    from pipeline.cluster.dask_executor import DaskExecutor

LARGE = 2**29  # pixels; on fewer, starting several workers for each GPU costs more than it gains


@contextmanager
def start_cluster(compute: ComputeConfig, cluster: ClusterConfig, pixels: int) -> Iterator["DaskExecutor"]:
    """A cluster for about this many pixels. Whatever it started ends with the block."""
    with ExitStack() as stack:
        launcher = choose_launcher(compute, cluster, pixels >= LARGE)
        if launcher is not None:
            stack.callback(launcher.stop)
            launcher.prepare()
        # Only now, so that a node's imports run beside these.
        from pipeline.cluster.scheduler import connect

        yield stack.enter_context(connect(compute, cluster, launcher))
