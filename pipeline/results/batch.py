"""The folder of a batch: a result for each input, summary.csv, report.html, and with zones, zones.csv.

The rows of those files are always of one set of settings, whose digest names a file in the folder's state.
"""

import csv
import hashlib
import io
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from pipeline.base.errors import SetupError, UserError
from pipeline.base.redaction import logger_for, without_secrets
from pipeline.base.retry import retry
from pipeline.config import Config
from pipeline.config.input import TISSUE
from pipeline.results.folder import IGNORED_FILES
from pipeline.results.layers import REPORT, ZONES
from pipeline.results.layers import SUMMARY as RECORD
from pipeline.results.legend import as_text
from pipeline.results.record import RunRecord, hectares_of, positive_scores
from pipeline.results.result import Result
from pipeline.sources.fingerprints import scan
from pipeline.sources.paths import is_remote, locate
from pipeline.store import Store, holds, json_bytes, write_text
from pipeline.store.bucket import store_at
from pipeline.store.files import StoredFile
from pipeline.store.guard import Guard
from pipeline.store.urls import Location, in_bucket, location, url_of

log = logger_for(__name__)

SUMMARY = "summary.csv"
_LOCK = ".summary.lock"  # it or the state marks the folder as a batch's; a bucket keeps no empty folder
_STATE = ".batch"  # each input's card, what all share, and an empty file for each of the batch's own files
_COLUMNS = ("name", "input", "status", "regions", "seconds", "device", "error")
_SETTINGS = "settings-"  # and their digest: the name of an empty file in the state
_REFRESH_EVERY = 60  # seconds
_SUMMARY_SHARE = 0.02  # of the time, at most, goes into rewriting the summary

Card = dict[str, Any]
_Rows = dict[str, dict[str, Any]]  # of the summary, by name


