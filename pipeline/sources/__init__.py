"""Sources: files and arrays, read by window and never whole."""

import threading
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from pipeline.config import Config
from pipeline.config.base import SAMPLE_PREFIX
from pipeline.config.input import InputConfig
from pipeline.errors import UserError
from pipeline.sources.image import Image
from pipeline.sources.raster import Raster

_OPENING = threading.Lock()


def locate(path: str) -> Path:
    """The file or folder behind an input path. A sample is made on first use."""
    if path.startswith(SAMPLE_PREFIX):
        from pipeline.sources.samples import sample_path

        return sample_path(path.removeprefix(SAMPLE_PREFIX))
    if not Path(path).exists():
        raise UserError(f"{path} does not exist")
    return Path(path)


def open_raster(path: Path, series: int = 0, level: int = 0) -> Raster:
    if path.is_dir():
        from pipeline.sources.zarr import open_zarr

        return open_zarr(path, series, level)
    from pipeline.sources.tiff import open_tiff

    return open_tiff(path, series, level)


def open_image(config: InputConfig) -> Image:
    return Image(open_raster(locate(str(config.path)), config.series, config.level), config)


@dataclass(frozen=True)
class FileSource:
    """An image as it travels to workers: by name. Each process opens it once."""

    config: str  # the input section, as JSON
    fingerprint: str  # changes when the file does

    @classmethod
    def of(cls, config: Config) -> "FileSource":
        path = locate(str(config.input.path))
        files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
        states = [file.stat() for file in files]
        sizes, times = sum(state.st_size for state in states), sum(state.st_mtime_ns for state in states)
        return cls(config.input.model_dump_json(), f"{len(files)}:{sizes}:{times}")

    def open(self) -> Image:
        with _OPENING:
            return _open_cached(self)


@lru_cache(maxsize=4)
def _open_cached(source: FileSource) -> Image:
    return open_image(InputConfig.model_validate_json(source.config))
