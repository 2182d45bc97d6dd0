"""The public functions that run the k-means and SVM kernels on arrays of points."""

from typing import Any

import numpy as np

from pipeline.algorithms.backend import Backend
from pipeline.algorithms.svm import Kernel
from pipeline.api.array_kinds import like, on_gpu, to_host
from pipeline.backends import get_backend
from pipeline.backends.gpu.arguments import Buffer
from pipeline.base.device import DeviceChoice
from pipeline.base.errors import UserError
from pipeline.config import validate
from pipeline.config.compute import ComputeConfig
from pipeline.config.learning import KernelSettings

_PIECE = 2**26  # values of an array that are on the device at once


def nearest_centers(points: Any, centers: Any, device: DeviceChoice = "auto") -> tuple[Any, ...]:
    """Find each point's nearest centre, and its squared Euclidean distance from it.

    This is the assignment step of k-means [1]_. The first centre wins a tie.

    Parameters
    ----------
    points : array of shape (N, D)
        A NumPy or CuPy array of finite numbers, with a row for each point. The arithmetic is float32 if this array is
        float32, else float64.
    centers : array of shape (K, D)
        At least one centre. The time grows in proportion to K.
    device : {"auto", "cuda", "opencl", "cpu"}, optional
        Where to compute. "auto" takes a GPU if there is one. Devices agree within rounding.

    Returns
    -------
    labels : array of shape (N,) and type int32
        The row of `centers` that is nearest to each point.
    distances : array of shape (N,) and type float32 or float64
        The squared distance from that centre. Both results are CuPy arrays if `points` is one, else NumPy arrays.

    References
    ----------
    .. [1] S. P. Lloyd, "Least squares quantization in PCM", IEEE Transactions on Information Theory 28(2), 129-137,
           1982. :DOI:`10.1109/TIT.1982.1056489`

    Examples
    --------
    >>> import numpy as np
    >>> from pipeline import nearest_centers
    >>> points = np.array([[0, 1], [9, 8], [3, 4]], np.float32)
    >>> labels, distances = nearest_centers(points, [[0, 0], [10, 10]])
    >>> labels
    array([0, 1, 0], dtype=int32)
    >>> distances
    array([ 1.,  5., 25.], dtype=float32)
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
    """Compute an SVM kernel of each row of `a` with each row of `b`, as LIBSVM [1]_ and scikit-learn define it.

    Parameters
    ----------
    a : array of shape (N, D)
        A NumPy or CuPy array of finite numbers. The arithmetic is float32 if this array is float32, else float64.
    b : array of shape (M, D)
        The rows to compare with, such as support vectors.
    kernel : {"linear", "poly", "rbf", "sigmoid"}, optional
        The function of two rows x and y:

        - "linear": x·y
        - "poly": (gamma x·y + coef0) ** degree
        - "rbf": exp(-gamma |x - y|²)
        - "sigmoid": tanh(gamma x·y + coef0)
    gamma : float, optional
        The scale of every kernel but "linear". A higher value makes "rbf" fall faster with distance, and "sigmoid"
        saturate sooner.
    coef0 : float, optional
        The constant of "poly" and "sigmoid". A higher value gives the low powers of "poly" more weight.
    degree : int, optional
        The power of "poly". A higher value allows more curved boundaries between classes.
    device : {"auto", "cuda", "opencl", "cpu"}, optional
        Where to compute. "auto" takes a GPU if there is one. Devices agree within rounding.

    Returns
    -------
    matrix : array of shape (N, M) and type float32 or float64
        A CuPy array if `a` is one, else a NumPy array. An overflow is clamped to the type's largest finite value.

    References
    ----------
    .. [1] C.-C. Chang and C.-J. Lin, "LIBSVM: a library for support vector machines", ACM Transactions on Intelligent
           Systems and Technology 2(3), article 27, 2011. :DOI:`10.1145/1961189.1961199`

    Examples
    --------
    >>> import numpy as np
    >>> from pipeline import kernel_matrix
    >>> a = np.array([[0, 0], [1, 2]], np.float32)
    >>> kernel_matrix(a, a, "linear")
    array([[0., 0.],
           [0., 5.]], dtype=float32)
    >>> kernel_matrix(a, a, "rbf", gamma=0.1).round(2)
    array([[1.  , 0.61],
           [0.61, 1.  ]], dtype=float32)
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
    """Two checked arrays, contiguous and in the precision of the first. The check of a CuPy array waits for its GPU."""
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
