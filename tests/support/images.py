"""Seeded test images."""

import numpy as np


def patches(rng, shape, channels, dtype=np.uint8, low=0, high=255, noise=0.02, count=None):
    """Voronoi patches under a ramp and noise, channel last: regions of all sizes, with edges of all weights."""
    count = count or max(2, int(np.prod(shape)) // 60)
    places = np.moveaxis(np.indices(shape), 0, -1)
    seeds = rng.uniform(0, shape, (count, len(shape)))
    along = zip(np.indices(shape, sparse=True), seeds.T, strict=True)
    nearest = sum((at[..., None] - seed) ** 2 for at, seed in along).argmin(axis=-1)
    spread = 0.45 / channels**0.5
    image = rng.uniform(0.5 - spread, 0.5 + spread, (count, channels))[nearest]
    image += 0.1 * places[..., -1:] / shape[-1] + rng.normal(0, noise / channels**0.5, image.shape)
    return (low + (high - low) * np.clip(image, 0, 1)).astype(dtype)


def holes(rng, shape):
    """A mask with scattered pixels and one block taken out."""
    valid = rng.random(shape) > 0.1
    valid[tuple(slice(n // 3, 2 * n // 3) for n in shape)] = False
    return valid


def spiral(side):
    """One line, a pixel wide, that winds from the corner to the middle with a pixel between its turns."""
    image = np.zeros((side, side), np.uint8)
    y = x = 0
    lengths = [side - 1] + [length for length in range(side - 1, 0, -2) for _ in range(2)]
    for turn, length in enumerate(lengths):
        dy, dx = [(0, 1), (1, 0), (0, -1), (-1, 0)][turn % 4]
        for _ in range(length):
            image[y, x] = 200
            y, x = y + dy, x + dx
    return image


def stained(seed, positive=0.4, shape=(48, 64)):
    """Blue and brown discs on a pale background, and their classes: 1 for background, 2 for blue and 3 for brown."""
    rng, (y, x) = np.random.default_rng(seed), np.indices(shape)
    count = (shape[0] // 16) * (shape[1] // 16)
    is_brown = rng.permutation(np.arange(count) < positive * count).reshape(shape[0] // 16, -1)[y // 16, x // 16]
    classes = np.where((y % 16 - 8) ** 2 + (x % 16 - 8) ** 2 < 26, 2 + is_brown, 1).astype(np.uint8)
    colours = np.array([(0, 0, 0), (228, 226, 230), (165, 180, 215), (125, 90, 65)])
    return np.rint(colours[classes] + rng.normal(0, 2, (*shape, 3))).astype(np.uint8), classes


def in_raster_order(ids):
    """Number the ids but 0 from 1, by their first pixels."""
    values, firsts, places = np.unique(ids, return_index=True, return_inverse=True)
    ranks = np.argsort(np.argsort(np.where(values == 0, ids.size, firsts))) + 1
    return (ranks * (values != 0))[places].reshape(ids.shape)
