"""A batch: the inputs of a glob or list, each with a result folder of its own, and summary.csv."""

import csv
from pathlib import Path
from typing import Any

import filelock

from pipeline.config import Config
from pipeline.config.base import expand, is_pattern, stem
from pipeline.errors import SetupError, UserError
from pipeline.files import atomic_path
from pipeline.results.folder import HARMLESS
from pipeline.results.result import Result
from pipeline.results.spreadsheet import as_text

SUMMARY = "summary.csv"
_LOCK = ".summary.lock"  # it also marks the folder as a batch's
_COLUMNS = ("name", "input", "status", "regions", "seconds", "device", "error")


def is_batch(config: Config, shard: tuple[int, int] | None) -> bool:
    path = config.input.path
    batch = not isinstance(path, str) or is_pattern(path)
    if shard is not None and not batch:
        raise UserError("--shard needs a batch: make input.path a glob or a list")
    return batch


def members(config: Config, shard: tuple[int, int] | None) -> list[Config]:
    """A config for each input of this shard."""
    index, count = shard or (0, 1)
    if not 0 <= index < count:
        raise UserError(f"--shard {index}/{count} should be I/N, with I from 0 to N - 1")
    return [
        config.model_copy(
            update={
                "input": config.input.model_copy(update={"path": path}),
                "output": config.output.model_copy(update={"path": str(Path(config.output.path, stem(path)))}),
            }
        )
        for path in expand(config.input.path)[index::count]
    ]


class Batch:
    """`results` and `failures` are by stem. Several shards may share the folder at once."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.results: dict[str, Result] = {}
        self.failures: dict[str, str] = {}
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = {entry.name for entry in self.path.iterdir()}
            if _LOCK not in names and not names <= HARMLESS:
                raise SetupError(f"output.path {path} holds something that is no seamfree batch: choose another folder")
            (self.path / _LOCK).mkdir(exist_ok=True)
        except OSError as error:
            raise SetupError(f"cannot write to output.path {path}: {error.strerror}") from error

    def add(self, path: str, outcome: Result | Exception) -> None:
        row: dict[str, Any] = {"name": as_text(stem(path)), "input": as_text(path)}
        if isinstance(outcome, Result):
            self.results[stem(path)] = outcome
            row |= {"status": "done", **_figures(outcome.summary)}
        else:
            self.failures[stem(path)] = str(outcome)
            row |= {"status": "failed", "error": as_text(str(outcome))}
        with filelock.FileLock(self.path / _LOCK / "lock"):
            rows = {}
            if (self.path / SUMMARY).exists():
                with (self.path / SUMMARY).open(newline="", encoding="utf-8-sig") as file:
                    rows = {old["name"]: old for old in csv.DictReader(file) if old.get("name")}
            rows[row["name"]] = row
            columns = dict.fromkeys([*_COLUMNS, *(name for each in rows.values() for name in each if each[name] != "")])
            with atomic_path(self.path / SUMMARY) as partial, partial.open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, columns, extrasaction="ignore")
                writer.writeheader()
                writer.writerows(rows[name] for name in sorted(rows))


def _figures(summary: dict[str, Any]) -> dict[str, Any]:
    figures = {"regions": summary.get("regions"), "seconds": summary["seconds"]["total"], "device": summary["device"]}
    svm = summary.get("svm") or {}
    figures |= {f"pixels_{name}": area for name, area in svm.get("areas", {}).items()}
    figures |= {f"mm2_{name}": area for name, area in (svm.get("areas_mm2") or {}).items()}
    clusters = (summary.get("kmeans") or {}).get("areas", ())
    return figures | {f"pixels_cluster_{number}": area for number, area in enumerate(clusters, 1)}
