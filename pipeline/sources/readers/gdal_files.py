"""The files that a GDAL dataset is read from."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

from pipeline.base.errors import UserError
from pipeline.sources.paths import is_remote, side_files


def plain_paths(listed: str) -> list[str]:
    """The URL or the local file behind one of GDAL's names, such as the archive that holds a member. Empty if none."""
    name = re.sub(r"^(/vsi(zip|tar|gzip|curl)/)+", "", listed)
    if is_remote(name):
        return [name] if listed in (name, f"/vsicurl/{name}") else []
    return [str(path) for path in (Path(name), *Path(name).parents) if path.is_file()][:1]


def vrt_sources(path: str, check_opens: Callable[[str], None], outer: tuple[str, ...] = ()) -> list[str]:
    """The sources of a local VRT, and of the VRTs among them. `outer` are the VRTs that hold this one.

    GDAL fills a missing or damaged source of an inner VRT with zeros, so each of those is given to `check_opens`.
    """
    found, root = [], ElementTree.parse(path).getroot()
    is_raw = root.find("VRTRasterBand[@subClass='VRTRawRasterBand']") is not None
    elements = (*root.iter("SourceFilename"), *root.iter("SourceDataset"))
    for name, is_relative in dict.fromkeys((each.text or "", each.get("relativeToVRT") == "1") for each in elements):
        if name.startswith("/vsi") or re.match(r"\w\w+:", name):  # a URL, an archive's member or a subdataset
            quoted = re.search(r'"(.+)"', name)
            found += plain_paths(os.path.join(os.path.dirname(path), quoted[1]) if quoted else name)
            continue
        source = os.path.abspath(os.path.join(os.path.dirname(path), name) if is_relative else name)
        if not os.path.exists(source):
            raise UserError(f"{path} has the source {source}, which does not exist")
        if source in (*outer, path):
            raise UserError(f"{source} is its own source")
        found += [source, *side_files(source)]
        if source.lower().endswith(".vrt"):
            found += vrt_sources(source, check_opens, (*outer, path))
        elif outer and not is_raw:
            check_opens(source)
    return found
