"""A GPU inflates, interleaves and resamples to the host's values, and leaves a damaged tile to the host."""

import zlib

import numpy as np
import pytest
import tifffile

import pipeline
from pipeline.algorithms.tiles import StoredTiles, Stream
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, Grid
from pipeline.config.input import InputConfig
from pipeline.sources import open_image
from pipeline.sources.placement import resample
from pipeline.sources.readers.tiff_windows import TiffReader
from tests.conftest import open_backend
from tests.support.images import patches
from tests.support.runs import config_for, contents

SIDE = 256


@pytest.fixture(params=["opencl", "cuda"])
def gpu(request, monkeypatch):
    monkeypatch.setattr("pipeline.sources.readers.tiff_gpu._LEAST_DEFLATED", 2)
    return open_backend(request.param)


def kinds_of_bytes(rng):
    """Flat, periodic, random and skewed bytes, which between them take every length, distance and size of code."""
    size = SIDE * SIDE
    echoes = bytearray(rng.bytes(300))
    while len(echoes) < size:
        start = len(echoes) - min(int(2 ** rng.uniform(0, 15)), len(echoes))
        echoes += echoes[start : start + int(2 ** rng.uniform(1, 8.5))] + rng.bytes(1)
    skewed = np.minimum(rng.geometric(0.4, size), 255).astype(np.uint8).tobytes()
    return [bytes(size), (rng.bytes(7) * size)[:size], rng.bytes(size), skewed, bytes(echoes[:size])]


def deflated(data, level=6, strategy=zlib.Z_DEFAULT_STRATEGY):
    encoder = zlib.compressobj(level, strategy=strategy)
    return (
        encoder.compress(data[:999]) + encoder.flush(zlib.Z_SYNC_FLUSH) + encoder.compress(data[999:]) + encoder.flush()
    )


def inflate(gpu, streams):
    out = gpu.host_array((len(streams), SIDE, SIDE, 1), np.dtype(np.uint8))
    grid = Grid(out.shape[:3], (1, SIDE, SIDE))
    decoded = gpu.decode_tiles(StoredTiles([Stream(each, None) for each in streams], grid, (0, 0, 0), "deflate"), out)
    return [tile.tobytes() if is_decoded else None for tile, is_decoded in zip(out, decoded, strict=True)]


def test_every_kind_of_block_is_inflated(gpu):
    plain = kinds_of_bytes(np.random.default_rng(0))
    ways = [(0, 0), (1, 0), (9, 0), (6, zlib.Z_FIXED), (6, zlib.Z_HUFFMAN_ONLY), (6, zlib.Z_RLE)]
    assert inflate(gpu, [deflated(data, *way) for way in ways for data in plain]) == plain * len(ways)


def test_a_damaged_stream_is_refused_and_harms_no_other(gpu):
    rng = np.random.default_rng(1)
    plain = kinds_of_bytes(rng)
    streams, expected = [b"", deflated(plain[3][1:]), deflated(plain[3] + b"0")], [None] * 3
    for number in range(120):
        data = plain[number % len(plain)]
        harmed = bytearray(intact := deflated(data, strategy=(0, zlib.Z_FIXED)[number % 2]))
        if number % 4:
            harmed[int(len(harmed) ** rng.random()) - 1] ^= 1 << rng.integers(8)
        else:
            del harmed[-int(len(harmed) ** rng.random()) :]
        try:
            expected += [zlib.decompress(harmed), data]  # the change may have hit padding
        except zlib.error:
            expected += [None, data]
        streams += [bytes(harmed), intact]
    assert inflate(gpu, streams) == expected and expected.count(None) > 100


