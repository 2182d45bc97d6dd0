"""A GPU's compressed tiles, read back by libzstd."""

import imagecodecs
import numpy as np
import pytest

from pipeline.algorithms.backend import Tiles
from pipeline.algorithms.run_lengths import LabelledChunk, RunLengths
from pipeline.base.geometry import Box, Grid
from tests.conftest import open_backend
from tests.support.images import patches
from tests.support.runs import contents, run_on


@pytest.fixture(params=["opencl", "cuda"])
def gpu(request):
    return open_backend(request.param)


def piece_of(labels, box):
    """Every pixel as a run of its own."""
    depth, height, width = box.shape
    bits = np.zeros((depth, height, -(-width // 32) * 32), np.uint8)
    bits[..., :width] = 1
    table, fragments = np.unique(labels[box.slices], return_inverse=True)
    starts = np.packbits(bits, axis=-1, bitorder="little").view(np.uint32)
    return LabelledChunk(box, RunLengths(starts, fragments.astype(np.uint32).ravel()), table)


def stripes(rng, shape):
    """Runs of many lengths, each row a shifted copy of the last with a few changes."""
    line = np.repeat(rng.integers(0, 2**32, 600), rng.geometric(0.15, 600))
    shifts = np.cumsum(rng.integers(-3, 4, shape[:2]), axis=1)
    labels = line[(np.arange(shape[2]) + shifts[..., None]) % len(line)]
    return np.where(rng.random(shape) < 0.01, 7, labels)


KINDS = {
    "stripes": stripes,
    "noise": lambda rng, shape: rng.integers(0, 2**32, shape),
    "few values": lambda rng, shape: rng.integers(0, 4, shape),
    "flat": lambda rng, shape: np.full(shape, 2**32 - 1),
    "noise, then flat": lambda rng, shape: np.minimum(
        rng.permutation(np.prod(shape)).reshape(shape) + 10**6 * (np.arange(shape[1]) > 40)[:, None], 10**6
    ),
    "one pixel": lambda rng, shape: (np.arange(np.prod(shape)) == np.prod(shape) // 2).reshape(shape),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "tile"), [((1, 300, 700), (1, 512, 512)), ((70, 50, 66), (64, 64, 64)), ((3, 5, 2), (2, 4, 1))]
)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_frames_decode_to_the_tiles_of_each_level(gpu, kind, shape, tile, dtype):
    labels = KINDS[kind](np.random.default_rng(0), shape).astype(dtype)
    chunks, steps = Grid(shape, (40, 128, 333)), [(1, 1, 1), (1, 2, 2)]
    grid = Grid((128, 1024, 1024) if tile[2] > 1 else (4, 8, 4), tile)
    with gpu.stream():
        pieces = [piece_of(labels, chunks.box(index)) for index in range(len(chunks))]
        painted = gpu.paint_runs(pieces, Box.of(shape))
        frames, coarse, tally = gpu.pack(painted, [Tiles(step, grid) for step in steps], (2, 4, 4))
    assert tally == [np.count_nonzero(labels), labels.sum(dtype=np.uint64)]
    assert np.array_equal(coarse, labels[::2, ::4, ::4])
    for (dz, dy, dx), found in zip(steps, frames, strict=True):
        sampled, expected = labels[::dz, ::dy, ::dx], {}
        for number in grid.overlapping(Box.of(sampled.shape)):
            cut = sampled[grid.box(number).slices]
            if cut.any():
                expected[number] = np.pad(cut, [(0, a - b) for a, b in zip(tile, cut.shape, strict=True)]).tobytes()
        assert {number: imagecodecs.zstd_decode(frame) for number, frame in found.items()} == expected


@pytest.mark.parametrize("highest", [1, 2, 3, 4, 7, 8, 20, 127, 128, 129, 255])
def test_bytes_with_few_values_get_a_huffman_code(gpu, highest):
    """From the top to the bottom, blocks have ever fewer literals."""
    rng, shape = np.random.default_rng(highest), (1, 512, 512)
    noise = rng.integers(0, highest + 1, shape, np.uint8)
    thinning = noise * (rng.random(shape) < np.geomspace(1, 1e-4, 512)[:, None])
    with gpu.stream():
        packed = [
            gpu.pack(gpu.to_device(each), [Tiles((1, 1, 1), Grid(shape, shape))], None) for each in (noise, thinning)
        ]
    frames = [each.frames[0][0] for each in packed]
    assert list(map(imagecodecs.zstd_decode, frames)) == [noise.tobytes(), thinning.tobytes()]
    assert 8 * len(frames[0]) / noise.size < highest.bit_length() + 0.5


@pytest.mark.parametrize("shape", [(20, 300), (5, 6, 40)])
def test_a_pyramid_of_two_passes_is_the_cpus(tmp_path, gpu, shape):
    image = patches(np.random.default_rng(0), shape, 1)
    image = np.concatenate([image] * (4500 // shape[-1]), axis=-2)
    for kind in ("cpu", gpu.device.kind):
        compute = {"device": kind, "chunk": [16] * (len(shape) - 1) + [1500]}
        stages = {"meanshift": {"spatial_radius": 2}, "kmeans": {"clusters": 3, "over": "regions"}}
        run_on(image, tmp_path / kind, features={"space": "raw"}, compute=compute, **stages)
    assert all((tmp_path / "cpu" / "out" / f"{name}.ome.zarr" / "4").is_dir() for name in ("regions", "clusters"))
    assert contents(tmp_path / gpu.device.kind / "out") == contents(tmp_path / "cpu" / "out")
