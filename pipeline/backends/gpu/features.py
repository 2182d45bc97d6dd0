"""The conversion of pixels to integer features on a GPU."""

import math

import numpy as np

from pipeline.algorithms import luv
from pipeline.algorithms.backend import Features
from pipeline.algorithms.features import CLAMP, FeatureMap, Pixels
from pipeline.backends.gpu.arguments import c_type
from pipeline.backends.gpu.runtime import Runtime
from pipeline.base.errors import UserError

_LUV_TABLES = np.concatenate([luv.WHITE, luv.MATRIX.reshape(-1), luv.LINEAR, luv.LIGHTNESS]).astype(np.int32)


def compute_features(runtime: Runtime, pixels: Pixels, feature_map: FeatureMap) -> Features:
    """Upload a window's pixels, convert them to features, and check those against the limit."""
    *shape, channels = pixels.values.shape
    count = math.prod(shape)
    is_luv = feature_map.space == "luv"
    if not is_luv and not runtime.capabilities.doubles:
        raise UserError(
            f"{runtime.device.name} lacks fp64, which features.space {feature_map.space} needs: "
            "set compute.device to cpu"
        )
    tables = runtime.upload(_LUV_TABLES if is_luv else np.concatenate([feature_map.offsets, feature_map.gains]))
    bounds = runtime.upload(np.array([CLAMP, -CLAMP], np.int32))
    valid = runtime.empty(0, bool) if pixels.valid is None else runtime.upload(pixels.valid)
    values = runtime.upload(pixels.values)
    features = runtime.empty((channels, *shape), np.int32)
    runtime.launch(
        runtime.program("features.cu", CHANNELS=channels, PIXEL=c_type(values.dtype), LUV=int(is_luv), CLAMP=CLAMP),
        "make_features",
        runtime.filling(count),
        pixels=values,
        valid=valid,
        any_masked=pixels.valid is not None,
        count=count,
        tables=tables,
        gain=luv.gain(feature_map.steps_per_unit) if is_luv else 0,
        features=features,
        bounds=bounds,
    )
    lowest, highest = runtime.download(bounds).tolist()
    feature_map.check(lowest, highest)
    return Features(values, features, lowest, highest)
