"""Each step of each back end against its oracle."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
from skimage.color import rgb2luv
from skimage.filters import gaussian

from pipeline.algorithms import luv
from pipeline.algorithms.adjacency import contacts, merge_edges
from pipeline.algorithms.chunk import RegionSpec, segment_chunk
from pipeline.algorithms.features import FeatureMap, Pixels
from pipeline.algorithms.luv import to_rgb
from pipeline.algorithms.meanshift import MeanShift
from pipeline.algorithms.sums import SumLayout
from pipeline.backends import get_backend
from pipeline.backends.cpu.filter import SHORT_SPAN
from pipeline.backends.gpu.filter import HALVES_SPAN, NARROW_SPAN, choose_tiling, fullest_window
from pipeline.base.device import UnavailableError
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, vec
from pipeline.base.limits import MASKED, MAX_FEATURE, MAX_RADIUS
from tests import oracles
from tests.conftest import open_backend
from tests.support.images import holes, patches


def window(image, valid=None):
    shape = vec(image.shape[:-1])
    return Pixels(np.ascontiguousarray(image.reshape(*shape, -1)), None if valid is None else valid.reshape(shape))


def channel_last(array, like):
    return np.moveaxis(array, 0, -1).reshape(like.shape)


def raw(channels):
    """The map under which an integer is its own feature."""
    return FeatureMap("raw", channels, 1.0, MAX_FEATURE)


def features_of(backend, image, feature_map, valid=None):
    with backend.stream():
        return channel_last(backend.to_host(backend.features(window(image, valid), feature_map).values), image)


def filtered_by(backend, image, valid, feature_map, radii):
    with backend.stream():
        features = backend.features(window(image, valid), feature_map)
        meanshift = MeanShift.from_radii(radii, 1, None, 1)
        return channel_last(backend.to_host(backend.filter(features, Box.of(image.shape[:-1]), meanshift)), image)


def check_filter(backend, image, valid, radii):
    filtered = filtered_by(backend, image, valid, raw(image.shape[-1]), radii)
    assert np.array_equal(filtered[..., 0] != MASKED, valid)
    assert np.array_equal(filtered[valid], oracles.mean_shift(image.astype(int), valid, radii)[valid])


def test_luv_features_equal_the_oracle_and_are_near_the_float_conversion(backend):
    levels = np.r_[0:8, 8:248:5, 248:256].astype(np.uint8)
    image = np.stack(np.meshgrid(levels, levels, levels), axis=-1)
    features = features_of(backend, image, FeatureMap("luv", 3, 64 / 6.5, MAX_FEATURE))
    assert np.array_equal(features, oracles.luv_features(image, 6.5))
    assert np.abs(features * 6.5 / 64 - rgb2luv(image)).max() < 0.07


def test_the_colours_of_features_are_the_same_on_every_device(backend):
    features = np.random.default_rng(0).integers((-50, -1500, -1500), (1100, 1800, 1200), (2, 300, 400, 3), np.int32)
    features[0, ::7, ::5] = MASKED, 0, 0
    features, box = np.ascontiguousarray(np.moveaxis(features, -1, 0)), Box((0, 3, 5), (2, 290, 391))
    with backend.stream():
        colours = backend.to_rgb(backend.to_device(features), box, 64 / 6.5)
    assert np.array_equal(colours, to_rgb(features[:, *box.slices], 64 / 6.5))


def test_no_luv_table_entry_is_near_a_rounding_tie():
    for table in luv.unrounded_tables():
        assert np.abs(table % 1 - 0.5).min() > 1e-6


@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "f4", "f8"])
def test_scaled_features_equal_the_oracle(backend, dtype):
    image = patches(np.random.default_rng(1), (20, 30), 3, dtype, 0, 250)
    ranges = ((10.1, 200.7), (-3.0, 90.0), (100.0, 100.5))
    features = features_of(backend, image, FeatureMap("scaled", 3, 64 / 6.5, MAX_FEATURE, ranges))
    assert np.array_equal(features, oracles.linear_features(image, 6.5, ranges))


def test_a_feature_past_the_limit_is_refused_unless_masked(backend):
    image = np.zeros((4, 4, 3), np.float32)
    image[1, 1, 2] = -3e38
    with pytest.raises(UserError, match=r"input\.nodata"):
        features_of(backend, image, raw(3))
    assert features_of(backend, image, raw(3), image[..., 2] == 0)[1, 1].tolist() == [MASKED, 0, 0]


def test_an_opencl_device_without_fp64_does_rgb_and_refuses_the_rest_by_name(monkeypatch):
    backend, image = open_backend("opencl"), patches(np.random.default_rng(0), (4, 4), 3)
    monkeypatch.setattr(
        backend.runtime, "capabilities", dataclasses.replace(backend.runtime.capabilities, doubles=False)
    )
    rgb = FeatureMap("luv", 3, 64 / 6.5, MAX_FEATURE)
    assert np.array_equal(features_of(backend, image, rgb), oracles.luv_features(image, 6.5))
    with pytest.raises(UserError, match="lacks fp64") as refusal:
        features_of(backend, image, raw(3))
    assert backend.device.name in str(refusal.value)


def test_an_opencl_device_without_64_bit_atomics_is_refused_by_name(monkeypatch):
    opencl = pytest.importorskip("pipeline.backends.gpu.opencl")
    old = SimpleNamespace(name="An old card ", extensions="cl_khr_fp64 cl_khr_int64_base_atomics")
    monkeypatch.setattr(opencl, "list_devices", lambda gpu_only: [old])
    with pytest.raises(UnavailableError, match=r"An old card lacks 64-bit atomics \(cl_khr_int64_extended_atomics\)"):
        opencl.OpenClRuntime(gpu_only=False)


def test_opencl_keeps_within_a_small_devices_limits(monkeypatch):
    backend, rng = open_backend("opencl"), np.random.default_rng(0)
    small = dataclasses.replace(backend.runtime.capabilities, shared_bytes=32 * 1024, group_threads=64)
    monkeypatch.setattr(backend.runtime, "capabilities", small)
    programs, launch = set(), backend.runtime.launch
    monkeypatch.setattr(
        backend.runtime,
        "launch",
        lambda program, *rest, **named: programs.add(program) or launch(program, *rest, **named),
    )
    image, valid = patches(rng, (50, 70), 3, np.int32, 0, 800), holes(rng, (50, 70))
    check_filter(backend, image, valid, (5, 5))
    assert np.array_equal(fragments_of(backend, image, valid, 9)[0], oracles.regions(image.astype(int), valid, 32, 9))
    assert {program.threads for program in programs} == {64}
    assert 0 < max(program.shared_bytes for program in programs) < 32 * 1024


@pytest.mark.parametrize(("shape", "channels", "radii"), [((60, 90), 2, (12, 12)), ((22, 24, 26), 1, (3, 3, 3))])
@pytest.mark.parametrize("kind", ["opencl", "cuda"])
@pytest.mark.slow_on_opencl
def test_centres_that_leave_a_short_halo_are_filtered_all_the_same(kind, monkeypatch, shape, channels, radii):
    gpu = open_backend(kind)
    runtime, lists = gpu.runtime, []
    small, zeros = dataclasses.replace(runtime.capabilities, shared_bytes=48 * 1024), runtime.zeros
    monkeypatch.setattr(runtime, "capabilities", small)
    monkeypatch.setattr(runtime, "zeros", lambda *arguments: lists.append(zeros(*arguments)) or lists[-1])
    rng = np.random.default_rng(0)
    # Centres climb towards the planes where fewest pixels are masked, which lie across the tiles' borders.
    density = np.exp(-3 * (np.indices(shape).sum(axis=0) % (3 * radii[0])) / radii[0] / 2)
    check_filter(gpu, rng.integers(0, 50, (*shape, channels), np.int32), rng.random(shape) < density, radii)
    with gpu.stream():
        assert gpu.to_host(lists[-1])[0] > 0


FILTER_CASES = [
    ((110, 120), 3, (7, 7)),
    ((40, 50), 1, (3.3, 5.1)),
    ((40, 50), 2, (8, 8)),
    ((30, 40), 4, (0.5, 2)),
    ((30, 40), 10, (7, 7)),
    ((12, 14), 40, (2, 2)),
    ((40, 45), 1, (20, 20)),
    ((36, 40), 3, (16, 16)),
    ((6, 7, 8), 2, (8, 7, 7)),
    ((36, 14, 15), 1, (4, 4, 4)),
    ((8, 20, 24), 3, (1.2, 5, 5)),
    ((6, 36, 20), 2, (0.01, 2, 3)),
]


@pytest.mark.parametrize(("shape", "channels", "radii"), FILTER_CASES)
@pytest.mark.slow_on_opencl
def test_filter_equals_the_oracle(backend, shape, channels, radii):
    rng = np.random.default_rng(channels)
    check_filter(backend, patches(rng, shape, channels, np.int32, -300, 500, 0.04), holes(rng, shape), radii)


@pytest.fixture(params=["opencl", "cuda"])
def with_halves(request, monkeypatch):
    """A GPU back end that may filter in 16-bit floats, with a list that says whether each tiled filter did."""
    gpu, used = open_backend(request.param), []
    runtime, launch = gpu.runtime, gpu.runtime.launch

    def noting(program, name, *rest, **named):
        used.extend(["window_halves.cuh" in program.files] * (name == "filter_tiled"))
        launch(program, name, *rest, **named)

    monkeypatch.setattr(runtime, "capabilities", dataclasses.replace(runtime.capabilities, halves=True))
    monkeypatch.setattr(runtime, "launch", noting)
    return gpu, used


@pytest.mark.parametrize(
    ("shape", "channels", "radii"),
    [((40, 101), 3, (7, 7)), ((30, 41), 1, (3.3, 5.1)), ((36, 33), 2, (17, 1.4)), ((9, 14, 15), 1, (3.6, 2, 3))],
)
@pytest.mark.slow_on_opencl
def test_filter_in_16_bit_floats_equals_the_oracle(with_halves, shape, channels, radii):
    (gpu, used), rng = with_halves, np.random.default_rng(channels)
    check_filter(gpu, patches(rng, shape, channels, np.int32, -300, 500, 0.04), holes(rng, shape), radii)
    assert used == [True]


@pytest.mark.parametrize("span", [HALVES_SPAN - 1, HALVES_SPAN, HALVES_SPAN + 1])
def test_filter_on_both_sides_of_the_bound_of_16_bit_floats(with_halves, span):
    (gpu, used), rng = with_halves, np.random.default_rng(0)
    image = rng.integers(0, 70, (24, 24, 3)).astype(np.int32)
    image = np.where(rng.random((24, 24, 1)) < 0.5, span - image, image)
    image[8:, 8:] = 0, 0, 63  # a dark pixel among these has the largest sums
    image[16, 16], image[0, 0] = 0, span
    check_filter(gpu, image + 100_000, np.ones((24, 24), bool), (7, 7))
    assert used == [span <= HALVES_SPAN]


@pytest.mark.parametrize(("low", "high"), [(-2112, 1984), (-2113, 1983), (-2111, 1985)])
def test_filter_on_both_sides_of_the_bounds_for_keeping_the_first_channel_apart(with_halves, monkeypatch, low, high):
    (gpu, used), rng = with_halves, np.random.default_rng(0)
    apart, program = [], gpu.runtime.program
    monkeypatch.setattr(
        gpu.runtime, "program", lambda *files, **keys: apart.append(keys.get("APART")) or program(*files, **keys)
    )
    near = rng.integers(0, 70, (24, 24, 3)).astype(np.int32)
    image = np.where(rng.random((24, 24, 1)) < 0.5, near + np.array([0, low, 0]), high - near).astype(np.int32)
    image[8:, 8:] = 0, low, 63  # pixels outside the window are then exactly a range radius away
    image[16, 16], image[0, 0] = (0, low, 0), high
    check_filter(gpu, image + 100_000, holes(rng, (24, 24)) | (image[..., 0] % high == 0), (7, 7))
    assert used == [True] and any(apart) == ((low, high) == (-2112, 1984))


def test_rounding_to_16_bit_floats_moves_no_difference_across_the_range_radius():
    differences, room = np.indices((67, 67, 67)), 1
    for each in differences:
        room = (room - (each / 64) ** 2).astype(np.float16)
    assert np.array_equal(room > 0, (differences**2).sum(axis=0) < 64**2)


@pytest.mark.parametrize(
    ("radii", "at_once"), [((12.5,) * 2, True), ((13,) * 2, False), ((4.75,) * 3, True), ((5.25,) * 3, False)]
)
@pytest.mark.slow_on_opencl
def test_filter_on_both_sides_of_the_16_bit_sum_bound(backend, radii, at_once):
    meanshift = MeanShift.from_radii(radii, 1, None, 1)
    sizes = choose_tiling(meanshift, 1, 228 * 1024, 256).defines
    assert (sizes["SUMMED_LINES"] == sizes["COLUMNS"] * sizes["ROWS"]) == at_once
    # One dark pixel in the middle sees a whole window of the largest difference.
    image = np.full((2 * int(radii[0]) + 3,) * len(radii) + (1,), 63, np.int32)
    image[tuple(n // 2 for n in image.shape)] = 0
    check_filter(backend, image, np.ones(image.shape[:-1], bool), radii)


@pytest.mark.parametrize(
    ("radius", "channels", "kilobytes", "spills"),
    [(7, 3, 48, False), (24, 1, 48, True), (7, 3, 227, False), (30, 3, 227, True), (10, 10, 227, True)],
)
def test_the_halo_is_cut_short_only_where_a_complete_one_would_leave_a_gpu_idle(radius, channels, kilobytes, spills):
    meanshift = MeanShift.from_radii((radius, radius), 1, None, 1)
    assert choose_tiling(meanshift, channels, kilobytes * 1024, 1024).spills == spills


@pytest.mark.parametrize("radii", [(7, 7), (8.9, 0.95), (2.5, 1.2), (4, 4, 4), (0.4, 3, 2)])
def test_fullest_window_equals_a_count_by_hand(radii):
    offsets = np.moveaxis(np.indices((20,) * len(radii)), 0, -1).reshape(-1, len(radii)) - 9
    sixteenths = np.floor(np.array(radii) * 16 + 0.5)
    phases = np.ndindex((9,) * len(radii))
    fullest = max(((((16 * offsets - phase) / sixteenths) ** 2).sum(axis=1) < 1).sum() for phase in phases)
    assert fullest_window(MeanShift.from_radii(radii, 1, None, 1)) == fullest


@pytest.mark.parametrize("span", [SHORT_SPAN, SHORT_SPAN + 1, NARROW_SPAN, NARROW_SPAN + 1, 65_536, 2**26])
@pytest.mark.slow_on_opencl
def test_filter_on_both_sides_of_the_16_bit_feature_bound(backend, span):
    rng = np.random.default_rng(0)
    image = rng.integers(0, 60, (24, 24, 3)).astype(np.int32)
    image = np.where(rng.random((24, 24, 3)) < 0.3, span - image, image)
    image[0, 0], image[0, 1] = 0, span
    valid = holes(rng, (24, 24))
    valid[0] = True
    check_filter(backend, image, valid, (7, 7))


def test_filter_sums_many_large_differences_without_wrapping(backend):
    image = np.zeros((12, 14, 40), np.int32)
    for count in range(1, 41):
        image.reshape(-1, 40)[4 * count, :count] = 64
    check_filter(backend, image, np.ones((12, 14), bool), (2, 2))


def check_limit(backend, image, radii, *near_limits):
    """The filter equals the oracle on an image where each of the limits near the rule's would not."""
    valid = np.ones(image.shape[:-1], bool)
    expected = oracles.mean_shift(image, valid, radii)
    for limit in near_limits:
        assert not np.array_equal(oracles.mean_shift(image, valid, radii, **limit), expected)
    assert np.array_equal(filtered_by(backend, image.astype(np.int32), valid, raw(1), radii), expected)


