"""Model weights as named NumPy arrays, and their average."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.errors import DivergedError, JobError

Weights = dict[str, NDArray[Any]]
Vector = NDArray[np.float64]
PIECE = 2**15  # numbers that are summed at a time, so that they stay in the cache


def weighted_average(models: Sequence[Weights], weights: Sequence[float]) -> Weights:
    """Sum in float64, in the order given, and return each array in its own dtype."""
    total = sum(weights)
    average = {}
    for name, first in models[0].items():
        arrays, flat = [model[name].ravel() for model in models], np.empty(first.size, first.dtype)
        for piece in (slice(start, start + PIECE) for start in range(0, first.size, PIECE)):
            mean = np.zeros(len(flat[piece]))
            for array, weight in zip(arrays, weights, strict=True):
                mean += np.multiply(array[piece], weight / total, dtype=np.float64)
            flat[piece] = mean if np.issubdtype(first.dtype, np.floating) else np.rint(mean)
        average[name] = flat.reshape(first.shape)
    return average


def add_scaled(weights: Weights, change: Weights, strength: float) -> Weights:
    return weights | {name: weights[name] + strength * step for name, step in change.items()}


def copied(weights: Weights) -> Weights:
    """Those of a message are read-only."""
    return {name: array.copy() for name, array in weights.items()}


def check_weights(weights: Weights, like: Weights, source: str) -> None:
    """Raises if `weights` cannot stand in for `like`."""
    if differing := weights.keys() ^ like.keys():
        raise JobError(f"{source} returned missing or extra arrays, such as {min(differing)}.")
    for name, array in weights.items():
        if (array.shape, array.dtype) != (like[name].shape, like[name].dtype):
            raise JobError(
                f"{source} returned {name} as {array.dtype}{array.shape} "
                f"instead of {like[name].dtype}{like[name].shape}."
            )
        if diverged(array, like[name]):
            raise DivergedError(
                f"{source} returned NaN or infinite values in {name}, "
                "so its learning rate is probably too high."
            )


def in_dtypes_of(like: Weights, weights: Weights) -> Weights:
    """Arithmetic makes a counter a float, and a 0-d array a scalar."""
    with np.errstate(over="ignore", invalid="ignore"):  # check_weights tells of it
        return {n: np.asarray(a, like[n].dtype if n in like else None, order="C") for n, a in weights.items()}


def diverged(array: NDArray[Any], like: NDArray[Any]) -> bool:
    """A constant may be infinite, as in an attention mask."""
    return not ((finite := np.isfinite(array)).all() or (finite | (array == like)).all())


def flatten(weights: Weights, names: Sequence[str]) -> Vector:
    return np.concatenate([weights[name].ravel() for name in names], dtype=np.float64)


def unflatten(vector: Vector, names: Sequence[str], like: Weights) -> Weights:
    """`like`, with the arrays of `names` taken from `vector`."""
    parts = np.split(vector, np.cumsum([like[name].size for name in names])[:-1])
    with np.errstate(over="ignore"):  # check_weights tells of it
        return like | {
            name: part.reshape(like[name].shape).astype(like[name].dtype)
            for name, part in zip(names, parts, strict=True)
        }


def with_norm(vector: Vector, norm: float | np.floating[Any]) -> Vector:
    """A zero vector has no direction, and stays zero."""
    own = np.linalg.norm(vector)
    return vector * (norm / own) if own else vector
