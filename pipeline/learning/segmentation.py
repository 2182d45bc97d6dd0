"""The regions in a result folder, which is this run's own or the one that `regions_from` names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.config import Config
from pipeline.config.schema import MeanShiftConfig
from pipeline.errors import UserError
from pipeline.geometry import Box, vec
from pipeline.plan import Scaling
from pipeline.results.result import TABLE, Result, layer_path
from pipeline.results.table import list_parts, read_part
from pipeline.sources.image import Image

_PROBES = 8  # regions whose means are compared with the pixels
_LARGEST_PROBE = 2**22  # pixels in the box of one


@dataclass(frozen=True)
class Segmentation:
    folder: Path

    @property
    def parts(self) -> list[Path]:
        return list_parts(self.folder / TABLE)

    def read(self, box: Box) -> np.ndarray:
        import zarr

        labels = zarr.open_array(layer_path(self.folder, "regions") / "0", mode="r")
        return labels[box.slices[-labels.ndim :]].reshape(box.shape)


@dataclass(frozen=True)
class Earlier:
    """How the regions of `regions_from` were made."""

    segmentation: Segmentation
    regions: int
    scaling: Scaling
    meanshift: MeanShiftConfig

    @classmethod
    def open(cls, config: Config) -> "Earlier":
        result = Result(config.inputs["regions_from"])
        summary, segmentation = result.summary, Segmentation(result.path)
        if "regions" not in result.layers or not segmentation.parts:
            raise UserError(f"regions_from {result.path} holds no regions: it should be the result of a mean-shift run")
        space, ranges = summary["features"]["space"], summary["features"]["range"]
        scaling = Scaling(space, ranges and tuple((low, high) for low, high in ranges))
        meanshift = MeanShiftConfig(**summary.get("meanshift") or summary["config"]["meanshift"])
        return cls(segmentation, summary["regions"], scaling, meanshift)

    def check_fit(self, config: Config, image: Image) -> None:
        """Refuse the regions of another image. Its pixels tell, since a file may have been moved or copied."""
        folder = self.segmentation.folder
        summary = Result(folder).summary
        for key in ("shape", "origin", "channels", "dtype"):
            ours, theirs = np.ravel(getattr(image.info, key)).tolist(), np.ravel(summary["image"][key]).tolist()
            if ours != theirs:
                ours, theirs = (" x ".join(map(str, each[-image.info.ndim :])) for each in (ours, theirs))
                raise UserError(
                    f"regions_from {folder} is of an image whose {key} is {theirs}, not {ours}: check input"
                )
        if config.mask is not None and config.resolved()["mask"] != summary["config"].get("mask"):
            raise UserError(f"regions_from {folder} was made with the mask {summary['config'].get('mask')}")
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
                        f"regions_from {folder} is of other pixels: those of {summary['config']['input']['path']}"
                    )


def describe_regions(table: Mapping[str, np.ndarray], columns: Sequence[str]) -> np.ndarray:
    """(feature, region). Sizes span many powers of ten, so their logarithm is taken."""
    return np.array([np.log(table[name]) if name == "size" else table[name] for name in columns], np.float64)
