"""Fingerprints, which tell whether the files of an input have changed without reading all of them."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pipeline.base.errors import UserError
from pipeline.base.redaction import without_secrets
from pipeline.config.base import is_array
from pipeline.sources.paths import SHAPEFILE_PARTS, is_remote, locate, shapefile_parts
from pipeline.store.client import at_once
from pipeline.store.files import crc
from pipeline.store.urls import Url, in_bucket, is_within, location, url_of

_ZARR_METADATA = ("zarr.json", ".zattrs", ".zarray")
_BLOCK, _BLOCKS = 2**18, 128  # the sample of the content: all of 32 MiB, and as much of more, evenly spaced
_MOST_FILES = 1024  # small files that are read in full
_REMOTE_FACTS = ("size", "ETag", "etag", "mtime", "created", "Last-Modified")

_File = tuple[str, os.stat_result]


@dataclass(frozen=True)
class Scan:
    """Digests of some files at one moment."""

    listing: str  # of their names, sizes and times of modification
    content: str  # of a sample of their bytes
    inodes: str  # the same until one of them is replaced by another file, such as a copy
    changes: str  # of the times of their last change, which no program can set back
    access: str = ""  # of their modes, owners and counts of links, a change of which also moves those times
    # What the fingerprint tells of: every byte; a sample; or for a Zarr store on the web, none of its chunks.
    covers: Literal["all", "sample", "metadata"] = "all"

    @property
    def stamp(self) -> str:
        """A text that stays the same only while no file is written to. Its first part names the files themselves."""
        return f"{_digest([self.inodes, self.access])[:16]}-{self.changes[:16]}"

    @property
    def fingerprint(self) -> str:
        """The text that a faithful copy of the files shares. A result of format 1 recorded the listing alone."""
        return f"{self.listing}-{self.content}"


def fingerprint(path: str) -> str:
    """Give a text that changes with the name, size, time or sampled content of any file at or under a path."""
    return scan(path).fingerprint


def scan(*paths: str, skip: str | None = None, read: bool = True) -> Scan:
    """Look at the files at or under the paths, outside the folder `skip`. Unless `read`, no content is sampled."""
    listing: list[Any] = []
    content: list[Any] = []
    files: list[_File] = []
    is_listed = True
    for records in at_once(partial(_objects_at, skip=skip), map(url_of, filter(in_bucket, paths))):
        listing += records
        content += [record[1:] for record in records]
    for path in itertools.filterfalse(in_bucket, paths):
        if is_array(path):  # it is a digest of all the pixels
            content.append(path)
            continue
        try:
            if is_remote(path):
                is_listed &= _scan_remote(path, listing, content)
                continue
            root = locate(path)
            states = ((name, os.stat(name)) for name in local_files(path, skip))
            found = [(name, state) for name, state in states if state.st_size]
        except OSError as error:
            raise UserError(f"cannot read {error.filename or path}: {error.strerror or error}") from error
        listing += [(os.path.relpath(name, root), state.st_size, state.st_mtime_ns) for name, state in found]
        files += found
    inodes, changes = ([getattr(state, field) for _, state in files] for field in ("st_ino", "st_ctime_ns"))
    access = [(state.st_mode, state.st_uid, state.st_gid, state.st_nlink) for _, state in files]
    sample = list(_sample(files)) if read else []
    return Scan(
        _digest(listing),
        _digest(content + sample)[:16],
        _digest(inodes),
        _digest(changes),
        _digest(access),
        "metadata" if not is_listed else "all" if len(sample) == sum(_blocks(files)) else "sample",
    )


def _digest(items: list[Any]) -> str:
    return hashlib.sha256("".join(map(repr, items)).encode()).hexdigest()


def local_files(path: str, skip: str | None) -> Iterator[str]:
    """List the files at or under a local path, outside the folder `skip`."""
    return _names(locate(path), skip and os.path.realpath(skip))


def _names(path: Path, skip: str | None) -> Iterator[str]:
    if path.is_file():
        beside = [_in_any_case(path, suffix) for suffix in SHAPEFILE_PARTS if path.suffix.lower() == ".shp"]
        beside.append(Path(f"{path}-wal"))  # where a GeoPackage's edits lie while QGIS has it open
        yield from (str(file) for file in (path, *beside) if file.exists())
    skipped = skip and os.path.basename(skip)
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = sorted(n for n in folders if n != skipped or os.path.realpath(os.path.join(folder, n)) != skip)
        yield from filter(os.path.exists, (os.path.join(folder, name) for name in sorted(names)))


def _in_any_case(path: Path, suffix: str) -> Path:
    """Find the file that has another suffix, in any letter case. As for GDAL, lower case comes before upper case."""
    mixed = map("".join, itertools.product(*zip(suffix, suffix.upper(), strict=True)))
    spellings = map(path.with_suffix, dict.fromkeys((suffix, suffix.upper(), *mixed)))
    return next(filter(Path.exists, spellings), path.with_suffix(suffix))


def _blocks(files: list[_File]) -> list[int]:
    return [-(-state.st_size // _BLOCK) for _, state in files]


def _sample(files: list[_File]) -> Iterator[int]:
    """Checksums of blocks from first to last, as if the files were one."""
    blocks = _blocks(files)
    total = sum(blocks)
    is_small = sum(state.st_size for _, state in files) <= _BLOCK * _BLOCKS and len(files) <= _MOST_FILES
    wanted = sorted(range(total) if is_small else {i * (total - 1) // (_BLOCKS - 1) for i in range(_BLOCKS)})
    wanted.reverse()
    before = 0
    for (name, _), count in zip(files, blocks, strict=True):
        while wanted and wanted[-1] < before + count:
            try:
                with open(name, "rb") as file:
                    file.seek((wanted.pop() - before) * _BLOCK)
                    yield crc(file.read(_BLOCK))
            except OSError as error:
                raise UserError(f"cannot read {name}: {error.strerror}") from error
        before += count


def _objects_at(url: Url, skip: str | None) -> list[tuple[str, int, str]]:
    """List the name, size and ETag of each object at or below a URL. The ETag stands for its content."""
    if not (entries := url.entries()):
        raise UserError(f"{url} does not exist")
    entries += [entry for part in shapefile_parts(url) for entry in part.entries()]
    skipped = location(skip) if skip and not is_within(url, location(skip)) else None
    kept = (each for each in entries if each.size and not (skipped and is_within(Url(url.root, each.key), skipped)))
    return sorted((entry.key.removeprefix(url.key), entry.size, entry.etag) for entry in kept)


def _scan_remote(url: str, listing: list[Any], content: list[Any]) -> bool:
    """Add a store's own record of its files, which stands for their content. Returns whether that has every file."""
    import aiohttp  # these two are slow to import
    import fsspec

    system, root = fsspec.url_to_fs(url)
    files = {}
    if not url.startswith(("http://", "https://")):
        system.invalidate_cache()
        files = system.find(root, detail=True)
    else:  # a web server lists no files, so a Zarr store's top-level metadata must do, or else the file itself
        try:
            for name in (f"{root.rstrip('/')}/{name}" for name in _ZARR_METADATA if "?" not in root):
                if (start := _start_of(system, name)) is not None:
                    files[name] = system.info(name)
                    content.append(crc(start))
            if not files:
                files[root] = system.info(root)
                content.append(crc(_start_of(system, root) or b""))
        except aiohttp.ClientError as error:
            raise UserError(f"cannot read {url}: {error}") from error
    for name, facts in sorted(files.items()):  # a new signature does not make another file
        listing.append((without_secrets(name), *(str(facts.get(key)) for key in _REMOTE_FACTS)))
    return root in files or not url.startswith(("http://", "https://"))


def _start_of(system: Any, url: str) -> bytes | None:
    """A file's first bytes, or None if the server says that there is none. `exists` would say so of any error too."""
    import aiohttp

    try:
        with suppress(FileNotFoundError):
            return system.cat_file(url, 0, _BLOCK)[:_BLOCK]
    except aiohttp.ClientResponseError as error:
        if error.status != 403:  # what a bucket that may not be listed says of an absent file
            raise
    return None
