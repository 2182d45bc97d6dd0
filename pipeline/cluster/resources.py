"""The cores and memory that this process is allowed, which on a shared node are less than the machine's."""


def allowed_cores() -> int:
    from dask.system import cpu_count

    return cpu_count()


def allowed_memory() -> int:
    from distributed.system import memory_limit

    return memory_limit()
