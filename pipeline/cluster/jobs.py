"""The launcher that submits each node as a job to SLURM, PBS, SGE or LSF, through dask-jobqueue."""

import asyncio
import importlib
import logging
import math
import os
import shlex
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.base.errors import SetupError
from pipeline.cluster.launch import NODE, NODE_ENVIRONMENT, Launcher, import_path
from pipeline.cluster.node_spec import Contact, NodeSpec
from pipeline.config.base import absolute
from pipeline.config.compute import ClusterConfig

log = logging.getLogger(__name__)

_GPU_DIRECTIVES = {"slurm": "--gres=gpu:{}", "sge": "-l gpu={}", "lsf": '-gpu "num={}"'}


def _job_class(kind: str) -> Any:
    """dask-jobqueue's class for the jobs of this scheduler."""
    if "dask_jobqueue" not in sys.modules:
        # Its import replaces the handler of Ctrl-C with one that exits with status 0.
        if threading.current_thread() is not threading.main_thread():
            raise SetupError(f"cluster.kind {kind} must first be used from the main thread")
        handler = signal.getsignal(signal.SIGINT)
        try:
            import dask_jobqueue  # noqa: F401
        except ImportError as error:
            raise SetupError(f"cluster.kind {kind} needs dask-jobqueue: install the hpc extra") from error
        finally:
            signal.signal(signal.SIGINT, handler)
    return getattr(importlib.import_module(f"dask_jobqueue.{kind}"), f"{kind.upper()}Job")


def make_job(cluster: ClusterConfig, spec_file: str) -> Any:
    """A job that runs one node. Its script names the node spec file, and holds no credentials itself."""
    from dask.utils import parse_bytes

    kind, gpus, logs = cluster.kind, cluster.gpus, absolute(cluster.logs)
    megabytes = math.ceil(parse_bytes(cluster.memory) / 2**20)
    options: dict[str, Any] = {"account" if kind in ("slurm", "pbs") else "project": cluster.account}
    if kind == "slurm":
        ours = [f"-o {shlex.quote(logs.replace('%', '%%') + '/job-%j.log')}"]
    elif kind == "pbs":
        ours = [f"-o {shlex.quote(logs + '/')}", "-j oe"]
        options["resource_spec"] = f"select=1:ncpus={cluster.cores}:mem={megabytes}mb"
        if gpus:
            options["resource_spec"] += f":ngpus={gpus}"
    elif kind == "sge":
        ours = [f"-o {shlex.quote(logs + '/')}", f"-pe smp {cluster.cores}"]
        options["resource_spec"] = f"m_mem_free={math.ceil(megabytes / cluster.cores)}M"
    else:
        ours = [f"-o {shlex.quote(logs + '/job-%J.log')}"]
    if gpus and kind in _GPU_DIRECTIVES:
        ours.append(_GPU_DIRECTIVES[kind].format(gpus))
    # LSF's walltime has no seconds.
    walltime = ":".join(cluster.walltime.split(":")[:2]) if kind == "lsf" else cluster.walltime
    environment = NODE_ENVIRONMENT | ({"PYTHONPATH": path} if (path := import_path()) else {})
    return _job_class(kind)(
        scheduler="--",
        name="seamfree",
        job_name="seamfree",
        cores=cluster.cores,
        processes=1,
        memory=cluster.memory,
        queue=cluster.queue,
        walltime=walltime,
        python=f"exec {shlex.quote(sys.executable)} -P",
        worker_command=f"{NODE} {shlex.quote(spec_file)}",
        job_script_prologue=[f"export {name}={shlex.quote(value)}" for name, value in environment.items()]
        + list(cluster.prologue),
        job_extra_directives=[line for line in ours if not any(skip in line for skip in cluster.skip_directives)]
        + list(cluster.directives),
        job_directives_skip=list(cluster.skip_directives),
        **options,
    )


class JobLauncher(Launcher):
    """Submits a job for each node, and cancels the jobs when the run ends."""

    def __init__(self, cluster: ClusterConfig, node_spec: NodeSpec) -> None:
        super().__init__(node_spec, cluster.jobs)
        self._cluster = cluster
        self._folder = absolute(cluster.logs)
        self.logs = f"the logs in {self._folder}"
        self._jobs: list[Any] = []
        self._spec_file: str | None = None
        # A signal interrupts only the main thread. On this thread a submission completes, so its job can be cancelled.
        self._submitter = ThreadPoolExecutor(1)

    def start(self, contact: Contact) -> None:
        try:
            Path(self._folder).mkdir(parents=True, exist_ok=True)
            handle, self._spec_file = tempfile.mkstemp(".json", ".node-spec-", self._folder)  # only we can read it
        except OSError as error:
            raise SetupError(f"cannot write to cluster.logs {self._folder}: {error.strerror}") from error
        with os.fdopen(handle, "wb") as file:
            file.write(self.node_spec.line() + contact.line())
        for _ in range(self._cluster.jobs):
            job = make_job(self._cluster, self._spec_file)
            self._jobs.append(job)
            try:
                self._submitter.submit(asyncio.run, job.start()).result()
            except OSError as error:
                raise SetupError(
                    f"cluster.kind is {self._cluster.kind}, but {job.submit_command} cannot run: {error}"
                ) from error
            except (RuntimeError, ValueError) as error:
                message = " ".join(str(error).rpartition("stderr:")[2].split())
                raise SetupError(f"{job.submit_command} refused the job: {message}") from error
        log.info("submitted jobs %s; waiting for a worker", ", ".join(job.job_id for job in self._jobs))

    def stop(self) -> None:
        for job in self._jobs:
            self._submitter.submit(asyncio.run, job.close())
        self._submitter.shutdown()
        if self._spec_file:
            with suppress(FileNotFoundError):
                os.unlink(self._spec_file)
