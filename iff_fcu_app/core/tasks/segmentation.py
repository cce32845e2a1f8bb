"""The task `segmentation`: a class, or none, for each pixel of an image or each voxel of a volume."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.arrays import Flags, Floats, Rows, Stats, Targets
from iff_fcu_app.core.tasks.task import MILLION, Task

WIDER = 1 / 16  # how far a marked outline lies outside the true one, as a share of the shortest side


class Segmentation(Task):
    """A target is a mask, in which 0 is the background and the classes count from 1.

    A prediction has the probability of the background and of each class, in the shape (1 + classes, *sides).
    """

    objective: ClassVar[str | type] = "iff_fcu_app.ml.tasks.segmentation:SegmentationObjective"
    titles = {"dice": "Dice", "iou": "IoU", "specificity": "Specificity"}
    annotation = "mask"
    marks = "draw one class's outlines too wide"

    def blank(self, sides: tuple[int, ...]) -> NDArray[Any]:
        """Return a mask with nothing but background."""
        return np.zeros(sides, np.uint8)

    def encode(self, annotation: NDArray[np.uint8]) -> NDArray[Any]:
        """Return the mask `annotation`, which the decoder has resized and numbered."""
        return annotation

    def classes_in(self, targets: Targets) -> Flags:
        """Return the classes that each of the masks `targets` has a pixel of."""
        values = 1 + len(self.classes)
        sizes = [np.bincount(mask.ravel(), minlength=values) for mask in targets]
        return np.reshape(sizes, (-1, values))[:, 1:] > 0

    def mark(self, targets: Targets, labels: Rows) -> Targets:
        """Return the masks `targets`, in which the class in `labels` has grown into the background."""
        from scipy.ndimage import maximum_filter

        reach = max(1, round(WIDER * min(targets.shape[1:])))
        marked = targets.copy()
        for mask, label in zip(marked, labels, strict=True):
            mask[maximum_filter(mask == label + 1, 2 * reach + 1) & (mask == 0)] = label + 1
        return marked

    def counts(self, predicted: NDArray[Any], targets: Targets) -> Stats:
        """Return each class's cases, their sums of Dice and IoU, its other images, and false alarms."""
        values = 1 + len(self.classes)
        counts = np.zeros((len(self.classes), 5), np.int64)
        for mask, answer in zip(targets, predicted.argmax(1), strict=True):
            pairs = np.bincount((values * mask.astype(np.int64) + answer).ravel(), minlength=values**2)
            pairs = pairs.reshape(values, values)
            shared, true, drawn = np.diag(pairs)[1:], pairs.sum(axis=1)[1:], pairs.sum(axis=0)[1:]
            dice = np.rint(MILLION * 2 * shared / np.maximum(true + drawn, 1))
            iou = np.rint(MILLION * shared / np.maximum(true + drawn - shared, 1))
            counts += np.stack([true > 0, dice, iou, true == 0, (true == 0) & (drawn > 0)], 1).astype(
                np.int64
            )
        return counts

    def class_scores(self, counts: NDArray[Any]) -> dict[str, Floats]:
        """Return the means of Dice and IoU over a class's cases, and how many other images are left blank."""
        cases, dice, iou, others, false_alarms = np.moveaxis(counts, -1, 0)
        return {
            "dice": 100 * dice / MILLION / cases,
            "iou": 100 * iou / MILLION / cases,
            "specificity": 100 - 100 * false_alarms / others,
        }

    def describe(self, predicted: NDArray[Any]) -> tuple[str, Floats]:
        """Return the classes in the predicted mask, and each class's highest probability."""
        found = self.classes_in(predicted.argmax(0)[None])[0]
        names = [name for name, is_found in zip(self.classes, found, strict=True) if is_found]
        return "|".join(names), predicted[1:].reshape(len(self.classes), -1).max(axis=1)
