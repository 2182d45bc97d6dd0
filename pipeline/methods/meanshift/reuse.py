"""`regions_from`: take over the regions of an earlier result. They are copied, so that the new result stands alone.

Objects need the regions' hierarchy. It is copied too, or where the earlier result has none for this pixel size, built
from its labels and the image's pixels. Channels that it did not measure, or that may have changed, are added up in the
same way.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from pipeline.algorithms.chunk import RegionSpec
from pipeline.base.errors import UserError
from pipeline.base.redaction import logger_for
from pipeline.config import Config
from pipeline.config.schema import FeaturesConfig, MeanShiftConfig
from pipeline.labels import LabelSet, Measured, measured_key
from pipeline.labels.connect import SumsTable
from pipeline.labels.connect.roots import Reduction
from pipeline.labels.graph import sums_table
from pipeline.labels.paint import copy_files
from pipeline.labels.runs import read_stored
from pipeline.labels.things import connect_linked, linked_where_equal
from pipeline.results import releases
from pipeline.results.layers import HIERARCHY, REGIONS
from pipeline.results.pixel_check import difference_from, meanshift_of
from pipeline.results.record import RunRecord
from pipeline.results.result import Result
from pipeline.results.resume import BATCH, IMAGE, is_untouched, scan_image
from pipeline.results.table import ASSIGNED, Table
from pipeline.sources import FileSource
from pipeline.sources.fingerprints import Scan
from pipeline.sources.image import Image
from pipeline.sources.info import ImageInfo
from pipeline.sources.survey.scaling import Scaling
from pipeline.tasks import Setup
from pipeline.tasks.runner import StageRunner
from pipeline.tasks.sizing import Stripes

log = logger_for(__name__)


def reuse_regions(runner: StageRunner, setup: Setup, spec: RegionSpec) -> LabelSet:
    """Hand on the earlier regions. They have a reduction with a graph only if objects need a new hierarchy."""
    reused = ReusedRegions.open(setup.config)
    copy = runner.copies.get(setup.config.inputs["regions_from"])
    earlier = Result(copy) if copy else reused.result
    record = earlier.record
    reader, rows = earlier.reader(REGIONS.name), earlier.rows(REGIONS.name)
    remeasures = bool(setup.info.measured) and not (
        record.image.measured == setup.info.measured and reused.has_same_values(setup.config, setup.image)
    )
    needs_graph = bool(setup.config.objects)
    if needs_graph and not remeasures and _has_hierarchy_for(record, setup.info):
        copy_files(runner, HIERARCHY, earlier.files)
        needs_graph = False

    count, measured, connected = len(rows), Measured(rows), None
    if remeasures or needs_graph:
        layout, axes, key = spec.layout, spec.meanshift.axes, measured_key(runner, REGIONS)
        tables = [SumsTable(key, partial(_columns, rows=rows, spec=spec))] if remeasures else []
        tables += [sums_table(HIERARCHY, layout, partial(_mode_sums, rows=rows, spec=spec))] if needs_graph else []
        reduction = Reduction("relabel", axes, layout, Stripes.of(layout.width, 1), needs_graph)
        labeller = partial(linked_where_equal, read=reader.read, axes=axes)  # a region is connected, so this finds it
        connected = connect_linked(runner, reduction, labeller, spec.features, tables)
        if connected.count != count:
            raise UserError(
                f"{earlier.store.path(REGIONS.key)} does not agree with its table: a file of one is damaged"
            )
        if remeasures:
            measured = Measured(Table(runner.files, key), connected.tally, connected.largest)

    # A checksum proves that a file is as its run left it, and that run compared its layer with its table.
    same_files = record.config["output"]["ome_zarr"] == runner.ome_zarr and record.image == setup.info
    copied = earlier.files if record.format > 1 and same_files else None
    has_other_columns = remeasures or REGIONS.name in runner.gains_columns or rows.dtypes.keys() & ASSIGNED
    measure = partial(_copy_table, earlier=earlier) if copied and not has_other_columns else lambda _: measured
    return LabelSet(REGIONS, count, partial(read_stored, reader=reader), measure, connected, copied)


def _copy_table(runner: StageRunner, earlier: Result) -> Measured:
    copy_files(runner, REGIONS.table, earlier.files)
    runner.entries["largest_region_share"] = earlier.record.largest_region_share
    return Measured(Table(runner.files, REGIONS.table), is_copy=True)


def _has_hierarchy_for(record: RunRecord, image: ImageInfo) -> bool:
    """Whether a result has a hierarchy whose faces were weighed by these pixel sides. 0.2 copied any hierarchy."""
    was_copied = releases.is_earlier(record.config) and record.config["regions_from"]
    return "objects" in record.counts and record.image.real_size == image.real_size and not was_copied


def _columns(labels: np.ndarray, sums: np.ndarray, rows: Table, spec: RegionSpec) -> dict[str, np.ndarray]:
    """A part of the region table. Only the earlier one has the filtered features."""
    modes = rows.take(labels, [f"mode_{c}" for c in range(spec.layout.channels)])
    return {"label": labels} | spec.layout.columns(sums, spec.features.steps_per_unit) | modes


def _mode_sums(labels: np.ndarray, rows: Table, spec: RegionSpec) -> dict[str, np.ndarray]:
    """The sums of the filtered features, from their means in the earlier table."""
    table = rows.take(labels, ["size", *(f"mode_{c}" for c in range(spec.layout.channels))])
    size = table.pop("size")
    return {name: np.rint(mode * spec.features.steps_per_unit * size).astype(np.int64) for name, mode in table.items()}


@dataclass(frozen=True)
class ReusedRegions:
    """The result that `regions_from` names, and the settings that made its regions."""

    result: Result
    scaling: Scaling
    meanshift: MeanShiftConfig

    @classmethod
    def open(cls, config: Config) -> "ReusedRegions":
        """Those that a config names."""
        result = Result(config.inputs["regions_from"])
        record = result.record
        if record.regions is None:
            raise UserError(f"regions_from {result.path} holds no regions: it should be the result of a mean-shift run")
        return cls(result, Scaling(record.features.space, record.features.range), meanshift_of(record))

    def check_fit(self, config: Config, image: Image) -> None:
        """Refuse regions that a fresh run would not find."""
        if change := self.change_in(config, image):
            raise UserError(f"regions_from {self.result.path} was made with {change}: make it again, or leave it out")

    def change_in(self, config: Config, image: Image) -> str | None:
        """Say what the regions were made with, if the image has changed since. Those of another image are refused."""
        folder, record = self.result.path, self.result.record
        self._check_shape(image.info)
        if image.correction != record.features.correction:
            return "another features.calibrate"
        files = scan_image(config, image)
        if not self._is_proven(config, files):
            source = FileSource.of(config, quiet=True).corrected(image.correction)
            difference = difference_from(self.result, source, files)
            theirs, ours = record.config["input"], config.recorded()["input"]
            if difference == "values" and any(theirs[key] != ours[key] for key in ("path", "series", "time")):
                raise UserError(f"regions_from {folder} is of other pixels: those of {theirs['path']}")
            if difference:
                return "another mask" if difference == "mask" else "other pixels"
            content = record.fingerprints.get(IMAGE, "").partition("-")[2]
            if files.covers == "all" and content not in ("", files.content):  # sums miss pixels that change places
                return "other files"
        if image.info.rgb != record.image.rgb:
            return "other colours"
        if releases.is_earlier(record.config) and record.config["regions_from"] and image.info.ndim == 3:
            return "a release whose regions_from ignored the voxel size"
        return None if self._suits_pixel_size(image.info) else "another pixel size"

    def has_same_values(self, config: Config, image: Image) -> bool:
        """Whether every channel is known to be as the earlier run read it, even those that it did not select."""
        return self._is_proven(config, scan_image(config, image))

    def made_again(self, config: Config) -> Config:
        """The config with the keys that made these regions in place of `regions_from`. What was `auto` is so again."""
        record = self.result.record
        meanshift = self.meanshift
        if "meanshift" in record.config and BATCH not in record.fingerprints:  # a batch's radius is not the image's own
            meanshift = MeanShiftConfig(**record.config["meanshift"])
        typed = FeaturesConfig(**record.config["features"])
        silent = [key for key in ("space", "range") if getattr(config.features, key) == "auto"]
        features = config.features.model_copy(update={key: getattr(typed, key) for key in silent})
        return config.model_copy(
            update={"regions_from": None, "meanshift": config.meanshift or meanshift, "features": features}
        )

    def _check_shape(self, info: ImageInfo) -> None:
        for key in ("shape", "origin", "channels", "dtype"):
            ours, theirs = (np.ravel(getattr(each, key)).tolist() for each in (info, self.result.record.image))
            if ours != theirs:
                ours, theirs = (" x ".join(map(str, each[-info.ndim :])) for each in (ours, theirs))
                raise UserError(
                    f"regions_from {self.result.path} is of an image whose {key} is {theirs}, not {ours}: check input"
                )

    def _is_proven(self, config: Config, files: Scan) -> bool:
        """Whether this release read the same bytes with the same keys. The files may have been moved."""
        record, ours = self.result.record, config.recorded()
        return (
            not releases.is_earlier(record.config)
            and is_untouched(IMAGE, files, record.fingerprints)
            and record.config["input"] | {"path": None} == ours["input"] | {"path": None}
            and record.config["mask"] == ours["mask"]
        )

    def _suits_pixel_size(self, info: ImageInfo) -> bool:
        """Whether the settings come to the same numbers of pixels as they did."""
        theirs, radius = self.result.record.image, self.meanshift.spatial_radius
        sizes = (*(radius if isinstance(radius, tuple) else [radius]), self.meanshift.min_size)
        if any(isinstance(size, str) for size in sizes) and info.real_size != theirs.real_size:
            return False
        return info.radii_along(1) == theirs.radii_along(1)


def without_stale_regions(config: Config, image: Image) -> Config:
    """The config, or one that segments the image again if its `regions_from` no longer has the image's regions."""
    earlier = ReusedRegions.open(config)
    if (change := earlier.change_in(config, image)) is None:
        return config
    log.info("regions_from %s was made with %s, so the image is segmented again", earlier.result.path, change)
    return earlier.made_again(config)
