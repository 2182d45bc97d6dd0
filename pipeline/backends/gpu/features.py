"""What a GPU computes from pixel values: features and back to RGB, local statistics, stains and a histogram."""

import math
from typing import Any

import numpy as np

from pipeline.algorithms import luv
from pipeline.algorithms.backend import Features
from pipeline.algorithms.features import CLAMP, FeatureMap, Pixels, Stain
from pipeline.algorithms.svm import LocalStatistics
from pipeline.backends.gpu.reading import to_device
from pipeline.backends.gpu.runtime import Buffer, Runtime, c_type
from pipeline.base.errors import UserError
from pipeline.base.geometry import Box, ceil_div

_LUV_TABLES = np.concatenate([luv.WHITE, luv.MATRIX.reshape(-1), luv.LINEAR, luv.LIGHTNESS]).astype(np.int32)

_STRETCH = 16  # pixels along y or z that a thread sums; along x, neighbouring threads must read neighbouring pixels

_COLOUR_STRETCH = 16  # pixels for each thread


def on_device(runtime: Runtime, pixels: Pixels) -> dict[str, Any]:
    """Upload what is not on the device yet, and give it as a kernel's `pixels`, `valid` and `any_masked`."""
    arrays = {"pixels": pixels.values, "valid": np.empty(0, bool) if pixels.valid is None else pixels.valid}
    buffers = {
        name: array if isinstance(array, Buffer) else to_device(runtime, array) for name, array in arrays.items()
    }
    return {**buffers, "any_masked": pixels.valid is not None}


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
    bounds = runtime.upload(np.array([CLAMP, -CLAMP, CLAMP], np.int32))
    window = on_device(runtime, pixels)
    values = window["pixels"]
    features = runtime.empty((channels, *shape), np.int32)
    runtime.launch(
        runtime.program("features.cu", CHANNELS=channels, PIXEL=c_type(values.dtype), LUV=int(is_luv), CLAMP=CLAMP),
        "make_features",
        runtime.filling(count),
        **window,
        count=count,
        tables=tables,
        gain=luv.gain(feature_map.steps_per_unit) if is_luv else 0,
        features=features,
        bounds=bounds,
    )
    lowest, highest, first_lowest = runtime.download(bounds).tolist()
    feature_map.check(lowest, highest)
    return Features(values, features, lowest, highest, first_lowest)


def compute_stain(runtime: Runtime, values: Buffer, stain: Stain) -> Buffer:
    """The amount of a stain in each pixel."""
    *shape, channels = values.shape
    count, amounts = math.prod(shape), runtime.empty((*shape, 1), np.float32)
    program = runtime.program("stains.cu", PIXEL=c_type(values.dtype))
    rule = {"places": stain.places, "tables": runtime.upload(stain.tables)}
    runtime.launch(
        program, "compute_stain", count, pixels=values, count=count, channels=channels, **rule, amounts=amounts
    )
    return amounts


def between(runtime: Runtime, pixels: Pixels, above: float, below: float) -> Buffer:
    """Mark the pixels of a stain that lie between two bounds."""
    kept = runtime.empty(pixels.values.shape[:3], bool)
    count, program = math.prod(kept.shape), runtime.program("stains.cu", PIXEL="u8")
    bounds = {"above": above, "below": below}
    runtime.launch(program, "select_between", count, **on_device(runtime, pixels), count=count, **bounds, kept=kept)
    return kept


def to_rgb(runtime: Runtime, features: Buffer, box: Box, steps_per_unit: float) -> np.ndarray:
    """The colours of a box of L*u*v* features, on the host."""
    if not runtime.capabilities.doubles:
        return luv.to_rgb(runtime.download(features)[:, *box.slices], steps_per_unit)
    numbers = {"KNEE": luv.KNEE, "SLOPE": luv.SLOPE, "WHITE_U": luv.WHITE[0] / 2**24, "WHITE_V": luv.WHITE[1] / 2**24}
    exact: dict[str, Any] = {name: float(value).hex() for name, value in numbers.items()}
    out = runtime.empty((3, *box.shape), np.uint8)
    runtime.launch(
        runtime.program("rgb.cu", BINS=luv.BINS, **exact),
        "convert_to_rgb",
        box.size,
        features=features,
        extended=features.shape[1:],
        start=box.start,
        shape=box.shape,
        steps=steps_per_unit,
        matrix=runtime.upload(luv.FROM_XYZ),
        midpoints=runtime.upload(luv.MIDPOINTS),
        firsts=runtime.upload(luv.FIRST_VALUES),
        out=out,
    )
    return runtime.download(out)


def pixel_features(runtime: Runtime, features: Features, box: Box, statistics: LocalStatistics) -> Buffer:
    """The local statistics of a box of the window, as (feature, pixel) of float32; 0 where masked."""
    values = features.values
    program = runtime.program("local_statistics.cu")
    window = values.shape[1:]
    count = math.prod(window)
    sums, wider = runtime.empty((3, count), np.int64), runtime.empty((3, count), np.int64)
    out = runtime.empty((statistics.features, box.size), np.float32)
    for radii, channel, mean_row, std_row, contrast_rows in statistics.passes():
        planes = 2 + (std_row >= 0)
        runtime.launch(
            program, "start_sums", count, features=values, count=count, channel=channel, planes=planes, sums=sums
        )
        for axis, radius in enumerate(radii):
            if radius:
                shape = planes * math.prod(window[:axis]), window[axis], math.prod(window[axis + 1 :])
                stretch = 1 if axis == 2 else _STRETCH
                stretches = shape[0], ceil_div(shape[1], stretch), shape[2]
                line = {"shape": shape, "stretches": stretches, "stretch": stretch, "radius": radius}
                runtime.launch(program, "sum_along", math.prod(stretches), sums=sums, **line, wider=wider)
                sums, wider = wider, sums
        source = {"features": values, "sums": sums, "window": window, "channel": channel}
        for row in contrast_rows or (mean_row,):
            rows = {"mean_row": row, "std_row": std_row, "subtract": int(bool(contrast_rows))}
            runtime.launch(
                program, "write_moments", box.size, **source, start=box.start, shape=box.shape, **rows, out=out
            )
    return out


def count_colours(runtime: Runtime, pixels: Pixels, histogram: Buffer) -> None:
    """Add the pixels that are not masked to a histogram by code."""
    *shape, channels = pixels.values.shape
    count = math.prod(shape)
    size = channels * pixels.values.itemsize
    runtime.launch(
        runtime.program("colours.cu", BYTES=size, STRETCH=_COLOUR_STRETCH, WIDE=int(histogram.dtype == np.int64)),
        "count_colours",
        ceil_div(count, _COLOUR_STRETCH),
        **on_device(runtime, pixels),
        count=count,
        histogram=histogram,
    )
