"""How host loops are compiled, and the union-find that several of them share."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np


def jit(function: Callable[..., Any]) -> Any:
    """Compile with numba: free of the GIL, and cached on disk where there is a folder to write to."""
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # a read-only install with a read-only home
        return numba.njit(function, nogil=True, error_model="numpy")


def inline(function: Callable[..., Any]) -> Any:
    """Compile a helper into its callers. Their cache does not notice an edit to a helper in another file."""
    return numba.njit(function, inline="always", error_model="numpy")


@inline
def find(parent: np.ndarray, node: int) -> int:
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


@inline
def union(parent: np.ndarray, a: int, b: int) -> None:
    """Join two sets. A parent is never above its child, so a set's root is its lowest node."""
    a, b = find(parent, a), find(parent, b)
    parent[max(a, b)] = min(a, b)


def load_numba() -> None:
    """Pay now for the second or so that numba spends on the first call of any compiled function."""
    _nothing()


@jit
def _nothing() -> None:
    pass
