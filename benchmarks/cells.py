"""Whole commands on a GPU that end in a table of nuclei or cells. Run one job alone, at any size, like this:

python -m benchmarks.cells he --gigapixels 1
"""

import argparse
import importlib.util
import json
import math
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import shapely
import tifffile

import pipeline
from benchmarks.cell_peers import stock_rate
from benchmarks.common import (
    CELLS_HE,
    NO_MEAN_SHIFT,
    ROOT,
    TILE,
    Row,
    Timed,
    at_most,
    crop_of,
    fresh_run,
    mosaic,
    run_command,
    side_for,
    time_command,
    write_mosaic,
)
from pipeline.sources.paths import locate

_HALF_MICRON = "input.pixel_size=0.5"
_CELLS = CELLS_HE, _HALF_MICRON, "positive.dark={channel: nuclear, above: 0.4}"
_HAEMATOXYLIN = "input.stains=he", "instances={of: {channel: hematoxylin, above: 0.5}, diameter: 8um}"
_CHANNELS = 30
_CHUNK = 4096


@dataclass(frozen=True)
class Bench:
    """Where and on what a job runs."""

    folder: Path
    slide: Path | None  # without one, the mosaic is of `sample:he`
    device: str

    @property
    def crop(self) -> np.ndarray:
        return crop_of(self.slide) if self.slide else tifffile.imread(locate("sample:he"))

    @property
    def output(self) -> Path:
        return self.folder / "out"

    def mosaic(self, pixels: float) -> Path:
        return write_mosaic(self.folder / "mosaic.tif", self.crop, side_for(pixels))

    def zones(self, pixels: float, across: int) -> str:
        """Write a grid of zones that covers a mosaic. Returns the setting that names it."""
        step = side_for(pixels) / across
        boxes = (shapely.box(x * step, y * step, (x + 1) * step, (y + 1) * step) for y, x in np.ndindex(across, across))
        features = [{"type": "Feature", "geometry": box.__geo_interface__, "properties": {}} for box in boxes]
        path = self.folder / "zones.geojson"
        path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
        return f"zones={path}"

    def run(self, image: Path, *settings: str, watch_memory: bool = False) -> Timed:
        """Time a command's second run. The first fills the kernel caches: a part of the image would miss some."""
        fresh_run(image, self.output, self.device, *settings)
        return fresh_run(image, self.output, self.device, *settings, watch_memory=watch_memory)


def _report(job: str, timed: Timed, most: float) -> Iterator[Row]:
    pixels = math.prod(timed.summary["image"]["shape"])
    yield at_most(f"{job}, {pixels / 1e9:.3g} Gpx, {timed.summary['instances']:,} instances", timed.wall, most)
    yield Row("its seconds", timed.breakdown)


def _he(bench: Bench, pixels: float) -> Iterator[Row]:
    timed = bench.run(bench.mosaic(pixels), *_CELLS, bench.zones(pixels, 10))
    yield from _report("cells-he.yaml with a rule and 100 zones", timed, 16)
    side, on_gpu = min(side_for(pixels), _CHUNK), bench.device == "cuda"
    theirs, cells = stock_rate(bench.crop, side, on_gpu)
    ratio = side_for(pixels) ** 2 / timed.wall / 1e6 / theirs
    peer = f"that against {'CuPy' if on_gpu else 'SciPy'}'s own calls on {side}² in memory"
    yield Row(peer, f"{ratio:.2f} times their {theirs:.1f} Mpx/s, with {cells:,} cells")


