"""What starts the nodes of each kind of cluster."""

import json
import os
import subprocess
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline.base.errors import RunError, SetupError
from pipeline.cluster.resources import plan_workers
from pipeline.config.compute import ClusterConfig, ComputeConfig

LOOPBACK = "127.0.0.1"
NODE = "pipeline.cluster.node"
# Each chunk reuses the memory of the one before, where malloc would hand it back and fault it in again. Threads of
# libraries would compete with the workers' own, and make a fork unsafe.
NODE_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TOP_PAD_": str(2**26),
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class Launcher(ABC):
    """`orders` is what a node is told, as JSON: how to lay out its workers, and then where and how to connect."""

    def __init__(self, node_spec: dict[str, Any], nodes: int = 1, remote: bool = True) -> None:
        self.node_spec = node_spec
        self.nodes = nodes
        self.remote = remote
        self.logs = "the lines above"

    def prepare(self) -> None:  # noqa: B027
        """Do what needs no scheduler."""

    @abstractmethod
    def start(self, contact: dict[str, str]) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    def check(self) -> None:  # noqa: B027
        """Raise if no worker will ever come."""


class ProcessLauncher(Launcher):
    """A child process that is a node, or starts them. They end when its standard input does, so also with us."""

    def __init__(self, prefix: list[str], node_spec: dict[str, Any], nodes: int = 1, remote: bool = True) -> None:
        super().__init__(node_spec, nodes, remote)
        self._command = [*prefix, sys.executable, "-P", "-m", NODE]
        self._process: subprocess.Popen[bytes] | None = None

    def prepare(self) -> None:
        environment = NODE_ENVIRONMENT | dict(os.environ, PYTHONPATH=import_path())
        try:
            # In a session of its own, it gets no Ctrl-C from the terminal: this process decides when it ends.
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=2, env=environment, bufsize=0, start_new_session=True
            )
        except OSError as error:
            raise SetupError(f"cannot run {self._command[0]}, which cluster.kind needs: {error.strerror}") from error
        self._send(self.node_spec)

    def start(self, contact: dict[str, str]) -> None:
        self._send(contact)

    def _send(self, message: dict[str, Any]) -> None:
        assert self._process and self._process.stdin
        with suppress(BrokenPipeError):  # `check` reports it
            self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def check(self) -> None:
        if self._process and self._process.poll() is not None:
            hint = "; on another node, check cluster.interface" if self.remote else ""
            raise RunError(f"the workers ended with status {self._process.returncode}: see {self.logs}{hint}")

    def stop(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()
            try:
                self._process.wait(20)
            except subprocess.TimeoutExpired:
                self._process.terminate()


def import_path() -> str:
    """A PYTHONPATH under which a node imports this very package, be it installed or a checkout."""
    home = Path(__file__).parents[2]
    checkout = [str(home)] if (home / "pyproject.toml").exists() else []
    return os.pathsep.join([*checkout, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))])


def choose_launcher(compute: ComputeConfig, cluster: ClusterConfig, large: bool) -> Launcher | None:
    """None where no node is needed: the scheduler is another's, or one worker in this process will do."""
    node_spec = {"compute": compute.model_dump(mode="json"), "large": large, "interface": cluster.interface}
    if cluster.kind == "external":
        return None
    if cluster.kind == "local":
        slots = plan_workers(compute, large)
        if len(slots) == 1 or not hasattr(os, "fork"):
            return None
        node_spec |= {"interface": None, "slots": [asdict(slot) for slot in slots]}
        return ProcessLauncher([], node_spec, remote=False)
    if cluster.kind == "allocation":
        if "SLURM_JOB_NUM_NODES" not in os.environ:
            raise SetupError("cluster.kind is allocation, but this is no SLURM job: run it under sbatch or salloc")
        nodes = os.environ["SLURM_JOB_NUM_NODES"]
        tasks = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--input=all", "--kill-on-bad-exit=0"]
        return ProcessLauncher(
            ["srun", *tasks, "--whole", "--overlap", "--cpu-bind=none", "--export=ALL"], node_spec, int(nodes)
        )
    from pipeline.cluster.jobs import JobLauncher

    return JobLauncher(cluster, node_spec | {"cores": cluster.cores})
