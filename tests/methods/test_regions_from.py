"""`regions_from` gives the numbers of a fresh run, whatever has happened to the input since."""

import csv
import os
import shutil

import numpy as np
import pytest
import tifffile
import zarr

import pipeline
from pipeline.results import pixel_check
from pipeline.sources import fingerprints
from tests.support.images import patches
from tests.support.learning_runs import learning_config
from tests.support.runs import contents, rewrite, save, table_of
from tests.support.stripes import shape, write_shapes

pytestmark = pytest.mark.usefixtures("on_threads")

IMAGE = patches(np.random.default_rng(0), (48, 64), 3)
SEGMENT = {"spatial_radius": 2, "min_size": 5}
CLUSTERS = {"over": "regions", "clusters": 3}


@pytest.fixture
def sampled(monkeypatch):
    """Every input counts as large, and its sample misses every change."""
    monkeypatch.setattr(fingerprints, "_sample", lambda files: [])


def first(path, meanshift=SEGMENT, **sections):
    return pipeline.run(learning_config(path, path.parent / "first", meanshift=meanshift, **sections))


def again(path, meanshift=SEGMENT, kmeans=CLUSTERS, **sections):
    """Run from the first result's regions, and check that the files are those of a fresh run."""
    folder, sections = path.parent, sections | {"kmeans": kmeans}
    result = pipeline.run(learning_config(path, folder / "again", regions_from=str(folder / "first"), **sections))
    fresh = pipeline.run(learning_config(path, folder / "fresh", meanshift=meanshift, **sections))
    assert contents(result.path) == contents(fresh.path)
    return result


def is_segmented(result):
    return "segment" in result.summary["seconds"]


def square(side):
    return np.pad(np.ones((side, side, 1), np.uint8), [(0, 128 - side), (0, 128 - side), (0, 0)])


@pytest.mark.parametrize("change", ["grown", "left out"])
def test_a_mask_that_has_grown_or_is_left_out(tmp_path, change, caplog):
    path = save(tmp_path / "a.tif", patches(np.random.default_rng(0), (128, 128), 3, count=30))
    mask = str(save(tmp_path / "mask.tif", square(64)))
    first(path, mask=mask)
    save(tmp_path / "mask.tif", square(128))
    zones = write_shapes(tmp_path / "zones.json", [shape("all", 0, 0, 128, 128)])
    with caplog.at_level("INFO", "pipeline"):
        result = again(path, mask=mask if change == "grown" else None, zones=zones)
    assert "was made with another mask, so the image is segmented again" in caplog.text
    assert np.count_nonzero(result.clusters[:]) == 16_384
    with (result.path / "zones.csv").open() as file:
        assert sum(float(row["fraction"]) for row in csv.DictReader(file)) == pytest.approx(1)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "f4"])
@pytest.mark.parametrize("change", ["patch", "one step", "same mean"])
def test_pixels_that_change_unnoticed_by_the_fingerprint(tmp_path, sampled, dtype, change):
    image = patches(np.random.default_rng(0), (48, 64), 1, dtype)[..., 0]
    image[40:, :8] = 100
    tifffile.imwrite(path := tmp_path / "a.tif", image)
    first(path)
    changes = {"patch": np.s_[40:, :8], "one step": np.s_[44, 3], "same mean": np.s_[44, 3:5]}
    image[changes[change]] = {"patch": 250, "one step": 101, "same mean": [99, 101]}[change]
    rewrite(path, image)
    assert is_segmented(again(path))


def test_two_pixels_of_a_region_that_change_places(tmp_path):
    labels, image = first(path := save(tmp_path / "a.tif", IMAGE)).regions[:], IMAGE.copy()
    image[labels == 5] = image[labels == 5][::-1]
    assert is_segmented(again(save(path, image)))