@pytest.mark.slow_on_opencl
def test_filter_stops_each_path_at_its_own_100th_step(backend):
    # Each feature is a little more frequent than the one below it, so centres creep upwards.
    image = (400 * np.log1p(np.linspace(0, 4, 14 * 14))).astype(int).reshape(14, 14, 1)
    check_limit(backend, image, (14, 14), {"steps": 99}, {"steps": 101})


@pytest.mark.parametrize(("shape", "radii"), [((40, 70), (3, 4)), ((10, 18, 18), (1.5, 2, 2.5))])
@pytest.mark.slow_on_opencl
def test_filter_stops_each_path_at_its_own_drift(backend, shape, radii):
    hills = gaussian(np.random.default_rng(0).normal(size=shape), 2, mode="reflect")
    check_limit(backend, (250 * hills / hills.std()).astype(int)[..., None], radii, {"drift": 1.95}, {"drift": 2.05})


def test_filter_at_the_largest_radius(backend):
    image = np.random.default_rng(0).integers(0, 90, (3, 140, 1)).astype(np.int32)
    valid = np.ones((3, 140), bool)
    valid[:, 1:50] = False  # the first column's centres jump nearly a radius
    check_filter(backend, image, valid, (1.5, MAX_RADIUS))


@pytest.mark.slow_on_opencl
def test_filter_is_near_the_textbook_filter_on_tissue(backend, he_crop):
    filtered = filtered_by(backend, he_crop, None, FeatureMap("luv", 3, 64 / 6.5, MAX_FEATURE), (7, 7))
    rows, columns = np.random.default_rng(0).integers(0, he_crop.shape[:2], (3000, 2)).T
    modes = oracles.textbook_mean_shift(rgb2luv(he_crop), rows, columns, 7, 6.5)
    assert np.linalg.norm(filtered[rows, columns] * 6.5 / 64 - modes, axis=1).mean() < 0.4


def fragments_of(backend, image, valid, min_size, for_objects=False):
    """Label an image in one piece, with a window so small that the filter changes nothing."""
    meanshift = MeanShift.from_radii((0.5,) * valid.ndim, 1, None, min_size)
    feature_map = raw(image.shape[-1])
    layout = SumLayout.choose(valid.ndim, image.dtype, feature_map, for_objects)
    spec = RegionSpec(vec(valid.shape), feature_map, meanshift, layout)
    fragments, _ = segment_chunk(backend, spec, Box.of(valid.shape), lambda _: window(image, valid))
    return fragments.runs.read(Box.of(valid.shape)).reshape(valid.shape), fragments, layout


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
