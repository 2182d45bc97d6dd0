"""Run the steps of mean shift on a back end, from an image with its channels last."""

import numpy as np

from pipeline.algorithms.chunk import RegionSpec, segment_chunk
from pipeline.algorithms.features import FeatureMap, Pixels
from pipeline.algorithms.meanshift import MeanShift
from pipeline.algorithms.sums import SumLayout
from pipeline.base.geometry import Box, vec
from pipeline.base.limits import MASKED, MAX_FEATURE
from tests import oracles


def window(image, valid=None):
    shape = vec(image.shape[:-1])
    return Pixels(np.ascontiguousarray(image.reshape(*shape, -1)), None if valid is None else valid.reshape(shape))


def channel_last(array, like):
    return np.moveaxis(array, 0, -1).reshape(like.shape)


def raw(channels):
    """The map under which an integer is its own feature."""
    return FeatureMap("raw", channels, 1.0, MAX_FEATURE)


def features_of(backend, image, feature_map, valid=None):
    with backend.stream():
        return channel_last(backend.to_host(backend.features(window(image, valid), feature_map).values), image)


def filtered_by(backend, image, valid, feature_map, radii):
    with backend.stream():
        features = backend.features(window(image, valid), feature_map)
        meanshift = MeanShift.from_radii(radii, 1, None, 1)
        return channel_last(backend.to_host(backend.filter(features, Box.of(image.shape[:-1]), meanshift)), image)


def check_filter(backend, image, valid, radii):
    filtered = filtered_by(backend, image, valid, raw(image.shape[-1]), radii)
    assert np.array_equal(filtered[..., 0] != MASKED, valid)
    assert np.array_equal(filtered[valid], oracles.mean_shift(image.astype(int), valid, radii)[valid])


def fragments_of(backend, image, valid, min_size, for_objects=False):
    """Label an image in one piece, with a window so small that the filter changes nothing."""
    meanshift = MeanShift.from_radii((0.5,) * valid.ndim, 1, None, min_size)
    feature_map = raw(image.shape[-1])
    layout = SumLayout.choose(valid.ndim, image.dtype, feature_map, for_objects)
    spec = RegionSpec(vec(valid.shape), feature_map, meanshift, layout)
    fragments, _ = segment_chunk(backend, spec, Box.of(valid.shape), lambda _: window(image, valid))
    return fragments.runs.read(Box.of(valid.shape)).reshape(valid.shape), fragments, layout
