"""The conversion of pixels to integer features on a GPU, and back to RGB."""

import math
from typing import Any

import numpy as np

from pipeline.algorithms import luv, rgb
from pipeline.algorithms.backend import Features
from pipeline.algorithms.features import CLAMP, FeatureMap, Pixels
from pipeline.backends.gpu.arguments import Buffer, c_type
from pipeline.backends.gpu.runtime import Runtime
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box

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


def to_rgb(runtime: Runtime, features: Buffer, box: Box, steps_per_unit: float) -> np.ndarray:
    """The colours of a box of L*u*v* features, on the host."""
    if not runtime.capabilities.doubles:
        return rgb.to_rgb(runtime.download(features)[:, *box.slices], steps_per_unit)
    numbers = {"KNEE": luv.KNEE, "SLOPE": luv.SLOPE, "WHITE_U": luv.WHITE[0] / 2**24, "WHITE_V": luv.WHITE[1] / 2**24}
    exact: dict[str, Any] = {name: float(value).hex() for name, value in numbers.items()}
    out = runtime.empty((3, *box.shape), np.uint8)
    runtime.launch(
        runtime.program("rgb.cu", BINS=rgb.BINS, **exact),
        "convert_to_rgb",
        box.size,
        features=features,
        extended=features.shape[1:],
        start=box.start,
        shape=box.shape,
        steps=steps_per_unit,
        matrix=runtime.upload(rgb.FROM_XYZ),
        midpoints=runtime.upload(rgb.MIDPOINTS),
        firsts=runtime.upload(rgb.FIRST_VALUES),
        out=out,
    )
    return runtime.download(out)
