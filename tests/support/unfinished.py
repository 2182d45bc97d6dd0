"""A small run of 12 chunks, and ways to stop or disturb it."""

from contextlib import contextmanager

import numpy as np
import pytest

import pipeline
from pipeline.runs import image as image_run
from tests.support.images import patches
from tests.support.runs import config_for

IMAGE, OTHER = (patches(np.random.default_rng(seed), (48, 64), 3) for seed in (0, 1))
SETTINGS = {"meanshift": {"spatial_radius": 2, "min_size": 5}, "compute": {"chunk": 16}}


def config_in(folder, output="out", **sections):
    return config_for(folder / "a.tif", folder / output, **SETTINGS | sections)


@contextmanager
def before(module, name, action):
    """In the block, `action` is called with the arguments of each call of a function, just before that call."""
    function = getattr(module, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, name, lambda *given, **named: (action(*given), function(*given, **named))[1])
        yield


def stop(config):
    """Run until all the stages are done, and no further."""

    def interrupt(*_):
        raise KeyboardInterrupt

    with before(image_run, "check_outputs", interrupt), pytest.raises(KeyboardInterrupt):
        pipeline.run(config)
