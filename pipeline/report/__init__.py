"""report.html: one page with no script and no other file, to judge a result by."""

import base64
import io
import json
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import PIL.Image
import PIL.ImagePalette

from pipeline import pictures
from pipeline.cluster.resources import allowed_cores
from pipeline.config.input import InputConfig
from pipeline.files import atomic_path
from pipeline.report import views
from pipeline.results.legend import Category, legend, pixel_lengths
from pipeline.results.result import TABLE, layer_path
from pipeline.sources.image import Image

Legends = dict[str, dict[int, Category]]
_SIDE = 384  # of a crop

# A run imports this package while it waits for its tasks, so all that can be done at import is.
PIL.Image.preinit()
_JINJA = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
_JINJA.filters["grouped"] = "{:,.0f}".format
_PAGE = _JINJA.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))


def write_report(folder: Path, summary: dict[str, Any], image: Image) -> None:
    """`summary` is what run.json will hold. Pictures come from the image's own series, never from a slide's label."""
    info = image.info
    layers = {name: path for name in ("regions", "clusters", "classes") if (path := layer_path(folder, name)).is_dir()}
    legends = {name: found for name in layers if (found := legend(summary, name))}
    with ThreadPoolExecutor(min(allowed_cores(), 8)) as pool:  # more would only wait for the GIL
        whole = views.overview(layers, image, InputConfig.model_validate(summary["config"]["input"]), pool.map)
        boxes = views.crop_boxes(whole, _SIDE if info.ndim == 2 else 256)
        crops = pool.map(partial(views.crop, layers, image), boxes)
        sizes, painted = np.zeros(0, int), False
        if summary.get("regions"):
            from pipeline.report import table

            rows = table.Rows(folder / TABLE, pool.map)
            sizes = table.size_histogram(rows, pool.map)
            if whole.values is None:
                channels = min(info.channels, pictures.SHOWN)
                whole.values, painted = table.mean_colours(rows, whole.labels["regions"], channels), True
        shown = [whole, *crops]
        samples = [view.values[view.any_labels != 0] for view in shown if view.values is not None]
        display = pictures.Display.fit(info, samples or [np.empty((0, 1))])
        figures = list(pool.map(partial(_figure, display, legends), shown, [view is not whole for view in shown]))
    lengths, unit = pixel_lengths(info)
    page = _PAGE.render(
        run=summary,
        name=Path(summary["config"]["input"]["path"]).name,
        image=info,
        lengths=lengths,
        unit=unit.replace("u", "µ"),
        pixel_measure=math.prod(lengths) if lengths else None,
        masked=float(np.mean(whole.any_labels == 0)),
        whole=figures[0],
        painted=painted,
        crops=figures[1:],
        legends=legends,
        sizes=[(power, int(sizes[power])) for power in range(*_occupied(sizes))],
        config=json.dumps(summary["config"], indent=2, ensure_ascii=False),
    )
    with atomic_path(folder / "report.html") as path:
        path.write_text(page, encoding="utf-8", errors="replace")  # a file's name may hold bytes that are no text


def _occupied(counts: np.ndarray) -> tuple[int, int]:
    found = np.flatnonzero(counts)
    return (found[0], found[-1] + 1) if len(found) else (0, 0)


def _figure(display: pictures.Display, legends: Legends, view: views.View, outlined: bool) -> dict[str, Any]:
    overlays = {name: pictures.categories(view.labels[name], found) for name, found in legends.items()}
    if not view.any_labels.all():
        overlays["mask"] = pictures.mask(view.any_labels)
    zoom = _SIDE // max(view.box.shape)
    if "regions" in view.labels and outlined:
        overlays["outlines"] = pictures.outlines(view.labels["regions"], zoom)
    return {
        "zoom": zoom,
        "box": view.box,
        "base": None if view.values is None else _data_url(display.picture(view.values), "jpeg", quality=88),
        "overlays": {name: _data_url(picture, "png", compress_level=1) for name, picture in overlays.items()},
    }


def _data_url(picture: PIL.Image.Image, kind: str, **options: int) -> str:
    encoded = io.BytesIO()
    picture.save(encoded, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
