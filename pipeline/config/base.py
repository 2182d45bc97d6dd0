"""What all sections of the config share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

SAMPLE_PREFIX = "sample:"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, ser_json_inf_nan="strings")


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path | int) and not isinstance(value, bool) else value


def absolute(path: str, folder: Path | None = None) -> str:
    """A path made absolute against `folder`, or the working directory. A sample's name or a URL stays as it is."""
    if path.startswith(SAMPLE_PREFIX) or "://" in path:
        return path
    return str(((folder or Path()) / Path(path).expanduser()).resolve())


def _from_config_folder(path: str, info: ValidationInfo) -> str:
    return absolute(path, (info.context or {}).get("folder"))


Auto = Literal["auto"]
Index = Annotated[int, Field(ge=0), BeforeValidator(_not_bool)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_bool)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_bool)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_bool)]
_PathText = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
InputPath = Annotated[_PathText, AfterValidator(_from_config_folder)]
OutputPath = Annotated[_PathText, AfterValidator(lambda path: absolute(path))]