class Batch:
    """The folder of a batch, and how each input ended: `results` and `failures` are by stem.

    Several shards may share the folder at once. `card` gives what its report shows of a result, and `page` that report.
    """

    def __init__(
        self,
        path: str,
        guard: Guard,
        zones: bool,
        card: Callable[[Result], Card],
        page: Callable[[str, dict[str, Card]], str],
    ) -> None:
        self.path = location(path)
        self._store = store = store_at(self.path)
        self._state = store.at(_STATE)
        self.sharing = self._state.at("shared")  # for what its inputs share
        self._card = card
        self._page = page
        self._refreshed = time.monotonic()
        own = (REPORT, ZONES) if zones else (REPORT,)
        for name in (SUMMARY, _STATE, *own):
            guard.check(self.path / name, "choose another output.path")
        self.results: dict[str, Result] = {}
        self.failures: dict[str, str] = {}
        self._settings = ""  # the name of their file
        self._unwritten: _Rows = {}
        self._summary_due = 0.0
        try:
            store.create()
            names = set(store.names())
            if not names & {_LOCK, _STATE} and not names <= IGNORED_FILES:
                raise SetupError(f"output.path {path} holds something that is no seamfree batch: choose another folder")
            store.create(_LOCK)
            self.sharing.create()
            for name in own:
                if name in names and not holds(self._state, name):
                    raise SetupError(
                        f"this batch would replace {self.path / name}, which it did not write: move it away, or "
                        "choose another output.path"
                    )
                self._state.put(name)
        except OSError as error:
            raise SetupError(f"cannot write to output.path {path}: {error.strerror}") from error

    def begin(self, settings: str, names: Iterable[str], overwrite: bool) -> None:
        """Take over the summary for inputs of these `names`, whose settings have this digest.

        The row of another input stays if it was made with the same settings and still exists, and not with `overwrite`.
        """
        self._settings = _SETTINGS + settings
        own = set(map(as_text, names))
        with self._store.lock(_LOCK):
            rows, stored = read_summary(self._store), self._stored_settings()
            results = (f"{name}/{RECORD}" for name in self._store.names() if as_text(name) in rows)
            if not overwrite and stored - {self._settings} and any(map(self._store.has_file, results)):
                raise SetupError(
                    f"{self.path} holds a batch that was made with other keys, shared values, or files such as its "
                    "model: pass --overwrite to replace it, or choose another output.path"
                )
            others = (name for name in rows if name not in own)
            gone = {name for name in others if overwrite or not stored or not _exists(rows[name].get("input", ""))}
            if gone:
                log.info("%s no longer lists %s", self.path / SUMMARY, ", ".join(sorted(gone)))
            if gone and self._settings in stored:
                self._write_summary({name: row for name, row in rows.items() if name not in gone})

    def add(self, name: str, path: str, outcome: Result | Exception) -> None:
        """Record how the input at `path` ended. `name` is that of its result folder."""
        row: dict[str, Any] = {"name": as_text(name), "input": as_text(without_secrets(path))}
        if isinstance(outcome, Result):
            self.results[name] = outcome
            row |= {"status": "done", **_figures(outcome.record)}
            self._store_card(outcome)
        else:
            self.failures[name] = str(outcome)
            row |= {"status": "failed", "error": as_text(str(outcome))}
        self._unwritten[row["name"]] = row
        if time.monotonic() >= self._summary_due:
            self._update_summary()
        if time.monotonic() - self._refreshed > _REFRESH_EVERY:
            self.refresh()

    def refresh(self) -> None:
        """Write the summary, the report and zones.csv, for all inputs that any shard has recorded."""
        if self._unwritten:
            self._update_summary()
        if self.results or self.failures:
            self._refresh()
        self._refreshed = time.monotonic()

    def _refresh(self) -> None:
        with self._store.lock(_LOCK):
            spelt = {as_text(name): name for name in (*self._store.names(), *self.failures)}
            rows = {spelt.get(key, key): row for key, row in read_summary(self._store).items()}
            cards = {name: self._card_of(name, row) for name, row in rows.items()}
            done = {name: row.get("input", "") for name, row in rows.items() if row.get("status") == "done"}
            lost = {name: cards[name]["error"] for name in done if "error" in cards[name]}
            if holds(self._state, ZONES):
                lost |= self._join_zones({name: path for name, path in done.items() if name not in lost})
            for name, error in lost.items():
                log.warning("%s failed: %s", done[name], error)
                rows[name] = {"name": as_text(name), "input": done[name], "status": "failed", "error": as_text(error)}
                cards[name] = {"error": error}
                if self.results.pop(name, None):
                    self.failures[name] = error
            if lost:
                self._write_summary({row["name"]: row for row in rows.values()})
            write_text(self._store, REPORT, lambda file: file.write(self._page(self.path.name, cards)))

    def _store_card(self, result: Result) -> Card:
        self._state.put(f"cards/{result.path.name}", json_bytes(card := self._card(result)))
        return card

    def _card_of(self, name: str, row: dict[str, Any]) -> Card:
        if row.get("status") != "done":
            return {"error": row.get("error", "")}
        try:
            with suppress(FileNotFoundError, ValueError):
                return json.loads(self._state.get(f"cards/{name}"))
            return self._store_card(Result(self.path / name))
        except (UserError, FileNotFoundError) as error:
            return {"error": str(error)}

    def _join_zones(self, inputs: dict[str, str]) -> dict[str, str]:
        """Write one table of the zones of some results, which are given with their inputs. A row is read at a time.

        Returns the error of each result that cannot be read.
        """
        files = {}
        errors = {}
        columns = dict.fromkeys(("stem", "input"))
        for name in inputs:
            try:
                if stored := Result(self.path / name).files.get(ZONES):
                    columns |= dict.fromkeys(next(_csv_rows(stored, csv.reader)))
                    files[name] = stored
            except UserError as error:
                errors[name] = str(error)

        def rows() -> Iterator[dict[str, Any]]:
            for name, file in files.items():
                own = {"stem": as_text(name), "input": inputs[name]}
                yield from (own | row for row in _csv_rows(file, csv.DictReader))

        if files:
            write_text(self._store, ZONES, partial(_write_csv, columns, rows), sync=True)
        else:
            self._store.delete([ZONES])
        return errors

    def _update_summary(self) -> None:
        """Add the unwritten rows to the summary. If it has those of other settings, they go."""
        with self._store.lock(_LOCK):
            started, stored = time.thread_time(), self._stored_settings()
            if stored == {self._settings}:
                self._write_summary(read_summary(self._store) | self._unwritten)
            else:
                self._state.delete(stored)
                self._write_summary(self._unwritten)
                self._state.put(self._settings)
                self._refreshed = -math.inf  # the report and zones.csv have those rows too
            self._unwritten = {}
            self._summary_due = time.monotonic() + (time.thread_time() - started) / _SUMMARY_SHARE

    def _write_summary(self, rows: _Rows) -> None:
        columns = dict.fromkeys([*_COLUMNS, *(key for each in rows.values() for key in each if each[key] != "")])
        write_text(self._store, SUMMARY, partial(_write_csv, columns, lambda: map(rows.get, sorted(rows))), sync=True)

    def _stored_settings(self) -> set[str]:
        """The file that names the settings of the summary's rows. A batch of seamfree 0.2 has none."""
        return {name for name in self._state.names() if name.startswith(_SETTINGS)}


