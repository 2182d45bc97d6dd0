"""The files that a run reads, and how a command meets an earlier run: it goes on, starts again, or is refused."""

from contextlib import closing, suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipeline.base.errors import SetupError, UserError
from pipeline.base.redaction import logger_for
from pipeline.base.version import __version__
from pipeline.config import Config, validate
from pipeline.config.base import is_array
from pipeline.config.function import is_callable
from pipeline.config.input import TISSUE, InputConfig
from pipeline.config.methods import SvmConfig
from pipeline.config.schema import FeaturesConfig
from pipeline.results import releases
from pipeline.results.layers import SUMMARY
from pipeline.sources import open_image
from pipeline.sources.fingerprints import Scan, scan
from pipeline.sources.image import Image
from pipeline.sources.paths import is_remote, locate
from pipeline.sources.readers import open_raster
from pipeline.sources.shapes import is_shapes
from pipeline.store.urls import Location, in_bucket, location, url_of

IMAGE = "input.path"  # its files include the mask's
FUNCTION = "instances.function"
BATCH = "batch"  # stands for the values that a batch shares, which follow from the files of all its inputs
log = logger_for(__name__)

_FREE_KEYS = ("compute.", "cluster.", "output.path")  # they change no result


@dataclass(frozen=True)
class Inputs:
    """The files, folders and URLs of one run, by the key that names them."""

    paths: dict[str, tuple[str, ...]]
    output: str  # the result's folder, which may lie inside one of them
    shared: str | None = None  # the digest of those values

    @classmethod
    def of(cls, config: Config, image: Image, shared: str | None = None) -> "Inputs":
        """Those of a config that is about to run, and whose input is open."""
        module = {FUNCTION: (file,)} if (file := function_file(config)) else {}
        return cls(cls._opened(config, image).paths | module, config.output.path, shared)

    @classmethod
    def _opened(cls, config: Config, image: Image) -> "Inputs":
        paths: dict[str, tuple[str, ...]] = {key: (path,) for key, path in config.inputs.items()}
        for key in paths.keys() & {"svm.annotations", "instances.labels"}:
            with suppress(UserError):  # the step that reads them says what is wrong with them
                paths[key] = _files_of(config.inputs[key])
        return cls({IMAGE: _image_files(config, image), **paths}, config.output.path)

    @classmethod
    def named_by(cls, config: Config) -> "Inputs":
        """Those that a config names, without opening any. Files that belong with the input are not among them."""
        named = {IMAGE: str(config.input.path), "mask": _mask_path(config), **config.inputs}
        return cls({key: (path,) for key, path in named.items() if path}, config.output.path)

    @classmethod
    def remaining(cls, config: Config) -> "Inputs":
        """Those of an earlier run, whose input may no longer open."""
        with suppress(UserError), open_image(config.input) as image:
            return cls._opened(config, image)
        return cls.named_by(config)

    @property
    def local(self) -> dict[str, list[Location]]:
        """Those that a run could write to: those that exist on this machine, and those in buckets."""
        found: dict[str, list[Location]] = {key: [] for key in self.paths}
        for key, paths in self.paths.items():
            for path in paths:
                with suppress(UserError):
                    found[key] += [url_of(path)] if in_bucket(path) else [] if is_remote(path) else [locate(path)]
        return found

    def scan(self, read: bool = True) -> dict[str, Scan]:
        """Their state now. An earlier result is known by its run.json, which has the checksums of all the rest."""
        paths = dict(self.paths)
        if "regions_from" in paths and (record := location(paths["regions_from"][0]) / SUMMARY).exists():
            paths["regions_from"] = (str(record),)
        scans = {key: scan(*each, skip=self.output, read=read) for key, each in paths.items()}
        return scans | ({BATCH: Scan(self.shared, "", "", "")} if self.shared else {})

    def matches(self, key: str, now: Scan, recorded: str | None) -> bool:
        """Whether a key's files have a recorded fingerprint. One of format 1 covers no content."""
        if recorded is None or "-" in recorded:
            return recorded == now.fingerprint
        return recorded in (now.listing, scan(*self.paths[key]).listing)


def fingerprints_of(scans: dict[str, Scan]) -> dict[str, str]:
    """The `fingerprints` of run.json: each key's, and the stamp of files that are too large to be read in full."""
    stamps = {stamp_key(key): found.stamp for key, found in scans.items() if found.covers == "sample"}
    return {key: found.fingerprint for key, found in scans.items()} | stamps


def stamp_key(key: str) -> str:
    """The name under which `fingerprints` has a key's stamp."""
    return f"{key} stamp"


