"""The region rule on the CPU. docs/algorithm.md explains why these rounds give the links of the sorted order."""

import numpy as np

from pipeline.algorithms.features import MASKED
from pipeline.algorithms.meanshift import MeanShift
from pipeline.backends.base import Field
from pipeline.compiled import inline, jit, union
from pipeline.geometry import Box

_NO_EDGE = -1
_NO_WEIGHT = 2**63 - 1


def link_field(filtered: np.ndarray, field: Field, meanshift: MeanShift) -> np.ndarray | None:
    shape, axes = field.box.shape, meanshift.axes
    links = np.zeros((*shape, axes), np.uint8)
    weights = np.full(links.shape, _NO_EDGE, np.int64)
    _weigh(filtered, meanshift.link_weight, weights, links)
    if meanshift.min_size <= 1:
        return links
    regions, count = components(filtered[0], links, Box.of(shape))
    sizes = np.bincount(regions.reshape(-1), minlength=count + 1)
    on_rim = np.zeros(count + 1, bool)
    inside = field.inside_rim(axes)
    for axis in range(3):
        across = np.moveaxis(regions, axis, 0)
        on_rim[across[: inside.start[axis]]] = on_rim[across[inside.stop[axis] :]] = True
    strides = np.array([shape[1] * shape[2], shape[2], 1][-axes:])
    edges = _list_edges(regions.reshape(-1), weights.reshape(-1, axes), strides, sizes, meanshift.min_size)
    doubtful = _absorb(*edges, sizes, on_rim, meanshift.min_size, links.reshape(-1)) // axes
    in_core = np.zeros(shape, bool)
    in_core[field.inner.slices] = True
    return None if in_core.reshape(-1)[doubtful].any() else links


def components(first_feature: np.ndarray, links: np.ndarray, box: Box) -> tuple[np.ndarray, int]:
    """Label a box by the links within it, from 1 in raster order and 0 where masked. Returns the count too."""
    labels = np.empty(box.shape, np.int32)
    return labels, _components(first_feature, links, box.start, labels)


@jit
def _components(first_feature: np.ndarray, links: np.ndarray, start: tuple, labels: np.ndarray) -> int:
    depth, height, width = labels.shape
    axes = links.shape[3]
    parent = labels.reshape(-1)
    p = 0
    for z in range(depth):
        for y in range(height):
            fz, fy = start[0] + z, start[1] + y
            for x in range(width):
                fx = start[2] + x
                if first_feature[fz, fy, fx] == MASKED:
                    parent[p] = -1
                else:
                    parent[p] = parent[p - 1] if x and links[fz, fy, fx - 1, axes - 1] else p
                    if y and links[fz, fy - 1, fx, axes - 2] and parent[p] != parent[p - width]:
                        union(parent, p, p - width)
                    if axes == 3 and z and links[fz - 1, fy, fx, 0]:
                        union(parent, p, p - height * width)
                p += 1
    # A parent comes before its child, so by then its entry is already the label.
    count = 0
    for p in range(len(parent)):
        if parent[p] == p:
            count += 1
            parent[p] = count
        else:
            parent[p] = 0 if parent[p] < 0 else parent[parent[p]]
    return count


@jit
def _weigh(filtered: np.ndarray, link_weight: int, weights: np.ndarray, links: np.ndarray) -> None:
    channels, depth, height, width = filtered.shape
    axes = links.shape[3]
    row = np.empty(width, np.int64)
    for z in range(depth):
        for y in range(height):
            for axis in range(axes):
                dz, dy, dx = int(axis == axes - 3), int(axis == axes - 2), int(axis == axes - 1)
                if z + dz == depth or y + dy == height:
                    continue
                row[:] = 0
                for c in range(channels):
                    here, there = filtered[c, z, y], filtered[c, z + dz, y + dy, dx:]
                    for x in range(width - dx):
                        row[x] += (np.int64(here[x]) - there[x]) ** 2
                here, there = filtered[0, z, y], filtered[0, z + dz, y + dy, dx:]
                for x in range(width - dx):
                    if here[x] != MASKED and there[x] != MASKED:
                        weights[z, y, x, axis] = row[x]
                        links[z, y, x, axis] = row[x] < link_weight


@inline
def _matters(a: int, b: int, sizes: np.ndarray, min_size: int) -> bool:
    return (a != b) & (min(sizes[a], sizes[b]) < min_size)


@jit
def _list_edges(
    regions: np.ndarray, weights: np.ndarray, strides: np.ndarray, sizes: np.ndarray, min_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The edges that leave small regions, in the order of their ties: rows of (region, region, edge), and weights."""
    ends = np.empty((weights.size, 3), np.uint32)
    kept_weights = np.empty(weights.size, np.int64)
    count = 0
    for p in range(len(regions)):
        for axis in range(len(strides)):
            if weights[p, axis] != _NO_EDGE:
                a, b = regions[p], regions[p + strides[axis]]
                ends[count, 0], ends[count, 1], ends[count, 2] = a, b, p * len(strides) + axis
                kept_weights[count] = weights[p, axis]
                count += _matters(a, b, sizes, min_size)
    return ends[:count], kept_weights[:count]


@jit
def _absorb(
    ends: np.ndarray, weights: np.ndarray, sizes: np.ndarray, on_rim: np.ndarray, min_size: int, links: np.ndarray
) -> np.ndarray:
    """Link each small region's lowest edge, round by round. Returns the edges that regions on the rim chose."""
    parent = np.arange(len(sizes), dtype=np.uint32)
    target = np.zeros(len(sizes), np.uint32)  # 0 ends a chain
    best = np.empty(len(sizes), np.uint32)
    best_weight = np.full(len(sizes), _NO_WEIGHT)
    small = np.flatnonzero(sizes[1:] < min_size).astype(np.uint32) + np.uint32(1)
    doubtful = []
    count, waiting = len(ends), len(small)
    while count:
        kept = np.uint64(0)
        for e in range(count):
            a, b, weight = parent[ends[e, 0]], parent[ends[e, 1]], weights[e]
            ends[kept, 0], ends[kept, 1], ends[kept, 2], weights[kept] = a, b, ends[e, 2], weight
            matters = _matters(a, b, sizes, min_size)
            offer = weight if matters else _NO_WEIGHT
            best[a] = kept if offer < best_weight[a] else best[a]
            best[b] = kept if offer < best_weight[b] else best[b]
            best_weight[a], best_weight[b] = min(offer, best_weight[a]), min(offer, best_weight[b])
            kept += np.uint64(matters)
        count = np.int64(kept)

        choosing = 0
        for i in range(waiting):
            a = small[i]
            if sizes[a] < min_size and best_weight[a] != _NO_WEIGHT:
                small[choosing] = a
                choosing += 1
                target[a] = ends[best[a], 0] ^ ends[best[a], 1] ^ a
                links[ends[best[a], 2]] = 1
                if on_rim[a]:
                    doubtful.append(np.int64(ends[best[a], 2]))
        waiting = choosing

        for i in range(waiting):
            a = small[i]
            b = target[a]
            if a < b and sizes[b] < min_size and target[b] == a:
                parent[b], target[a] = a, 0
                sizes[a], sizes[b] = sizes[a] + sizes[b], 0
                on_rim[a] |= on_rim[b]

        for i in range(waiting):
            a = small[i]
            best_weight[a] = _NO_WEIGHT
            total, along = sizes[a], target[a]
            while along and total < min_size:
                total += sizes[along]
                along = target[along]
            if total >= min_size:
                sizes[a] = min_size
    return np.array(doubtful, np.int64)
