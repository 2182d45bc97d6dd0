"""What a mask saves: the whole command on a slide that is 70% glass, against one that is all tissue."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import imagecodecs
import numpy as np
import shapely
import tifffile

from benchmarks.common import JPEG_QUALITY, TILE, Row, crop_of, fresh_run, side_for, write_mosaic
from pipeline.backends import get_backend
from pipeline.base.machine import allowed_cores

TISSUE = 0.3  # of the slide, as a disc in its middle


def _with_glass(path: Path, full: Path, glass: np.ndarray, tissue: np.ndarray) -> Path:
    """`tissue` says which tiles to take from the full slide."""
    blank = imagecodecs.jpeg8_encode(glass, level=JPEG_QUALITY, subsampling=(2, 2))
    with tifffile.TiffFile(full) as tiff:
        page = tiff.pages.first
        stored = tiff.filehandle.read_segments(page.dataoffsets, page.databytecounts, buffersize=2**24)
        tiles = (data if tissue.flat[index] else blank for data, index in stored)
        layout = {name: getattr(page, name) for name in ("shape", "dtype", "tile", "photometric", "compression")}
        tifffile.imwrite(path, tiles, bigtiff=True, metadata=None, **layout)
    return path


def rows(slide: Path) -> Iterator[Row]:
    device = get_backend("auto").device.kind
    on_gpu = device == "cuda"
    side, clock = (side_for(4e9), "wall") if on_gpu else (side_for(24e6 * allowed_cores()), "cpu")
    count, most = side // TILE, 0.55 if on_gpu else 0.5
    distances = np.hypot(*(np.indices((count, count)) - count / 2 + 0.4))
    tissue = distances <= np.quantile(distances, TISSUE)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        full = write_mosaic(folder / "full.tif", crop_of(slide), side)
        glass = tifffile.imread(slide)[1792 : 1792 + TILE, :TILE].copy()
        partial = _with_glass(folder / "glass.tif", full, glass, tissue)
        y, x = np.multiply(np.nonzero(tissue), TILE)
        outline = folder / "tissue.geojson"
        outline.write_text(shapely.to_geojson(shapely.union_all(shapely.box(x, y, x + TILE, y + TILE))))

        fresh_run(slide, folder / "out", device, "compute.chunk=1024", "mask=tissue")  # fills the kernel caches
        whole = getattr(fresh_run(full, folder / "out", device), clock)
        for kind, mask in {"tissue": "tissue", "GeoJSON": outline}.items():
            timed = fresh_run(partial, folder / "out", device, f"mask={mask}")
            ratio = getattr(timed, clock) / whole
            measure = f"{side**2 / 1e6:,.0f} Mpx, {1 - tissue.mean():.0%} glass, masked by {kind}"
            yield Row(measure, f"{ratio:.2f} of a full slide's {clock} time", str(most), ratio <= most)
            yield Row("its seconds", timed.breakdown)
