"""Check that the files of a finished result are as its run left them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pipeline.base.errors import UserError
from pipeline.base.machine import allowed_cores
from pipeline.results import ownership
from pipeline.results.layers import LAYERS, MODEL, Layer
from pipeline.results.manifest import damage_in
from pipeline.results.omezarr_reader import LayerReader
from pipeline.results.result import Result
from pipeline.results.tally import Tally

UNCHECKED = (
    "it is of format 1, which has no checksums. Its layers can be read, and their totals agree with its tables, but "
    "the filtered image, the pyramids, the report and most columns could have changed unnoticed"
)


def problems_in(result: Result) -> list[str]:
    """A line for each file that is missing or damaged, or that a viewer would wrongly take for part of the result."""
    checksums = result.files.checksums
    if checksums is None:
        return _problems_in_format_1(result)
    found = ownership.walk(result.path, {name.partition("/")[0] for name in checksums})
    folders = ownership.folders_of(checksums)  # a link may stand for one
    foreign = sorted(n for n in found if ownership.looks_like_output(n) and n not in checksums and n not in folders)
    damaged = damage_in(result.files.under(result.path), again=True)
    return [*map(str, damaged), *(f"{result.path / name} was not written by the run" for name in foreign)]


def _problems_in_format_1(result: Result) -> list[str]:
    problems = [f"{result.path / MODEL} is missing"] if result.record.svm and not (result.path / MODEL).exists() else []
    for layer in map(LAYERS.__getitem__, result.layers):
        try:
            folder = result.layer_folder(layer.name)
            if layer.holds_labels and _painted(LayerReader(folder)) != _listed(result, layer):
                table = layer.table_path(result.path) if layer.numbered else "run.json"
                problems.append(f"{folder} does not agree with {table}: a file of one of them is missing or damaged")
        except UserError as error:
            problems.append(str(error))
    return problems


def _painted(labels: LayerReader) -> Tally:
    def tally(tile: int) -> Tally:
        return Tally.of_pixels(labels.read(labels.tiles.box(tile)))

    with ThreadPoolExecutor(allowed_cores()) as pool:
        return Tally.total(pool.map(tally, range(len(labels.tiles))))


def _listed(result: Result, layer: Layer) -> Tally:
    if layer.categories:
        values, _, areas = np.array(layer.categories(result.record), object).T
        return Tally.of(values, areas)
    from pipeline.results.table import list_parts, read_part  # pyarrow is slow to import

    parts = list_parts(layer.table_path(result.path), result.files)
    return Tally.total(Tally.of(*read_part(part, ["label", "size"]).values()) for part in parts)
