"""Faces, the only thing that chunks exchange."""

import numpy as np

from pipeline.algorithms.backend import Fragments
from pipeline.base.geometry import Box, Vec

NO_FRAGMENT = -1


def faces(fragments: Fragments, shape: Vec, axes: range) -> dict[str, np.ndarray]:
    """The fragment at each pixel of a chunk's first layers, and of its last layers where the pixel links onward."""
    names = np.concatenate([[NO_FRAGMENT], fragments.firsts])
    found = {}
    for axis in axes:
        first, last = (fragments.runs.read(Box.of(shape).section(axis, position)) for position in (0, shape[axis] - 1))
        found[f"first_{axis}"], found[f"last_{axis}"] = names[first], names[last * fragments.crossings[axis]]
    return found


def linked_pairs(last: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Each pair of fragments that is linked across the face between two chunks, once, as rows of (n, 2)."""
    last, first = last[last != NO_FRAGMENT], first[last != NO_FRAGMENT]
    pairs = np.column_stack([last, first])[np.lexsort((first, last))]
    new = np.ones(len(pairs), bool)
    new[1:] = (pairs[1:] != pairs[:-1]).any(axis=1)
    return pairs[new]
