"""The built-in samples, made on first use with no download, and kept in the user's cache folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import tifffile

from pipeline.errors import UserError
from pipeline.files import atomic_path


def _write_slide(path: Path) -> None:
    """scikit-image's micrograph of colonic glands (DAB and haematoxylin), mirrored out to 2048 x 2048."""
    from skimage import data

    image = np.pad(data.immunohistochemistry(), ((0, 1536), (0, 1536), (0, 0)), mode="symmetric")
    options: dict[str, Any] = {
        "tile": (256, 256),
        "photometric": "rgb",
        "compression": "zlib",
        "predictor": True,
        "metadata": None,
    }
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(image, subifds=2, **options)
        for _ in range(2):
            half = len(image) // 2
            image = image.reshape(half, 2, half, 2, 3).mean(axis=(1, 3)).round().astype(np.uint8)
            tiff.write(image, subfiletype=1, **options)


_SAMPLES: dict[str, Callable[[Path], None]] = {"slide": _write_slide}


def sample_path(name: str) -> Path:
    if name not in _SAMPLES:
        raise UserError(
            f"there is no sample:{name}; the samples are {', '.join(f'sample:{known}' for known in _SAMPLES)}"
        )
    path = platformdirs.user_cache_path("seamfree") / f"{name}.tif"
    if not path.exists():
        try:
            with atomic_path(path) as partial:
                _SAMPLES[name](partial)
        except OSError as error:
            raise UserError(
                f"cannot write {path}: {error.strerror}; set XDG_CACHE_HOME to a writable folder"
            ) from error
    return path
