"""Objects: against people's segmentations of photographs, and what they add to the time of a run."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import imagecodecs
import numpy as np
from scipy.io import loadmat
from skimage.metrics import variation_of_information

import pipeline
from benchmarks.common import Row, crop_of, fresh_run, side_for, write_mosaic

PHOTOGRAPH_SCALE = 384
OBJECTS = "objects.scale=256"


def quality_rows(slide: Path) -> Iterator[Row]:
    """Means over the photographs in the folder `bsds` beside the slide's, and over the people who segmented each."""
    photographs = sorted((slide.parents[1] / "bsds").glob("*.jpg"))
    if not photographs:
        yield Row("objects in photographs", "not run: the folder of photographs is missing")
        return
    scores = []
    for path in photographs:
        found = pipeline.segment(imagecodecs.imread(path), channel_axis=-1, scale=PHOTOGRAPH_SCALE)
        truths = [each["Segmentation"][0, 0] for each in loadmat(path.with_suffix(".mat"))["groundTruth"][0]]
        scores.append(
            np.mean([(_covering(each, found), variation_of_information(each, found).sum()) for each in truths], 0)
        )
    (covering, variation), of = np.mean(scores, axis=0), f"{len(scores)} photographs at the scale {PHOTOGRAPH_SCALE}"
    yield Row(f"covering of {of}", f"{covering:.3f}", "0.55", covering >= 0.55)
    yield Row("their variation of information", f"{variation:.2f} bits", "1.78 bits", variation <= 1.78)


def _covering(truth: np.ndarray, found: np.ndarray) -> float:
    """The mean, over all pixels, of the best IoU that the pixel's true segment has with any object."""
    overlaps = np.zeros((int(truth.max()) + 1, int(found.max()) + 1))
    np.add.at(overlaps, (truth, found), 1)
    sizes = overlaps.sum(axis=1)
    best = (overlaps / np.maximum(sizes[:, None] + overlaps.sum(axis=0) - overlaps, 1)).max(axis=1)
    return float(sizes @ best / truth.size)


def cpu_rows(slide: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        image, output = write_mosaic(Path(name, "mosaic.tif"), crop_of(slide), 8192), Path(name, "out")
        fresh_run(slide, output, "cpu", OBJECTS)  # fills numba's cache
        plain, merged = fresh_run(image, output, "cpu"), fresh_run(image, output, "cpu", OBJECTS)
    ratio = merged.cpu / plain.cpu
    result = f"{ratio:.2f} times the CPU time, and {merged.wall / plain.wall:.2f} times the wall time"
    yield Row("8192² on the CPU with objects, against without", result, "1.25 times", ratio <= 1.25)


def gpu_rows(slide: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        image, first, second = Path(name, "mosaic.tif"), Path(name, "first"), Path(name, "second")
        rescale = f"regions_from={first}", "objects.scale=64"
        fresh_run(slide, first, "cuda", OBJECTS, "compute.chunk=1024")  # these two fill the kernel caches
        fresh_run(slide, second, "cuda", *rescale)
        write_mosaic(image, crop_of(slide), side_for(4e9))
        plain, merged = fresh_run(image, first, "cuda"), fresh_run(image, first, "cuda", OBJECTS)
        again = fresh_run(image, second, "cuda", *rescale)
    ratio, share = merged.wall / plain.wall, again.wall / merged.wall
    result = f"{ratio:.2f} times: {merged.wall:.1f} s against {plain.wall:.1f} s"
    yield Row("4 gigapixels with objects, against without", result, "1.5 times", ratio <= 1.5)
    yield Row("its seconds", merged.breakdown)
    yield Row("another scale from that result, against its run", f"{share:.2f}: {again.wall:.1f} s", "0.5", share < 0.5)
    yield Row("its seconds", again.breakdown)
