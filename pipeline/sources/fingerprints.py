"""Tell whether files have changed, without reading their pixels."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.sources.paths import is_remote, locate

_ZARR_METADATA = ("zarr.json", ".zattrs", ".zarray")
_SHAPEFILE_PARTS = (".shx", ".dbf", ".prj", ".cpg")


def fingerprint(*paths: str, skip: str | None = None) -> str:
    """Changes with the name, size or time of any file at or under the paths, outside the folder `skip`."""
    digest = hashlib.sha256()
    for path in paths:
        for state in _remote(path) if is_remote(path) else _local(locate(path), skip):
            digest.update(repr(state).encode())
    return digest.hexdigest()


def _local(path: Path, skip: str | None) -> Iterator[tuple[Any, ...]]:
    for file in _files(path, skip):
        state = os.stat(file)
        if state.st_size:
            yield os.path.relpath(file, path), state.st_size, state.st_mtime_ns


def _files(path: Path, skip: str | None) -> Iterator[str]:
    if path.is_file():
        beside = [path.with_suffix(suffix) for suffix in _SHAPEFILE_PARTS if path.suffix.lower() == ".shp"]
        beside.append(Path(f"{path}-wal"))  # where a GeoPackage's edits lie while QGIS has it open
        yield from (str(file) for file in (path, *beside) if file.exists())
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = sorted(name for name in folders if os.path.join(folder, name) != skip)
        yield from filter(os.path.exists, (os.path.join(folder, name) for name in sorted(names)))


def _remote(url: str) -> Iterator[tuple[Any, ...]]:
    import fsspec

    system, root = fsspec.url_to_fs(url)
    if url.startswith(("http://", "https://")):  # a web server lists no files, so the store's own metadata must do
        names = (f"{root.rstrip('/')}/{name}" for name in _ZARR_METADATA)
        files = {name: system.info(name) for name in names if system.exists(name)}
    else:
        system.invalidate_cache()
        files = system.find(root, detail=True)
    for name, facts in sorted(files.items()):
        yield name, *(str(facts.get(key)) for key in ("size", "ETag", "etag", "mtime", "created", "Last-Modified"))
