"""Open DICOM, MRXS, SCN, Philips, BIF, VMS and the other slides that OpenSlide reads.

The image is the part of the slide that was scanned, as in QuPath, so the two have the same coordinates.
"""

from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from pipeline.base.errors import UserError
from pipeline.base.extras import require
from pipeline.sources.paths import locate
from pipeline.sources.raster import Raster, check_choice, level_grid
from pipeline.sources.readers.assemble import by_cells
from pipeline.sources.readers.detect import is_dicom, visible_files
from pipeline.sources.readers.handles import Handles
from pipeline.sources.readers.tiff_damage import logged_damage
from pipeline.sources.readers.tiff_metadata import is_for_openslide

_CELL = 512  # about; a multiple of the slide's tile
_DICOM_HEADER = 2**16  # bytes in which a file names its series


def open_raster(path: str, series: int, level: int) -> Raster:
    file = locate(path)
    library = require("openslide", f"reading {path}")
    check_choice(path, "series", series, 1)
    is_folder = file.is_dir()
    file = _dicom_slide_in(file, library) if is_folder else file
    handles = Handles(lambda: _open(file, library), shared=True)
    with handles.take() as slide:
        facts, levels = dict(slide.properties), slide.level_count
        check_choice(path, "level", level, levels)
        factor, (width, height) = slide.level_downsamples[level], slide.level_dimensions[level]
    top, left = (int(int(facts.get(f"openslide.bounds-{axis}", 0)) / factor) for axis in "yx")
    if "openslide.bounds-width" in facts:
        height, width = (max(int(int(facts[f"openslide.bounds-{side}"]) / factor), 1) for side in ("height", "width"))
    tiles = [max(int(facts.get(f"openslide.level[{level}].tile-{side}", _CELL)), 1) for side in ("height", "width")]
    cell = [_CELL if side > 2 * _CELL else side * max(_CELL // side, 1) for side in tiles]

    def read(selection: tuple[slice, ...]) -> tuple[np.ndarray, np.ndarray]:
        rows, columns, samples = selection
        corner = round((left + columns.start) * factor), round((top + rows.start) * factor)
        with handles.take() as slide:
            rgba = np.asarray(slide.read_region(corner, level, (columns.stop - columns.start, rows.stop - rows.start)))
        return rgba[..., samples], rgba[..., 3:] != 0

    sizes = {axis: size for axis in "yx" if (size := float(facts.get(f"openslide.mpp-{axis}", 0))) > 0}
    shape, dtype = (height, width, 3), np.dtype(np.uint8)
    return Raster(
        name=path,
        axes="yxs",
        shape=shape,
        dtype=dtype,
        tile=(*cell, 3),
        # OpenSlide interpolates where tiles lie between pixels, so a value can depend on the window that is asked for.
        read=by_cells(read, shape, dtype, (*cell, None)),
        close=handles.close,
        files=tuple(dict.fromkeys(map(str, (file, *_other_files(file, facts))))),
        levels=levels,
        has_gaps=True,
        rgb=True,
        has_icc_profile="openslide.icc-size" in facts,
        **level_grid(sizes, {"y": factor, "x": factor}),
    )


def takes_tiff(path: str, is_also_dicom: bool) -> bool:
    """Whether a TIFF is a slide that OpenSlide knows better than tifffile does, and can open."""
    if not (is_also_dicom or _is_vendors_tiff(path)):
        return False
    library = require("openslide", f"reading {path}")
    try:
        with library.OpenSlide(path) as slide:
            return slide.properties["openslide.vendor"] != "generic-tiff"
    except library.OpenSlideError:  # such as a fluorescence scan
        return False


def _open(file: Path, library: Any) -> Any:
    try:
        return library.OpenSlide(file)
    except library.OpenSlideUnsupportedFormatError as error:
        folder = f", or its folder {file.stem} is missing" if file.suffix.lower() == ".mrxs" else ""
        raise UserError(f"{file} is damaged, or is not a whole-slide image that OpenSlide reads{folder}") from error


def _dicom_slide_in(folder: Path, library: Any) -> Path:
    """One file of the only slide in a folder."""
    files = [file for file in visible_files(folder) if is_dicom(_header(file))]
    if not files:
        raise UserError(f"{folder} holds no DICOM file that can be read")
    with _open(files[0], library) as slide:
        own = _other_files(files[0], dict(slide.properties))
    if other := next((file for file in files if file not in own), None):
        raise UserError(f"{folder} holds several slides, as in {files[0].name} and {other.name}: name a file of one")
    return files[0]


def _other_files(file: Path, facts: dict[str, str]) -> list[Path]:
    """The files and folders of a slide that is stored in several."""
    match facts["openslide.vendor"]:
        case "dicom":
            series = facts.get("dicom.SeriesInstanceUID", "").encode()
            headers = ((other, _header(other)) for other in visible_files(file.parent))
            ends = (b"\0", b" ", b"\x08\0")  # padding, or the group of the next element
            return [other for other, head in headers if is_dicom(head) and any(series + end in head for end in ends)]
        case "mirax":
            return [file.with_suffix("")]
        case "hamamatsu":
            names = (name for key, name in facts.items() if key.startswith("hamamatsu.") and "File" in key)
            return [file.parent / name for name in names if (file.parent / name).is_file()]
    return []


def _header(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(_DICOM_HEADER)
    except OSError:  # a stranger's file in the same folder
        return b""


def _is_vendors_tiff(path: str) -> bool:
    try:
        # tifffile would read all the pages of an NDPI.
        with logged_damage(), tifffile.TiffFile(path, is_ndpi=False, is_lsm=False) as tiff:
            return is_for_openslide(tiff.pages.first)
    except Exception:  # the TIFF reader will say what is wrong
        return False
