"""A limit on the memory that the threads of one process take together, for tasks that know their size."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_changed = threading.Condition()
_held: list[int] = []


@contextmanager
def reserve(size: int, limit: int) -> Iterator[None]:
    """Wait until `size` more bytes keep the process within `limit`. A task that is larger than that runs alone."""
    with _changed:
        _changed.wait_for(lambda: not size or not sum(_held) or sum(_held) + size <= limit)
        _held.append(size)
    try:
        yield
    finally:
        with _changed:
            _held.remove(size)
            _changed.notify_all()
