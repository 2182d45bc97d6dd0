"""The folder of a batch: a result for each input, and summary.csv."""

import csv
from pathlib import Path
from typing import Any

import filelock

from pipeline.base.errors import SetupError
from pipeline.base.files import atomic_path
from pipeline.results.folder import IGNORED_FILES
from pipeline.results.record import RunRecord
from pipeline.results.result import Result
from pipeline.results.spreadsheet import as_text

SUMMARY = "summary.csv"
_LOCK = ".summary.lock"  # it also marks the folder as a batch's
_COLUMNS = ("name", "input", "status", "regions", "seconds", "device", "error")


class Batch:
    """`results` and `failures` are by stem. Several shards may share the folder at once."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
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
        with filelock.FileLock(self.path / _LOCK / "lock"):
            rows = {}
            if (self.path / SUMMARY).exists():
                with (self.path / SUMMARY).open(newline="", encoding="utf-8-sig") as file:
                    rows = {old["name"]: old for old in csv.DictReader(file) if old.get("name")}
            rows[row["name"]] = row
            columns = dict.fromkeys([*_COLUMNS, *(key for each in rows.values() for key in each if each[key] != "")])
            with atomic_path(self.path / SUMMARY) as partial, partial.open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, columns, extrasaction="ignore")
                writer.writeheader()
                writer.writerows(rows[key] for key in sorted(rows))


def _figures(record: RunRecord) -> dict[str, Any]:
    """A result's cells of summary.csv."""
    figures: dict[str, Any] = {"regions": record.regions, "seconds": record.seconds["total"], "device": record.device}
    if record.svm:
        figures |= {f"pixels_{name}": area for name, area in record.svm.areas.items()}
        figures |= {f"mm2_{name}": area for name, area in (record.svm.areas_mm2 or {}).items()}
    if record.kmeans:
        figures |= {f"pixels_cluster_{number}": area for number, area in enumerate(record.kmeans.areas, 1)}
    return figures
