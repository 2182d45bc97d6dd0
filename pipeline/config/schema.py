"""The config's keys, with their defaults and bounds. docs/configuration.md explains them."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, field_validator, model_validator

from pipeline.base.errors import UserError
from pipeline.base.limits import MAX_MIN_SIZE, MAX_RADIUS
from pipeline.base.redaction import without_secrets
from pipeline.config.base import Auto, Index, InputPath, Number, OutputPath, Positive, Section, stem
from pipeline.config.cells import CellsConfig, Rules
from pipeline.config.channels import Channels
from pipeline.config.compute import ClusterConfig, ComputeConfig
from pipeline.config.function import file_of
from pipeline.config.input import InputConfig, MaskSetting
from pipeline.config.instances import Cluster, Foreground, InstancesConfig
from pipeline.config.methods import THINGS, KMeansConfig, ObjectsConfig, SvmConfig
from pipeline.config.units import Length, Size

STEM = "{stem}"
TIME = "{time}"


def _low_before_high(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] >= pair[1]:
        raise ValueError("should be [low, high], with low below high")
    return pair


ValueRange = Annotated[tuple[Number, Number], AfterValidator(_low_before_high)]
Radius = Annotated[Positive, Field(le=MAX_RADIUS)]


class FeaturesConfig(Section):
    """The `features` section."""

    space: Literal["auto", "luv", "scaled", "raw"] = "auto"
    range: Auto | ValueRange | tuple[ValueRange, ...] = "auto"
    calibrate: Literal["auto", "none", "image", "batch"] = "auto"

    @field_validator("calibrate", mode="before")
    @classmethod
    def _null(cls, value: object) -> object:
        return "none" if value is None else value

    @property
    def corrects_image(self) -> bool:
        """Whether `calibrate` changes the pixels for every stage, and not for the model alone."""
        return self.calibrate in ("image", "batch")


class MeasureConfig(Section):
    """The `measure` section."""

    channels: Channels | None = None


class MeanShiftConfig(Section):
    """The `meanshift` section."""

    spatial_radius: Radius | Length | tuple[Radius | Length, ...] = 7.0
    range_radius: Positive | Auto = 6.5
    link_radius: Auto | Positive = "auto"
    min_size: Annotated[Index, Field(le=MAX_MIN_SIZE)] | Size = 50
    per_plane: bool = False

    @property
    def known_range_radius(self) -> float:
        """The range radius of settings in which the plan has replaced `auto`."""
        assert self.range_radius != "auto"
        return self.range_radius


class OutputConfig(Section):
    """The `output` section."""

    path: OutputPath
    filtered: bool = False
    ome_zarr: Literal["0.4", "0.5"] = "0.5"

    @field_validator("ome_zarr", mode="before")
    @classmethod
    def _unquoted(cls, version: object) -> str:
        return str(version)


class Config(Section):
    """A complete config."""

    input: InputConfig
    measure: MeasureConfig = MeasureConfig()
    features: FeaturesConfig = FeaturesConfig()
    mask: MaskSetting = None
    meanshift: MeanShiftConfig | None = None
    regions_from: InputPath | None = None
    objects: ObjectsConfig | None = None
    kmeans: KMeansConfig | None = None
    svm: SvmConfig | None = None
    instances: InstancesConfig | None = None
    cells: CellsConfig | None = None
    positive: Rules | None = None
    zones: InputPath | None = None
    zones_name: str | None = None
    output: OutputConfig
    compute: ComputeConfig = ComputeConfig()
    cluster: ClusterConfig = ClusterConfig()

    @classmethod
    def methods(cls) -> list[str]:
        """List the sections that each ask for a method, which are those that may be absent."""
        kinds = {name: (get_args(field.annotation) or (None,))[0] for name, field in cls.model_fields.items()}
        return [name for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Section)]

    @model_validator(mode="before")
    @classmethod
    def _empty_sections(cls, data: Any) -> Any:
        """Treat a section with no keys, which YAML reads as null, as present with its defaults."""
        sections = ("input", "measure", "features", "output", "compute", "cluster", *cls.methods())
        if not isinstance(data, dict):
            return data
        return {key: {} if value is None and key in sections else value for key, value in data.items()}

    @model_validator(mode="after")
    def _has_a_stage(self) -> Self:
        if all(getattr(self, stage) is None for stage in self.methods()):
            raise ValueError("there is nothing to run: add a section named meanshift or kmeans or svm or instances")
        return self

    @model_validator(mode="after")
    def _stages_have_what_they_need(self) -> Self:
        kmeans, svm = self.kmeans, self.svm
        if kmeans and kmeans.centres and len(kmeans.centres) != kmeans.clusters:
            raise ValueError(f"kmeans.init has {len(kmeans.centres)} centres, but kmeans.clusters is {kmeans.clusters}")
        if svm and not svm.model:
            if not svm.annotations:
                raise ValueError("svm needs svm.annotations to train on, or svm.model")
            listed = () if svm.features == "auto" else svm.features
            if unknown := [name for name in listed if name not in svm.known_features]:
                raise ValueError(
                    f"svm.features holds {unknown[0]}, but {svm.over} have {', '.join(svm.known_features)}"
                )
        if not (svm and svm.model):  # a model over regions or objects brings the settings that make them
            self.check_layers(bool(self.meanshift or self.regions_from))
        if self.regions_from and not (self.learns or self.objects):
            raise ValueError("regions_from needs a kmeans or svm section, or an objects section")
        if self.output.filtered and (self.regions_from or not self.meanshift):
            raise ValueError("output.filtered needs a meanshift section, and no regions_from")
        if self.features.corrects_image and not svm:
            raise ValueError("features.calibrate brings colours to those that a model was trained on: it needs svm")
        if self.zones and not any(getattr(self, name) for name in set(self.methods()) - {"meanshift", "objects"}):
            raise ValueError(
                "zones counts classes, clusters or instances: add a section named svm, kmeans or instances"
            )
        return self

    @model_validator(mode="after")
    def _cells_and_grades_have_instances(self) -> Self:
        for name in ("cells", "positive"):
            if getattr(self, name) and not self.instances:
                raise ValueError(f"{name} needs an instances section")
        for name, rule in (self.positive or {}).items():
            if rule.compartment != "nucleus" and not self.cells:
                raise ValueError(f"positive.{name}.in is {rule.compartment}, which needs a cells section")
        return self

    @model_validator(mode="after")
    def _foregrounds_are_made(self) -> Self:
        for key, foreground in self.foregrounds.items():
            if isinstance(foreground, Cluster):
                if not self.kmeans:
                    raise ValueError(f"{key} names a cluster, which needs a kmeans section")
                if (last := max(foreground.clusters)) > self.kmeans.clusters:
                    raise ValueError(f"{key}.cluster is {last}, but kmeans.clusters is {self.kmeans.clusters}")
            elif not (isinstance(foreground, Section) or self.svm):
                raise ValueError(
                    f"{key} names the class {foreground[0] if isinstance(foreground, tuple) else foreground!r}, which "
                    "needs an svm section. "
                    "For a cluster write {cluster: 2}, and for a threshold {channel: 0, above: 100}"
                )
        return self

    @property
    def foregrounds(self) -> dict[str, Foreground]:
        """The foregrounds that are given, by their key."""
        settings = {
            "instances.of": self.instances.of if self.instances else None,
            "cells.within": self.cells.within if self.cells else None,
        }
        return {key: setting for key, setting in settings.items() if setting is not None}

    def check_layers(self, has_regions: bool, model_over: str | None = None) -> None:
        """Refuse a stage over a label set that the run does not make first. A given model has its own `over`."""
        if self.objects and not has_regions:
            raise UserError("objects needs a meanshift section or regions_from")
        for name, stage in (("kmeans", self.kmeans), ("svm", self.svm)):
            over = (name == "svm" and model_over) or (stage.over if stage else "pixels")
            said = f"svm.model was trained over {over}" if name == "svm" and model_over else f"{name}.over is {over}"
            if over == "regions" and not has_regions:
                raise UserError(f"{said}, which needs a meanshift section or regions_from")
            if over in ("objects", *THINGS) and not getattr(self, over):
                raise UserError(f"{said}, which needs {'a' if over == 'cells' else 'an'} {over} section")
            for key, foreground in self.foregrounds.items() if over in THINGS else ():
                if isinstance(foreground, Cluster) if name == "kmeans" else not isinstance(foreground, Section):
                    raise UserError(f"{said}, so {key} cannot name what it finds: give {key} a threshold")

    @property
    def learns(self) -> bool:
        return bool(self.kmeans or self.svm)

    @property
    def inputs(self) -> dict[str, str]:
        """By key, the paths that are read besides the image and its mask, with the stem of the one image filled in."""
        paths = {"regions_from": self.regions_from, "zones": self.zones}
        if self.svm:
            paths |= {"svm.model": self.svm.model} if self.svm.model else {"svm.annotations": self.svm.annotations}
        if self.instances:
            paths["instances.labels"] = self.instances.labels
            paths["instances.function"] = self.instances.function and file_of(self.instances.function)
        return {key: self.filled_in(path) for key, path in paths.items() if path}

    def filled_in(self, path: str) -> str:
        """A path with `{stem}` and `{time}` replaced by those of this config's one image."""
        return path.replace(TIME, str(self.input.time)).replace(STEM, stem(str(self.input.path)))

    def resolved(self) -> dict[str, Any]:
        """Every key's value as JSON data, which is itself a config for the same run."""
        return self.model_dump(mode="json", exclude={stage for stage in self.methods() if getattr(self, stage) is None})

    def recorded(self) -> dict[str, Any]:
        """As `resolved`, with no secret in a URL. No fingerprint covers a URL among a function's arguments."""
        data = without_secrets(resolved := self.resolved())
        if self.instances and self.instances.function:
            data["instances"]["arguments"] = without_secrets(resolved["instances"]["arguments"], telling_apart=True)
        return data
