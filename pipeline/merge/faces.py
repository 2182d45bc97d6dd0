"""Faces: the outermost pixels of a chunk, which are all that chunks exchange."""

import numpy as np

from pipeline.algorithms.backend import Fragments
from pipeline.algorithms.run_lengths import RunLengths
from pipeline.base.geometry import Box, Vec

NO_FRAGMENT = -1


def faces(fragments: Fragments, shape: Vec, axes: range) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """A chunk's faces by name, and which of its fragments are on any of them.

    `first_<axis>` has the fragment at each pixel of the chunk's start along an axis. `last_<axis>` has that at its end,
    where the pixel is linked to the next chunk.
    """
    names, on_face = np.concatenate([[NO_FRAGMENT], fragments.firsts]), np.zeros(len(fragments.firsts) + 1, bool)
    found = {}
    for axis in axes:
        first, last = (fragments.runs.read(Box.of(shape).section(axis, at)) for at in (0, shape[axis] - 1))
        for side, numbers in (("first", first), ("last", last * fragments.crossings[axis])):
            found[f"{side}_{axis}"], on_face[numbers] = names[numbers], True
    return found, on_face[1:]


def outer_layers(runs: RunLengths, shape: Vec, axes: range) -> dict[str, np.ndarray]:
    """As `layers_<axis>`, the fragment numbers at a chunk's start and at its end along each axis, linked or not."""
    return {
        f"layers_{axis}": np.array([runs.read(Box.of(shape).section(axis, at)) for at in (0, shape[axis] - 1)])
        for axis in axes
    }


def linked_pairs(last: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Each pair of fragments that is linked across the face between two chunks, once, as rows of (n, 2)."""
    last, first = last[last != NO_FRAGMENT], first[last != NO_FRAGMENT]
    pairs = np.column_stack([last, first])[np.lexsort((first, last))]
    new = np.ones(len(pairs), bool)
    new[1:] = (pairs[1:] != pairs[:-1]).any(axis=1)
    return pairs[new]
