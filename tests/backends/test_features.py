"""The features of each back end against their oracle."""

import numpy as np
import pytest
from skimage.color import rgb2luv

from pipeline.algorithms import luv
from pipeline.algorithms.features import FeatureMap
from pipeline.algorithms.luv import to_rgb
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box
from pipeline.base.limits import MASKED, MAX_FEATURE
from tests import oracles
from tests.backends.steps import features_of, raw
from tests.support.images import patches


def test_luv_features_equal_the_oracle_and_are_near_the_float_conversion(backend):
    levels = np.r_[0:8, 8:248:5, 248:256].astype(np.uint8)
    image = np.stack(np.meshgrid(levels, levels, levels), axis=-1)
    features = features_of(backend, image, FeatureMap("luv", 3, 64 / 6.5, MAX_FEATURE))
    assert np.array_equal(features, oracles.luv_features(image, 6.5))
    assert np.abs(features * 6.5 / 64 - rgb2luv(image)).max() < 0.07


def test_the_colours_of_features_are_the_same_on_every_device(backend):
    features = np.random.default_rng(0).integers((-50, -1500, -1500), (1100, 1800, 1200), (2, 300, 400, 3), np.int32)
    features[0, ::7, ::5] = MASKED, 0, 0
    features, box = np.ascontiguousarray(np.moveaxis(features, -1, 0)), Box((0, 3, 5), (2, 290, 391))
    with backend.stream():
        colours = backend.to_rgb(backend.to_device(features), box, 64 / 6.5)
    assert np.array_equal(colours, to_rgb(features[:, *box.slices], 64 / 6.5))


def test_no_luv_table_entry_is_near_a_rounding_tie():
    for table in luv.unrounded_tables():
        assert np.abs(table % 1 - 0.5).min() > 1e-6


@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "f4", "f8"])
def test_scaled_features_equal_the_oracle(backend, dtype):
    image = patches(np.random.default_rng(1), (20, 30), 3, dtype, 0, 250)
    ranges = ((10.1, 200.7), (-3.0, 90.0), (100.0, 100.5))
    features = features_of(backend, image, FeatureMap("scaled", 3, 64 / 6.5, MAX_FEATURE, ranges))
    assert np.array_equal(features, oracles.linear_features(image, 6.5, ranges))


def test_a_feature_past_the_limit_is_refused_unless_masked(backend):
    image = np.zeros((4, 4, 3), np.float32)
    image[1, 1, 2] = -3e38
    with pytest.raises(UserError, match=r"input\.nodata"):
        features_of(backend, image, raw(3))
    assert features_of(backend, image, raw(3), image[..., 2] == 0)[1, 1].tolist() == [MASKED, 0, 0]
