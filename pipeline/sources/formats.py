"""Find the reader for a path. A file's first bytes decide, not its name."""

import importlib
import shlex
from pathlib import Path
from typing import Any

from pipeline.config.base import SAMPLE_PREFIX
from pipeline.errors import UserError
from pipeline.sources.raster import Raster

GIS_SUFFIXES = (".gpkg", ".shp", ".fgb")
_GEOJSON_SUFFIXES = (".geojson", ".json", ".geojson.gz", ".json.gz")
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG, _JPEG = b"\x89PNG", b"\xff\xd8\xff"
_PREVIEWS = (".mrxs", ".vsi")  # a JPEG and a TIFF that only show the slide, whose pixels lie in a folder beside them
_CONVERTERS = {
    (
        "bioformats2raw {} {}",
        ".ome.zarr",
    ): ".czi .dcm .dv .ims .lif .mrc .mrxs .nd2 .nii .nrrd .oib .oif .oir .vms .vsi",
    ("gdal_translate -co TILED=YES -co BIGTIFF=YES {} {}", ".tif"): ".asc .ecw .h5 .hdf .img .jp2 .nc .ntf .sid .vrt",
    ("vips tiffsave {} {} --tile --bigtiff", ".tif"): ".avif .bmp .gif .heic .j2k .jxl .pdf .pgm .ppm .webp",
}


def is_remote(path: str) -> bool:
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


def open_raster(path: str, series: int = 0, level: int = 0) -> Raster:
    if is_remote(path) or (file := locate(path)).is_dir():
        from pipeline.sources.zarr import open_zarr

        return open_zarr(path if is_remote(path) else str(file), series, level)
    try:
        with file.open("rb") as stream:
            magic = stream.read(4)
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from error
    if file.suffix.lower() in _PREVIEWS or not magic.startswith((*_TIFF, _PNG, _JPEG)):
        raise UserError(_advice(file) if magic else f"{file} is empty")
    if magic in _TIFF:
        from pipeline.sources.tiff import open_tiff

        return open_tiff(file, series, level)
    from pipeline.sources.picture import open_picture

    if series or level:
        raise UserError(f"{file} is a single picture, so input.series and input.level must be 0")
    return open_picture(file, is_png=magic == _PNG)


def _advice(file: Path) -> str:
    if file.name in ("zarr.json", ".zattrs", ".zgroup", ".zarray"):
        return f"{file} is part of a Zarr store: name its folder, {file.parent}"
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    known = [converter for converter, suffixes in _CONVERTERS.items() if suffix in suffixes.split()]
    command, new_suffix = known[0] if known else next(iter(_CONVERTERS))
    line = command.format(shlex.quote(str(file)), shlex.quote(str(file.with_suffix(new_suffix))))
    if known:
        return f"{file}: seamfree does not read {suffix} files. Convert it with:\n  {line}"
    return f"{file} is damaged, or not TIFF, PNG, JPEG or Zarr. If it is an image of another kind, try:\n  {line}"


def geo_module(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"{purpose} needs the geo extra, which is not installed") from error
