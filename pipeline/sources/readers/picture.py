"""Open PNG and JPEG. Neither can be read by window, so the entire picture is one tile."""

import dataclasses
from typing import Any

import imagecodecs
import numpy as np
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from pipeline.base.errors import UserError
from pipeline.sources.paths import locate, side_files
from pipeline.sources.raster import Destination, Raster, orientation_of, scanned_sizes
from pipeline.sources.readers.jpeg_markers import check_markers

_ERRORS = (OSError, SyntaxError, ValueError, RuntimeError)  # what Pillow and libpng raise
_PNG_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
_ORIENTATION = 274  # the EXIF tag


def open_raster(name: str, series: int, level: int) -> Raster:
    if series or level:
        raise UserError(f"{name} is a single picture, so input.series and input.level must be 0")
    raster = _open(name)
    if not (beside := side_files(name)):
        return raster
    from pipeline.sources.readers.gdal_view import GdalView

    described = GdalView(name, beside).describe(raster)
    # GDAL reports a transparent colour as nodata, and `read` applies that already.
    return dataclasses.replace(described, levels=1, nodata=None if raster.has_gaps else described.nodata)


def _open(name: str) -> Raster:
    path = locate(name)
    # Pillow's classes read the header alone, and leave the limit on size to us.
    try:
        with path.open("rb") as file:
            head = file.read(26)
        is_png = head.startswith(b"\x89PNG")
        (depth, colour_type) = head[-2:]
        opener = PngImageFile if is_png else JpegImageFile
        with opener(path) as picture:
            deep = is_png and depth == 16  # Pillow would keep 8 bits of each colour
            samples = _PNG_SAMPLES[colour_type] if is_png else min(len(picture.getbands()), 3)
            shape = (picture.height, picture.width, samples)
            palette = _palette(picture)
            sizes = scanned_sizes(picture.info.get("dpi", (0, 0)), 25_400)
            clear = picture.info.get("transparency") if palette is None else None
            # With no EXIF before the pixels, Pillow would decode a PNG to look for it.
            orientation = picture.getexif().get(_ORIENTATION) if "exif" in picture.info else None
            has_profile = bool(picture.info.get("icc_profile"))
    except _ERRORS as error:
        raise UserError(f"{path} is damaged or cut off: {error}") from error
    dtype = np.dtype(np.uint16 if deep else np.uint8)

    def decode() -> np.ndarray:
        if deep:
            return np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))[..., :samples]
        if not is_png:
            check_markers(path.read_bytes())
        with opener(path) as picture:
            return np.asarray(picture.convert("RGB") if picture.mode == "CMYK" else picture).astype(dtype, copy=False)

    def read(selection: tuple[slice, ...], into: Destination) -> tuple[np.ndarray, np.ndarray | None]:
        try:
            pixels = decode().reshape(shape)[selection[:2]]
        except _ERRORS as error:
            raise UserError(f"{path} is damaged or cut off: {error}") from error
        values = pixels[..., selection[2]]
        if clear is None:
            return values, None
        return values, np.broadcast_to((pixels != clear).any(axis=-1, keepdims=True), values.shape)

    return Raster(
        name=str(path),
        axes="yxs",
        shape=shape,
        dtype=dtype,
        tile=shape,
        read=read,
        files=(str(path),),
        orientation=orientation_of(orientation),
        has_icc_profile=has_profile,
        rgb=samples >= 3,
        alpha=samples - 1 if samples in (2, 4) else None,
        palette=palette,
        has_gaps=clear is not None,
        scale=sizes,
        unit="micrometer" if sizes else None,
    )


def _palette(picture: Any) -> np.ndarray | None:
    if picture.mode != "P":
        return None
    colours = np.frombuffer(picture.palette.palette, np.uint8).reshape(-1, 3)
    table = np.full((256, 4), 255, np.uint8)
    table[: len(colours), :3] = colours
    clear = picture.info.get("transparency")
    if isinstance(clear, bytes):
        table[: len(clear), 3] = list(clear)
    elif clear is not None:
        table[clear, 3] = 0
    return table if clear is not None else table[:, :3]
