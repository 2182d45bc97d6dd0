"""The guard that stands before every write and delete in a user's folders: what a run reads is never touched."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from pipeline.base.errors import UserError

Identity = tuple[int, int]  # a file's device and inode, which no link, mount or spelling of its path changes


class Guard:
    """The files and folders that must stay as they are, by a name for each group, such as the key that names it.

    `own` is a folder that seamfree writes in, even if it lies inside one of them.
    """

    def __init__(self, protected: Mapping[str, Iterable[str | Path]], own: Path | None = None) -> None:
        self._own = own
        self._protected: dict[Identity, str] = {}
        self._above: dict[Identity, str] = {}  # the folders and links that lead to them
        of_folder = cache(_identities)  # the inputs of a batch share theirs
        for name, paths in protected.items():
            for path in map(Path, paths):
                self._protected |= dict.fromkeys(_identities(path), f"{name} {path}")
                for folder in (*path.absolute().parents, *path.resolve().parents):
                    self._above |= dict.fromkeys(of_folder(folder), f"{name} {path}")

    def check(self, target: Path, advice: str) -> None:
        """Refuse to replace or delete `target` if it is protected, holds what is, or lies in a folder that is."""
        identities = _identities(target)
        if not identities:
            return
        harmed = [found[each] for found in (self._protected, self._above) for each in identities if each in found]
        own = _identities(self._own) if self._own else set()
        for folder in (target.parent.resolve() / target.name).parents:
            harmed += [self._protected[each] for each in _identities(folder) if each in self._protected]
            if own & _identities(folder):
                break
        if harmed:
            raise UserError(f"the command would replace its own {harmed[0]}, which is an input: {advice}")


def _identities(path: Path) -> set[Identity]:
    """That of a file and, if it is a link, that of its target. None if it does not exist."""
    found = set()
    for follow in (False, True):
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            state = os.stat(path, follow_symlinks=follow)
            found.add((state.st_dev, state.st_ino))
    return found
