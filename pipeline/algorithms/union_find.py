"""Union-find (disjoint sets) over an array of parents, for compiled loops."""

import numpy as np

from pipeline.base.jit import inline


@inline
def find(parent: np.ndarray, node: int) -> int:
    """The root of a node's set, with path halving."""
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


@inline
def union(parent: np.ndarray, a: int, b: int) -> None:
    """Join two sets. A parent is never above its child, so a set's root is its lowest node."""
    a, b = find(parent, a), find(parent, b)
    parent[max(a, b)] = min(a, b)