def settings_digest(config: Config, shared: str | None) -> str:
    """Digest what the results of a batch have in common. `shared` is the digest of the values that they share.

    A file that all of them read counts by its content, since each shard may have a copy of its own.
    """
    free: Any = {"input": {"path", "time"}, "output": {"path"}, "compute": True, "cluster": True}
    keys = config.model_dump(mode="json", exclude=free, exclude_defaults=True)
    files = {"mask": keys, "zones": keys, "model": keys.get("svm", {}), "annotations": keys.get("svm", {})}
    for key, section in files.items():
        if isinstance(path := section.get(key), str) and path != TISSUE and config.filled_in(path) == path:
            with suppress(UserError):  # each input fails in its turn
                section[key] = retry(scan, path).content
    return hashlib.sha256(json.dumps([without_secrets(keys), shared], sort_keys=True).encode()).hexdigest()[:16]


def _exists(path: str) -> bool:
    with suppress(UserError):
        return url_of(path).exists() if in_bucket(path) else is_remote(path) or locate(path).exists()
    return False


def results_in(folder: Location) -> list[Location]:
    """The result folders of a batch that its summary calls done. Any other folder stands for itself."""
    store = store_at(folder)
    if not (store.at(_STATE).exists() or store.at(_LOCK).exists()):
        return [folder]
    done = [name for name, row in read_summary(store).items() if row.get("status") == "done"]
    spelt = {as_text(name): name for name in store.names()}
    if not done:
        raise UserError(f"{folder / SUMMARY} is missing, or lists no finished input")
    return [folder / spelt.get(name, name) for name in done]


def _write_csv(columns: Iterable[str], rows: Callable[[], Iterable[Any]], file: io.TextIOWrapper) -> None:
    writer = csv.DictWriter(file, list(columns), extrasaction="ignore")
    writer.writeheader()
    writer.writerows(rows())


def _csv_rows(file: StoredFile, reader: Callable[..., Iterator[Any]]) -> Iterator[Any]:
    with io.TextIOWrapper(io.BufferedReader(file.open()), "utf-8", newline="") as text:
        yield from reader(text)


def read_summary(store: Store) -> _Rows:
    """Read the summary's rows, by name."""
    text = store.get(SUMMARY).decode("utf-8-sig") if store.has_file(SUMMARY) else ""
    return {row["name"]: row for row in csv.DictReader(io.StringIO(text, newline="")) if row.get("name")}


def _figures(record: RunRecord) -> dict[str, Any]:
    """Give a result's values in summary.csv."""
    figures: dict[str, Any] = {"regions": record.regions, "seconds": record.seconds["total"], "device": record.device}
    figures |= record.model_dump(include={"largest_region_share"}, exclude_none=True) | record.counts
    hectares = hectares_of(record)
    classes = record.svm.areas if record.svm else {}
    clusters = {f"cluster_{k}": area for k, area in enumerate(record.kmeans.areas, 1)} if record.kmeans else {}
    for layer, areas in (("classes", classes), ("clusters", clusters)):
        total = sum(areas.values())
        figures |= {f"pixels_{name}": area for name, area in areas.items()}
        if areas is classes and record.svm:
            figures |= {f"mm2_{name}": area for name, area in (record.svm.areas_mm2 or {}).items()}
        figures |= {f"ha_{name}": area for name, area in zip(areas, hectares.get(layer, ()), strict=False)}
        figures |= {f"fraction_{name}": area / total for name, area in areas.items() if total}
        if phenotypes := (record.phenotypes or {}).get(layer):
            figures |= {f"count_{name}": count for name, count in zip(areas, phenotypes.counts, strict=True)}
    for name, rule in (record.positive or {}).items():
        figures |= {f"{score}_{name}": value for score, value in positive_scores(rule.grades).items()}
    return figures | ({"warnings": len(record.warnings)} if record.warnings else {})
