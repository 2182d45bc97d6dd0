"""The mean shift filter of each back end against its oracle."""

import dataclasses

import numpy as np
import pytest
from skimage.color import rgb2luv
from skimage.filters import gaussian

from pipeline.algorithms.features import FeatureMap
from pipeline.algorithms.meanshift import MeanShift
from pipeline.backends.cpu.filter import SHORT_SPAN
from pipeline.backends.gpu.filter import HALVES_SPAN, NARROW_SPAN, choose_tiling, fullest_window
from pipeline.base.limits import MAX_FEATURE, MAX_RADIUS
from tests import oracles
from tests.backends.steps import check_filter, filtered_by, raw
from tests.conftest import open_backend
from tests.support.images import holes, patches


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
