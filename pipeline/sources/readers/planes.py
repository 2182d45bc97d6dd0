"""Open a folder of planes as a stack: a TIFF, PNG, JPEG or JPEG 2000 file for each z, in numerical order."""

import dataclasses
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from pipeline.base.errors import UserError
from pipeline.config.base import check_utf8
from pipeline.sources import readers
from pipeline.sources.paths import locate
from pipeline.sources.raster import Raster, check_choice
from pipeline.sources.readers.assemble import by_cells
from pipeline.sources.readers.detect import Candidate

_KEPT_OPEN = 256  # planes
_ADVICE = 'If they are channels, set input.bands, such as {red: "*_B04.tif"}; for a batch, make input.path a glob'


def open_raster(path: str, series: int, level: int) -> Raster:
    files = Candidate(path, None).planes() if locate(path).is_dir() else []
    if not files:
        raise UserError(f"{path} is not a folder with TIFF, PNG, JPEG or JPEG 2000 files in it")
    check_choice(path, "series", series, 1)
    return stack(path, files, level)


def stack(name: str, files: Sequence[Path], level: int) -> Raster:
    """The files as the planes of a stack. The first describes them all; the others are opened as they are read."""
    files, warnings = _in_order(name, files)

    @lru_cache(_KEPT_OPEN)
    def plane(z: int) -> Raster:
        return readers.open_raster(check_utf8(str(files[z])), 0, level)

    first = plane(0)
    if first.transform and len(files) > 1:
        raise UserError(f"the files in {name} are on a map, so they are not planes of a stack. {_ADVICE}")
    if any(length > 1 and axis not in "cyxs" for axis, length in zip(first.axes, first.shape, strict=True)):
        raise UserError(f"{first.name} holds several planes itself: name that file, or for a batch a glob")
    kept = [a for a, axis in enumerate(first.axes) if axis in "cyxs"]
    shape = (len(files), *(first.shape[a] for a in kept))

    def read(selection: tuple[slice, ...]) -> tuple[np.ndarray, np.ndarray | None]:
        found, parts = plane(selection[0].start), dict(zip(kept, selection[1:], strict=True))
        if (found.axes, found.shape, found.dtype) != (first.axes, first.shape, first.dtype):
            raise UserError(
                f"{found.name} has the shape {found.shape} of {found.dtype}, "
                f"but {files[0].name} has {first.shape} of {first.dtype}"
            )
        values, present = found.read(tuple(parts.get(a, slice(0, 1)) for a in range(len(first.axes))), np.empty)
        return values, None if present is None else present.reshape([part.stop - part.start for part in selection])

    return dataclasses.replace(
        first,
        name=name,
        axes="z" + "".join(first.axes[a] for a in kept),
        shape=shape,
        tile=(1, *(first.tile[a] for a in kept)),
        read=by_cells(read, shape, first.dtype, (1, *(None for _ in kept))),
        close=plane.cache_clear,
        files=tuple(dict.fromkeys((*map(str, files), *first.files))),
        reader="planes",
        warnings=(*first.warnings, *warnings),
        series=1,
        auxiliary=0,
        has_gaps=True,  # any plane may have some
        scale={axis: size for axis, size in first.scale.items() if axis != "z"},
    )


def _in_order(name: str, files: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """The files by the number in their names, and a warning if some numbers are skipped."""
    patterns = {re.sub(r"\d+", "0", file.name).lower(): file.name for file in files}
    if len(patterns) > 1:
        one, other, *_ = patterns.values()
        raise UserError(f"{one} and {other} in {name} are not named as the planes of one stack. {_ADVICE}")
    numbered = sorted(([int(digits) for digits in re.findall(r"\d+", file.name)], file) for file in files)
    columns = [column for column in zip(*(numbers for numbers, _ in numbered), strict=True) if len(set(column)) > 1]
    if len(files) > 1 and (not columns or len(set(columns[0])) < len(files)):
        one, other = (file.name for _, file in (numbered[0], numbered[-1]))
        raise UserError(f"no one number counts the files in {name}, from {one} to {other}. {_ADVICE}")
    steps = np.diff(np.array(columns[0] if columns else (), object))
    gaps = [at for at, step in enumerate(steps) if step > 1.5 * steps.min()]
    warnings = [f"{name} may lack a plane after {numbered[at][1].name}: its numbers skip there" for at in gaps[:1]]
    return [file for _, file in numbered], warnings
