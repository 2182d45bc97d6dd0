"""The cores and memory that this process may use. In a job or a container, that is less than the machine has."""

import os
import sys


def allowed_cores() -> int:
    from dask.system import cpu_count

    return min(cpu_count(), int(os.environ.get("SLURM_CPUS_ON_NODE", sys.maxsize)))


def allowed_memory() -> int:
    from distributed.system import memory_limit

    return min(memory_limit(), int(os.environ.get("SLURM_MEM_PER_NODE", 0)) * 2**20 or sys.maxsize)
