"""Model weights as named NumPy arrays, with their average and other arithmetic."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.errors import DivergedError, JobError

Weights = dict[str, NDArray[Any]]
Vector = NDArray[np.float64]
PIECE = 2**15  # how many numbers are summed at a time, so that they stay in the processor's cache


def weighted_average(models: Sequence[Weights], weights: Sequence[float]) -> Weights:
    """Return the average of `models`, in which each counts in proportion to its entry in `weights`.

    The sums run in float64 and in the order given. Each array is returned in its own dtype, so integers are
    rounded.
    """
    total = sum(weights)
    average = {}
    for name, first in models[0].items():
        arrays = [model[name].ravel() for model in models]
        flat = np.empty(first.size, first.dtype)
        for start in range(0, first.size, PIECE):
            piece = slice(start, start + PIECE)
            mean = np.zeros(len(flat[piece]))
            for array, weight in zip(arrays, weights, strict=True):
                mean += np.multiply(array[piece], weight / total, dtype=np.float64)
            flat[piece] = mean if np.issubdtype(first.dtype, np.floating) else np.rint(mean)
        average[name] = flat.reshape(first.shape)
    return average


def add_scaled(weights: Weights, change: Weights, strength: float) -> Weights:
    """Return `weights` plus `strength` times `change`. Arrays that the change lacks stay as they are."""
    return weights | {name: weights[name] + strength * step for name, step in change.items()}


def has_batch_norm(names: Iterable[str]) -> bool:
    """Return whether a model whose arrays have these `names` keeps running statistics, as BatchNorm does."""
    return any(name.endswith("running_mean") for name in names)


def copied(weights: Weights) -> Weights:
    """Return a writable copy of `weights`. The arrays of a message are read-only."""
    return {name: array.copy() for name, array in weights.items()}


def check_weights(weights: Weights, like: Weights, source: str) -> None:
    """Check that a returned model can stand in for the one that it came from.

    Args:
        weights: The model to check.
        like: The model whose names, shapes and dtypes it must have.
        source: Who returned the model, such as a site. The error's message begins with it.

    Raises:
        JobError: A name, a shape or a dtype differs.
        DivergedError: The model has gained NaN or infinite values, or negative variances.
    """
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
        if name.endswith("running_var") and (array < 0).any():
            raise DivergedError(f"{source} returned negative variances in {name}, which give NaN outputs.")


def in_dtypes_of(like: Weights, weights: Weights) -> Weights:
    """Return `weights` as contiguous arrays with the dtypes that they have in `like`.

    This undoes two side effects of arithmetic, which makes a counter a float and a 0-d array a scalar.
    """
    converted = {}
    with np.errstate(over="ignore", invalid="ignore"):  # check_weights reports such values
        for name, array in weights.items():
            dtype = like[name].dtype if name in like else None
            converted[name] = np.asarray(array, dtype, order="C")
    return converted


def diverged(array: NDArray[Any], like: NDArray[Any]) -> bool:
    """Return whether `array` has a NaN, or an infinite value that `like` does not have in the same place.

    A model's constants may be infinite, as in an attention mask.
    """
    finite = np.isfinite(array)
    if finite.all():
        return False
    return not (finite | (array == like)).all()


def flatten(weights: Weights, names: Sequence[str]) -> Vector:
    """Return the arrays of `weights` that have these `names`, in that order, as one float64 vector."""
    return np.concatenate([weights[name].ravel() for name in names], dtype=np.float64)


def unflatten(vector: Vector, names: Sequence[str], like: Weights) -> Weights:
    """Return the model `like`, with the arrays of `names` taken from `vector`. This undoes `flatten`."""
    ends = np.cumsum([like[name].size for name in names])
    weights = dict(like)
    with np.errstate(over="ignore"):  # check_weights reports such values
        for name, values in zip(names, np.split(vector, ends[:-1]), strict=True):
            weights[name] = values.reshape(like[name].shape).astype(like[name].dtype)
    return weights


def with_norm(vector: Vector, norm: float | np.floating[Any]) -> Vector:
    """Return `vector` scaled to the length `norm`. A zero vector has no direction, and stays zero."""
    length = np.linalg.norm(vector)
    return vector * (norm / length) if length else vector


def floating(weights: Weights) -> Weights:
    """Return those of the `weights` that are floating-point arrays, and so are no counters."""
    return {name: array for name, array in weights.items() if np.issubdtype(array.dtype, np.floating)}
