"""A window of a TIFF that idle threads decode together, a band each."""

import threading

import numpy as np
import pytest
import tifffile

from pipeline.base.errors import UserError
from pipeline.base.geometry import Box
from pipeline.base.idle_threads import IdleThreads
from pipeline.sources.readers import tiff_windows
from tests.support.sources import image_of

STACK = np.random.default_rng(0).integers(1, 2**16, (3, 80, 96), np.uint16)
WINDOW = Box((1, 5, 20), (3, 71, 90))


@pytest.fixture(autouse=True)
def thin_bands(monkeypatch):
    monkeypatch.setattr(tiff_windows, "_BAND_VALUES", 500)


def save(path, data=STACK, **layout):
    tifffile.imwrite(path, data, photometric="minisblack", metadata={"axes": "ZYX"}, **layout)
    return path


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize(
    "layout", [{}, {"tile": (16, 32)}, {"tile": (2, 16, 16), "volumetric": True}, {"rowsperstrip": 3}], ids=str
)
def test_bands_give_the_window(tmp_path, layout, threads):
    image = image_of(save(tmp_path / "a.tif", compression="zlib" if layout else None, **layout))
    pixels = IdleThreads(threads).run(image.read, WINDOW)
    assert pixels.valid is None
    assert np.array_equal(pixels.values[..., 0], STACK[WINDOW.slices])


def test_an_empty_tile_is_masked_in_its_place(tmp_path):
    kept = np.arange(45).reshape(3, 5, 3) % 4 != 1
    tiles = STACK.reshape(3, 5, 16, 3, 32).swapaxes(2, 3).reshape(-1, 16, 32)
    some = (tile if keep else None for tile, keep in zip(tiles, kept.flat, strict=True))
    image = image_of(save(tmp_path / "a.tif", some, shape=STACK.shape, dtype="u2", tile=(16, 32), compression="zlib"))
    pixels, valid = IdleThreads(4).run(image.read, WINDOW), kept.repeat(16, 1).repeat(32, 2)[WINDOW.slices]
    assert np.array_equal(pixels.valid, valid)
    assert np.array_equal(pixels.values[..., 0], STACK[WINDOW.slices] * valid)


def test_a_helper_decodes_and_its_error_reaches_the_task(tmp_path, monkeypatch):
    image = image_of(save(tmp_path / "a.tif", compression="zlib", tile=(16, 32)))
    task, helped, fetch = threading.current_thread(), threading.Event(), tiff_windows._fetch

    def cut_off_for_helpers(*arguments):
        if threading.current_thread() is task:
            assert helped.wait(30)
            return fetch(*arguments)
        helped.set()
        return [data[:-1] for data in fetch(*arguments)]

    monkeypatch.setattr(tiff_windows, "_fetch", cut_off_for_helpers)
    with pytest.raises(UserError, match=r"tile \d+ cannot be decoded: it is cut off"):
        IdleThreads(2).run(image.read, WINDOW)
