"""The regions and sums of each back end against their oracles."""

import numpy as np
import pytest

from pipeline.algorithms.adjacency import contacts, merge_edges
from pipeline.algorithms.sums import SumLayout
from pipeline.backends import get_backend
from tests import oracles
from tests.backends.steps import fragments_of
from tests.support.images import holes, patches


@pytest.mark.parametrize("min_size", [4, 50, 5000])
@pytest.mark.parametrize(("shape", "spacing"), [((150, 200), 9), ((140, 130), 70), ((20, 35, 40), 9)])
@pytest.mark.slow_on_opencl
def test_regions_across_the_tiles_of_a_gpu_equal_the_sorted_rule(backend, shape, spacing, min_size):
    """Noise has more edges than a tile has room for, and the wider spacing has some too heavy for a tile's keys."""
    rng = np.random.default_rng(min_size)
    image, valid = (rng.integers(0, 12, (*shape, 3)) * spacing).astype(np.int32), holes(rng, shape)
    image[: shape[0] // 3] //= 4
    valid[..., : shape[-1] // 2] = True
    expected = oracles.regions(image.astype(int), valid, 32 if len(shape) == 2 else 16, min_size)
    assert np.array_equal(fragments_of(backend, image, valid, min_size)[0], expected)


@pytest.mark.parametrize("seed", range(24))
def test_regions_equal_the_sorted_rule(backend, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 70, 2) if seed % 3 else rng.integers(1, 18, 3))
    # Few levels make many ties; the widest span makes weights that do not fit 32 bits.
    levels, spacing = [(3, 40), (6, 15), (200, 1), (50, 1_000_000)][seed % 4]
    image = (rng.integers(0, levels, (*shape, 3)) * spacing).astype(np.int32)
    valid = holes(rng, shape) if seed % 2 else np.ones(shape, bool)
    min_size = int(rng.choice([1, 2, 5, 20, 300]))
    labels, fragments, _ = fragments_of(backend, image, valid, min_size)
    assert np.array_equal(labels, oracles.regions(image.astype(int), valid, 32 if len(shape) == 2 else 16, min_size))
    assert np.array_equal(labels.reshape(-1)[fragments.firsts], np.arange(1, labels.max() + 1))


@pytest.mark.parametrize("shape", [(40, 50), (9, 12, 14)])
def test_regions_where_the_weights_lie_on_both_sides_of_16_bits(backend, shape):
    rng = np.random.default_rng(0)
    corners = np.array([[254, 24, 21], [255, 22, 5], [256, 0, 0], [256, 1, 0], [300, 0, 0]])
    assert (corners**2).sum(axis=1).tolist() == [65533, 65534, 65536, 65537, 90000]
    image = np.where(np.indices(shape).sum(axis=0)[..., None] % 2, corners[rng.integers(0, 5, shape)], 0)
    valid = holes(rng, shape)
    expected = oracles.regions(image, valid, 32 if len(shape) == 2 else 16, 6)
    assert np.array_equal(fragments_of(backend, image.astype(np.int32), valid, 6)[0], expected)


@pytest.mark.parametrize("shape", [(70, 100), (9, 40, 70)])
def test_the_moments_and_contacts_of_a_gpu_are_those_of_the_host(backend, shape):
    rng = np.random.default_rng(0)
    image, valid = patches(rng, shape, 2, count=40), np.ones(shape, bool)
    image[..., 3:38, :66, :], valid[..., 30:, 50:60] = 9, False  # whole words of one fragment, in many rows
    _, found, _ = fragments_of(backend, image, valid, 8, for_objects=True)
    _, expected, _ = fragments_of(get_backend("cpu"), image, valid, 8, for_objects=True)
    for each in (found, expected):
        SumLayout(len(shape), 1, 1, (1.0, 1.0), True).carry(each.sums.T)
    assert np.array_equal(found.sums, expected.sums)
    if backend.device.kind != "cpu":
        on_host = contacts(expected.runs, shape[-1], len(expected.firsts), len(shape), len(shape))
        assert np.array_equal(merge_edges(found.contacts.astype(np.int64)), merge_edges(on_host.astype(np.int64)))


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("u1", 0, 255), ("i2", -32768, 32767), ("u4", 60_000_000, 60_000_300), ("f4", -900, 700)]
)
def test_sums_give_the_oracle_table(backend, dtype, low, high):
    rng = np.random.default_rng(2)
    image = patches(rng, (50, 100), 3, dtype, low, high)
    image[5:45, 20:] = image[5, 20]
    valid = np.ones((50, 100), bool)
    valid[20, 50] = False
    labels, fragments, layout = fragments_of(backend, image, valid, 6)
    columns = layout.columns(fragments.sums.T, 1.0)
    expected = oracles.table(labels, oracles.linear_features(image, 64), image, 64)
    assert set(columns) == set(expected) - {"label"}
    for name, column in columns.items():
        np.testing.assert_allclose(column, expected[name], rtol=1e-13, atol=4e-6 if dtype == "f4" else 0, err_msg=name)
