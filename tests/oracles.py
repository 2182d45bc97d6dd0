"""The rules of docs/algorithm.md in plain NumPy and Python, on a whole image. They share no code with the package."""

import itertools
import math
from fractions import Fraction

import numpy as np

SRGB_TO_XYZ = [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]


def luv_features(rgb, range_radius):
    level = np.arange(256) / 255
    linear = np.rint(np.where(level <= 0.04045, level / 12.92, ((level + 0.055) / 1.055) ** 2.4) * 2**20).astype(int)
    steps = np.arange(4098) / 4096
    table = np.rint(np.where(steps > 216 / 24389, 116 * steps ** (1 / 3) - 16, steps * 24389 / 27) * 2**16).astype(int)
    matrix = np.rint(np.array(SRGB_TO_XYZ) * 2**16).astype(int)

    def chromaticity(x, y, z):
        total = np.maximum(x + 15 * y + 3 * z, 1)
        return 4 * x * 2**24 // total, 9 * y * 2**24 // total

    x, y, z = np.moveaxis(linear[rgb] @ matrix.T // 4096, -1, 0)
    light = table[y // 4096] + (table[y // 4096 + 1] - table[y // 4096]) * (y % 4096) // 4096
    (u, v), (white_u, white_v) = chromaticity(x, y, z), chromaticity(*matrix.sum(axis=1))
    luv = np.stack([light, 13 * light * (u - white_u) // 2**24, 13 * light * (v - white_v) // 2**24], axis=-1)
    return (luv * round(64 / range_radius * 2**20) + 2**35) // 2**36


def linear_features(image, range_radius, ranges=None):
    low, high = (0.0, 100.0) if ranges is None else np.array(ranges, float).T
    return np.floor(
        (np.nan_to_num(image.astype(float)) - low) * (100 / (high - low) * (64 / range_radius)) + 0.5
    ).astype(int)


def automatic_ranges(image):
    ranges = []
    for channel in np.moveaxis(image.astype(float), -1, 0):
        low, high = np.percentile(channel, [0.1, 99.9])
        noise = np.median(np.abs(np.diff(channel, axis=-1))) / 0.954
        noise = noise if image.dtype.kind == "f" else max(noise, 0.5)
        ranges.append((low, low + max(high - low, 20 * noise * math.sqrt(image.shape[-1]))))
    return ranges


def mean_shift(features, valid, radii, steps=100, drift=2):
    """`features` is integers, channel last. Masked pixels come back as they are."""
    radii = [max(1, math.floor(radius * 16 + 0.5)) for radius in radii]
    common = math.lcm(*radii)
    weights = np.array([(common // radius) ** 2 for radius in radii])
    margins = [(math.ceil((drift + 1) * radius / 16) + 2,) * 2 for radius in radii]  # of masked pixels
    padded, values = np.pad(valid, margins), np.pad(features, [*margins, (0, 0)]).reshape(-1, features.shape[-1])
    starts, strides = np.flatnonzero(padded), np.cumprod([1, *padded.shape[:0:-1]])[::-1]
    position, centre = np.zeros((len(starts), valid.ndim), int), features[valid]
    offsets = np.array(list(itertools.product(*(range(-(r // 16), r // 16 + 2) for r in radii))))
    moving = np.arange(len(starts))
    for _ in range(steps):
        if not len(moving):
            break
        whole, rest = np.divmod(position[moving], 16)
        phases, phase = np.unique(rest, axis=0, return_inverse=True)
        inside = ((16 * offsets - phases[:, None]) ** 2 @ weights < common**2)[phase.ravel()]
        pixel = (starts[moving] + whole @ strides)[:, None] + offsets @ strides
        differences = values.take(pixel, axis=0) - centre[moving, None]
        inside &= padded.take(pixel) & (np.einsum("poc,poc->po", differences, differences) < 64**2)
        count = inside.sum(axis=1)[:, None]
        new_position, new_centre = (
            base + (2 * total + count) // np.maximum(2 * count, 1)
            for base, total in (
                (16 * whole, 16 * (inside @ offsets)),
                (centre[moving], np.einsum("po,poc->pc", inside, differences)),
            )
        )
        change = ((new_position - position[moving]) ** 2).sum(axis=1) + ((new_centre - centre[moving]) ** 2).sum(axis=1)
        moves = (count[:, 0] > 0) & (new_position**2 @ weights <= (drift * common) ** 2)
        position[moving[moves]], centre[moving[moves]] = new_position[moves], new_centre[moves]
        moving = moving[moves & (change > 2)]
    filtered = features.copy()
    filtered[valid] = centre
    return filtered


def textbook_mean_shift(luv, rows, columns, spatial_radius, range_radius):
    """The float64 filter at the given pixels, with no rounding and no limit on drift."""
    modes = []
    for y, x in zip(rows, columns, strict=True):
        centre = np.array([y, x, *luv[y, x]], float)
        for _ in range(100):
            top, left = (max(0, math.ceil(c - spatial_radius)) for c in centre[:2])
            patch = luv[top : int(centre[0] + spatial_radius) + 1, left : int(centre[1] + spatial_radius) + 1]
            places = np.moveaxis(np.indices(patch.shape[:2]), 0, -1) + np.array([top, left])
            points = np.concatenate([places, patch], axis=-1).reshape(-1, 5)
            squares = (points - centre) ** 2
            near = (squares[:, :2].sum(axis=1) < spatial_radius**2) & (squares[:, 2:].sum(axis=1) < range_radius**2)
            previous, centre = centre, points[near].mean(axis=0)
            if ((centre - previous) ** 2).sum() < 1e-6:
                break
        modes.append(centre[2:])
    return np.array(modes)


def regions(filtered, valid, link_steps, min_size):
    """The region rule, with a sort and a union-find."""
    numbers = np.arange(valid.size).reshape(valid.shape)
    edges = []
    for axis in range(valid.ndim):
        here, there = ((slice(None),) * axis + (part,) for part in (slice(None, -1), slice(1, None)))
        both = valid[here] & valid[there]
        weights = ((filtered[here] - filtered[there]) ** 2).sum(axis=-1)[both]
        ends = numbers[here][both].tolist(), numbers[there][both].tolist()
        edges += zip(weights.tolist(), ends[0], itertools.repeat(axis), ends[1])
    parent, size = list(range(valid.size)), [1] * valid.size

    def find(node):
        while parent[node] != node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    for weight, p, _, q in sorted(edges):
        a, b = sorted((find(p), find(q)))
        if a != b and (weight < link_steps**2 or min(size[a], size[b]) < min_size):
            parent[b] = a
            size[a] += size[b]
    roots = np.array([find(node) for node in range(valid.size)]).reshape(valid.shape)
    labels = np.zeros(valid.shape, np.uint32)
    labels[valid] = np.unique(roots[valid], return_inverse=True)[1] + 1
    return labels


def segment(features, valid, radii, min_size):
    """The filtered features and the labels, with the automatic link radius."""
    filtered = mean_shift(features, valid, radii)
    return filtered, regions(filtered, valid, 32 if valid.ndim == 2 else 16, min_size)


def table(labels, filtered, image, range_radius):
    """The region table, each number computed exactly and rounded once."""
    rows = []
    for label in range(1, int(labels.max(initial=0)) + 1):
        inside = labels == label
        size = int(inside.sum())
        row = {"label": label, "size": size}
        for axis, places in zip("zyx"[-labels.ndim :], np.nonzero(inside), strict=True):
            row |= {f"centroid_{axis}": places.sum() / size, f"min_{axis}": places.min(), f"max_{axis}": places.max()}
        for c in range(image.shape[-1]):
            values = image[..., c][inside].tolist()
            values = list(map(Fraction, values)) if image.dtype.kind == "f" else values
            total, squares = sum(values), sum(value * value for value in values)
            row[f"mode_{c}"] = filtered[..., c][inside].sum() / size / (64 / range_radius)
            row[f"mean_{c}"] = float(Fraction(total, size))
            row[f"std_{c}"] = math.sqrt(Fraction(size * squares - total * total, size * size))
        rows.append(row)
    return {name: np.array([row[name] for row in rows]) for name in (rows[0] if rows else ())}
