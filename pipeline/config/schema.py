"""The config's keys, with their defaults and bounds. docs/configuration.md explains them."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from pipeline.config.base import Auto, Index, Number, OutputPath, Positive, Section
from pipeline.config.compute import ClusterConfig, ComputeConfig
from pipeline.config.input import InputConfig, MaskSetting
from pipeline.limits import MAX_MIN_SIZE, MAX_RADIUS


def _low_before_high(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] >= pair[1]:
        raise ValueError("should be [low, high], with low below high")
    return pair


ValueRange = Annotated[tuple[Number, Number], AfterValidator(_low_before_high)]
Radius = Annotated[Positive, Field(le=MAX_RADIUS)]


class FeaturesConfig(Section):
    space: Literal["auto", "luv", "scaled", "raw"] = "auto"
    range: Auto | ValueRange | tuple[ValueRange, ...] = "auto"


class MeanShiftConfig(Section):
    spatial_radius: Radius | tuple[Radius, ...] = 7.0
    range_radius: Positive = 6.5
    link_radius: Auto | Positive = "auto"
    min_size: Annotated[Index, Field(le=MAX_MIN_SIZE)] = 50
    per_plane: bool = False


class OutputConfig(Section):
    path: OutputPath
    filtered: bool = False
    ome_zarr: Literal["0.4", "0.5"] = "0.5"

    @field_validator("ome_zarr", mode="before")
    @classmethod
    def _unquoted(cls, version: object) -> str:
        return str(version)


class Config(Section):
    input: InputConfig
    features: FeaturesConfig = FeaturesConfig()
    mask: MaskSetting = None
    meanshift: MeanShiftConfig | None = None
    output: OutputConfig
    compute: ComputeConfig = ComputeConfig()
    cluster: ClusterConfig = ClusterConfig()

    @model_validator(mode="before")
    @classmethod
    def _empty_sections(cls, data: Any) -> Any:
        """YAML reads a section with no keys as null. It is still present."""
        sections = ("input", "features", "output", "compute", "cluster", *STAGES)
        if not isinstance(data, dict):
            return data
        return {key: {} if value is None and key in sections else value for key, value in data.items()}

    @model_validator(mode="after")
    def _has_a_stage(self) -> Self:
        if all(getattr(self, stage) is None for stage in STAGES):
            raise ValueError(f"there is nothing to run: add a section named {' or '.join(STAGES)}")
        return self

    def resolved(self) -> dict[str, Any]:
        """Every key's value as JSON data, which is itself a config for the same run."""
        return self.model_dump(mode="json", exclude={stage for stage in STAGES if getattr(self, stage) is None})


STAGES = ("meanshift",)
