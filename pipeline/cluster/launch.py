"""Launchers: what starts and stops the nodes of each kind of cluster."""

import os
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from pipeline.base.errors import RunError, SetupError
from pipeline.base.machine import allowed_cores
from pipeline.cluster.node_spec import Contact, NodeSpec
from pipeline.cluster.resources import THREADS_ON_A_GPU, JobRequest, plan_workers
from pipeline.cluster.roster import Roster
from pipeline.config.compute import ClusterConfig, ComputeConfig

LOOPBACK = "127.0.0.1"
NODE = "pipeline.cluster.node"
# The environment of a node. malloc keeps freed memory for the next chunk, which avoids page faults. Libraries start no
# threads, which would compete with the workers' threads and make a fork unsafe.
NODE_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TOP_PAD_": str(2**26),
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}

_early: list["subprocess.Popen[bytes]"] = []  # a node that waits for its spec


class NoWorkersError(Exception):
    """No worker can connect any more. `error` tells the user why, unless the last workers were stopped as `unfit`."""

    def __init__(self, error: Exception, unfit: bool = False) -> None:
        self.error, self.unfit = error, unfit


class Launcher(ABC):
    """Starts and stops the nodes of a cluster. `remote` says whether they can be on other machines."""

    queued = False  # whether nodes wait in a queue, and so start at different times

    def __init__(self, node_spec: NodeSpec, nodes: int = 1, remote: bool = True) -> None:
        self.node_spec = node_spec
        self.nodes = nodes
        self.remote = remote
        self.roster = Roster()

    def prepare(self) -> None:  # noqa: B027
        """Do the part of the start that does not need the scheduler's address."""

    @abstractmethod
    def start(self, contact: Contact) -> None:
        """Make the nodes connect to the scheduler."""

    @abstractmethod
    def stop(self) -> None:
        """End the nodes."""

    @abstractmethod
    def check(self) -> None:
        """Replace nodes that have ended, or raise `NoWorkersError`. It is called often while workers are needed."""

    @abstractmethod
    def advice(self) -> str:
        """What the user can do when no worker has connected in time."""


class ProcessLauncher(Launcher):
    """Runs a node as a child process, or several through a `prefix` such as srun.

    The nodes end when their standard input closes, so they also end if this process is killed.
    """

    def __init__(self, prefix: list[str], node_spec: NodeSpec, nodes: int = 1, remote: bool = True) -> None:
        super().__init__(node_spec, nodes, remote)
        self._prefix = prefix
        self._process: subprocess.Popen[bytes] | None = None

    def prepare(self) -> None:
        self._process = _early.pop() if _early and not self._prefix else _start_node(self._prefix)
        self._send(self.node_spec.line())

    def start(self, contact: Contact) -> None:
        self._send(contact.line())

    def _send(self, line: bytes) -> None:
        assert self._process and self._process.stdin
        with suppress(BrokenPipeError):  # `check` reports it
            self._process.stdin.write(line)

    def check(self) -> None:
        if self._process and self._process.poll() is not None:
            hint = "; on another node, check cluster.interface" if self.remote else ""
            error = RunError(f"the workers ended with status {self._process.returncode}: see the lines above{hint}")
            nodes = self.roster.nodes.values()
            raise NoWorkersError(error, unfit=bool(nodes) and all(node.retired >= node.slots for node in nodes))

    def advice(self) -> str:
        return "Set cluster.interface to a network that all nodes share" if self.remote else "See the lines above"

    def stop(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()
            try:
                self._process.wait(20)
            except subprocess.TimeoutExpired:
                self._process.terminate()


def _start_node(prefix: list[str]) -> "subprocess.Popen[bytes]":
    command, environment = (
        [*prefix, sys.executable, "-P", "-m", NODE],
        NODE_ENVIRONMENT | dict(os.environ, PYTHONPATH=import_path()),
    )
    try:
        # In a session of its own, it gets no Ctrl-C from the terminal: this process decides when it ends.
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=2, env=environment, bufsize=0, start_new_session=True
        )
    except OSError as error:
        raise SetupError(f"cannot run {command[0]}, which cluster.kind needs: {error.strerror}") from error


@contextmanager
def early_node(compute: ComputeConfig, cluster: ClusterConfig) -> Iterator[None]:
    """Start a local node before the image is open, where a large one would need it. Its imports take two seconds."""
    may_use_cuda = compute.device in ("auto", "cuda") and find_spec("cupy") is not None
    if cluster.kind == "local" and may_use_cuda and allowed_cores() >= 2 * THREADS_ON_A_GPU and hasattr(os, "fork"):
        _early.append(_start_node([]))
    try:
        yield
    finally:
        _drop_early_node()


def _drop_early_node() -> None:
    while _early:
        with _early.pop() as process:
            process.kill()


def import_path() -> str:
    """The PYTHONPATH with which a node imports the same copy of this package, whether installed or a checkout."""
    home = Path(__file__).parents[2]
    checkout = [str(home)] if (home / "pyproject.toml").exists() else []
    return os.pathsep.join([*checkout, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))])


def choose_launcher(compute: ComputeConfig, cluster: ClusterConfig, large: bool) -> Launcher | None:
    """The launcher for `cluster.kind`. None for an external cluster, and for one worker in this process."""
    compute = compute.model_copy(update={"scratch": None})  # nodes do not need the path, and it may not be valid JSON
    node_spec = NodeSpec(compute=compute, large=large, interface=cluster.interface)
    if cluster.kind == "external":
        return None
    if cluster.kind == "local":
        slots = plan_workers(compute, large)
        if (len(slots) == 1 and slots[0].default_device) or not hasattr(os, "fork"):
            _drop_early_node()
            return None
        return ProcessLauncher([], NodeSpec(compute=compute, large=large, slots=tuple(slots)), remote=False)
    if cluster.kind == "allocation":
        if "SLURM_JOB_NUM_NODES" not in os.environ:
            raise SetupError("cluster.kind is allocation, but this is not a SLURM job: use sbatch or salloc")
        nodes = os.environ["SLURM_JOB_NUM_NODES"]
        tasks = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--input=all", "--kill-on-bad-exit=0"]
        return ProcessLauncher(
            ["srun", *tasks, "--whole", "--overlap", "--cpu-bind=none", "--export=ALL"], node_spec, int(nodes)
        )
    from dask.utils import parse_bytes

    from pipeline.cluster.jobs import JobLauncher

    job = JobRequest(cluster.cores, parse_bytes(cluster.memory), cluster.gpus)
    return JobLauncher(cluster, node_spec.model_copy(update={"job": job}))
