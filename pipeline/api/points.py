"""The k-means and SVM kernels for arrays of points, from Python."""

from typing import Any

import numpy as np

from pipeline.algorithms.backend import Backend
from pipeline.algorithms.svm import Kernel
from pipeline.api.array_kinds import like, on_gpu, to_host
from pipeline.backends import get_backend
from pipeline.backends.gpu.runtime import Buffer
from pipeline.base.device import DeviceChoice
from pipeline.base.errors import UserError
from pipeline.config import validate
from pipeline.config.compute import ComputeConfig
from pipeline.config.learning import KernelSettings

_PIECE = 2**26  # values of an array that are on the device at once


def nearest_centers(points: Any, centers: Any, device: DeviceChoice = "auto") -> tuple[Any, ...]:
    """Each point's nearest centre, and its squared distance from it. The first centre wins a tie.

    Parameters
    ----------
    points, centers
        NumPy or CuPy arrays of shape (N, D) and (K, D). The arithmetic is float32 if `points` is, else float64.
    device
        As `compute.device` in a config.

    Returns
    -------
    Labels from 0 as int32, and squared distances, each of shape (N,) and in the kind of array that `points` is.
    """
    backend = _backend(device)
    in_place = on_gpu(points) and backend.device.kind == "cuda" and points.device.id == 0 and len(points) < 2**30
    rows, centres = _matrices(points=points if in_place else to_host(points), centers=to_host(centers))
    if not len(centres):
        raise UserError("centers is empty")
    if in_place:
        with backend.stream():
            found = backend.nearest(Buffer(rows, rows.shape, rows.dtype), centres, planar=False)
        return tuple(buffer.memory[: len(rows) * buffer.dtype.itemsize].view(buffer.dtype) for buffer in found)
    step = max(_PIECE // rows.shape[1], 1)
    labels, distances = np.empty(len(rows), np.int32), np.empty(len(rows), rows.dtype)
    for start in range(0, len(rows), step):
        piece = slice(start, start + step)
        with backend.stream():
            found = backend.nearest(backend.to_device(rows[piece]), centres, planar=False)
            labels[piece], distances[piece] = map(backend.to_host, found)
    return like(points, labels), like(points, distances)


def kernel_matrix(
    a: Any,
    b: Any,
    kernel: str = "rbf",
    gamma: float = 1.0,
    coef0: float = 0.0,
    degree: int = 3,
    device: DeviceChoice = "auto",
) -> Any:
    """An SVM kernel of each row of `a` with each row of `b`, as libsvm and scikit-learn define it.

    Parameters
    ----------
    a, b
        NumPy or CuPy arrays of shape (N, D) and (M, D). The arithmetic is float32 if `a` is, else float64.
    kernel
        `linear`: x·y. `poly`: (gamma x·y + coef0) ** degree. `rbf`: exp(-gamma |x - y|²).
        `sigmoid`: tanh(gamma x·y + coef0).
    device
        As `compute.device` in a config.

    Returns
    -------
    An array of shape (N, M), of the kind that `a` is. An overflow is clamped to the type's largest finite value.
    """
    settings = validate(KernelSettings, {"kernel": kernel, "gamma": gamma, "coef0": coef0, "degree": degree})
    formula = Kernel(settings.kernel, settings.gamma, settings.coef0, settings.degree)
    rows, columns = _matrices(a=to_host(a), b=to_host(b))
    backend, features = _backend(device), rows.shape[1]
    width = max(min(len(columns), _PIECE // features), 1)
    height = max(_PIECE // max(width, features), 1)
    matrix = np.empty((len(rows), len(columns)), rows.dtype)
    for top in range(0, len(rows), height):
        for left in range(0, len(columns), width):
            down, across = slice(top, top + height), slice(left, left + width)
            with backend.stream():
                matrix[down, across] = backend.kernel_matrix(rows[down], columns[across], formula)
    return like(a, matrix)


def _backend(device: DeviceChoice) -> Backend:
    return get_backend(validate(ComputeConfig, {"device": device}).device)


def _matrices(**arrays: Any) -> list[np.ndarray]:
    """Two arrays, contiguous and in the precision of the first. The check of their values waits for a GPU."""
    matrices: list[np.ndarray] = []
    for name, matrix in arrays.items():
        if matrix.ndim != 2 or not matrix.shape[1] or matrix.dtype.kind not in "buif":
            raise UserError(f"{name} should be real numbers in rows of features, not {matrix.shape} of {matrix.dtype}")
        first = matrices[0] if matrices else matrix
        if matrix.shape[1] != first.shape[1]:
            raise UserError(f"{' and '.join(arrays)} have {first.shape[1]} and {matrix.shape[1]} features")
        with np.errstate(over="ignore"):
            matrix = matrix.astype(np.float32 if first.dtype.type is np.float32 else np.float64, order="C", copy=False)
        if not np.isfinite(matrix).all():
            raise UserError(f"{name} holds a value that is not finite in {matrix.dtype}")
        matrices.append(matrix)
    return matrices
