"""The regions that `regions_from` names, and the check that they belong to the run's image."""

from dataclasses import dataclass

import numpy as np

from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, vec
from pipeline.config import Config
from pipeline.config.schema import MeanShiftConfig
from pipeline.results.result import Result
from pipeline.results.segmentation import Segmentation
from pipeline.results.table import read_part
from pipeline.sources.image import Image
from pipeline.sources.scaling import Scaling

_PROBES = 8  # regions whose means are compared with the pixels
_LARGEST_PROBE = 2**22  # pixels in the box of one


@dataclass(frozen=True)
class ReusedRegions:
    """The regions of `regions_from`, and the settings that made them."""

    segmentation: Segmentation
    regions: int
    scaling: Scaling
    meanshift: MeanShiftConfig

    @classmethod
    def open(cls, config: Config) -> "ReusedRegions":
        """Those that a config names."""
        result = Result(config.inputs["regions_from"])
        record, segmentation = result.record, Segmentation(result.path)
        if record.regions is None:
            raise UserError(f"regions_from {result.path} holds no regions: it should be the result of a mean-shift run")
        scaling = Scaling(record.features.space, record.features.range)
        meanshift = record.meanshift or MeanShiftConfig(**record.config["meanshift"])
        return cls(segmentation, record.regions, scaling, meanshift)

    def check_fit(self, config: Config, image: Image) -> None:
        """Refuse the regions of another image. It compares pixels, not names: a file may have been moved or copied."""
        folder = self.segmentation.folder
        record = Result(folder).record
        for key in ("shape", "origin", "channels", "dtype"):
            ours, theirs = np.ravel(getattr(image.info, key)).tolist(), np.ravel(getattr(record.image, key)).tolist()
            if ours != theirs:
                ours, theirs = (" x ".join(map(str, each[-image.info.ndim :])) for each in (ours, theirs))
                raise UserError(
                    f"regions_from {folder} is of an image whose {key} is {theirs}, not {ours}: check input"
                )
        if config.mask is not None and config.resolved()["mask"] != record.config.get("mask"):
            raise UserError(f"regions_from {folder} was made with the mask {record.config.get('mask')}")
        if image.correction != record.features.correction:
            raise UserError(
                f"regions_from {folder} was made with other colours: it needs the same features.calibrate and svm.model"
            )
        parts = self.segmentation.parts
        table, axes = read_part(parts[len(parts) // 2]), image.info.axes
        rows = len(table["label"])
        for row in range(0, rows, max(rows // _PROBES, 1)):
            box = Box(vec((table[f"min_{a}"][row] for a in axes), 0), vec(table[f"max_{a}"][row] + 1 for a in axes))
            if box.size <= _LARGEST_PROBE:
                values = image.read(box).values[self.segmentation.read(box) == table["label"][row]]
                means = [table[f"mean_{c}"][row] for c in range(image.info.channels)]
                if not np.allclose(values.mean(axis=0, dtype=float), means, 0, 1e-4 * np.abs(values).max() + 1e-9):
                    raise UserError(
                        f"regions_from {folder} is of other pixels: those of {record.config['input']['path']}"
                    )
