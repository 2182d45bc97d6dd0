"""The types and path helpers that all sections of the config share."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from pipeline.base.errors import UserError

SAMPLE_PREFIX = "sample:"


class Section(BaseModel):
    """A section of the config. It cannot be changed, and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, ser_json_inf_nan="strings")


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _path_as_text(value: Any) -> Any:
    return check_utf8(str(value)) if isinstance(value, str | Path | int) and not isinstance(value, bool) else value


def absolute(path: str, folder: Path | None = None) -> str:
    """A path made absolute against `folder`, or the working directory. A sample's name or a URL stays as it is."""
    if path.startswith(SAMPLE_PREFIX) or "://" in path:
        return path
    return check_utf8(os.path.abspath((folder or Path()) / Path(path).expanduser()))


def check_utf8(path: str) -> str:
    """Refuse a path with bytes that are not UTF-8, which neither JSON nor GDAL can hold. Returns the path."""
    try:
        path.encode()
    except UnicodeEncodeError:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise UserError(f"the path {shown} is not valid UTF-8: rename the file or folder") from None
    return path


def local_output(path: str) -> str:
    """An output path, made absolute. A URL is refused."""
    if "://" in path or path.startswith(SAMPLE_PREFIX):
        raise UserError(f"cannot write to {path}: outputs need a local or mounted folder, not a URL")
    return absolute(path)


def stem(path: str) -> str:
    """An input's name without its folder and its extension, which may be a double one such as `.ome.tif`."""
    path = path.partition("?")[0] if path.startswith(("http://", "https://")) else path
    name = Path(path.removeprefix(SAMPLE_PREFIX)).name
    return re.sub(r"(?<=.)(\.ome)?\.[^.]+$", "", name, flags=re.IGNORECASE)


def is_pattern(path: str) -> bool:
    """Whether a path is a glob. The name of a file that exists is not, even with brackets in it."""
    return "://" not in path and glob.escape(path) != path and not Path(path).exists()


def expand(paths: str | Sequence[str]) -> list[str]:
    """The inputs that a path, a glob or a list of them names, sorted. Two with one stem are refused."""
    found: set[str] = set()
    for path in [paths] if isinstance(paths, str) else paths:
        # Only the part below the folders that exist is a pattern.
        root = next((folder for folder in Path(path).parents if folder.exists()), Path())
        matches = [path]
        if is_pattern(path):
            pattern = str(Path(path).relative_to(root))
            matches = [str(root / match) for match in glob.glob(pattern, root_dir=root, recursive=True)]
        if not matches:
            raise UserError(f"input.path {path} matches no file")
        found.update(map(check_utf8, matches))
    by_stem: dict[str, str] = {}
    for path in sorted(found):
        if (twin := by_stem.setdefault(stem(path).casefold(), path)) != path:
            raise UserError(f"{twin} and {path} have the same stem, so they would share a result folder")
    return sorted(found)


def _from_config_folder(path: str, info: ValidationInfo) -> str:
    return absolute(path, (info.context or {}).get("folder"))


Auto = Literal["auto"]
Index = Annotated[int, Field(ge=0), BeforeValidator(_not_bool)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_bool)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_bool)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_bool)]
_PathText = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
InputPath = Annotated[_PathText, AfterValidator(_from_config_folder)]
OutputPath = Annotated[_PathText, AfterValidator(local_output)]
