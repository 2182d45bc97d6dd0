"""Writing files so that a reader sees each one complete or not at all, also on a shared filesystem."""

import errno
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PARTIAL = ".partial"


@contextmanager
def atomic_path(path: Path, within: Path | None = None, sync: bool = False) -> Iterator[Path]:
    """A path to write to, which becomes `path` if the block ends well. Two writers of one path cannot collide.

    Missing folders are made, but with `within` only below that one. With `sync`, the file is on the disk when the block
    ends. An error of the system names `path`.
    """
    if within is None:
        path.parent.mkdir(parents=True, exist_ok=True)
    else:
        make_folders(within, path.parent)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL}")
    try:
        yield partial
        if sync:
            flush(partial)
        os.replace(partial, path)
        if sync:
            flush(path.parent)
    except BaseException as error:
        with suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, partial, str(partial)):
            # If it vanished under us, a second try is likely to work.
            number = errno.ESTALE if error.errno == errno.ENOENT and error.filename else error.errno
            raise OSError(number, error.strerror, str(path)) from error
        raise


def make_folders(root: Path, folder: Path) -> None:
    """Make the folders from below `root` down to `folder`.

    It never makes `root`, so a task whose run has ended cannot bring that run's folder back. It never looks a name up
    before the name exists: NFS would remember it as absent for up to a minute.
    """
    for name in folder.relative_to(root).parts:
        root /= name
        with suppress(FileExistsError):
            os.mkdir(root)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # the filesystem has no such operation
            raise
    finally:
        os.close(descriptor)


def write_json(path: Path, data: Any, sync: bool = False) -> None:
    """Write plain data as indented JSON, atomically."""
    with atomic_path(path, sync=sync) as partial:
        partial.write_bytes(json_bytes(data))


def json_bytes(data: Any) -> bytes:
    """Plain data as the content of an indented JSON file."""
    return json.dumps(data, indent=2).encode() + b"\n"
