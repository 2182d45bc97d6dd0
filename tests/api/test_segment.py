"""`pipeline.segment`, the filtered image, and stacks."""

import logging

import dask.array
import numpy as np
import pytest
import zarr
from skimage.color import luv2rgb

import pipeline
from pipeline.config import load_config
from tests import oracles
from tests.conftest import open_backend
from tests.support.images import patches
from tests.support.runs import ROOT, run_on, table_of


@pytest.fixture(scope="module")
def image():
    return patches(np.random.default_rng(0), (40, 50), 3)


@pytest.fixture(scope="module")
def expected(image):
    return oracles.segment(oracles.luv_features(image, 6.5), np.ones((40, 50), bool), (3, 3), 10)


@pytest.mark.parametrize(
    "wrap", [np.asarray, lambda a: dask.array.from_array(a, 17), lambda a: zarr.array(a, chunks=(9, 9, 3))]
)
def test_any_array_gives_the_oracle_labels(image, expected, wrap):
    assert np.array_equal(
        pipeline.segment(wrap(image), 3, 6.5, 10, channel_axis=-1, chunk=16, device="cpu"), expected[1]
    )


def test_a_cupy_array_gives_a_cupy_array_on_cuda(image, expected):
    open_backend("cuda")
    import cupy

    labels = pipeline.segment(cupy.asarray(image), 3, 6.5, 10, channel_axis=2, device="cuda")
    assert isinstance(labels, cupy.ndarray)
    assert np.array_equal(labels.get(), expected[1])


def test_channels_may_come_first(image, expected):
    assert np.array_equal(
        pipeline.segment(np.moveaxis(image, -1, 0), 3, 6.5, 10, channel_axis=0, device="cpu"), expected[1]
    )


def test_other_types_are_scaled_by_the_automatic_range(device):
    image = patches(np.random.default_rng(1), (12, 20, 24), 1, "u2", 100, 4000, noise=0.005)
    features = oracles.linear_features(image, 6.5, oracles.automatic_ranges(image))
    _, labels = oracles.segment(features, np.ones(image.shape[:3], bool), (2, 2, 2), 10)
    assert np.array_equal(pipeline.segment(image[..., 0], 2, 6.5, 10, chunk=16, device=device), labels)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5,), {}, "spatial axes"),
        ((5, 5, 3), {"channel_axis": 3}, "channel_axis"),
        ((0, 5), {}, "no pixels"),
        ((5, 5), {"chunk": 3}, "chunk"),
    ],
)
def test_bad_arguments_are_named(shape, options, message):
    with pytest.raises(pipeline.UserError, match=message):
        pipeline.segment(np.zeros(shape, np.uint8), **options)


def test_the_filtered_image_is_in_the_inputs_own_colours(tmp_path, image, expected):
    result = run_on(image, tmp_path, meanshift={"spatial_radius": 3}, output={"filtered": True}, compute={"chunk": 16})
    assert (result.filtered.dtype, result.filtered.shape) == (np.uint8, (3, 40, 50))
    assert np.abs(np.moveaxis(result.filtered[:], 0, -1) - luv2rgb(expected[0] * 6.5 / 64) * 255).max() < 0.6


def test_radii_follow_the_voxel_size(tmp_path, caplog, device):
    image = patches(np.random.default_rng(2), (20, 20, 24), 1, "u2", 0, 200)
    sections = {"features": {"space": "raw"}, "compute": {"device": device, "chunk": 16}}
    with caplog.at_level(logging.INFO, "pipeline"):
        result = run_on(image, tmp_path, input={"pixel_size": [2, 1, 1]}, meanshift={"spatial_radius": 2}, **sections)
    _, labels = oracles.segment(oracles.linear_features(image, 6.5), np.ones(image.shape[:3], bool), (1, 2, 2), 50)
    assert np.array_equal(result.regions[:], labels)
    assert "radii: z 1, y 2, x 2 pixels" in caplog.text
    assert "the radius along z is 1 pixel or less" in caplog.text
    assert "voxel size is unknown" not in caplog.text


def test_per_plane_treats_planes_alone(tmp_path, device):
    image = patches(np.random.default_rng(3), (18, 20, 24), 1, "u1", 0, 200)
    settings = {"spatial_radius": 2, "min_size": 8, "per_plane": True}
    result = run_on(
        image, tmp_path, features={"space": "raw"}, meanshift=settings, compute={"device": device, "chunk": 16}
    )
    before = 0
    for plane, ours in zip(image, result.regions[:], strict=True):
        _, labels = oracles.segment(oracles.linear_features(plane, 6.5), np.ones((20, 24), bool), (2, 2), 8)
        assert np.array_equal(ours, before + labels)
        before += labels.max()
    assert np.array_equal(table_of(result)["min_z"], table_of(result)["max_z"])


def test_an_unknown_voxel_size_is_warned_of(tmp_path, caplog):
    run_on(np.zeros((4, 8, 8, 1), np.uint16), tmp_path)
    assert "the voxel size is unknown" in caplog.text


def test_the_sample_stack_gives_its_balls_and_the_background(tmp_path):
    changes = [("output.path", str(tmp_path / "out")), ("cluster.dashboard", None)]
    assert pipeline.run(load_config(ROOT / "configs" / "stack.yaml", changes)).summary["regions"] == 61
