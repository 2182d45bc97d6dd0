"""What an input path names: a file, a folder, a URL, a built-in sample or a file of shapes."""

from pathlib import Path

from pipeline.base.errors import UserError
from pipeline.config.base import SAMPLE_PREFIX

GIS_SUFFIXES = (".gpkg", ".shp", ".fgb")
_GEOJSON_SUFFIXES = (".geojson", ".json", ".geojson.gz", ".json.gz")


def is_remote(path: str) -> bool:
    """Whether a path is a URL of another machine."""
    return "://" in path and not path.startswith("file://")


def is_shapes(path: str) -> bool:
    """Whether a path names vector shapes rather than an image."""
    return path.lower().endswith(_GEOJSON_SUFFIXES + GIS_SUFFIXES)


def locate(path: str) -> Path:
    """The file or folder behind an input path. A sample is made on first use."""
    if path.startswith(SAMPLE_PREFIX):
        from pipeline.sources.samples import sample_path

        return sample_path(path.removeprefix(SAMPLE_PREFIX))
    if is_remote(path):
        raise UserError(f"{path} is a URL, from which only Zarr is read: download the file")
    found = Path(path.removeprefix("file://"))
    if not found.exists():
        raise UserError(f"{path} does not exist")
    return found
