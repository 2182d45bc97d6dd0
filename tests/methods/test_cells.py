"""Cells, their compartments and their grades equal the oracle's across all chunk borders."""

import csv
import json
from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy import ndimage

import pipeline
from pipeline.backends.cpu import CpuBackend
from pipeline.base.device import DeviceMemoryError
from pipeline.base.errors import UserError
from pipeline.tasks import sizing
from tests import cells_oracle
from tests.conftest import open_backend
from tests.support.images import holes
from tests.support.learning_runs import interrupted, learning_config
from tests.support.runs import contents, save, table_of
from tests.support.stripes import shape, write_shapes

pytestmark = pytest.mark.usefixtures("on_threads")

NUCLEI = {"of": {"channel": 0, "above": 200}}


def speckled(rng, shape, dtype="u1"):
    """Three channels of noise, with bright specks in the first."""
    image = rng.uniform(1, 150, (*shape, 3))
    image[..., 0] += 200 * ndimage.binary_dilation(rng.random(shape) < 0.02 / len(shape) ** 2 * 2)
    return image.clip(0, 255).astype(dtype)


def run(image, folder, **sections):
    folder.mkdir(exist_ok=True)
    return pipeline.run(learning_config(save(folder / "image.tif", image), folder / "out", **sections))


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("shape", "dtype", "sides", "grow", "within"),
    [
        ((46, 62), "f4", (0.75, 0.5), 9, {"channel": 2, "above": 30}),
        ((14, 25, 36), "u1", (1, 0.5, 0.5), 2, None),
    ],
)
def test_cells_equal_the_oracle(tmp_path, monkeypatch, device, shape, dtype, sides, grow, within):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(sizing, "_MOST_SUMS", 2**9)
    monkeypatch.setattr("pipeline.labels.measure._RIM", 6)  # some halos lie within it, and some do not
    monkeypatch.setattr("pipeline.labels.connect.roots._RIMS_IN_A_SIDE", 2)
    image, valid = speckled(rng, shape, dtype), holes(rng, shape)
    image[~valid] = 0
    image[..., :20, :40, 0] = image[..., :20, :40, 0].clip(0, 100)  # a chunk with no instance near it
    result = run(
        image,
        tmp_path,
        input={"pixel_size": sides, "nodata": 0, "channels": [0, 1]},
        instances=NUCLEI,
        cells={"grow": f"{grow}um", "within": within},
        positive={"a": {"channel": 2, "above": [70, 75, 80], "in": "cytoplasm"}, "b": {"channel": 1, "above": 75}},
        compute={"device": device, "chunk": 16},
    )
    instances, table = result.instances[:], table_of(result, "cells")
    allowed = valid & (image[..., 2] > 30 if within else True)
    cells, count = cells_oracle.grow(instances, grow**2, np.square(sides), allowed), int(instances.max())
    assert len(result.rows("cells").parts) > 1
    assert (result.cells[:] == cells).all()

    for prefix, labels in cells_oracle.compartments(cells, instances).items():
        for c in range(3):
            expected = cells_oracle.means(labels, image[..., c].astype(float), count)
            assert np.allclose(table[f"{prefix}mean_{c}"], expected, rtol=1e-6, equal_nan=True)
    own = table_of(result, "instances")
    assert set(own) < set(table)
    for column, same in (("size", "nucleus_size"), ("mean_1", "nucleus_mean_1"), ("mean_2", "nucleus_mean_2")):
        assert (own[column] == table[same]).all()
    for each in (own, table):
        assert (each["positive_a"] == (table["cytoplasm_mean_2"][:, None] > [70, 75, 80]).sum(axis=1)).all()
        assert (each["positive_b"] == (own["mean_1"] > 75)).all()

    pairs = pq.read_table(result.path / "neighbours.parquet").to_pydict()
    touching = cells_oracle.touching(cells)
    assert sorted(zip(pairs["low"], pairs["high"], pairs["faces"], strict=True)) == sorted(
        (*pair, faces) for pair, faces in touching.items()
    )
    assert (table["neighbours"] == np.bincount(np.ravel([*touching]), minlength=count + 1)[1:]).all()


