"""The arithmetic that keeps a change away from the remaining sites. docs/methods.md gives the formulas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

DAMPING = 0.001  # times the mean eigenvalue


def projection_matrix(covariances: NDArray[np.floating]) -> NDArray[np.float32]:
    """Passes the directions of a layer's input that these second moments hardly have."""
    identity, covariances = np.eye(len(covariances)), covariances.astype(np.float64)
    if not (damping := DAMPING * covariances.trace() / len(covariances)):
        return identity.astype(np.float32)
    return np.asarray(damping * np.linalg.inv(covariances + damping * identity), np.float32)


def project(change: Any, matrix: Any) -> Any:
    """Of a kernel, as an array or a tensor. The filter is over its input channels, or its whole patches."""
    return (matrix @ change.reshape(len(change), len(matrix), -1)).reshape(change.shape)


def strength_at(tolerance: float, strengths: Sequence[float], drifts: Sequence[float]) -> float:
    """Where the drift first reaches the tolerance. Between two trials, it is taken as a power of strength."""
    # Near zero, a divergence grows as the square.
    low, low_drift = strengths[0] / 1000, drifts[0] / 1000**2
    for high, drift in zip(strengths, drifts, strict=True):
        if not np.isfinite(drift) or low_drift >= tolerance:
            return low
        if drift >= tolerance:
            share = np.log(tolerance / low_drift) / np.log(drift / low_drift)
            return float(low * (high / low) ** share)
        low, low_drift = high, max(drift, 1e-12)
    return low
