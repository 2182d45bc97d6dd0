"""A support vector machine as plain arrays, with libsvm's definitions of the kernels and the votes."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

KernelName = Literal["linear", "poly", "rbf", "sigmoid"]
KERNELS: tuple[KernelName, ...] = get_args(KernelName)
HEADROOM = 2.0**-32  # in a prediction, kernel values are clamped this far below the largest, so that their sums fit


@dataclass(frozen=True)
class Kernel:
    """An SVM's kernel function and its parameters."""

    name: KernelName
    gamma: float
    coef0: float
    degree: int

    @property
    def formula(self) -> int:
        """The kernel's number in compiled code."""
        return KERNELS.index(self.name)

    def arguments(self, dtype: np.dtype, headroom: float = 1) -> tuple[Any, Any, int, Any]:
        """Gamma, coef0, the degree, and the magnitude that an overflow is clamped to."""
        largest = float(np.finfo(dtype).max)
        gamma, coef0 = (dtype.type(min(max(value, -largest), largest)) for value in (self.gamma, self.coef0))
        return gamma, coef0, self.degree, dtype.type(largest * headroom)


@dataclass(frozen=True)
class SvmWeights:
    """A fitted one-against-one SVM.

    Each pair of classes has a vote, which goes to the lower class if its decision value is above 0. The first class
    with the most votes wins. Pairs are in the order (0, 1), (0, 2), ... (1, 2), ...
    """

    kernel: Kernel
    offsets: np.ndarray  # a point is standardized as (features - offsets) / scales
    scales: np.ndarray
    vectors: np.ndarray  # (vector, feature), standardized, class by class
    counts: np.ndarray  # the number of support vectors of each class
    coefficients: np.ndarray  # (vector, class - 1): a vector's weight against each other class, in order
    intercepts: np.ndarray  # for each pair

    @classmethod
    def of(cls, svc: Any, offsets: np.ndarray, scales: np.ndarray) -> "SvmWeights":
        """The weights of a fitted `sklearn.svm.SVC` whose gamma is a number."""
        kernel = Kernel(svc.kernel, float(svc.gamma), float(svc.coef0), int(svc.degree))
        sign = -1 if len(svc.classes_) == 2 else 1  # scikit-learn reverses libsvm's sign for two classes
        vectors, counts, coefficients = svc.support_vectors_, svc.n_support_, sign * svc.dual_coef_.T
        if kernel.name == "linear":  # a class's vectors add up to one against each other class
            others = len(counts) - 1
            spans = np.split(np.arange(len(vectors)), np.cumsum(counts)[:-1])
            vectors = np.concatenate([np.einsum("vo,vf->of", coefficients[span], vectors[span]) for span in spans])
            counts, coefficients = np.full(others + 1, others), np.tile(np.eye(others), (others + 1, 1))
        return cls(kernel, offsets, scales, vectors, counts, coefficients, sign * svc.intercept_)

    @property
    def ends(self) -> np.ndarray:
        """For each class, the index after its last support vector."""
        return np.cumsum(self.counts, dtype=np.int32)
