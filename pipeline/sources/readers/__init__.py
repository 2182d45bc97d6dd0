"""The table of readers. Each has a module here, with `open_raster(path, series, level) -> Raster`.

A file's first bytes decide which reader takes it, not its name. A reader's module is imported only when it is taken,
so a run loads the libraries of its own format alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from pipeline.base.errors import UserError
from pipeline.sources.paths import is_remote, locate
from pipeline.sources.raster import Raster
from pipeline.sources.readers.advice import advice_for

_HEAD_BYTES = 512
_THUMBNAILS = (".mrxs", ".vsi")  # a JPEG and a TIFF that only show the slide, whose pixels lie in a folder beside them


@dataclass(frozen=True)
class Candidate:
    """What is known of an input before a reader opens it."""

    path: str  # a URL, or a local file or folder that exists
    head: bytes | None  # a file's first bytes; None for a folder or a URL

    def starts_with(self, *signatures: bytes) -> bool:
        """Whether it is an image file that begins with one of these."""
        return bool(self.head and self.head.startswith(signatures)) and not self.path.lower().endswith(_THUMBNAILS)


# By the name of its module, whether a reader takes an input. The first that does is used.
READERS: dict[str, Callable[[Candidate], bool]] = {
    "zarr": lambda found: found.head is None,
    "tiff": lambda found: found.starts_with(b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "picture": lambda found: found.starts_with(b"\x89PNG", b"\xff\xd8\xff"),
}


def open_raster(path: str, series: int = 0, level: int = 0) -> Raster:
    """Open one level of one series of an input. The caller closes it."""
    found = _examine(path)
    for name, takes in READERS.items():
        if takes(found):
            return import_module(f"{__name__}.{name}").open_raster(found.path, series, level)
    raise UserError(advice_for(Path(found.path)) if found.head else f"{found.path} is empty")


def _examine(path: str) -> Candidate:
    if is_remote(path):
        return Candidate(path, None)
    file = locate(path)
    if file.is_dir():
        return Candidate(str(file), None)
    try:
        with file.open("rb") as stream:
            return Candidate(str(file), stream.read(_HEAD_BYTES))
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from error
