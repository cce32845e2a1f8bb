"""The task `classification`: one class for each image. Its stats are a confusion matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.arrays import Flags, Floats, Rows, Stats, Targets
from iff_fcu_app.core.metrics import confusion_matrix, scores
from iff_fcu_app.core.tasks.task import Answers, Task


class Classification(Task):
    """A target is the number of a class, and a prediction has each class's probability."""

    objective = "iff_fcu_app.ml.tasks.classification:ClassificationObjective"
    titles = {"macro_f1": "Macro-F1"}
    annotation = "class"
    marks = "give one label"
    score_keys = ("score", "accuracy", "macro_f1", "balanced_accuracy")

    def blank(self, sides: tuple[int, ...]) -> NDArray[Any]:
        """Return one number, whatever the `sides`."""
        return np.zeros((), np.int64)

    def encode(self, annotation: str) -> NDArray[Any]:
        """Return the number of the class whose name is the `annotation`."""
        return np.array(self.classes.index(annotation))

    def classes_in(self, targets: Targets) -> Flags:
        """Return the one class of each of the `targets`."""
        return np.asarray(targets[:, None] == np.arange(len(self.classes)))

    def mark(self, targets: Targets, labels: Rows) -> Targets:
        """Return the `labels` in place of the `targets`."""
        return labels

    def counts(self, predicted: NDArray[Any], targets: Targets) -> Stats:
        """Return the confusion matrix of the `targets` and the most probable classes."""
        return confusion_matrix(targets, predicted.argmax(1), len(self.classes))

    def class_scores(self, counts: NDArray[Any]) -> dict[str, Floats]:
        """Return each class's sensitivity."""
        return {"sensitivity": 100 * np.diagonal(counts, axis1=-2, axis2=-1) / counts.sum(axis=-1)}

    def describe(self, predicted: NDArray[Any]) -> tuple[str, Floats]:
        """Return the most probable class, and the probabilities."""
        return self.classes[predicted.argmax()], predicted

    @property
    def score_name(self) -> str:
        """Nothing, since the errors and the effects are of the accuracy."""
        return ""

    def stats(self, predicted: NDArray[Any], targets: Targets) -> Stats:
        """Return the confusion matrix alone, since that tells the images and the cases too."""
        return self.counts(predicted, targets)

    def images(self, stats: Stats) -> int:
        """Return the sum of the matrix."""
        return int(stats.sum())

    def cases(self, stats: Stats) -> Rows:
        """Return the sums of its rows."""
        return np.asarray(stats.sum(axis=1))

    def figures(self, stats: NDArray[Any]) -> dict[str, Floats]:
        """Return each class's sensitivity."""
        with np.errstate(invalid="ignore"):
            return self.class_scores(stats)

    def overall(self, stats: Stats, classes: Sequence[int] | None = None) -> float | None:
        """Return the accuracy on the images of all `classes` or of some."""
        rows = slice(None) if classes is None else list(classes)
        if not (np.any(stats) and stats[rows].any()):
            return None
        return float(100 * np.diag(stats)[rows].sum() / stats[rows].sum())

    def scores(self, stats: Stats) -> dict[str, float]:
        """Return the accuracy, the balanced accuracy, and macro-F1, which is the `score` too."""
        found = scores(stats)
        return found | {"score": found["macro_f1"]} if found else {}

    def guessing(self, classes: int) -> float:
        """Return the balanced accuracy of guessing."""
        return 100 / classes

    def slopes(self, stats: Stats) -> NDArray[Any]:
        """Return how macro-F1 responds to one more image in each class, in points.

        The first row is what a right answer adds. The second is what an image takes away, once for its true
        class and once for its predicted class.
        """
        true = stats.sum(axis=1)
        totals = np.maximum(true + stats.sum(axis=0), 1)
        per_hit = 100 * (true > 0) / np.sum(true > 0) * 2 / totals
        return np.stack([per_hit, per_hit * np.diag(stats) / totals])

    def influence(self, slopes: NDArray[Any], answers: Answers, patient_of: Rows) -> Floats:
        """Return each patient's influence on macro-F1, by the delta method. Over all sites, they sum to 0."""
        per_hit, per_count = slopes
        labels, taken_for = np.hstack([[targets, predicted.argmax(1)] for predicted, targets in answers])
        by_image = per_hit[labels] * (labels == taken_for) - per_count[labels] - per_count[taken_for]
        return np.asarray(np.bincount(patient_of, by_image), np.float64)
