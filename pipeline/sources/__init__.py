"""Input images: files and arrays that are read one window at a time."""

import dataclasses
import threading
from collections.abc import Hashable
from contextlib import closing
from functools import lru_cache
from typing import Protocol

from pipeline.base.errors import UserError
from pipeline.base.redaction import logger_for
from pipeline.config import Config
from pipeline.config.base import is_array
from pipeline.config.input import TISSUE, InputConfig
from pipeline.sources.array_copy import ArrayCopy, ArrayInput
from pipeline.sources.channels.bands import open_bands
from pipeline.sources.channels.correction import Correction
from pipeline.sources.decoded import decoded_once
from pipeline.sources.fingerprints import scan
from pipeline.sources.image import Image
from pipeline.sources.masks import Mask, MaskedImage
from pipeline.sources.masks.tissue import find_glass
from pipeline.sources.placement import ratios_for
from pipeline.sources.raster import Raster
from pipeline.sources.readers import open_raster
from pipeline.sources.readers.assemble import with_palette
from pipeline.sources.readers.products import with_product_metadata
from pipeline.sources.shapes import is_shapes
from pipeline.sources.survey import notices
from pipeline.store.urls import Location

log = logger_for(__name__)

_OPENING = threading.Lock()

_AS_FINE = 0.99  # a level that is up to 1% coarser than the resolution still serves


def open_image(config: InputConfig, decoded: Location | None = None) -> Image:
    """Open an input, without its `mask`.

    A format that cannot be read by window is decoded into the folder `decoded`, or into a temporary one.
    """
    return Image(open_input(config, decoded), config)


class Source(Hashable, Protocol):
    """The handle from which a task opens its image: a `FileSource`, or within one process the `Image`."""

    def open(self) -> Image: ...


@dataclasses.dataclass(frozen=True)
class FileSource:
    """The name of an image and its mask, small enough to send to workers. Each process opens the files once."""

    config: str  # the input section, as JSON
    fingerprint: str  # changes when a file of the input or the mask does
    mask: Mask | None = None
    decoded: Location | None = None
    correction: Correction | None = None
    array: ArrayCopy | None = None  # in place of the input's files

    @classmethod
    def of(cls, config: Config, quiet: bool = False) -> "FileSource":
        """The source of a config that names one image. With `mask: tissue` this surveys the slide.

        Unless `quiet`, it logs what the user should know about how the image and the mask are read.
        """
        with open_image(config.input) as image:
            if not quiet:
                notices.announce_file(image, config.input)
                notices.announce_series(image, config.input)
                if "time" not in config.input.model_fields_set:
                    notices.announce_time(image)
                notices.announce_partial_nodata(image, config.input)
            notices.check_white(image, config.input)
            notices.check_alpha(image, config.input)
            files = image.raster.files
            mask = find_glass(image) if config.mask == TISSUE else config.mask
        if isinstance(mask, str) and is_shapes(mask):
            files += (mask,)
        elif isinstance(mask, str):
            with closing(open_raster(mask)) as raster:
                files += raster.files
            for warning in raster.warnings if not (quiet or raster.transform) else ():  # on a map, they are the image's
                log.warning("%s", warning)
        array = config.input.array if isinstance(config.input, ArrayInput) else None
        return cls(config.input.model_dump_json(), scan(*files, skip=config.output.path).fingerprint, mask, array=array)

    def sharing(self, scratch: Location) -> "FileSource":
        """Copy the source, with a scratch folder in which all workers share the pixels of a format with no windows."""
        return dataclasses.replace(self, decoded=scratch / "decoded")

    def corrected(self, correction: Correction | None) -> "FileSource":
        """Copy the source, with a correction of its colours."""
        return dataclasses.replace(self, correction=correction)

    def open(self) -> Image:
        """The masked image. It is cached, so the caller does not close it."""
        with _OPENING:
            return _open_cached(self)


@lru_cache(maxsize=16)  # the inputs that run at once, each as it is planned and as tasks open it
def _open_cached(source: FileSource) -> Image:
    config = InputConfig.model_validate_json(source.config)
    decoded = source.decoded
    raster = source.array.open() if source.array else open_input(config, decoded and decoded / "image")
    if source.mask is None:
        return Image(raster, config, source.correction)
    return MaskedImage(raster, config, source.mask, decoded and decoded / "mask", source.correction)


def open_input(config: InputConfig, decoded: Location | None) -> Raster:
    """The raster that a config reads. `decoded` is the folder for a format that cannot be read by window."""
    if isinstance(config, ArrayInput):
        return config.array.open()
    if is_array(config.path):
        raise UserError("the input was an array in Python, which the result does not hold")
    raster = _open_level(config, config.level)
    if config.resolution is not None and not config.level and raster.averaged_levels:
        as_stored = config.model_copy(update={"resolution": None, "roi": None})
        for level in range(1, raster.levels):
            coarser = _open_level(config, level)
            info = Image(coarser, as_stored).info
            keeps_planes = isinstance(config.resolution, tuple) or coarser.downsample.get("z", 1) == 1
            has_axes = info.ndim == Image(raster, as_stored).info.ndim
            if not (keeps_planes and has_axes and min(ratios_for(config.resolution, info)) >= _AS_FINE):
                coarser.close()
                break
            raster.close()
            raster = coarser
    return with_palette(decoded_once(raster, decoded))


def _open_level(config: InputConfig, level: int) -> Raster:
    if config.bands is None:
        raster = open_raster(str(config.path), config.series, level, config.reader)
        return with_product_metadata(raster) if raster.length("tzcsq") == 1 else raster
    return open_bands(str(config.path), config.bands, config.series, level, config.reader)
