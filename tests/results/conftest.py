"""The config of a small run, and the result that it gives if nothing disturbs it."""

import pytest
import tifffile

import pipeline
from tests.support.runs import contents, save
from tests.support.unfinished import IMAGE, config_in


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    save(folder / "a.tif", IMAGE)
    return contents(pipeline.run(config_in(folder)).path)


@pytest.fixture
def config(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", IMAGE)
    return config_in(tmp_path)
