"""A node: the process that starts one machine's workers. Run as `python -m pipeline.cluster.node [NODE_SPEC]`.

A node imports Dask, reads its `NodeSpec` from the file or from standard input, and forks the workers. They open
their devices while the node waits for the scheduler's `Contact`, which is the next line. The node restarts any worker
that crashes, and ends when all have ended, or when standard input closes.

It starts four workers in 18% less time than Dask's `Nanny`. The modules that tasks need are imported before the fork,
unless the workers have GPUs: those import them while their GPU opens, which takes about as long.
"""

import asyncio
import logging
import multiprocessing
import os
import select
import signal
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pipeline.base.device import share_device
from pipeline.cluster.launch import LOOPBACK, NODE_NAME, Contact, NodeSpec, Origin
from pipeline.cluster.resources import WorkerSlot, plan_workers
from pipeline.cluster.startup import claim_process, import_without_collecting, wake_cuda, warm_up

_RESTARTS = 5  # of each worker
_CONNECT_SECONDS = 60
_WAIT_SECONDS = 100  # NFS can report a new file as absent for 60 seconds
_NO_SCHEDULER = 3  # the exit status of a worker that could not connect
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2)  # how schedulers end a job
_TASK_MODULES = ("pipeline.runs.image", "pipeline.methods.meanshift", "pipeline.sources.readers.tiff")


def main() -> int:
    claim_process()
    import_without_collecting(["pipeline.cluster.worker"])
    from_file = len(sys.argv) > 1
    lines = iter(read_spec_file(Path(sys.argv[1])) if from_file else sys.stdin.buffer)
    if not (first := next(lines, None)):
        return 0
    node_spec = NodeSpec.model_validate_json(first)
    compute = node_spec.compute
    if node_spec.slots is not None:
        slots = list(node_spec.slots)
    else:  # a child process lists the GPUs, because a process that has used a GPU driver cannot fork safely
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            slots = pool.submit(plan_workers, compute, node_spec.large, node_spec.job, node_spec.host_bound).result()
    if not any(slot.expects_gpu for slot in slots):
        import_without_collecting(_TASK_MODULES)
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    name = os.environ[NODE_NAME] if from_file else uuid.uuid4().hex
    with tempfile.TemporaryDirectory(prefix="seamfree-node-", ignore_cleanup_errors=True) as folder:
        node = _Node(node_spec, name, folder, os.pipe())
        return _supervise(node, slots, lines, [] if from_file else [sys.stdin])


def read_spec_file(path: Path) -> list[bytes]:
    """Wait for the two lines of a node spec file, since a shared filesystem can show a new file late."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            if (text := path.read_bytes()).count(b"\n") == 2:
                return text.splitlines()
            problem = "it is incomplete"
        except OSError as error:
            problem = str(error.strerror)
        if time.monotonic() > deadline:
            raise SystemExit(
                f"cannot read {path}: {problem}. cluster.logs must be on a filesystem that all nodes share"
            )
        time.sleep(0.5)
        with suppress(OSError):
            os.listdir(path.parent)  # makes NFS check the folder again


@dataclass(frozen=True)
class _Node:
    """What all workers of this node have in common."""

    spec: NodeSpec
    name: str
    folder: str  # for Dask's own files
    pipe: tuple[int, int]  # closes when the node ends in any way, and the workers then exit


def _supervise(node: _Node, slots: list[WorkerSlot], lines: Iterator[bytes], watched: list[Any]) -> int:
    """Run a worker in each slot, until all have ended or a `watched` file closes. Returns the exit status."""
    workers: dict[int, tuple[WorkerSlot, int]] = {}  # by process id, with the restarts that each has left
    waiting: list[Connection] = []
    failed = False

    def start(slot: WorkerSlot, restarts: int) -> None:
        theirs, ours = multiprocessing.Pipe(duplex=False)
        with theirs:
            workers[_fork(node, slot, theirs, restarted=restarts < _RESTARTS)] = slot, restarts
        waiting.append(ours)

    try:
        for slot in slots:
            start(slot, _RESTARTS)
        if not (contact := next(lines, None)):
            return 0
        while workers:
            while waiting:
                with suppress(BrokenPipeError), waiting.pop() as connection:
                    connection.send_bytes(contact)
            if select.select(watched, [], [], 0.1)[0]:
                break
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid in workers:
                slot, restarts = workers.pop(pid)
                code = os.waitstatus_to_exitcode(status)
                if code not in (0, _NO_SCHEDULER) and restarts:
                    print(f"a worker ended with status {code}; starting another", file=sys.stderr, flush=True)
                    start(slot, restarts - 1)
                elif code not in (0, _NO_SCHEDULER) and slot.calls and not all(each.calls for each in slots):
                    return 1  # the others could not take over a user's function
                else:
                    failed |= code != 0
    finally:
        for pid in workers:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)  # safe, because tasks write their files atomically
        for pid in workers:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)
    return int(failed)


def _fork(node: _Node, slot: WorkerSlot, from_node: Connection, restarted: bool) -> int:
    """Start a worker process, and return its process id."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.close(node.pipe[1])
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=lambda: os.read(node.pipe[0], 1) or os._exit(0), daemon=True).start()
        os.environ.update(slot.environment)
        status = _work(node, slot, from_node, restarted)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _work(node: _Node, slot: WorkerSlot, from_node: Connection, restarted: bool) -> int:
    """Run a Dask worker until it closes. Returns the exit status."""
    import dask
    from distributed import Security

    from pipeline.cluster.worker import SETTINGS, SlotWorker, dask_log_level, gpu_monitor_if_it_works

    spec = node.spec
    share_device(slot.on_device)
    wake_cuda("cpu" if slot.cpu_reason else spec.compute.device)
    import_without_collecting(_TASK_MODULES)
    warm_up()
    contact = Contact.model_validate_json(from_node.recv_bytes())
    address, certificate = contact.address, contact.certificate
    place = {"host": LOOPBACK} if f"//{LOOPBACK}:" in address else {"interface": spec.interface}

    async def serve() -> int:
        try:
            worker = await SlotWorker(
                address,
                slot,
                Origin(node.name, slot.on_machine, restarted),
                security=Security(
                    require_encryption=True,
                    tls_ca_file=certificate,
                    tls_worker_cert=certificate,
                    tls_worker_key=contact.key,
                ),
                token=contact.token,
                protocol="tls",
                death_timeout=_CONNECT_SECONDS,
                local_directory=node.folder,
                **place,
            )
        except (OSError, RuntimeError, ValueError) as error:
            message = f"cannot join the scheduler at {address}; check cluster.interface: {error.__cause__ or error}"
            print(message, file=sys.stderr, flush=True)
            return _NO_SCHEDULER
        await worker.finished()
        return 0

    level = logging.CRITICAL if spec.slots else logging.WARNING  # a local node writes to the user's terminal
    with dask.config.set(SETTINGS), dask_log_level(level), gpu_monitor_if_it_works():
        return asyncio.run(serve())


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    os._exit(status)  # skips Python's slow clean-up, for which the command would wait