@pytest.mark.parametrize(
    ("dtype", "layout", "options", "on_gpu"),
    [
        ("u2", "separate", {}, True),
        ("u2", "contig", {"predictor": True}, True),
        ("i2", "separate", {"predictor": True}, True),
        ("f4", "contig", {}, True),
        ("f4", "contig", {"predictor": True}, False),
        ("u2", "separate", {"byteorder": ">"}, False),
    ],
)
def test_a_window_of_deflated_tiles_has_the_files_values(gpu, tmp_path, monkeypatch, dtype, layout, options, on_gpu):
    pixels = np.random.default_rng(0).integers(-(2**15), 2**15, (70, 90, 5)).astype(dtype)
    stored = np.moveaxis(pixels, -1, 0) if layout == "separate" else pixels
    keys = {"photometric": "minisblack", "planarconfig": layout, "compression": "zlib", "metadata": None}
    tifffile.imwrite(tmp_path / "a.tif", stored, tile=(16, 32), **keys, **options)
    on_host, read_page = [], TiffReader._read_page
    monkeypatch.setattr(TiffReader, "_read_page", lambda *given: on_host.append(given[-1].size) or read_page(*given))
    with open_image(InputConfig(path=str(tmp_path / "a.tif"))) as image:
        on_host.clear()
        found = image.read(Box((0, 5, 7), (1, 70, 81)), gpu).values
    assert (sum(on_host) <= 16 * 32 * 5) == on_gpu
    with gpu.stream():
        assert np.array_equal(gpu.to_host(gpu.to_device(found))[0], pixels[5:, 7:81])


def test_a_damaged_tile_is_named_as_on_the_host(gpu, tmp_path):
    tiles = [zlib.compress(bytes([number]) * 256) for number in range(4)]
    tiles[2] = tiles[2][:-1] + b"?"
    tifffile.imwrite(tmp_path / "a.tif", iter(tiles), shape=(32, 32), dtype="u1", tile=(16, 16), compression="zlib")
    with (
        open_image(InputConfig(path=str(tmp_path / "a.tif"))) as image,
        pytest.raises(UserError, match="tile 2 cannot"),
    ):
        image.read(image.whole, gpu)


@pytest.mark.parametrize(
    ("dtype", "shape", "resolution"),
    [("u1", (61, 83), "0.5um"), ("u1", (61, 83), "0.1um"), ("u2", (9, 30, 41), ["1.3um", "0.3um", "0.7um"])],
)
def test_resampled_pixels_are_the_hosts(gpu, tmp_path, monkeypatch, dtype, shape, resolution):
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (2, *shape), dtype, endpoint=True)
    tifffile.imwrite(
        tmp_path / "a.tif", pixels, photometric="minisblack", metadata={"axes": "C" + "ZYX"[-len(shape) :]}
    )
    with open_image(InputConfig(path=str(tmp_path / "a.tif"), pixel_size=0.227, resolution=resolution)) as image:
        box = Box((0, 3, 5), image.whole.stop)
        expected = image.read(box).values
        monkeypatch.setattr(resample, "_GPU_VALUES", 2000)
        monkeypatch.delattr(resample, "_means")
        assert np.array_equal(image.read(box, gpu).values, expected)


@pytest.mark.slow_on_opencl
def test_a_planar_deflated_image_gives_the_result_of_the_cpu(gpu, tmp_path):
    pixels = np.moveaxis(patches(np.random.default_rng(0), (70, 90), 6, "u2", count=80), -1, 0)
    keys = {"photometric": "minisblack", "planarconfig": "separate", "compression": "zlib", "metadata": None}
    tifffile.imwrite(tmp_path / "a.tif", pixels, tile=(16, 16), **keys)
    corners = [[2, 2], [80, 9], [30, 66], [2, 2]]
    (tmp_path / "z.geojson").write_text(f'{{"type": "Polygon", "coordinates": [{corners}]}}')
    sections = {"instances": {"of": {"channel": 1, "above": "auto"}}, "cells": {"grow": 2}, "kmeans": {"clusters": 3}}
    for name, compute in (("cpu", {"device": "cpu"}), ("gpu", {"device": gpu.device.kind, "chunk": 48})):
        zones = str(tmp_path / "z.geojson")
        pipeline.run(config_for(tmp_path / "a.tif", tmp_path / name, compute=compute, zones=zones, **sections))
    assert pipeline.Result(tmp_path / "cpu").summary["instances"] > 2
    assert contents(tmp_path / "gpu") == contents(tmp_path / "cpu")
