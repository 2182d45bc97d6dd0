"""The result folder: who may write to it, and whether a run starts, resumes or is already whole."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from pipeline.base.errors import SetupError, UserError
from pipeline.base.files import PARTIAL, write_json
from pipeline.base.version import __version__
from pipeline.config import Config
from pipeline.config.input import TISSUE
from pipeline.results.layers import LAYERS
from pipeline.results.record import RunRecord
from pipeline.results.result import MODEL, REPORT, SUMMARY
from pipeline.results.scratch import Scratch

_STATE = ".seamfree"  # the lock, the record of an unfinished run, and by default the scratch
IGNORED_FILES = {"zarr.json", ".zgroup", ".DS_Store", "Thumbs.db", "preview.png"}  # of viewers, and of `preview`
_FREE_KEYS = ("compute.", "cluster.", "output.path")  # they change no result


class ResultFolder:
    def __init__(self, config: Config, fingerprints: dict[str, str]) -> None:
        """`fingerprints` are those of the files that the run reads, by the key that names them."""
        self.path = Path(config.output.path)
        self.identity: dict[str, Any] = {"config": config.resolved(), "fingerprints": fingerprints}
        mask = {"mask": config.mask} if isinstance(config.mask, str) and config.mask != TISSUE else {}
        self._reads = {"input.path": str(config.input.path), **mask, **config.inputs}
        self._state = self.path / _STATE
        self._record = self._state / "started.json"
        self._started = False  # whether the record is this run's
        self.stored_plan: Any = None  # of the interrupted run that this one resumes
        if config.compute.scratch is None:
            self.scratch = Scratch(self._state / "scratch")
        else:
            name = hashlib.sha256(str(self.path).encode()).hexdigest()[:16]
            self.scratch = Scratch(Path(config.compute.scratch) / f"seamfree-{name}")

    @property
    def complete(self) -> bool:
        return (self.path / SUMMARY).exists()

    @contextmanager
    def claim(self, overwrite: bool) -> Iterator[None]:
        """Hold the folder against other runs. One that ends before it has a plan leaves nothing behind."""
        existed = self.path.exists()
        if existed and not self._is_ours():
            raise UserError(f"output.path {self.path} holds something that is no seamfree run: choose another folder")
        lock = filelock.FileLock(self._state / "lock", blocking=False)
        try:
            self._state.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"output.path {self.path} is in use by another run") from None
        except OSError as error:
            raise UserError(f"cannot write to output.path {self.path}: {error.strerror}") from error
        try:
            if not overwrite:
                self._compare_with_earlier_run()
            try:
                yield
            except UserError as error:
                if self._started and not isinstance(error, SetupError):
                    write_json(self._record, _read(self._record) | {"refused": True})
                raise
        finally:
            if not self._record.exists():
                shutil.rmtree(self._state, ignore_errors=True)
            lock.release()
            if not existed:
                with suppress(OSError):
                    self.path.rmdir()

    def begin(self, plan: Any) -> None:
        """Record a new run. An earlier result goes only now, when the new one is known to be able to start."""
        outputs = [self.path / MODEL, self.path / REPORT]
        outputs += [path for layer in LAYERS.values() for path in (layer.path(self.path), layer.table_path(self.path))]
        for key, read in self._reads.items():
            path = Path(read).resolve()
            if path == self.path.resolve() or any(path.is_relative_to(output.resolve()) for output in outputs):
                raise UserError(f"this run would replace its own {key} {read}: choose another output.path")
        (self.path / SUMMARY).unlink(missing_ok=True)
        self._remove_scratch()
        for path in outputs:
            _remove(path)
        _remove(self.scratch.root)
        try:
            self.scratch.root.mkdir(parents=True)
        except OSError as error:
            raise UserError(f"cannot write to compute.scratch {self.scratch.root.parent}: {error.strerror}") from error
        write_json(
            self._record, {**self.identity, "version": __version__, "scratch": str(self.scratch.root), "plan": plan}
        )
        self._started = True

    def finish(self, record: RunRecord) -> None:
        for litter in (*self.path.glob(f".*{PARTIAL}"), *self.path.glob(f"*.parquet/.*{PARTIAL}")):
            litter.unlink()
        write_json(self.path / SUMMARY, record.to_json())
        self._remove_scratch()

    def _is_ours(self) -> bool:
        if not self.path.is_dir():
            return False
        if self._record.exists() or {"format", "config", "version"} <= set(_read(self.path / SUMMARY)):
            return True
        return {entry.name for entry in self.path.iterdir()} <= {_STATE, *IGNORED_FILES} or self._state.exists()

    def _compare_with_earlier_run(self) -> None:
        earlier = _read(self.path / SUMMARY) or _read(self._record)
        if not earlier:
            return
        # Keys that the earlier release lacked take their defaults.
        old = _flatten(Config.model_validate(earlier["config"]).resolved())
        new = _flatten(self.identity["config"])
        changed = [key for key in old | new if old.get(key) != new.get(key)]
        files_changed = earlier["fingerprints"] != self.identity["fingerprints"]
        if earlier.get("refused") and (
            files_changed or any(key == "compute.chunk" or not key.startswith(_FREE_KEYS) for key in changed)
        ):
            return  # it ended in a fault that the user has now mended, so none of its work is of use
        for key in changed:
            if not key.startswith(_FREE_KEYS):
                raise SetupError(
                    f"{self.path} holds a run whose {key} is {old.get(key)!r}, not {new.get(key)!r}: "
                    "pass --overwrite to replace it, or choose another output.path"
                )
        for key, fingerprint in self.identity["fingerprints"].items():
            if earlier["fingerprints"].get(key) != fingerprint:
                what = f"{new[key]} or its mask" if key == "input.path" else f"{key} {new[key]}"
                raise UserError(f"{what} has changed since the run in {self.path}: pass --overwrite to start again")
        if self.complete:
            self._remove_scratch()
        elif earlier["version"] == __version__ and Path(earlier["scratch"]).is_dir():
            self.stored_plan, self.scratch = earlier["plan"], Scratch(Path(earlier["scratch"]))
            self._started = True

    def _remove_scratch(self) -> None:
        recorded = _read(self._record).get("scratch")
        if recorded and (Path(recorded).parent == self._state or Path(recorded).name.startswith("seamfree-")):
            with ThreadPoolExecutor(16) as pool:  # freeing gigabytes takes the system seconds
                pool.map(Path.unlink, Path(recorded).glob("*/*/*"))
            _remove(Path(recorded))
        self._record.unlink(missing_ok=True)


def _read(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return data if isinstance(data, dict) else {}


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flatten(data: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(data, dict):
        return {prefix.rstrip("."): data}
    return {key: value for name, item in data.items() for key, value in _flatten(item, f"{prefix}{name}.").items()}
