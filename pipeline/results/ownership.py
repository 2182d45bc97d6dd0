"""Which files in a result folder are a run's own, and moving or deleting those alone. No link is followed."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.base.files import PARTIAL
from pipeline.results.layers import HIERARCHY, LAYERS, MODEL, REPORT, ZONES, layers_of

# What lies inside a layer or a table: metadata, shards, tiles or parts.
_INNER = re.compile(r"(\d+/)?(zarr\.json|\.zarray|\.zattrs|\.zgroup)|\d+(/c)?(/\d+)+|(\w+/)?part-\d+\.parquet")


def entries_of(config: Mapping[str, Any], regions: bool) -> list[str]:
    """The files and folders at the top of the result of a resolved config. `regions` says whether it has any."""
    layers, here = layers_of(config, regions), Path()
    paths = [*(layer.path(here) for layer in layers), *(layer.table_path(here) for layer in layers if layer.numbered)]
    others = [name for name, key in ((MODEL, "svm"), (HIERARCHY, "objects"), (ZONES, "zones")) if config.get(key)]
    return [*(path.name for path in paths), *others, REPORT]


ALL_ENTRIES = {
    *(path.name for layer in LAYERS.values() for path in (layer.path(Path()), layer.table_path(Path()))),
    HIERARCHY,
    MODEL,
    REPORT,
    ZONES,
}


def walk(folder: Path, entries: Iterable[str]) -> Iterator[str]:
    """The names of the files and links at or below some entries of a folder."""
    for entry in entries:
        path = folder / entry
        if path.is_dir() and not path.is_symlink():
            yield from walk(folder, (f"{entry}/{name}" for name in os.listdir(path)))
        elif os.path.lexists(path):
            yield entry


def looks_like_output(name: str) -> bool:
    """Whether a run could write a file of this name, or a reader would take it for one that a run wrote."""
    entry, _, inner = name.partition("/")
    return entry in ALL_ENTRIES and (not inner or _INNER.fullmatch(inner) is not None)


def owned_files(folder: Path, document: Mapping[str, Any]) -> set[str]:
    """The files that a run.json, or the record of an unfinished run, claims in a folder.

    One of format 1 lists none. It claims the files that its config gives, under the names that a run gives them.
    """
    if isinstance(files := document.get("files"), dict | list):
        return {name for name in files if isinstance(name, str) and looks_like_output(name)}
    if not isinstance(config := document.get("config"), dict):
        return set()
    regions = document.get("regions") is not None or bool((document.get("plan") or {}).get("meanshift"))
    found = walk(folder, entries_of(config, regions))
    return {name for name in found if looks_like_output(name) or name.endswith(PARTIAL)}


def present(folder: Path, owned: Collection[str]) -> list[str]:
    """Those of some files that are there, and any link that stands where one of their folders was."""
    names = {*owned, *folders_of(owned)}
    return [name for name in walk(folder, {name.partition("/")[0] for name in owned}) if name in names]


def remove(folder: Path, names: Collection[str]) -> None:
    """Delete some files, and then those of their folders that are empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
    remove_folders(folder, names)


def remove_folders(folder: Path, names: Collection[str]) -> None:
    """Delete those folders of some files that are empty."""
    for name in sorted(folders_of(names), reverse=True):
        with suppress(OSError):
            (folder / name).rmdir()


def move_into(source: Path, target: Path, entries: Iterable[str]) -> None:
    """Move some entries of one folder into another. A folder that is there already keeps its other files.

    It looks up no absent name, which NFS would remember as absent if the move had to be tried again.
    """
    there = set(os.listdir(target))
    for entry in entries:
        if entry in there and (source / entry).is_dir() and (target / entry).is_dir():
            move_into(source / entry, target / entry, os.listdir(source / entry))
        else:
            os.replace(source / entry, target / entry)


def folders_of(names: Iterable[str]) -> set[str]:
    """The folders that hold some files, at any depth."""
    inner = {name.rpartition("/")[0] for name in names} - {""}
    return {str(folder) for name in inner for folder in (PurePosixPath(name), *PurePosixPath(name).parents[:-1])}
