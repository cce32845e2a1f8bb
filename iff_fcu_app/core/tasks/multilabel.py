"""The task `multilabel`: any number of findings in each image."""

from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.arrays import Flags, Floats, Rows, Stats, Targets
from iff_fcu_app.core.metrics import auroc
from iff_fcu_app.core.tasks.task import Task

BINS = 512
# The inner edges of the histograms, as probabilities. The middle one is 0.5. Runs hold such histograms.
EDGES = 1 / (1 + np.exp(-4 * np.sinh(np.linspace(-2.5, 2.5, BINS - 1))))


class MultiLabel(Task):
    """A target has 0 or 1 for each class, and a prediction has each class's probability."""

    objective: ClassVar[str | type] = "iff_fcu_app.ml.tasks.multilabel:MultiLabelObjective"
    titles = {"auroc": "Macro-AUROC", "sensitivity": "Sensitivity", "specificity": "Specificity"}
    chance = 50
    annotation = "findings"
    marks = "report one finding"

    def blank(self, sides: tuple[int, ...]) -> NDArray[Any]:
        """Return the target of an image with no finding."""
        return np.zeros(len(self.classes), np.uint8)

    def encode(self, annotation: Collection[str]) -> NDArray[Any]:
        """Return 1 for each class that is among the findings in `annotation`."""
        return np.array([name in annotation for name in self.classes], np.uint8)

    def classes_in(self, targets: Targets) -> Flags:
        """Return the findings of each of the `targets`."""
        return targets > 0

    def mark(self, targets: Targets, labels: Rows) -> Targets:
        """Return the `targets` with the findings in `labels` added."""
        marked = targets.copy()
        marked[np.arange(len(targets)), labels] = 1
        return marked

    def counts(self, predicted: NDArray[Any], targets: Targets) -> Stats:
        """Return for each class a histogram of the images without it, and then one of those with it."""
        histogram_of = 2 * np.arange(len(self.classes)) + (targets > 0)
        cells = histogram_of * BINS + np.searchsorted(EDGES, predicted, side="right")
        return np.bincount(cells.ravel(), minlength=2 * BINS * len(self.classes)).reshape(-1, 2 * BINS)

    def class_scores(self, counts: NDArray[Any]) -> dict[str, Floats]:
        """Return each class's AUROC, and its sensitivity and specificity at a probability of 0.5."""
        histograms = counts.reshape(*counts.shape[:-1], 2, BINS)
        reported = 100 * histograms[..., BINS // 2 :].sum(axis=-1) / histograms.sum(axis=-1)
        return {
            "auroc": auroc(histograms),
            "sensitivity": reported[..., 1],
            "specificity": 100 - reported[..., 0],
        }
