"""A node: the workers of one machine. Run as `python -m pipeline.cluster.node [NODE_SPEC]`.

It reads two lines of JSON from the file, or from standard input: its orders, and then the scheduler's address and
credentials. In between it imports what tasks need, once; then it forks a worker for each slot, and again for any that
dies. It ends when its workers do, or when standard input does.
"""

import asyncio
import gc
import json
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
from pipeline.cluster.resources import WorkerSlot, plan_workers
from pipeline.config.compute import ComputeConfig

_RESTARTS = 5  # of each worker
_CONNECT_SECONDS = 60
_NO_SCHEDULER = 3  # a worker's exit status
PRELOADED = (
    "pipeline.cluster.worker",
    "pipeline.stages.sequence",
    "pipeline.results.table",
    "pipeline.sources.readers.tiff",
)


def main() -> int:
    gc.disable()  # imports make no garbage, and looking for it slows them
    from_file = len(sys.argv) > 1
    lines = iter(Path(sys.argv[1]).read_bytes().splitlines() if from_file else sys.stdin.buffer)
    node_spec = json.loads(next(lines))
    compute = ComputeConfig.model_validate(node_spec["compute"])
    if "slots" in node_spec:
        slots = [WorkerSlot(**slot) for slot in node_spec["slots"]]
    else:  # a driver that has been asked for its devices does not survive a fork, so another process asks
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            slots = pool.submit(plan_workers, compute, node_spec["large"], node_spec.get("cores")).result()
    for name in PRELOADED:
        import_module(name)
    if compute.device in ("auto", "cuda"):
        with suppress(ImportError):
            import_module("cupy")
    gc.freeze()
    gc.enable()
    if contact := next(lines, None):
        return _supervise(slots, node_spec | json.loads(contact), [] if from_file else [sys.stdin])
    return 0


def _supervise(slots: list[WorkerSlot], node_spec: dict[str, Any], lifelines: list[Any]) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    alive, ours = os.pipe()  # workers watch it, so that they end with this process however it ends
    workers = {_fork(slot, node_spec, alive, ours): (slot, _RESTARTS) for slot in slots}
    failed = False
    try:
        while workers and not select.select(lifelines, [], [], 0.1)[0]:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid in workers:
                slot, restarts = workers.pop(pid)
                code = os.waitstatus_to_exitcode(status)
                if code not in (0, _NO_SCHEDULER) and restarts:
                    print(f"a worker ended with status {code}; starting another", file=sys.stderr, flush=True)
                    workers[_fork(slot, node_spec, alive, ours)] = slot, restarts - 1
                else:
                    failed |= code != 0
    finally:
        for pid in workers:
            os.kill(pid, signal.SIGKILL)  # a task's files appear whole or not at all, so nothing is lost
        for pid in workers:
            os.waitpid(pid, 0)
    return int(failed)


def _fork(slot: WorkerSlot, node_spec: dict[str, Any], alive: int, parents: int) -> int:
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.close(parents)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=lambda: os.read(alive, 1) or os._exit(0), daemon=True).start()
        os.environ.update(slot.environment)
        status = asyncio.run(_work(slot, node_spec))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


async def _work(slot: WorkerSlot, node_spec: dict[str, Any]) -> int:
    import dask
    from distributed import Security

    from pipeline.cluster.worker import SETTINGS, SlotWorker, warm_up

    dask.config.set(SETTINGS)
    logging.getLogger("distributed").setLevel(logging.CRITICAL if "slots" in node_spec else logging.WARNING)
    warm_up(node_spec["compute"]["device"])
    certificate, key = node_spec["certificate"], node_spec["key"]
    security = Security(
        require_encryption=True, tls_ca_file=certificate, tls_worker_cert=certificate, tls_worker_key=key
    )
    place = {"host": LOOPBACK} if f"//{LOOPBACK}:" in node_spec["address"] else {"interface": node_spec["interface"]}
    try:
        worker = await SlotWorker(
            node_spec["address"], slot=slot, security=security, protocol="tls", death_timeout=_CONNECT_SECONDS, **place
        )
    except (OSError, RuntimeError, ValueError) as error:
        print(
            f"cannot join the scheduler at {node_spec['address']}: {error.__cause__ or error}",
            file=sys.stderr,
            flush=True,
        )
        return _NO_SCHEDULER
    await worker.finished()
    return 0


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    os._exit(status)  # the command waits for this process, and it has nothing to tidy
