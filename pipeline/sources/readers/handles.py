"""Open files that threads take turns with."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any


class Handles:
    """A pool of open handles of one file, for a library whose handles serve one thread at a time.

    With `shared`, all threads use one handle at once. A handle that has met an error is not used again, since some
    libraries keep the error in it.
    """

    def __init__(self, open_handle: Callable[[], Any], shared: bool = False) -> None:
        self._open, self._shared = open_handle, shared
        self._idle: list[Any] = []
        self._lock = threading.Lock()
        # Some libraries warn of a file that is left open. At exit, a thread may still be using a shared one.
        weakref.finalize(self, _close_all, self._idle).atexit = not shared

    @contextmanager
    def take(self) -> Iterator[Any]:
        """A handle for the block."""
        with self._lock:
            if self._shared and not self._idle:
                self._idle.append(self._open())
            handle = None if not self._idle else self._idle[0] if self._shared else self._idle.pop()
        handle = self._open() if handle is None else handle
        try:
            yield handle
        except BaseException:
            if self._shared:  # other threads may be using it, so it closes when the last lets go
                with self._lock:
                    self._idle[:] = [other for other in self._idle if other is not handle]
            else:
                with suppress(Exception):
                    handle.close()
            raise
        if not self._shared:
            with self._lock:
                self._idle.append(handle)

    def close(self) -> None:
        """Close the handles that no thread holds. A later `take` opens the file again."""
        with self._lock:
            _close_all(self._idle)


def _close_all(handles: list[Any]) -> None:
    while handles:
        handles.pop().close()