@pytest.mark.parametrize("shape", [(40, 50), (9, 20, 36)])
def test_cells_that_do_not_grow_have_their_instances_columns_and_a_null_cytoplasm(tmp_path, shape):
    image = speckled(np.random.default_rng(1), shape)
    positive = {"a": {"channel": 1, "above": -1, "in": "cytoplasm"}}
    sections = {"instances": NUCLEI, "cells": {"grow": 0}, "positive": positive, "compute": {"chunk": 16}}
    result = run(image, tmp_path, input={"pixel_size": (2, 0.7, 0.5)[-len(shape) :]}, **sections)
    instances, cells = (result.tables[name].to_table() for name in ("instances", "cells"))
    assert cells.select(instances.column_names).equals(instances)
    assert cells["cytoplasm_mean_1"].null_count == len(cells) > 5
    assert result.summary["positive"]["a"]["instances"] == 0


def test_every_file_is_the_same_for_any_chunk_and_device(tmp_path, device):
    image = speckled(np.random.default_rng(2), (30, 45), "f4")
    sections = {"instances": NUCLEI, "cells": {"grow": 4}, "kmeans": {"over": "cells", "clusters": 3}}
    sections["positive"] = {"a": {"channel": 1, "above": 75, "in": "membrane"}}
    found = []
    for name, compute in (("whole", {"device": "cpu"}), ("chunks", {"device": device, "chunk": [16, 23]})):
        result = run(image, tmp_path / name, **sections, compute=compute)
        found.append((contents(result.path), [result.summary[key] for key in ("positive", "phenotypes", "kmeans")]))
    assert found[0] == found[1]


def test_an_interrupted_run_keeps_the_chunks_that_it_grew(tmp_path):
    image = speckled(np.random.default_rng(2), (30, 40))
    sections = {"instances": NUCLEI, "cells": {"grow": 4}, "compute": {"chunk": 16}}
    sections |= {"positive": {"a": {"channel": 1, "above": 75}}, "kmeans": {"over": "cells", "clusters": 2}}
    config = learning_config(save(tmp_path / "image.tif", image), tmp_path / "resumed", **sections)
    with interrupted("cells.table", 0):
        pipeline.run(config)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(CpuBackend, "grow")
        resumed = pipeline.run(config)
    assert contents(resumed.path) == contents(run(image, tmp_path / "whole", **sections).path)


def test_the_host_grows_a_chunk_that_does_not_fit_the_device(tmp_path, monkeypatch):
    monkeypatch.setattr(open_backend("opencl"), "grow", Mock(side_effect=DeviceMemoryError("full")))
    image = speckled(np.random.default_rng(2), (30, 40))
    result = run(image, tmp_path, instances=NUCLEI, cells={"grow": 4}, compute={"device": "opencl"})
    assert (result.cells[:] == cells_oracle.grow(result.instances[:], 16, (1, 1))).all()


def test_a_cell_has_the_cluster_of_most_of_its_instances_pixels(tmp_path):
    image = speckled(np.random.default_rng(3), (40, 50))[..., :1]
    result = run(image, tmp_path, kmeans={"clusters": 3}, instances={"of": {"cluster": 3}}, cells={"grow": 4})
    assert set(table_of(result, "cells")["cluster"]) == {3}


def test_an_image_with_no_instances_has_empty_tables_and_no_share(tmp_path):
    positive = {"a": {"channel": 1, "above": [1, 2, 3]}}
    result = run(np.ones((20, 20, 3), "u1"), tmp_path, instances=NUCLEI, cells={"grow": 3}, positive=positive)
    assert result.tables["cells"].count_rows() == result.cells[:].max() == 0
    assert [result.summary["positive"]["a"][key] for key in ("instances", "instance_fraction", "h_score")] == [
        0,
        None,
        None,
    ]


