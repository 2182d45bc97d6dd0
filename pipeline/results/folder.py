"""The result folder while a run holds it.

All unfinished work lies under `.seamfree`: the lock, the run's record, and two folders that have the run's id in their
names, one for scratch and one in which the result is written. The result is committed when it is complete, and run.json
last. So a late task of another run, whose folders are gone, can put nothing into this one.
"""

import re
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from pipeline.base.errors import SetupError, UserError
from pipeline.base.geometry import Vec, vec
from pipeline.base.redaction import logger_for
from pipeline.base.retry import retry
from pipeline.base.version import __version__
from pipeline.config import Config
from pipeline.results import releases, resume
from pipeline.results.layers import SUMMARY, entry_of, looks_like_output
from pipeline.results.record import RunRecord
from pipeline.results.result import Result
from pipeline.results.resume import Inputs, fingerprints_of
from pipeline.store import Store, folders_of, json_bytes, read_json
from pipeline.store.bucket import check_writable, store_at
from pipeline.store.client import at_once
from pipeline.store.files import is_sealed, sealed
from pipeline.store.guard import Guard
from pipeline.store.lock import is_lock_file
from pipeline.store.urls import Location, location

log = logger_for(__name__)

ARRAY_COPY = ".seamfree-array"  # the copy of an input that is an array, while a run reads it
# The others are of viewers, and of `preview`.
IGNORED_FILES = {ARRAY_COPY, "zarr.json", ".zgroup", ".DS_Store", "Thumbs.db", "preview.png"}
STATE = ".seamfree"
_RECORD = f"{STATE}/started.json"
_OUTER_SCRATCH = re.compile(r"seamfree-[0-9a-f]{16}")
_ELSEWHERE = "choose another output.path"


