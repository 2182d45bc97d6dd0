"""The names and colours that the report and every export share: of clusters and classes, and of channels."""

import colorsys
from dataclasses import dataclass

from pipeline.results.layers import Layer
from pipeline.results.record import Findings
from pipeline.sources.info import ImageInfo

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_FIRST_COLOURS = ("e69f00", "56b4e9", "009e73", "f0e442", "0072b2", "d55e00", "cc79a7")
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Category:
    """A cluster or a class."""

    name: str
    colour: tuple[int, ...]  # red, green and blue, to 255
    area: int  # pixels


def legend(found: Findings, layer: Layer) -> dict[int, Category]:
    """The categories of a layer, by their value in it. A numbered layer has none."""
    rows = layer.categories(found) if layer.categories else []
    return {value: Category(name, _colour(number), area) for number, (value, name, area) in enumerate(rows)}


def with_channel_name(column: str, image: ImageInfo) -> str:
    """A column such as `mean_0` as `mean_DAPI`, where that channel's name is its own."""
    statistic, _, index = column.partition("_")
    if statistic not in ("mean", "std"):
        return column
    names = list(image.channel_names or ())
    if not all(names) or len({name.casefold() for name in names}) != image.channels:
        names = list(map(str, range(image.channels)))
    for at, each in enumerate(image.measured, image.channels):
        is_own = each.name.casefold() not in map(str.casefold, names) and not each.name.removeprefix("c").isdecimal()
        names.append(each.name if is_own else str(at))
    return f"{statistic}_{names[int(index)]}"


def _colour(number: int) -> tuple[int, ...]:
    if number < len(_FIRST_COLOURS):
        return tuple(bytes.fromhex(_FIRST_COLOURS[number]))
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * _GOLDEN % 1, 0.7, 0.55 + number % 3 / 5))
