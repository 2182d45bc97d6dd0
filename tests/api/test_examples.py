"""The examples in the docstrings of the public names."""

import doctest
import pickle

import pytest

import pipeline

PUBLIC = [name for name in pipeline.__all__ if not name.startswith("_")]


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_has_an_example_that_runs(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(getattr(pipeline, name).__doc__, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 1) == (0, True)


def test_the_public_error_can_be_pickled():
    assert pickle.loads(pickle.dumps(pipeline.UserError("text"))).args == ("text",)
