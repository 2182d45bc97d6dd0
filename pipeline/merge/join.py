"""Union-find over the fragments that are linked across faces. No other step sees the whole image."""

import numpy as np

from pipeline.algorithms.union_find import union
from pipeline.base.jit import jit
from pipeline.merge.slabs import Stripes


def join(pairs: np.ndarray, fragments_by_stripe: np.ndarray, stripes: Stripes) -> dict[str, np.ndarray]:
    """The members with their roots, sorted by each; and the slabs, with the count of regions before each."""
    order = np.argsort(pairs.reshape(-1), kind="stable")  # the pairs come as sorted stretches, which this sort merges
    names, parent = _union_find(pairs.reshape(-1), order)
    del order
    is_member = parent != np.arange(len(parent))
    members, roots = names[is_member], names[parent[is_member]]
    by_root = np.argsort(roots, kind="stable")
    edges, regions_before = stripes.slabs(fragments_by_stripe - stripes.count(members))
    return {
        "members": members,
        "roots": roots,
        "members_by_root": members[by_root],
        "sorted_roots": roots[by_root],
        "regions_before": regions_before,
        "edges": edges,
    }


@jit
def _union_find(ends: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct fragments in order, and for each the place of the first fragment that it is joined to."""
    names, nodes = np.empty_like(ends), np.empty_like(ends)
    count = 0
    for end in order:
        if count == 0 or names[count - 1] != ends[end]:
            names[count] = ends[end]
            count += 1
        nodes[end] = count - 1
    parent = np.arange(count)
    for pair in range(0, len(ends), 2):
        union(parent, nodes[pair], nodes[pair + 1])
    for node in range(count):
        parent[node] = parent[parent[node]]
    return names[:count], parent