def is_untouched(key: str, now: Scan, recorded: dict[str, str]) -> bool:
    """Whether the `fingerprints` of a run prove that every byte of a key's files is as it was."""
    is_covered = now.covers == "all" or (now.covers == "sample" and recorded.get(stamp_key(key)) == now.stamp)
    return is_covered and recorded.get(key) == now.fingerprint


def scan_image(config: Config, image: Image) -> Scan:
    """Look at the files that an open image and its mask are read from."""
    return scan(*_image_files(config, image), skip=config.output.path)


def function_file(config: Config) -> str | None:
    """Find the file of `instances.function`, or of its module, without importing it. None if there is none here."""
    name = config.instances and config.instances.function
    if not name or is_callable(name) or FUNCTION in config.inputs:
        return config.inputs.get(FUNCTION)
    package, *parts = name.partition(":")[0].split(".")
    try:
        spec = find_spec(package)
    except ValueError:  # the module was made in this process
        return None
    for part in parts:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec.origin if spec and spec.origin and Path(spec.origin).is_file() else None


def _image_files(config: Config, image: Image) -> tuple[str, ...]:
    mask = _mask_path(config)
    return image.raster.files + (_files_of(mask) if mask else ())


def _files_of(path: str) -> tuple[str, ...]:
    """List the files of some shapes or of a label image, which may have side files or sources."""
    if is_shapes(path):
        return (path,)
    with closing(open_raster(path)) as raster:
        return raster.files


def _mask_path(config: Config) -> str | None:
    return config.mask if isinstance(config.mask, str) and config.mask != TISSUE else None


def is_same_run(earlier: dict[str, Any], config: Config, inputs: Inputs, scans: dict[str, Scan]) -> bool:
    """Whether an earlier run.json, or the record of an unfinished run, is of this config and these files.

    If not it raises, unless that run ended in an error which the user may have fixed by the change.
    """
    folder = location(config.output.path)
    changed = _changes(earlier["config"], config)
    files = [key for key, now in scans.items() if not inputs.matches(key, now, earlier["fingerprints"].get(key))]
    files += [BATCH] if BATCH in earlier["fingerprints"] and BATCH not in scans else []
    if earlier.get("refused") and (files or any(_is_decisive(key) or key == "compute.chunk" for key in changed)):
        return False
    check_same_config(earlier["config"], config)
    if BATCH in files:
        raise other_batch(folder)
    if files:
        raise changed_since(files[0], config)
    return True


def check_same_config(earlier: dict[str, Any], config: Config) -> None:
    """Refuse a config that would give another result than the one in its output folder, whose config is `earlier`."""
    for key, (old, new) in _changes(earlier, config).items():
        if _is_decisive(key):
            other = "on another array" if is_array(old) and is_array(new) else f"whose {key} is {old!r}, not {new!r}"
            raise SetupError(
                f"{config.output.path} holds a run {other}: "
                "pass --overwrite to replace it, or choose another output.path"
            )


def changed_since(key: str, config: Config) -> UserError:
    """The error for a run whose files of one key have changed."""
    return UserError(
        f"{name_of(key, config)} has changed since the run in {config.output.path}: pass --overwrite to start again"
    )


def other_batch(folder: Location) -> SetupError:
    """The error for a run that was made with other shared values."""
    return SetupError(
        f"the inputs of the batch have changed since the run in {folder}, and with them the centres, range radius or "
        "calibration that they share: pass --overwrite to run them all again, or choose another output.path"
    )


def can_go_on(record: dict[str, Any], config: Config, scans: dict[str, Scan]) -> bool:
    """Whether the finished tasks of the same, unfinished run can be used."""
    if record["version"] != __version__ or not record.get("chunk"):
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
        return f"{key} {config.inputs.get(key) or function_file(config)}"
    return f"{config.input.path} or its mask" if config.mask else str(config.input.path)


def _changes(earlier: dict[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """The earlier and the present value of each key that differs. A key at its default in both releases does not."""
    old = _flatten(validate(Config, releases.spelt_out(earlier)).recorded())
    new = _flatten(config.recorded())
    changes = {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}
    stored = _flatten(earlier)
    sections = {"input": InputConfig(path="any"), "features": FeaturesConfig(), "svm": SvmConfig()}
    defaults = _flatten({name: section.model_dump(mode="json") for name, section in sections.items()})
    for key, value in releases.earlier_defaults(earlier):
        if key in old and key in new and new[key] == defaults[key] and value in (old[key], stored.get(key)):
            changes.pop(key, None)
    return changes


def _is_decisive(key: str) -> bool:
    return not key.startswith(_FREE_KEYS)


def _flatten(data: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(data, dict) or prefix == "instances.arguments.":  # there, a null differs from an absent key
        return {prefix.rstrip("."): data}
    return {key: value for name, item in data.items() for key, value in _flatten(item, f"{prefix}{name}.").items()}
