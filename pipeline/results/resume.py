"""The rules by which a command meets an earlier run in its output folder: it goes on, starts again, or is refused."""

import logging
from pathlib import Path
from typing import Any

from pipeline.base.errors import SetupError, UserError
from pipeline.base.version import __version__
from pipeline.config import Config, validate
from pipeline.config.learning import SvmConfig
from pipeline.results.inputs import BATCH, IMAGE, Inputs
from pipeline.sources.fingerprints import Scan

log = logging.getLogger(__name__)

_FREE_KEYS = ("compute.", "cluster.", "output.path")  # they change no result
_FIRST_DEFAULTS = {"svm.features": "auto", "svm.scales": [2, 6], "svm.C": 1.0}  # as format 1 gave them


def is_same_run(earlier: dict[str, Any], config: Config, inputs: Inputs, scans: dict[str, Scan]) -> bool:
    """Whether an earlier run.json, or the record of an unfinished run, is of this config and these files.

    If not it raises, unless that run ended in an error which the user may have fixed by the change.
    """
    folder = Path(config.output.path)
    changed = _changes(earlier["config"], config)
    files = [key for key, now in scans.items() if not inputs.matches(key, now, earlier["fingerprints"].get(key))]
    files += [BATCH] if BATCH in earlier["fingerprints"] and BATCH not in scans else []
    if earlier.get("refused") and (files or any(_is_decisive(key) or key == "compute.chunk" for key in changed)):
        return False
    check_same_config(earlier["config"], config)
    if BATCH in files:
        raise other_batch(folder)
    if files:
        raise UserError(
            f"{name_of(files[0], config)} has changed since the run in {folder}: pass --overwrite to start again"
        )
    return True


def check_same_config(earlier: dict[str, Any], config: Config) -> None:
    """Refuse a config that would give another result than the one in its output folder, whose config is `earlier`."""
    for key, (old, new) in _changes(earlier, config).items():
        if _is_decisive(key):
            raise SetupError(
                f"{config.output.path} holds a run whose {key} is {old!r}, not {new!r}: "
                "pass --overwrite to replace it, or choose another output.path"
            )


def other_batch(folder: Path) -> SetupError:
    """The error for a run that was made with other shared values."""
    return SetupError(
        f"the inputs of the batch have changed since the run in {folder}, and with them the centres, range radius or "
        "calibration that they share: pass --overwrite to run them all again, or choose another output.path"
    )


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


def _changes(earlier: dict[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """The earlier and the present value of each key that differs."""
    old = _flatten(validate(Config, earlier).resolved())  # keys that its release lacked take their defaults
    new = _flatten(config.resolved())
    if config.svm and "class_weight" not in (earlier.get("svm") or {}):  # it left the same keys to other defaults
        defaults = _flatten(SvmConfig().model_dump(), "svm.")
        new |= {key: value for key, value in _FIRST_DEFAULTS.items() if new[key] == defaults[key]}
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _is_decisive(key: str) -> bool:
    return not key.startswith(_FREE_KEYS)


def _flatten(data: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(data, dict):
        return {prefix.rstrip("."): data}
    return {key: value for name, item in data.items() for key, value in _flatten(item, f"{prefix}{name}.").items()}
