"""Which stages a config asks for, and their order."""

import logging
from typing import Any

from pipeline.config import Config
from pipeline.results.omezarr import Layer
from pipeline.results.result import layer_path
from pipeline.stages.job import Run
from pipeline.stages.layers import write_layer
from pipeline.stages.regions import find_regions, label_dtype, read_filtered, read_labels

log = logging.getLogger(__name__)


def run_stages(current: Run, config: Config) -> dict[str, Any]:
    """Run the stages that the config has sections for. Returns their entries of run.json."""
    image, folder, version = current.job.plan.image, current.job.folder, config.output.ome_zarr
    found = find_regions(current, keep_filtered=config.output.filtered)
    if not found["regions"]:
        log.warning("every pixel is masked, so there are no regions")
    write_layer(
        current, Layer(layer_path(folder, "regions"), image, label_dtype(found["regions"]), version), read_labels
    )
    if config.output.filtered:
        filtered = Layer(layer_path(folder, "filtered"), image, image.dtype, version, image.channels)
        write_layer(current, filtered, read_filtered, "filtered")
    return found
