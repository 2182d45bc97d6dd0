"""The script of a job that runs one node, for SLURM, PBS, SGE or LSF. dask-jobqueue writes its header."""

import importlib
import logging
import math
import shlex
import signal
import sys
import threading
from typing import Any

from dask.utils import parse_bytes

from pipeline.base.errors import SetupError
from pipeline.cluster.node_process import NODE, NODE_ENVIRONMENT, import_path
from pipeline.cluster.node_spec import NODE_NAME
from pipeline.config.base import absolute
from pipeline.config.compute import ClusterConfig

log = logging.getLogger(__name__)

_GPU_DIRECTIVES = {"slurm": "--gres=gpu:{}", "sge": "-l gpu={}", "lsf": '-gpu "num={}"'}


def make_job(cluster: ClusterConfig, spec_file: str, node: str = "1") -> Any:
    """A dask-jobqueue job that runs the node of this name. Its script names the spec file, and holds no credentials."""
    kind, gpus, logs, memory = cluster.kind, cluster.gpus, absolute(cluster.logs), parse_bytes(cluster.memory)
    megabytes = math.ceil(memory / 2**20)
    options: dict[str, Any] = {"account" if kind in ("slurm", "pbs") else "project": cluster.account}
    if kind == "slurm":
        ours = [f"-o {shlex.quote(logs.replace('%', '%%') + '/job-%j.log')}"]
    elif kind == "pbs":
        ours = [f"-o {shlex.quote(logs + '/')}", "-j oe"]
        options["resource_spec"] = f"select=1:ncpus={cluster.cores}:mem={megabytes}mb"
        if gpus:
            options["resource_spec"] += f":ngpus={gpus}"
    elif kind == "sge":
        # Without -S, SGE ignores the #! line and runs the queue's shell, which may be csh.
        ours = [f"-o {shlex.quote(logs + '/')}", "-S /bin/bash", f"-pe smp {cluster.cores}"]
        options["resource_spec"] = f"m_mem_free={math.ceil(megabytes / cluster.cores)}M"
    else:
        ours = [f"-o {shlex.quote(logs + '/job-%J.log')}"]
        options |= {"ncpus": cluster.cores, "mem": memory}
    if gpus and kind in _GPU_DIRECTIVES:
        ours.append(_GPU_DIRECTIVES[kind].format(gpus))
    environment = NODE_ENVIRONMENT | {NODE_NAME: node} | ({"PYTHONPATH": path} if (path := import_path()) else {})
    return _job_class(kind)(
        scheduler="--",
        name="seamfree",
        job_name="seamfree",
        cores=cluster.cores,
        processes=1,
        memory=cluster.memory,
        queue=cluster.queue,
        walltime=_walltime(cluster.walltime_seconds, kind),
        python=f"exec {shlex.quote(sys.executable)} -P",
        worker_command=f"{NODE} {shlex.quote(spec_file)}",
        job_script_prologue=[f"export {name}={shlex.quote(value)}" for name, value in environment.items()]
        + list(cluster.prologue),
        job_extra_directives=[line for line in ours if not any(skip in line for skip in cluster.skip_directives)]
        + list(cluster.directives),
        job_directives_skip=list(cluster.skip_directives),
        **options,
    )


def warn_of_ambiguous_walltime(cluster: ClusterConfig) -> None:
    """Say how the walltime is read, if schedulers differ on it or YAML 1.1 may have converted it."""
    text, kind = cluster.walltime, cluster.kind
    # PBS and SGE read a number as seconds, and YAML 1.1 turns an unquoted 1:30:00 into 5400. LSF reads 2:30 as hours.
    number = text.isdecimal() and (kind in ("pbs", "sge") or int(text) >= 600)
    if number or (kind == "lsf" and text.count(":") == 1 and "-" not in text):
        log.warning(
            'cluster.walltime %s can be read in two ways; here it is %s. Write "HOURS:MINUTES:SECONDS" to be sure',
            text,
            _walltime(cluster.walltime_seconds, "slurm"),
        )


def _walltime(seconds: int, kind: str) -> str:
    """A walltime as this scheduler reads it."""
    if not seconds:
        return "UNLIMITED"
    if kind == "lsf":
        minutes = math.ceil(seconds / 60)
        return f"{minutes // 60:02}:{minutes % 60:02}"
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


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
