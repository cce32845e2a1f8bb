"""The task `detection`: a box and a class for each object in an image."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.arrays import Flags, Floats, Rows, Stats, Targets
from iff_fcu_app.core.tasks.task import Task

MAX_BOXES = 300  # in one image
CORNERS, LABEL, CONFIDENCE = slice(0, 4), 4, 5  # the columns of a box. Only a predicted one has the last
PADDING = -1  # in place of a label
LEAST_IOU = 0.5
BINS = 500  # of the confidence. Runs hold such histograms
RECALLS = np.linspace(0, 1, 101)  # at which COCO takes the precision

# An object's class, and its left, top, right and bottom edges as shares of the image's width and height.
Box = tuple[str, float, float, float, float]


class Detection(Task):
    """A target has `MAX_BOXES` rows of four edges and a label. A prediction's rows also have a confidence."""

    objective: ClassVar[str | type] = "iff_fcu_app.ml.tasks.detection:DetectionObjective"
    titles = {"ap": "mAP", "sensitivity": "Sensitivity", "precision": "Precision"}
    annotation = "boxes"
    marks = "overlook the objects of one class"

    def blank(self, sides: tuple[int, ...]) -> NDArray[Any]:
        """Return the target of an image with no object."""
        target = np.zeros((MAX_BOXES, 5), np.float32)
        target[:, LABEL] = PADDING
        return target

    def encode(self, annotation: Sequence[Box]) -> NDArray[Any]:
        """Return the boxes in `annotation`, padded. They are sorted, so their order in a file has no say."""
        if len(annotation) > MAX_BOXES:
            raise ValueError(
                f"it has {len(annotation):,} boxes, over the limit of {MAX_BOXES}; cut it into tiles"
            )
        target = self.blank(())
        for row, (name, *edges) in enumerate(sorted(annotation)):
            target[row] = (*edges, self.classes.index(name))
        return target

    def classes_in(self, targets: Targets) -> Flags:
        """Return the classes that each of the `targets` has a box of."""
        return np.asarray((targets[:, :, LABEL, None] == np.arange(len(self.classes))).any(axis=1))

    def mark(self, targets: Targets, labels: Rows) -> Targets:
        """Return the `targets` without the boxes of the class in `labels`."""
        marked = targets.copy()
        marked[targets[:, :, LABEL] == labels[:, None]] = (0, 0, 0, 0, PADDING)
        return marked

    def counts(self, predicted: NDArray[Any], targets: Targets) -> Stats:
        """Return each class's true boxes, and then its false alarms and its hits, from the surest down."""
        counts = np.zeros((len(self.classes), 1 + 2 * BINS), np.int64)
        for found, true in zip(predicted, targets, strict=True):
            found, true = found[found[:, LABEL] != PADDING], true[true[:, LABEL] != PADDING]
            found = found[np.argsort(-found[:, CONFIDENCE], kind="stable")]
            bins = np.minimum((1 - found[:, CONFIDENCE]) * BINS, BINS - 1).astype(np.int64)
            np.add.at(counts, (true[:, LABEL].astype(np.int64), 0), 1)
            np.add.at(counts, (found[:, LABEL].astype(np.int64), 1 + BINS * _hits(found, true) + bins), 1)
        return counts

    def class_scores(self, counts: NDArray[Any]) -> dict[str, Floats]:
        """Return each class's average precision, and its sensitivity and precision at a confidence of 0.5."""
        true = counts[..., :1]
        false_alarms, hits = (np.cumsum(half, axis=-1) for half in np.split(counts[..., 1:], 2, axis=-1))
        recall, precision = hits / true, hits / (hits + false_alarms)
        # The best precision at this recall or a higher one. It is 0 beyond the highest recall.
        best = np.maximum.accumulate(np.nan_to_num(precision)[..., ::-1], axis=-1)[..., ::-1]
        reached = np.searchsorted(RECALLS, np.nan_to_num(recall), side="right")
        average = (np.diff(reached, axis=-1, prepend=0) * best).sum(axis=-1) / len(RECALLS)
        return {
            "ap": np.where(true[..., 0] > 0, 100 * average, np.nan),
            "sensitivity": 100 * recall[..., BINS // 2 - 1],
            "precision": 100 * precision[..., BINS // 2 - 1],
        }

    def describe(self, predicted: NDArray[Any]) -> tuple[str, Floats]:
        """Return the classes with a confidence of 0.5 or more, and each class's highest confidence."""
        is_of_class = predicted[:, LABEL, None] == np.arange(len(self.classes))
        return super().describe((is_of_class * predicted[:, CONFIDENCE, None]).max(axis=0))


def _hits(found: NDArray[Any], true: NDArray[Any]) -> Flags:
    """Return which of the `found` boxes hit a `true` one. Each in turn takes the nearest free one."""
    hits = np.full(len(found), False)
    overlaps = _iou(found[:, None, CORNERS], true[None, :, CORNERS]) * (
        found[:, None, LABEL] == true[:, LABEL]
    )
    for row in np.flatnonzero((overlaps >= LEAST_IOU).any(axis=1)):
        nearest = overlaps[row].argmax()
        if overlaps[row, nearest] >= LEAST_IOU:
            hits[row], overlaps[:, nearest] = True, 0
    return hits


def _iou(first: NDArray[Any], second: NDArray[Any]) -> Floats:
    """Return the intersection over the union of the boxes `first` and `second`, which are broadcast."""
    start, end = np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:])
    shared = (end - start).clip(0).prod(axis=-1, dtype=np.float64)
    areas = sum((box[..., 2:] - box[..., :2]).prod(axis=-1, dtype=np.float64) for box in (first, second))
    return np.asarray(shared / (areas - shared))