def test_a_rewritten_chunk_of_a_zarr_store_also_moves_what_was_automatic(tmp_path):
    image = patches(np.random.default_rng(0), (48, 64), 1, "u2", noise=0.001)[..., 0]
    store, meanshift = zarr.create_array(tmp_path / "a.zarr", data=image, chunks=(16, 16)), {"range_radius": "auto"}
    earlier = first(tmp_path / "a.zarr", meanshift)
    store[:16, :16] = 900
    assert again(tmp_path / "a.zarr", meanshift).record.features != earlier.record.features


def test_corrected_voxels_give_their_own_shapes(tmp_path):
    image = np.zeros((8, 32, 32, 1), np.uint8)
    image[2:6, 8:24, 8:24] = 200
    first(path := save(tmp_path / "a.tif", image), input={"pixel_size": [2, 1, 1]}, objects={"scale": 0})
    result = again(path, input={"pixel_size": [5, 1, 1]}, objects={"scale": 0})
    assert table_of(result, "objects")["compactness"][1] == pytest.approx(0.515, abs=1e-3)


@pytest.mark.parametrize("min_size", [5, "5um2"])
def test_another_pixel_size_keeps_the_regions_unless_a_setting_has_a_unit(tmp_path, min_size):
    meanshift, objects = SEGMENT | {"min_size": min_size}, {"scale": 30}
    first(path := save(tmp_path / "a.tif", IMAGE), meanshift, input={"pixel_size": 1}, objects=objects)
    assert is_segmented(again(path, meanshift, input={"pixel_size": 0.5}, objects=objects)) == (min_size != 5)


@pytest.mark.parametrize("keys", [{"nodata": 7, "nodata_in": "any"}, {"channels": [2, 1, 0]}])
def test_other_keys_for_the_same_file(tmp_path, keys):
    image = patches(np.random.default_rng(0), (48, 64), 3, "u2")
    image[:9, :9, 1] = 7
    first(path := save(tmp_path / "a.tif", image))
    assert is_segmented(again(path, input=keys))


def test_a_measured_channel_that_has_changed_is_measured_again(tmp_path, sampled):
    image, sections = IMAGE.copy(), {"input": {"channels": [0]}, "measure": {"channels": [2]}, "objects": {"scale": 30}}
    tifffile.imwrite(path := tmp_path / "a.tif", image)
    first(path, **sections)
    image[:8, :8, 2] = 0
    rewrite(path, image)
    assert not is_segmented(again(path, **sections))


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.parametrize("how", ["moved", "copied", "touched"])
def test_the_same_files_are_not_segmented_again(tmp_path, request, how, dtype, is_large):
    if is_large:
        request.getfixturevalue("sampled")
    (folder := tmp_path / "here").mkdir()
    save(folder / "a.tif", patches(np.random.default_rng(0), (48, 64), 3, dtype))
    first(folder / "a.tif", mask=write_shapes(folder / "mask.json", [shape(None, 3, 5, 50, 40)]))
    if how == "touched":
        os.utime(folder / "a.tif", (1, 1))
    else:
        move = shutil.move if how == "moved" else shutil.copytree
        move(folder, folder := tmp_path / "there", copy_function=shutil.copyfile)
    assert not is_segmented(again(folder / "a.tif", mask=str(folder / "mask.json")))


def test_untouched_files_are_not_read_for_the_check(tmp_path, sampled, monkeypatch):
    first(path := save(tmp_path / "a.tif", IMAGE))
    monkeypatch.setattr(pixel_check, "_difference", None)
    assert not is_segmented(again(path))


@pytest.mark.parametrize("earlier", [{}, {"kmeans": CLUSTERS}])
def test_the_table_of_regions_is_copied_unless_it_gains_or_loses_columns(tmp_path, earlier):
    path = save(tmp_path / "a.tif", IMAGE)
    share = first(path, **earlier).record.largest_region_share
    result = again(path, kmeans=None, objects={"scale": 50})
    assert ("assign" in result.record.seconds) == bool(earlier) and result.record.largest_region_share == share