class ResultFolder:
    """The output folder of one run. `guards` have more files that it must not touch, such as a batch's inputs."""

    def __init__(self, config: Config, inputs: Inputs, guards: Sequence[Guard] = ()) -> None:
        self.path = location(config.output.path)
        self.scans = retry(inputs.scan)
        self.fingerprints = fingerprints_of(self.scans)
        self.complete = False  # whether it holds this run's finished result
        self._store: Store = store_at(self.path)
        self._config = config
        self.inputs = inputs
        self._guards = [Guard(inputs.local), *guards]
        self._record: dict[str, Any] = {}  # of this run, once it has begun

    @property
    def resumed_chunk(self) -> Vec | None:
        """The chunk of the interrupted run that this one resumes, if it does."""
        return vec(self._record["chunk"]) if self._record else None

    @property
    def scratch(self) -> Store:
        """The store for the pieces of tasks."""
        outer = self._record["scratch"]
        return store_at(outer).temporary() if outer else self._store.temporary(f"{STATE}/scratch-{self._record['id']}")

    @property
    def staging(self) -> Store:
        """The store in which the result is written."""
        return self._store.temporary(f"{STATE}/result-{self._record['id']}")

    @contextmanager
    def claim(self, overwrite: bool) -> Iterator[None]:
        """Hold the folder against other runs. One that ends before it has a plan leaves nothing behind."""
        existed = self._check_is_ours()
        try:
            self._store.create()
            if not (lock := self._store.lock(STATE)).acquire():
                raise UserError(f"output.path {self.path} is in use by another run")
        except OSError as error:
            raise UserError(f"cannot write to output.path {self.path}: {error.strerror}") from error
        try:
            if not overwrite:
                self._resume_or_refuse()
            yield
        except UserError as error:
            if self._record and not isinstance(error, SetupError):
                self._write_record(refused=True)
            raise
        finally:
            lock.release()
            for key in [STATE] if existed else [STATE, ""]:
                self._store.delete_if_empty(key)

    def begin(self, chunk: Vec, entries: Collection[str]) -> None:
        """Record a new run that will write some entries. An earlier result is deleted only now that it can start."""
        owned = self._owned()
        self._guard({SUMMARY, STATE, *entries, *map(entry_of, owned)})
        self._check_room(entries, owned)
        scratch = self._config.compute.scratch
        try:
            if scratch:
                store_at(scratch).create()
                check_writable(location(scratch))
        except OSError as error:
            raise UserError(f"cannot write to compute.scratch {scratch}: {error.strerror}") from error
        self._remove_outer_scratch()
        self._record = {"config": self._config.recorded(), "fingerprints": self.fingerprints, "version": __version__}
        self._record |= {"id": uuid.uuid4().hex[:16], **self._places(scratch)}
        self._write_record(chunk=None, files=owned)  # if it is killed while it deletes, the next run knows what is left
        self._store.delete([SUMMARY] * self._store.has_file(SUMMARY) + owned)
        self._clear_state(keep=_RECORD)
        self._write_record(chunk=chunk, files=[])

    def prepare(self) -> None:
        """Make the run's stores, and take back any files that an interrupted run had already committed."""
        at_once(lambda store: store.create(), (self.staging, self.scratch))
        if owned := self._owned():
            self.staging.commit(self._store, owned)
        self.staging.delete([SUMMARY] * self.staging.has_file(SUMMARY))
        if self._record["files"] or self._record.get("refused") or self._record["stamps"] != self._stamps:
            self._write_record(files=[], refused=False)

    def check_inputs(self) -> None:
        """Refuse to finish, and drop the work, if a file that the run reads has changed since it began."""
        for key, now in retry(self.inputs.scan).items():
            if now != self.scans[key]:
                self._write_record(chunk=None)
                raise UserError(
                    f"{resume.name_of(key, self._config)} has changed during the run, so its work is dropped: "
                    "run the same command again"
                )

    def finish(self, record: RunRecord) -> None:
        """Commit the result. The files that `record` lists must be checked, and on the disk."""
        entries = set(map(entry_of, record.files))
        self.prepare()
        self._guard({SUMMARY, *entries})
        self._check_room(entries, [])
        self.staging.put(SUMMARY, json_bytes(sealed(record.to_json())), sync=True)
        self._write_record(files=list(record.files))
        self._store.commit(self.staging, record.files)
        self._store.commit(self.staging, [SUMMARY])
        self.complete = True

    def clean_up(self) -> None:
        """Once the result is complete, delete what its run needed only on the way."""
        self._record = {}
        self._remove_outer_scratch()
        self._clear_state()

    @property
    def _stamps(self) -> dict[str, list[str]]:
        return {key: [found.inodes, found.changes] for key, found in self.scans.items()}

    def _places(self, scratch: str | Location | None) -> dict[str, str | None]:
        """Give the record's entries for where this folder is, and for a new folder in `compute.scratch`."""
        outer = str(location(scratch) / f"seamfree-{uuid.uuid4().hex[:16]}") if scratch else None
        return {"folder": str(self.path.resolve()), "scratch": outer}

    def _write_record(self, **changes: Any) -> None:
        self._record = sealed(self._record | changes | {"stamps": self._stamps})
        self._store.put(_RECORD, json_bytes(self._record), sync=True)

    def _check_is_ours(self) -> bool:
        """Refuse a folder of other files. Returns whether the folder exists."""
        if not self._store.exists():
            return False
        try:
            names = set(self._store.names())
        except (NotADirectoryError, FileNotFoundError):
            names = set()
        if not names and not self.path.is_dir():  # it is a file
            names = {self.path.name}
        is_result = {"format", "config", "version"} <= set(read_json(self._store, SUMMARY))
        if STATE in names or names <= IGNORED_FILES or is_result:
            return True
        if SUMMARY in names and any(map(looks_like_output, names)):
            raise UserError(
                f"{self.path / SUMMARY} is damaged, so it is not known which files are the run's own: "
                f"delete the folder, or {_ELSEWHERE}"
            )
        raise UserError(f"output.path {self.path} holds something that is no seamfree run: choose another folder")

    def _resume_or_refuse(self) -> None:
        if self._store.has_file(SUMMARY):
            self.complete = resume.is_same_run(Result(self.path).summary, self._config, self.inputs, self.scans)
            self.clean_up()
            return
        record = read_json(self._store, _RECORD)
        if not (is_sealed(record) and resume.is_same_run(record, self._config, self.inputs, self.scans)):
            return
        if resume.can_go_on(record, self._config, self.scans):
            self._record = record
            if record["folder"] != str(self.path.resolve()):  # a copy leaves the scratch elsewhere to the original
                self._write_record(**self._places(record["scratch"] and location(record["scratch"]).parent))

    def _owned(self) -> list[str]:
        """List the files that an earlier run recorded as its own, and any link that stands for one of their folders."""
        names, state = at_once(self._store.names, ("", STATE))
        keys = [SUMMARY] * (SUMMARY in names) + [_RECORD] * bool(state)
        keys += [f"{STATE}/{name}/{SUMMARY}" for name in state if name.startswith("result-")]
        records = [releases.upgraded(each, self._store) for each in at_once(partial(read_json, self._store), keys)]
        listed = (key for record in records for key in record.get("files") or ())
        claimed = {key for key in listed if isinstance(key, str) and looks_like_output(key)}
        claimed |= folders_of(claimed)
        return [key for key in self._store.walk(claimed.intersection(names)) if key in claimed]

    def _guard(self, entries: Iterable[str]) -> None:
        for guard in self._guards:
            for entry in entries:
                guard.writing_in(self.path).check(self.path / entry, _ELSEWHERE)

    def _check_room(self, entries: Iterable[str], owned: list[str]) -> None:
        found = set(self._store.walk(set(entries) & set(self._store.names()))) - set(owned)
        if in_the_way := sorted(filter(looks_like_output, found)):
            raise UserError(
                f"this run would replace {self.path / in_the_way[0]}, which no run recorded as its own: "
                f"move it away, or {_ELSEWHERE}"
            )

    def _remove_outer_scratch(self) -> None:
        """Delete the `compute.scratch` that the stored record names, if that run was in this very folder."""
        record = read_json(self._store, _RECORD)
        scratch = record.get("scratch")
        here = str(self.path.resolve())
        is_ours = isinstance(scratch, str) and _OUTER_SCRATCH.fullmatch(location(scratch).name)
        if scratch and is_ours and record.get("folder", here) == here:
            for guard in self._guards:
                guard.check(location(scratch), "move it out of compute.scratch")
            try:
                store_at(scratch).delete_tree()
            except UserError as error:  # its bucket may be gone, which must not block this folder for ever
                log.warning("the scratch of an earlier run may be left: %s", error)

    def _clear_state(self, keep: str | None = None) -> None:
        keys = {f"{STATE}/{name}" for name in self._store.names(STATE) if not is_lock_file(name)} - {keep}
        if keys:
            self._guard({STATE})
        at_once(self._store.delete_tree, keys - {_RECORD})
        if _RECORD in keys:  # it goes last, as it names the scratch
            self._store.delete_tree(_RECORD)
