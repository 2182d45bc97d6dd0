"""A map whose calls run on threads, a bounded number ahead of its reader."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from pipeline.base.machine import allowed_cores

Item = TypeVar("Item")
Value = TypeVar("Value")

_MOST_THREADS = 16


def map_ahead(work: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
    """The outcome of `work` on each item, in order. It holds one more outcome than there are cores, at most."""
    threads = min(allowed_cores(), _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[Value]] = deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
