"""The file that holds what the user draws. Each change reads it again and is on the disk before the page is told."""

import hashlib
import json
import os
import shutil
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.base.errors import UserError
from pipeline.base.files import atomic_path
from pipeline.base.guard import Guard
from pipeline.config import load_config
from pipeline.results.inputs import Inputs
from pipeline.results.layers import CLASSES
from pipeline.results.legend import legend
from pipeline.results.result import Result
from pipeline.sources import is_shapes
from pipeline.viewer.painting import as_hex
from pipeline.viewer.shapes import Feature, Shape, check_coordinates, collection_for, shapes_in

MOST_BYTES = 2**24  # of a file that the page edits
_ADVICE = "name another file with --annotations"

_Entries = list[tuple[Feature, Shape | None]]  # a file's features, and the shape of each that the page can show
_Change = tuple[Feature, bool]  # a feature, and whether it is added or removed


class AnnotationFile:
    """The annotations of one result. Until the file exists, they are those that the run was trained on."""

    def __init__(self, result: Result, path: Path) -> None:
        self.path, self._result, self._image = path, result, result.record.image
        self._config = load_config(result.record.config)
        self._lock, self._note = threading.Lock(), ""
        self._done: list[_Change] = []
        self._undone: list[_Change] = []

    def describe(self) -> dict[str, Any]:
        """The shapes, and the state of the file."""
        with self._lock:
            shapes = [{"id": _key(feature), **shape.describe()} for feature, shape in self._read()[1] if shape]
            saved = self.path.exists()
            state = {"saved": saved, "note": "" if saved else self._note}
            return {
                "path": str(self.path),
                "shapes": shapes,
                "undo": bool(self._done),
                "redo": bool(self._undone),
            } | state

    def add(self, shape: Shape) -> None:
        """Save a new shape."""
        with self._editing() as entries:
            numbered = {str(each.name): each.name for _, each in entries if each and isinstance(each.name, int)}
            shape.name = numbered.get(str(shape.name), shape.name)
            change = {"id": str(uuid.uuid4()), **shape.feature(self._image)}, True
            _apply(entries, change)
        self._done, self._undone = [*self._done, change], []

    def delete(self, key: str) -> None:
        """Remove the shape with this id, if it is still there."""
        with self._editing() as entries:
            changes = [(feature, False) for feature, _ in entries if _key(feature) == key][:1]
            for change in changes:
                _apply(entries, change)
        self._done, self._undone = [*self._done, *changes], []

    def undo(self) -> None:
        """Take back the last change."""
        self._reverse(self._done, self._undone)

    def redo(self) -> None:
        """Take back the last `undo`."""
        self._reverse(self._undone, self._done)

    def saved(self) -> bytes:
        """The content of the file, which is written now if it does not exist."""
        if not self.path.exists():
            with self._editing():
                pass
        return self.path.read_bytes()

    def _reverse(self, source: list[_Change], target: list[_Change]) -> None:
        if source:
            feature, added = source[-1]
            with self._editing() as entries:
                _apply(entries, (feature, not added))
            source.pop()
            target.append((feature, not added))

    @contextmanager
    def _editing(self) -> Iterator[_Entries]:
        """The file's features, which are written back when the block ends."""
        with self._lock:
            head, entries = self._read()
            yield entries
            protected = Inputs.named_by(self._config).local | {"result": [self._result.path], "svm.annotations": []}
            Guard(protected).check(self.path, _ADVICE)
            lines = ",\n".join(json.dumps(feature) for feature, _ in entries)
            try:
                with atomic_path(self.path, sync=True) as partial:
                    partial.write_text(f'{json.dumps(head)[:-1]}, "features": [\n{lines}\n]}}\n', encoding="utf-8")
                    with suppress(FileNotFoundError):
                        shutil.copymode(self.path, partial)
            except OSError as error:
                raise UserError(f"cannot write {self.path}: {error.strerror}; {_ADVICE}") from error

    def _read(self) -> tuple[Feature, _Entries]:
        """The members of the file but its features, and those."""
        head = collection_for(self._image)
        if not self.path.exists():
            return head, [(shape.feature(self._image), shape) for shape in self._trained_on()]
        if not os.access(self.path, os.W_OK):
            raise UserError(f"{self.path} is read-only: {_ADVICE}")
        _check_size(self.path)
        shapes = iter(shapes_in(str(self.path), self._image))
        check_coordinates(str(self.path), self._image)
        top = json.loads(self.path.read_bytes())
        if isinstance(top, list) or "features" not in top:
            top = {"features": top if isinstance(top, list) else [top]}
        features = top.pop("features")
        return top | head, [(each, None if each.get("geometry", each) is None else next(shapes)) for each in features]

    def _trained_on(self) -> list[Shape]:
        """The shapes of the run's `svm.annotations` that have a class. It notes where they are from."""
        if not (self._config.svm and (path := self._config.inputs.get("svm.annotations"))):
            return []
        try:
            if not is_shapes(path):
                raise UserError(f"{path} is a label image")
            with suppress(OSError):  # reading it says more
                _check_size(Path(path))
            shapes = shapes_in(path, self._image, self._config.svm.class_field)
        except UserError as error:
            self._note = f"The run's annotations are left out: {error}"
            return []
        self._note = f"It starts as a copy of {path}"
        colours = {each.name: as_hex(each.colour) for each in legend(self._result.record, CLASSES).values()}
        classified = (shape for shape in shapes if shape and shape.name is not None)
        return [replace(shape, colour=colours.get(str(shape.name), shape.colour)) for shape in classified]


def _apply(entries: _Entries, change: _Change) -> None:
    feature, added = change
    if added:
        entries.append((feature, None))
    elif places := [at for at, (other, _) in enumerate(entries) if _key(other) == _key(feature)]:
        del entries[places[-1]]


def _key(feature: Feature) -> str:
    """An id from a feature's content, since those of other programs may have none."""
    return hashlib.sha256(json.dumps(feature, sort_keys=True).encode()).hexdigest()[:20]


def _check_size(path: Path) -> None:
    if (size := path.stat().st_size) > MOST_BYTES:
        raise UserError(f"{path} has {size:,} bytes, past the limit of {MOST_BYTES:,} for annotations in the viewer")
