"""The memory that the server keeps between requests, for all results together."""

import ctypes
import platform
import threading
from collections.abc import Callable, Hashable
from typing import Any

import cachetools
import numpy as np

from pipeline.algorithms.features import Pixels

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # in glibc's malloc.h


def share_one_heap() -> None:
    """Make this process's threads share one heap. With one each, what the caches drop stays in the process.

    The heap keeps the memory of one window's arrays for the next. Where the input has no pyramid, that saves about a
    fifth of the time for a distant view.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in {_M_ARENA_MAX: 1, _M_MMAP_THRESHOLD: 2**23, _M_TRIM_THRESHOLD: 2**25}.items():
            ctypes.CDLL(None).mallopt(option, value)


def _size(value: np.ndarray | Pixels) -> int:
    arrays = (value.values, value.valid) if isinstance(value, Pixels) else (value,)
    return 1024 + sum(array.nbytes for array in arrays if array is not None)


class Cache:
    """Arrays by key, up to a number of bytes. The least recently used are dropped first."""

    def __init__(self, size: int) -> None:
        self._items: cachetools.LRUCache = cachetools.LRUCache(size, _size)
        self._lock = threading.Condition()
        once = cachetools.cached(self._items, key=lambda key, _: key, condition=self._lock)
        self._get = once(lambda _, make: make())

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Look up a key, and call `make` if it is absent. Other threads that need the key meanwhile wait."""
        return self._get(key, make)

    def find(self, key: Hashable) -> Any:
        """Look up a key. Return None if it is absent."""
        with self._lock:
            return self._items.get(key)


READ = Cache(256 * 2**20)  # pixels that take one read
REDUCED = Cache(160 * 2**20)  # distant views, which take many reads
COLUMNS = Cache(256 * 2**20)  # columns of tables
