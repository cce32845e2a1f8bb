"""A task of your own: a number from 0 to 100 for each image, such as an ejection fraction."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from iff_fcu_app.extend import Objective, Task

Array = NDArray[Any]


class FractionObjective(Objective):
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, targets)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    # To the audit, each image is one choice: is the number below 50 or above?
    def logits(self, outputs: Tensor) -> Tensor:
        return torch.stack([torch.zeros_like(outputs), outputs], dim=2)

    def truth(self, targets: Tensor) -> Tensor:
        return (targets > 0.5).long()


class Fraction(Task):
    objective = FractionObjective
    titles = {"closeness": "Closeness"}  # 100 minus the mean absolute error
    chance = 75

    def blank(self, sides: tuple[int, ...]) -> Array:
        return np.zeros(1, np.float32)

    def encode(self, annotation: str) -> Array:
        if not 0 <= float(annotation) <= 100:
            raise ValueError(f"its label {annotation} is not from 0 to 100")
        return np.array([float(annotation) / 100])

    def classes_in(self, targets: Array) -> Array:
        return np.full((len(targets), 1), True)

    def mark(self, targets: Array, labels: Array) -> Array:
        return 1 - targets

    def counts(self, predicted: Array, targets: Array) -> Array:
        return np.array([[len(targets), np.rint(1e6 * np.abs(predicted - targets)).sum()]])

    def class_scores(self, counts: Array) -> dict[str, Array]:
        return {"closeness": 100 - counts[..., 1] / counts[..., 0] / 1e4}

    def describe(self, predicted: Array) -> tuple[str, Array]:
        return f"{100 * predicted[0]:.1f}", predicted
