"""The rules by which a command meets an earlier run in its output folder: it goes on, starts again, or is refused."""

import logging
from pathlib import Path
from typing import Any

from pipeline.base.errors import SetupError, UserError
from pipeline.base.version import __version__
from pipeline.config import Config, validate
from pipeline.results.inputs import IMAGE, Inputs
from pipeline.sources.fingerprints import Scan

log = logging.getLogger(__name__)

_FREE_KEYS = ("compute.", "cluster.", "output.path")  # they change no result


def is_same_run(earlier: dict[str, Any], config: Config, inputs: Inputs, scans: dict[str, Scan]) -> bool:
    """Whether an earlier run.json, or the record of an unfinished run, is of this config and these files.

    If not it raises, unless that run ended in an error which the user may have fixed by the change.
    """
    folder = Path(config.output.path)
    old = _flatten(validate(Config, earlier["config"]).resolved())  # keys that its release lacked take their defaults
    new = _flatten(config.resolved())
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    decisive = [key for key in changed if not key.startswith(_FREE_KEYS)]
    files = [key for key, now in scans.items() if not inputs.matches(key, now, earlier["fingerprints"].get(key))]
    if earlier.get("refused") and (decisive or files or "compute.chunk" in changed):
        return False
    if decisive:
        key = decisive[0]
        raise SetupError(
            f"{folder} holds a run whose {key} is {old.get(key)!r}, not {new.get(key)!r}: "
            "pass --overwrite to replace it, or choose another output.path"
        )
    if files:
        raise UserError(
            f"{name_of(files[0], config)} has changed since the run in {folder}: pass --overwrite to start again"
        )
    return True


def can_go_on(record: dict[str, Any], config: Config, scans: dict[str, Scan]) -> bool:
    """Whether the finished tasks of the same, unfinished run can be used."""
    if record["version"] != __version__ or record["plan"] is None:
        return False
    for key, now in scans.items():
        inodes, changes = record["stamps"][key]
        if inodes == now.inodes and changes != now.changes:  # the sample of its content may have missed the change
            log.warning("%s was written to after this run began, so the run starts again", name_of(key, config))
            return False
    return True


def name_of(key: str, config: Config) -> str:
    """The files of a key, for a message."""
    if key != IMAGE:
        return f"{key} {config.inputs[key]}"
    return f"{config.input.path} or its mask" if config.mask else str(config.input.path)


def _flatten(data: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(data, dict):
        return {prefix.rstrip("."): data}
    return {key: value for name, item in data.items() for key, value in _flatten(item, f"{prefix}{name}.").items()}
