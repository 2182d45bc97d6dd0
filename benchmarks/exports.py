"""The export command, on results that a GPU has just made."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import jobs
from benchmarks.common import Row, at_most, crop_of, fresh_run, side_for, time_command, write_mosaic


def rows(slide: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder, side = Path(name), side_for(jobs.GIGAPIXEL)
        image, result = write_mosaic(folder / "mosaic.tif", crop_of(slide), side), folder / "out"
        svm = f"svm.annotations={jobs.write_annotations(folder / 'a.geojson')}", "svm.features=[value,mean,std]"
        fresh_run(image, result, jobs.DEVICE, *svm)
        tenth = round(side / 10**0.5)
        specks = "--layer=classes", "--min-area=500", "--min-hole=500"
        exports = [
            ("1 Gpx of regions to OME-TIFF", "a.ome.tif", (), 6),
            ("0.1 Gpx of regions to GeoJSON", "b.geojson", (f"--roi=y=0:{tenth},x=0:{tenth}",), 5),
            ("1 Gpx of pixel classes to GeoJSON, without specks and holes under 500 pixels", "c.geojson", specks, 30),
        ]
        for what, file, options, most in exports:
            line = "export", str(result), "--to", str(folder / file), *options
            time_command(*line, "--roi=y=0:512,x=0:512")  # fills numba's cache
            wall, _, peak = time_command(*line, watch_memory=file == "c.geojson")
            row = at_most(f"export of {what}", wall, most)
            size = f"{row.result} for {(folder / file).stat().st_size / 1e9:.2f} GB"
            yield Row(
                row.measure, f"{size}, in {peak / 1e9:.1f} GB of memory" if peak else size, row.target, row.reached
            )
