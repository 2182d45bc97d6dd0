"""The folder of a batch: a result for each input, and summary.csv."""

import csv
import os
from pathlib import Path
from typing import Any

from pipeline.base.errors import SetupError, UserError
from pipeline.base.files import atomic_path
from pipeline.base.guard import Guard
from pipeline.base.lock import Lock
from pipeline.base.retry import retry
from pipeline.results.folder import IGNORED_FILES
from pipeline.results.record import RunRecord
from pipeline.results.result import Result
from pipeline.results.spreadsheet import as_text

SUMMARY = "summary.csv"
_LOCK = ".summary.lock"  # it also marks the folder as a batch's
_COLUMNS = ("name", "input", "status", "regions", "seconds", "device", "error")


class Batch:
    """The folder of a batch, and how each input ended: `results` and `failures` are by stem.

    Several shards may share the folder at once.
    """

    def __init__(self, path: str, guard: Guard) -> None:
        self.path = Path(path)
        guard.check(self.path / SUMMARY, "choose another output.path")
        self.results: dict[str, Result] = {}
        self.failures: dict[str, str] = {}
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = {entry.name for entry in self.path.iterdir()}
            if _LOCK not in names and not names <= IGNORED_FILES:
                raise SetupError(f"output.path {path} holds something that is no seamfree batch: choose another folder")
            (self.path / _LOCK).mkdir(exist_ok=True)
        except OSError as error:
            raise SetupError(f"cannot write to output.path {path}: {error.strerror}") from error

    def add(self, name: str, path: str, outcome: Result | Exception) -> None:
        """Record how the input at `path` ended. `name` is that of its result folder."""
        row: dict[str, Any] = {"name": as_text(name), "input": as_text(path)}
        if isinstance(outcome, Result):
            self.results[name] = outcome
            row |= {"status": "done", **_figures(outcome.record)}
        else:
            self.failures[name] = str(outcome)
            row |= {"status": "failed", "error": as_text(str(outcome))}
        retry(self._update_summary, row)

    def _update_summary(self, row: dict[str, Any]) -> None:
        with Lock(self.path / _LOCK):
            rows = _read_summary(self.path) | {row["name"]: row}
            columns = dict.fromkeys([*_COLUMNS, *(key for each in rows.values() for key in each if each[key] != "")])
            with (
                atomic_path(self.path / SUMMARY, sync=True) as partial,
                partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
            ):
                writer = csv.DictWriter(file, columns, extrasaction="ignore")
                writer.writeheader()
                writer.writerows(rows[key] for key in sorted(rows))


def results_in(folder: Path) -> list[Path]:
    """The result folders of a batch that its summary calls done. Any other folder stands for itself."""
    if not (folder / _LOCK).is_dir():
        return [folder]
    done = [name for name, row in _read_summary(folder).items() if row.get("status") == "done"]
    spelt = {as_text(name): name for name in os.listdir(folder)}
    if not done:
        raise UserError(f"{folder / SUMMARY} is missing, or lists no finished input")
    return [folder / spelt.get(name, name) for name in done]


def _read_summary(folder: Path) -> dict[str, dict[str, Any]]:
    """Its rows by name. The folder is listed, since a shared filesystem may remember the file as absent."""
    if SUMMARY not in os.listdir(folder):
        return {}
    with (folder / SUMMARY).open(newline="", encoding="utf-8-sig") as file:
        return {row["name"]: row for row in csv.DictReader(file) if row.get("name")}


def _figures(record: RunRecord) -> dict[str, Any]:
    """A result's cells of summary.csv."""
    figures: dict[str, Any] = {"regions": record.regions, "seconds": record.seconds["total"], "device": record.device}
    figures |= record.model_dump(include={"objects", "instances"}, exclude_none=True)
    if record.svm:
        figures |= {f"pixels_{name}": area for name, area in record.svm.areas.items()}
        figures |= {f"mm2_{name}": area for name, area in (record.svm.areas_mm2 or {}).items()}
    if record.kmeans:
        figures |= {f"pixels_cluster_{number}": area for number, area in enumerate(record.kmeans.areas, 1)}
    return figures
