"""Join the parts that touch across faces. This is the one step that sees the whole image, and it sees only pairs."""

import numpy as np

from pipeline.compiled import jit, union
from pipeline.merge.bands import Stripes


def join(pairs: np.ndarray, parts_by_stripe: np.ndarray, stripes: Stripes) -> dict[str, np.ndarray]:
    """The guests and their regions, sorted by guest and again by region, and the bands with the regions before each."""
    order = np.argsort(pairs.reshape(-1), kind="stable")  # the pairs come as sorted stretches, which this sort merges
    names, roots = _roots(pairs.reshape(-1), order)
    del order
    is_guest = roots != np.arange(len(roots))
    guests, homes = names[is_guest], names[roots[is_guest]]
    by_home = np.argsort(homes, kind="stable")
    edges, regions_before = stripes.bands(parts_by_stripe - stripes.count(guests))
    return {
        "guests": guests,
        "homes": homes,
        "guests_by_home": guests[by_home],
        "sorted_homes": homes[by_home],
        "regions_before": regions_before,
        "edges": edges,
    }


@jit
def _roots(ends: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct parts in order, and for each the place of the first part that it is joined to."""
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
