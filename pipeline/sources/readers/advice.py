"""The message for a file that no reader takes: what it seems to be, and the command that converts it."""

import shlex
from pathlib import Path

_CONVERTERS = {
    (
        "bioformats2raw {} {}",
        ".ome.zarr",
    ): ".czi .dcm .dv .ims .lif .mrc .mrxs .nd2 .nii .nrrd .oib .oif .oir .vms .vsi",
    ("gdal_translate -co TILED=YES -co BIGTIFF=YES {} {}", ".tif"): ".asc .ecw .h5 .hdf .img .jp2 .nc .ntf .sid .vrt",
    ("vips tiffsave {} {} --tile --bigtiff", ".tif"): ".avif .bmp .gif .heic .j2k .jxl .pdf .pgm .ppm .webp",
}


def advice_for(file: Path) -> str:
    """One or two lines for the user."""
    if file.name in ("zarr.json", ".zattrs", ".zgroup", ".zarray"):
        return f"{file} is part of a Zarr store: name its folder, {file.parent}"
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    known = [converter for converter, suffixes in _CONVERTERS.items() if suffix in suffixes.split()]
    command, new_suffix = known[0] if known else next(iter(_CONVERTERS))
    line = command.format(shlex.quote(str(file)), shlex.quote(str(file.with_suffix(new_suffix))))
    if known:
        return f"{file}: seamfree does not read {suffix} files. Convert it with:\n  {line}"
    return f"{file} is damaged, or not TIFF, PNG, JPEG or Zarr. If it is an image of another kind, try:\n  {line}"