@pytest.mark.parametrize("cells", [{}, {"cells": {"grow": 2}}])
def test_shares_and_h_scores_of_each_zone_and_image(tmp_path, cells):
    image = np.zeros((20, 60, 3), "u1")
    for at, stain in enumerate([0, 10, 11, 25, 40, 40]):  # three spots lie in each zone
        image[4:7, 10 * at + 3 : 10 * at + 6] = 250, stain, 0
    for name in "ab":
        save(tmp_path / f"{name}.tif", image)
    zones = [shape("left", 0, 0, 30, 12), shape("right", 30, 0, 30, 12), shape("empty", 0, 14, 60, 5)]
    positive = {"ki67": {"channel": 1, "above": [10, 20, 30]}, "any": {"channel": 1, "above": 5}}
    sections = {"instances": NUCLEI, "positive": positive, "zones": write_shapes(tmp_path / "zones.json", zones)}
    pipeline.run(learning_config(tmp_path / "?.tif", tmp_path / "out", input={"channels": [0]}, **sections, **cells))

    def scores(row, suffix=""):
        values = (row.get(key + suffix) for key in ("instances", "instance_fraction", "h_score"))
        return [None if value in (None, "") else float(value) for value in values]

    rows = [row for row in rows_of(tmp_path / "out/a/zones.csv") if row["layer"] == "positive"]
    assert {(row["zone"], row["name"]): scores(row) for row in rows} == {
        ("left", "ki67"): [1, 1 / 3, 100 / 3],
        ("left", "any"): [2, 2 / 3, None],
        ("right", "ki67"): [3, 1, 800 / 3],
        ("right", "any"): [3, 1, None],
        ("empty", "ki67"): [0, None, None],
        ("empty", "any"): [0, None, None],
    }
    totals = json.loads((tmp_path / "out/a/run.json").read_text())["positive"]
    summary = rows_of(tmp_path / "out/summary.csv")[1]
    assert scores(totals["ki67"]) == scores(summary, "_ki67") == [4, 4 / 6, 150]
    assert scores(totals["any"]) == scores(summary, "_any") == [5, 5 / 6, None]
    assert sum(totals["ki67"]["histogram"]["counts"]) == 6


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"cells": {"grow": 3}, "kmeans": {}}, "cells needs an instances section"),
        ({"positive": {"a": {"channel": 0, "above": 1}}, "kmeans": {}}, "positive needs an instances section"),
        ({"instances": NUCLEI, "cells": None}, "cells.grow is required"),
        ({"instances": NUCLEI, "cells": {"grow": 257}}, "past the limit of 256"),
        ({"instances": NUCLEI, "cells": {"grow": "5um"}}, "pixel size is unknown"),
        ({"instances": NUCLEI, "cells": {"grow": 3, "within": "tumour"}}, "cells.within names the class"),
        ({"instances": NUCLEI, "cells": {"grow": 3, "within": {"cluster": 1}}}, "cells.within names a cluster"),
        ({"instances": NUCLEI, "positive": {"a": {"channel": 0, "above": 1, "in": "membrane"}}}, "needs a cells"),
        ({"instances": NUCLEI, "positive": {"a": {"channel": 0, "above": 1, "in": "rim"}}}, "positive.a.in: should"),
        ({"instances": NUCLEI, "positive": {"a": {"channel": 0, "above": [2, 1]}}}, "positive.a.above: should be one"),
        ({"instances": NUCLEI, "positive": {"a": {"channel": 0}}}, "positive.a.above is required"),
        ({"instances": NUCLEI, "positive": {"a": {"channel": 0, "abov": 1}}}, "did you mean positive.a.above"),
        ({"instances": NUCLEI, "positive": {"a": {"channel": "dab", "above": 1}}}, "positive.a.channel"),
        ({"instances": NUCLEI, "positive": {"=a": {"channel": 0, "above": 1}}}, "the name '=a' should be"),
    ],
)
def test_a_wrong_config_is_refused_with_its_key(tmp_path, sections, message):
    with pytest.raises(UserError, match=message):
        run(np.ones((20, 20, 3), "u1"), tmp_path, **sections)
