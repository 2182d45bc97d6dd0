"""The results that one server shows: a single one, or those of a batch. The page names them by number."""

import csv
import hashlib
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import cachetools
import platformdirs

from pipeline.base.errors import UserError
from pipeline.config.base import absolute, stem
from pipeline.config.schema import STEM
from pipeline.results import batch
from pipeline.results.result import Result
from pipeline.results.spreadsheet import as_text
from pipeline.viewer.opened import OpenResult

_KEPT_OPEN = 8


class Catalog:
    """The results in a folder. `annotations` and `image` replace the usual file of annotations, and the run's input."""

    def __init__(self, folder: Path, annotations: str | None = None, image: str | None = None) -> None:
        self.folder, self._annotations, self._image = folder.expanduser().resolve(), annotations, image
        self.members = batch.results_in(self.folder)
        self.is_batch = self.members != [self.folder]
        for option, path in (("--annotations", annotations), ("--input", image)):
            if self.is_batch and path and STEM not in path:
                raise UserError(f"{option} needs {STEM} in it, to name a file for each input of the batch")
        if annotations and not annotations.lower().endswith((".geojson", ".json")):
            raise UserError(f"--annotations is {annotations}, but should end in .geojson")
        if annotations and _is_in_result(self._annotations_of(self.members[0])):
            raise UserError(
                f"--annotations {annotations} lies in a result, which is never changed: name a file outside it"
            )
        if not self.is_batch:
            Result(self.folder).record  # noqa: B018 - a folder that is no result is refused before the server starts
        self.opened = cachetools.cached(cachetools.LRUCache(_KEPT_OPEN), condition=threading.Condition())(self.open)

    def open(self, number: int) -> OpenResult:
        """Open a result. `opened` gives the same one each time."""
        if not 0 <= number < len(self.members):
            raise UserError(f"there is no result {number}")
        result = Result(self.members[number])
        keys = result.record.config["input"]
        if self._image:
            keys["path"] = absolute(self._image.replace(STEM, stem(keys["path"])))
        return OpenResult(result, self._annotations_of(result.path))

    def describe(self) -> dict[str, Any]:
        """For a batch, the rows of its summary. Those of finished inputs have the number of their result."""
        rows: list[dict[str, Any]] = []
        if self.is_batch:
            numbers = {as_text(member.name): number for number, member in enumerate(self.members)}
            with (self.folder / batch.SUMMARY).open(newline="", encoding="utf-8-sig") as file:
                rows = [row | {"number": numbers.get(row["name"])} for row in csv.DictReader(file) if row.get("name")]
            rows = [row if row["number"] is None else row | {"name": self.members[row["number"]].name} for row in rows]
        return {"name": self.folder.name, "path": str(self.folder), "batch": self.is_batch, "rows": rows}

    def _annotations_of(self, result: Path) -> Path:
        """Beside a result or its batch; or if that place is read-only, in the user's own folder for data."""
        if self._annotations:
            return Path(self._annotations.replace(STEM, result.name)).expanduser().resolve()
        top, name = result, f"{result.name}.annotations.geojson"
        with suppress(UserError, OSError):
            if result.parent not in batch.results_in(result.parent):
                top, name = result.parent, f"{result.parent.name}.annotations/{result.name}.geojson"
        beside = (top.parent / name).resolve()
        if os.access(beside.parent if beside.parent.exists() else top.parent, os.W_OK) and not _is_in_result(beside):
            return beside
        return platformdirs.user_data_path("seamfree") / hashlib.sha256(os.fsencode(top)).hexdigest()[:8] / name


def _is_in_result(path: Path) -> bool:
    """Whether a path lies in the folder of a result."""
    for folder in path.parents:
        with suppress(UserError):
            return bool(Result(folder))
    return False
