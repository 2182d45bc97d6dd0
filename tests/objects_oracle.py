"""The rules of docs/algorithm.md for objects and measurements, in plain Python. They share no code with the package."""

import math
from collections import Counter

import numpy as np
from skimage.measure import regionprops

RUNGS = [first * 2**power for power in range(1, 60) for first in (4, 5, 6, 7)]


def mix(value):
    for factor in (0x9E3779B97F4B, 0xBF58476D1CE5):
        value = value * factor % 2**48
        value ^= value >> 24
    return value


def face_weights(sides):
    return [round(256 * sides[-1] / side) for side in sides]


def shared_faces(labels, weights, per_plane=False):
    """The weighted faces between each two labels, as (low, high). Beyond the image's edge is 0."""
    padded, shared = np.pad(labels, 1), Counter()
    for axis, weight in enumerate(weights):
        for a, b in zip(padded.ravel().tolist(), np.roll(padded, 1, axis).ravel().tolist(), strict=True):
            for pair in [(0, a), (0, b)] if per_plane and axis == 0 else [(min(a, b), max(a, b))]:
                if pair[0] != pair[1]:
                    shared[pair] += weight
    return shared


def merged(regions, features, steps_per_unit, sides, per_plane=False):
    """Each rung, with the id of the object that each region is in after it. `features` are unfiltered, in steps."""
    weights = face_weights(sides)
    weights = [weight // math.gcd(*weights) for weight in weights]
    faces = {pair: area for pair, area in shared_faces(regions, weights, per_plane).items() if pair[0]}
    ids = list(range(int(regions.max()) + 1))
    size = {a: int((regions == a).sum()) for a in ids[1:]}
    total = {a: features[regions == a].sum(axis=0) for a in ids[1:]}

    def cost(a, b, area):
        squares = 0.0
        for difference in (total[a] / size[a] - total[b] / size[b]).tolist():
            squares += difference * difference
        return size[a] * size[b] / (size[a] + size[b]) * math.sqrt(squares) / (area * (steps_per_unit / weights[-1]))

    for rung in RUNGS:
        for _ in range(2):
            edges = Counter()
            for (a, b), area in faces.items():
                if ids[a] != ids[b]:
                    edges[min(ids[a], ids[b]), max(ids[a], ids[b])] += area
            choices = {}
            for (a, b), area in edges.items():
                if (its_cost := cost(a, b, area)) <= rung:
                    key = next(each for each in RUNGS if each >= its_cost), mix(a) ^ mix(b)
                    choices.setdefault(a, []).append((key, b))
                    choices.setdefault(b, []).append((key, a))
            picks = {a: min(options)[1] for a, options in choices.items()}
            movers = {a for a, b in picks.items() if (size[b], mix(b)) > (size[a], mix(a))}
            groups = {}
            for a in movers:
                if picks[a] not in movers:
                    groups.setdefault(picks[a], [picks[a]]).append(a)
            for group in groups.values():
                size[min(group)], total[min(group)] = sum(size[a] for a in group), sum(total[a] for a in group)
                ids = [min(group) if each in group else each for each in ids]
        yield rung, ids
        if not edges:
            return


def objects(regions, features, steps_per_unit, scale, sides=None, per_plane=False):
    """The labels of the objects at a scale."""
    ids = np.arange(regions.max() + 1)
    for rung, after in merged(regions, features, steps_per_unit, sides or (1,) * regions.ndim, per_plane):
        if rung > scale:
            break
        ids = after
    return np.unique(ids, return_inverse=True)[1][regions]


def measurements(labels, image, sides=None, per_plane=False):
    """The columns that objects and instances share, from scikit-image and from counting faces. Then `neighbours`."""
    sides, count = sides or (1,) * labels.ndim, int(labels.max())
    faces, areas, neighbours = np.zeros((3, count + 1), int)
    for pair, number in shared_faces(labels, [1] * labels.ndim, per_plane).items():
        faces[list(pair)] += number
        neighbours[list(pair)] += pair[0] != 0
    for pair, area in shared_faces(labels, face_weights(sides), per_plane).items():
        areas[list(pair)] += area
    pixel = math.prod(256 / weight for weight in face_weights(sides))
    rows = []
    for found in regionprops(labels, image.astype(float)):
        row = {"label": found.label, "size": found.area, "faces": faces[found.label]}
        for at, axis in enumerate("zyx"[-labels.ndim :]):
            row[f"centroid_{axis}"] = found.centroid[at]
            row |= {f"min_{axis}": found.bbox[at], f"max_{axis}": found.bbox[labels.ndim + at] - 1}
        for c, (mean, std) in enumerate(
            zip(np.ravel(found.intensity_mean), np.ravel(found.intensity_std), strict=True)
        ):
            row |= {f"mean_{c}": mean, f"std_{c}": std}
        # In 3-D, `axis_minor_length` takes the root of a difference that rounding can make negative.
        moments = found.inertia_tensor_eigvals
        minor = 10 * (moments[1] + moments[2] - moments[0]) if labels.ndim == 3 else 1
        row |= {"axis_major": found.axis_major_length, "axis_minor": found.axis_minor_length if minor > 0 else 0}
        measure, border = found.area * pixel, areas[found.label] / 256 * pixel
        row["compactness"] = (
            4 * math.pi * measure / border**2 if labels.ndim == 2 else 36 * math.pi * measure**2 / border**3
        )
        rows.append(row)
    return {name: np.array([row[name] for row in rows]) for name in (rows[0] if rows else ())}, neighbours[1:]


def check_columns(table, expected):
    for name, column in expected.items():
        if name.startswith(("label", "size", "min", "max", "faces")):
            assert np.array_equal(table[name], column), name
        else:  # the root of a variance near 0 magnifies rounding
            np.testing.assert_allclose(
                table[name], column, 1e-9, 1e-5 if name[:3] in ("axi", "mea", "std") else 0, err_msg=name
            )
