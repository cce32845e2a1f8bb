"""The null-space projection, and the search for a strength. docs/methods.md gives the formulas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

DAMPING = 0.001  # what is added to an input covariance's eigenvalues, as a share of their mean


def projection_matrix(covariances: NDArray[np.floating]) -> NDArray[np.float32]:
    """Return a layer's null-space projection, from the matrix of its input `covariances`.

    The projection passes the input directions that hardly occur, and damps the others.
    """
    identity = np.eye(len(covariances))
    covariances = covariances.astype(np.float64)
    damping = DAMPING * covariances.trace() / len(covariances)
    if not damping:  # the inputs were all zero, so every direction passes
        return identity.astype(np.float32)
    return np.asarray(damping * np.linalg.inv(covariances + damping * identity), np.float32)


def project(change: Any, matrix: Any) -> Any:
    """Return the `change` of a kernel after the null-space projection `matrix`.

    Both are arrays, or both are tensors. The size of the matrix tells whether it acts on the kernel's input
    channels or on its whole patches.
    """
    return (matrix @ change.reshape(len(change), len(matrix), -1)).reshape(change.shape)


def strength_at(tolerance: float, strengths: Sequence[float], drifts: Sequence[float]) -> float:
    """Return the strength at which the drift first reaches a tolerance.

    Between two measurements, the drift is taken to be a power of the strength. The result never goes beyond
    the last strength that has a finite drift. If even the first has none, the result is a thousandth of it.

    Args:
        tolerance: The drift to reach.
        strengths: The strengths that were measured, in rising order.
        drifts: The drift at each of them.
    """
    # Start far below the first measurement. Near zero, a divergence grows as the square of the strength.
    low = strengths[0] / 1000
    low_drift = drifts[0] / 1000**2
    for high, drift in zip(strengths, drifts, strict=True):
        if not np.isfinite(drift) or low_drift >= tolerance:
            return low
        if drift >= tolerance:
            share = np.log(tolerance / low_drift) / np.log(drift / low_drift)
            return float(low * (high / low) ** share)
        low = high
        low_drift = max(drift, 1e-12)
    return low