def _he_large(bench: Bench, pixels: float) -> Iterator[Row]:
    chunk = f"compute.chunk={_CHUNK}"
    small = bench.run(bench.mosaic(pixels / 10), *_CELLS, bench.zones(pixels / 10, 10), chunk, watch_memory=True)
    image, settings = bench.mosaic(pixels), (*_CELLS, bench.zones(pixels, 10))
    peak = fresh_run(image, bench.output, bench.device, *settings, chunk, watch_memory=True).peak_bytes
    timed = fresh_run(image, bench.output, bench.device, *settings)  # watching the memory slows a run
    yield from _report("cells-he.yaml with a rule and 100 zones", timed, 36)
    yield at_most(f"its {peak / 1e9:.1f} GB against the memory for a tenth", peak / small.peak_bytes, 1.3, "times")
    side = side_for(pixels)
    corner = max((side // _CHUNK - 1) * _CHUNK, side // 2)
    count = _check_corner(image, bench.output, corner)
    yield Row(f"its cells around pixel {corner * side + corner:,}", f"all {count} equal the CPU's")


def _check_corner(image: Path, output: Path, corner: int) -> int:
    """Compare the labels and the cells' rows around (corner, corner) with the CPU's for a crop. Returns the count."""
    around = [corner - 512, corner + 512]
    run_command(
        image, output.with_name("cpu"), *_CELLS, "compute.device=cpu", f"input.roi={{y: {around}, x: {around}}}"
    )
    found = []
    for path, centre in ((output, corner), (output.with_name("cpu"), 512)):
        result, middle = pipeline.Result(path), slice(centre - 256, centre + 256)
        layers = np.array([result.instances[middle, middle], result.cells[middle, middle]])
        labels = np.union1d(layers, 0)
        table = result.tables["cells"]
        names = [name for name in table.schema.names if any(part in name for part in ("size", "mean", "std", "posit"))]
        rows = table.to_table([*names, "neighbours"]).take(labels[1:].astype(np.int64) - 1)
        found.append((labels.searchsorted(layers), rows))
    (ours, our_rows), (theirs, their_rows) = found
    if not (len(our_rows) and np.array_equal(ours, theirs) and our_rows.equals(their_rows)):
        raise AssertionError("the cells differ from the CPU's")
    return len(our_rows)


def _haematoxylin(bench: Bench, pixels: float) -> Iterator[Row]:
    timed = bench.run(bench.mosaic(pixels), NO_MEAN_SHIFT, _HALF_MICRON, *_HAEMATOXYLIN)
    yield from _report("haematoxylin above 0.5, split", timed, 10)


def _labels(bench: Bench, pixels: float) -> Iterator[Row]:
    image, earlier = bench.mosaic(pixels), bench.folder / "earlier"
    fresh_run(image, earlier, bench.device, NO_MEAN_SHIFT, _HALF_MICRON, *_HAEMATOXYLIN)
    timed = bench.run(image, NO_MEAN_SHIFT, _HALF_MICRON, f"instances.labels={earlier}/instances.ome.zarr")
    yield from _report("instances.labels from an earlier result", timed, 12)


def _ki67(bench: Bench, pixels: float) -> Iterator[Row]:
    """Train the walk-through's model on the vsi scan, and run it on a mosaic of the ndpi scan."""
    scans = sorted(bench.slide.parent.glob("OS-2-*.ome.tif")) if bench.slide else []
    if len(scans) != 2:
        yield Row("the Ki67 model", "not run: the two scans of OS-2 are not beside the slide")
        return
    ndpi, vsi = scans
    strokes, config = ROOT / "configs" / "ki67" / "strokes.geojson", bench.folder / "train.yaml"
    config.write_text(json.dumps({"input": {"resolution": "0.5um"}, "svm": {"annotations": str(strokes)}}))
    time_command("train", str(config), "--input", str(vsi), "--output", str(bench.folder / "model"))
    image = write_mosaic(bench.folder / "mosaic.tif", tifffile.imread(ndpi)[:2048, :2048], side_for(pixels))
    model = "features.calibrate=image", f"svm.model={bench.folder}/model/model.npz"
    nuclei = "instances={of: [Positive, Negative], diameter: 8um, min_size: 12um2}"
    stains = "input.pixel_size=0.227", "input.stains=hdab", "measure.channels=[dab]"
    timed = bench.run(image, NO_MEAN_SHIFT, *model, nuclei, *stains, bench.zones(pixels, 1))
    yield from _report(f"the Ki67 model with one zone on {side_for(pixels)}², resampled", timed, 6)


def _multiplex(bench: Bench, pixels: float) -> Iterator[Row]:
    image, common = _write_channels(bench, side_for(pixels)), (NO_MEAN_SHIFT, _HALF_MICRON)
    timed = bench.run(image, *common, "instances={of: {channel: 0, above: 36000}, diameter: 8um}")
    yield from _report(f"{_CHANNELS} channels, nuclei by a threshold", timed, 10)
    timed = bench.run(image, *common, "instances={detect: 0, diameter: 6um}", "cells.grow=5um", "kmeans.over=cells")
    yield from _report(f"{_CHANNELS} channels, detect, cells and k-means", timed, 14)


def _write_channels(bench: Bench, side: int) -> Path:
    """Write 16-bit channels in deflated planar tiles: the darkness of red, and seeded mixtures of all three colours."""
    mixtures = [(1, 0, 0), *np.random.default_rng(0).dirichlet(np.ones(3), _CHANNELS - 1)]
    crop, count = bench.crop, side // TILE
    rows, columns = 2 * crop.shape[0] // TILE, 2 * crop.shape[1] // TILE
    dark = mosaic(255 - crop, rows * TILE, columns * TILE).reshape(rows, TILE, columns, TILE, 3)

    @cache
    def encode(channel: int, y: int, x: int) -> bytes:
        return zlib.compress((dark[y, :, x] @ mixtures[channel] * 256).astype("<u2").tobytes())

    tiles = (encode(channel, y % rows, x % columns) for channel, y, x in np.ndindex(_CHANNELS, count, count))
    layout = {"shape": (_CHANNELS, side, side), "dtype": "<u2", "tile": (TILE, TILE), "planarconfig": "separate"}
    path = bench.folder / "channels.tif"
    tifffile.imwrite(path, tiles, photometric="minisblack", compression="zlib", bigtiff=True, metadata=None, **layout)
    return path


def _stack(bench: Bench, pixels: float) -> Iterator[Row]:
    side, image = round(pixels ** (1 / 3)), bench.folder / "stack.tif"
    sample = tifffile.imread(locate("sample:stack"))[:side, :side, :side]
    stack = np.pad(sample, [(0, side - length) for length in sample.shape], mode="symmetric")
    tifffile.imwrite(image, stack, tile=(TILE, TILE), compression="zstd", maxworkers=8, metadata={"axes": "ZYX"})
    settings = NO_MEAN_SHIFT, "input.pixel_size=[1, 0.5, 0.5]", "instances={detect: 0, diameter: 10um}"
    yield from _report(f"detect in a 16-bit stack of {side}³", bench.run(image, *settings), 15)


def _function(bench: Bench, pixels: float) -> Iterator[Row]:
    if not importlib.util.find_spec("torch"):
        yield Row("instances.function with a U-Net", "not run: PyTorch is not installed")
        return
    from benchmarks import unet

    tile, overlap, device = 1024, 64, "cuda" if bench.device == "cuda" else "cpu"
    keys = {"function": f"{unet.__file__}:segment", "tile": tile, "overlap": overlap, "arguments": {"device": device}}
    timed = bench.run(bench.mosaic(pixels), NO_MEAN_SHIFT, f"instances={json.dumps(keys)}")
    alone = unet.seconds_alone(bench.crop, side_for(pixels), tile, overlap, device)
    yield from _report(f"instances.function with a U-Net that alone takes {alone:.1f} s", timed, 1.25 * alone + 5)


# name: the function that gives its rows, and the pixels that its targets are for
JOBS: dict[str, tuple[Callable[[Bench, float], Iterator[Row]], float]] = {
    "he": (_he, 4e9),
    "he-large": (_he_large, 1e10),
    "haematoxylin": (_haematoxylin, 4e9),
    "ki67": (_ki67, 1e9),
    "multiplex": (_multiplex, 16384**2),
    "stack": (_stack, 1024**3),
    "labels": (_labels, 4e9),
    "function": (_function, 1e9),
}


def job_rows(job: str, slide: Path | None, device: str = "cuda", pixels: float | None = None) -> Iterator[Row]:
    """Run one job. At another size than its own, its rows have no target."""
    function, own = JOBS[job]
    with tempfile.TemporaryDirectory() as name:
        for row in function(Bench(Path(name), slide, device), pixels or own):
            yield row if pixels in (None, own) else Row(row.measure, row.result)


def rows(slide: Path) -> Iterator[Row]:
    for job in JOBS:
        yield from job_rows(job, slide)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cells", description="Time one job that counts cells.")
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--gigapixels", type=float, help="in place of the job's own size")
    parser.add_argument("--slide", type=Path, help="CMU-1-Small-Region.svs; without it, the mosaic is of sample:he")
    parser.add_argument("--device", choices=("cuda", "opencl", "cpu"), default="cuda")
    options = parser.parse_args()
    pixels = options.gigapixels and options.gigapixels * 1e9
    for row in job_rows(options.job, options.slide and options.slide.resolve(), options.device, pixels):
        print(f"| {row.measure} | {row.result} | {row.target} |", flush=True)


if __name__ == "__main__":
    main()
