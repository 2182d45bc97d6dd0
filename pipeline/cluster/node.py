"""A node: the process that starts one machine's workers. Run as `python -m pipeline.cluster.node [NODE_SPEC]`.

It reads its `NodeSpec` from the file, or from standard input, and imports the modules that tasks need. Then it reads
the scheduler's `Contact`, forks the workers, and restarts any that crashes. It ends when all its workers have ended,
or when standard input closes.
"""

import asyncio
import gc
import logging
import multiprocessing
import os
import select
import signal
import sys
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from pipeline.cluster.launch import LOOPBACK
from pipeline.cluster.node_spec import Contact, NodeSpec
from pipeline.cluster.resources import WorkerSlot, plan_workers

_RESTARTS = 5  # of each worker
_CONNECT_SECONDS = 60
_NO_SCHEDULER = 3  # the exit status of a worker that could not connect
PRELOADED = (
    "pipeline.cluster.worker",
    "pipeline.stages.sequence",
    "pipeline.results.table",
    "pipeline.sources.readers.tiff",
)


def main() -> int:
    gc.disable()  # garbage collection would slow the imports
    from_file = len(sys.argv) > 1
    lines = iter(Path(sys.argv[1]).read_bytes().splitlines() if from_file else sys.stdin.buffer)
    node_spec = NodeSpec.model_validate_json(next(lines))
    compute = node_spec.compute
    if node_spec.slots is not None:
        slots = list(node_spec.slots)
    else:  # a child process lists the GPUs, because a process that has used a GPU driver cannot fork safely
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            slots = pool.submit(plan_workers, compute, node_spec.large, node_spec.cores).result()
    for name in PRELOADED:
        import_module(name)
    if compute.device in ("auto", "cuda"):
        with suppress(ImportError):
            import_module("cupy")
    gc.freeze()
    gc.enable()
    if contact := next(lines, None):
        return _supervise(slots, node_spec, Contact.model_validate_json(contact), [] if from_file else [sys.stdin])
    return 0


def _supervise(slots: list[WorkerSlot], node_spec: NodeSpec, contact: Contact, watched: list[Any]) -> int:
    """Run a worker in each slot, until all have ended or a `watched` file closes. Returns the exit status."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    pipe = os.pipe()  # it closes when this process ends in any way, and the workers then exit
    workers = {_fork(slot, node_spec, contact, pipe): (slot, _RESTARTS) for slot in slots}
    failed = False
    try:
        while workers and not select.select(watched, [], [], 0.1)[0]:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid in workers:
                slot, restarts = workers.pop(pid)
                code = os.waitstatus_to_exitcode(status)
                if code not in (0, _NO_SCHEDULER) and restarts:
                    print(f"a worker ended with status {code}; starting another", file=sys.stderr, flush=True)
                    workers[_fork(slot, node_spec, contact, pipe)] = slot, restarts - 1
                else:
                    failed |= code != 0
    finally:
        for pid in workers:
            os.kill(pid, signal.SIGKILL)  # safe, because tasks write their files atomically
        for pid in workers:
            os.waitpid(pid, 0)
    return int(failed)


def _fork(slot: WorkerSlot, node_spec: NodeSpec, contact: Contact, pipe: tuple[int, int]) -> int:
    """Start a worker process, and return its process id."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.close(pipe[1])
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=lambda: os.read(pipe[0], 1) or os._exit(0), daemon=True).start()
        os.environ.update(slot.environment)
        status = asyncio.run(_work(slot, node_spec, contact))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


async def _work(slot: WorkerSlot, node_spec: NodeSpec, contact: Contact) -> int:
    """Run a Dask worker until it closes. Returns the exit status."""
    import dask
    from distributed import Security

    from pipeline.cluster.worker import SETTINGS, SlotWorker, warm_up

    dask.config.set(SETTINGS)
    logging.getLogger("distributed").setLevel(logging.CRITICAL if node_spec.slots else logging.WARNING)
    warm_up(node_spec.compute.device)
    certificate, key = contact.certificate, contact.key
    security = Security(
        require_encryption=True, tls_ca_file=certificate, tls_worker_cert=certificate, tls_worker_key=key
    )
    place = {"host": LOOPBACK} if f"//{LOOPBACK}:" in contact.address else {"interface": node_spec.interface}
    try:
        worker = await SlotWorker(
            contact.address, slot=slot, security=security, protocol="tls", death_timeout=_CONNECT_SECONDS, **place
        )
    except (OSError, RuntimeError, ValueError) as error:
        print(
            f"cannot join the scheduler at {contact.address}: {error.__cause__ or error}",
            file=sys.stderr,
            flush=True,
        )
        return _NO_SCHEDULER
    await worker.finished()
    return 0


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    os._exit(status)  # skips Python's slow clean-up, for which the command would wait
