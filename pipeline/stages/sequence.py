"""Which stages a config asks for, and their order. A run imports the code of those alone."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.config import Config
from pipeline.results.omezarr import Layer
from pipeline.results.result import layer_path
from pipeline.sources.image import ImageInfo
from pipeline.stages.job import Run
from pipeline.stages.layers import OpenReader, OpenRuns, write_layer
from pipeline.stages.regions import find_regions, label_dtype, read_filtered, read_labels, read_runs

if TYPE_CHECKING:
    from pipeline.learning.model import Model
    from pipeline.learning.segmentation import Segmentation

log = logging.getLogger(__name__)


def run_stages(current: Run, config: Config) -> dict[str, Any]:
    """Run the stages that the config has sections for. Returns their entries of run.json."""
    return _Sequence(current, config).run()


class _Sequence:
    def __init__(self, current: Run, config: Config) -> None:
        self.current, self.config, self.plan = current, config, current.job.plan
        chunks = {"total": len(self.plan.chunks), "reused": 0, "shape": list(self.plan.chunk[-self.plan.image.ndim :])}
        self.found: dict[str, Any] = {"regions": None, "chunks": chunks}
        self.open_labels: OpenReader = read_labels

    def run(self) -> dict[str, Any]:
        config = self.config
        if config.svm:
            from pipeline.stages.svm import begin_model

            finish_model = begin_model(self.current, config)
        if self.plan.recipe:
            self.segment()
        if config.learns:
            regions = self.regions() if self.plan.meanshift else None
            model = finish_model(regions) if config.svm else None
            if regions:
                self.over_regions(regions, model if model and model.training.over == "regions" else None)
            self.over_pixels(model if model and model.training.over == "pixels" else None)
        return self.found

    def write(
        self,
        name: str,
        dtype: str,
        open_reader: OpenReader,
        channels: int | None = None,
        open_runs: OpenRuns | None = None,
    ) -> None:
        path = layer_path(self.current.job.folder, name)
        layer = Layer(path, self.plan.image, dtype, self.config.output.ome_zarr, channels)
        write_layer(self.current, layer, open_reader, "write" if name == "regions" else name, open_runs)

    def segment(self) -> None:
        self.found |= find_regions(self.current, keep_filtered=self.config.output.filtered)
        if not self.found["regions"]:
            log.warning("every pixel is masked, so there are no regions")
        self.write("regions", label_dtype(self.found["regions"]), read_labels, open_runs=read_runs)
        if self.config.output.filtered:
            self.write("filtered", self.plan.image.dtype, read_filtered, self.plan.image.channels)

    def regions(self) -> "Segmentation":
        """The run's own, or those of `regions_from`, whose labels it copies so that the result stands alone."""
        from pipeline.learning.segmentation import Earlier, Segmentation
        from pipeline.stages.assign import read_earlier

        assert self.plan.meanshift is not None
        self.found["meanshift"] = self.plan.meanshift.model_dump(mode="json")
        if not self.config.regions_from:
            return Segmentation(self.current.job.folder)
        earlier = Earlier.open(self.config)
        self.found["regions"], self.open_labels = earlier.regions, partial(read_earlier, regions=earlier.segmentation)
        self.write("regions", label_dtype(earlier.regions), self.open_labels)
        return earlier.segmentation

    def over_regions(self, regions: "Segmentation", model: "Model | None") -> None:
        from pipeline.stages.assign import assign, class_areas, read_assigned
        from pipeline.stages.kmeans import cluster_dtype, cluster_regions

        kmeans = self.config.kmeans if self.config.kmeans and self.config.kmeans.over == "regions" else None
        if kmeans:
            self.add_clusters(cluster_regions(self.current, kmeans, regions.parts, self.found["regions"]))
        if kmeans or model or self.config.regions_from:
            assign(self.current, regions.parts, kmeans is not None, model is not None)
        paint = partial(read_assigned, open_labels=self.open_labels)
        if kmeans:
            self.write("clusters", cluster_dtype(kmeans.clusters).name, partial(paint, column="cluster"))
        if model:
            self.add_classes(model, class_areas(self.current.job))
            self.write("classes", model.values.dtype.name, partial(paint, column="class"))

    def over_pixels(self, model: "Model | None") -> None:
        kmeans, reused = self.config.kmeans, []
        if kmeans and kmeans.over == "pixels":
            from pipeline.stages.kmeans import cluster_dtype, cluster_pixels, read_clusters

            clusters, chunks = cluster_pixels(self.current, kmeans)
            reused.append(chunks)
            self.add_clusters(clusters)
            self.write("clusters", cluster_dtype(kmeans.clusters).name, read_clusters)
        if model:
            from pipeline.stages.svm import classify_pixels, read_classes

            areas, chunks = classify_pixels(self.current)
            reused.append(chunks)
            self.add_classes(model, areas)
            self.write("classes", model.values.dtype.name, partial(read_classes, dtype=model.values.dtype.name))
        if reused and not self.plan.recipe:  # it counts the first stage that reads chunks
            self.found["chunks"]["reused"] = reused[0]

    def add_clusters(self, entry: dict[str, Any]) -> None:
        self.found["kmeans"] = entry | _measured(self.plan.image, lambda size: [n * size for n in entry["areas"]])

    def add_classes(self, model: "Model", pixels: np.ndarray) -> None:
        areas = dict(zip(model.classes, pixels.tolist(), strict=True))
        measured = _measured(self.plan.image, lambda size: {name: n * size for name, n in areas.items()})
        self.found["svm"] = model.summary() | {"areas": areas, **measured}


def _measured(image: ImageInfo, times: Callable[[float], Any]) -> dict[str, Any]:
    """Counts of pixels in mm², or of voxels in mm³. `times` multiplies the counts by a pixel's."""
    measured = times(math.prod(size / 1000 for size in image.pixel_size)) if image.pixel_size else None
    return {"areas_mm2": measured} if image.ndim == 2 else {"areas_mm2": None, "volumes_mm3": measured}
