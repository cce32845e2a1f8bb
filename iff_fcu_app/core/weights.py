"""Model weights as named NumPy arrays, and their average."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Weights = dict[str, NDArray[Any]]


def weighted_average(models: Sequence[Weights], weights: Sequence[float]) -> Weights:
    """Sum in float64, in the order given, and return each array in its own dtype."""
    total = sum(weights)
    average = {}
    for name, first in models[0].items():
        mean = np.zeros(first.shape)
        for model, weight in zip(models, weights, strict=True):
            mean += np.multiply(model[name], weight / total, dtype=np.float64)
        if not np.issubdtype(first.dtype, np.floating):
            np.rint(mean, out=mean)
        average[name] = mean.astype(first.dtype)
    return average


def find_fault(weights: Weights, like: Weights) -> str | None:
    """Why `weights` cannot stand in for `like`, if there is a reason."""
    if differing := weights.keys() ^ like.keys():
        return f"missing or extra arrays, such as {min(differing)}"
    for name, array in weights.items():
        if (array.shape, array.dtype) != (like[name].shape, like[name].dtype):
            return f"{name} as {array.dtype}{array.shape} instead of {like[name].dtype}{like[name].shape}"
        if diverged(array, like[name]):
            return f"NaN or infinite values in {name}, so its learning rate is probably too high"
    return None


def diverged(array: NDArray[Any], like: NDArray[Any]) -> bool:
    """A constant may be infinite, as in an attention mask."""
    return not (np.isfinite(array) | (array == like)).all()
