"""Stores and pools the sites' stats, and gives scores in percent.

Stats have a row of counts for each class. In classification they are a confusion matrix, whose rows are the
true classes and whose columns are the predictions.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BeforeValidator, PlainSerializer

from iff_fcu_app.core.arrays import Floats, Stats

if TYPE_CHECKING:
    from iff_fcu_app.core.tasks.task import Task

MOST_DENSE_COLUMNS = 30
Confusion = list[list[int]]
# A model's stats, by site and then by split.
Evaluation = Mapping[str, Mapping[str, Confusion]]


def _as_stored(matrix: Confusion) -> Confusion | dict[str, Any]:
    """Return a large matrix as its cells that are not 0, each under "ROW,COLUMN"."""
    if not matrix or len(matrix[0]) <= MOST_DENSE_COLUMNS:
        return matrix
    cells = {f"{row},{column}": matrix[row][column] for row, column in np.argwhere(matrix).tolist()}
    return {"classes": len(matrix), "columns": len(matrix[0]), "cells": cells}


def _from_stored(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    matrix = [[0] * (stored.get("columns") or stored["classes"]) for _ in range(stored["classes"])]
    for place, count in stored["cells"].items():
        row, column = map(int, place.split(","))
        matrix[row][column] = count
    return matrix


# The type of stats in a run folder's records.
StoredConfusion = Annotated[
    Confusion, BeforeValidator(_from_stored), PlainSerializer(_as_stored, when_used="json")
]


def confusion_matrix(labels: NDArray[np.int64], predictions: NDArray[np.int64], classes: int) -> Stats:
    """Return the confusion matrix of true `labels` against `predictions`, for a number of `classes`."""
    return np.bincount(labels * classes + predictions, minlength=classes**2).reshape(classes, classes)


def pooled(matrices: Iterable[ArrayLike]) -> NDArray[np.int64]:
    """Return the sum of the stats in `matrices`."""
    total: NDArray[np.int64] = np.sum([np.asarray(matrix) for matrix in matrices], axis=0)
    return total


def over_sites(evaluation: Evaluation, sites: Iterable[str], split: str) -> NDArray[np.int64]:
    """Return the stats of one `split`, summed over some `sites` of an `evaluation`."""
    return pooled(evaluation[site][split] for site in sites)


def split_to_judge_by(evaluation: Evaluation, sites: Iterable[str]) -> str:
    """Return `validation`, or `train` if the `sites` have no such image. The test images decide nothing."""
    return "validation" if over_sites(evaluation, sites, "validation").any() else "train"


def scores(confusion: NDArray[np.int64]) -> dict[str, float]:
    """Return the accuracy, macro-F1 and balanced accuracy of `confusion`, or nothing if it has no image.

    The means are over the classes that the images truly have. A class that is only predicted does not count,
    so that every model is scored on the same classes.
    """
    if not np.any(confusion):
        return {}
    hits = np.diag(confusion)
    true = confusion.sum(axis=1)
    predicted = confusion.sum(axis=0)
    occurs = true > 0
    return {
        "accuracy": float(100 * hits.sum() / true.sum()),
        "macro_f1": float(100 * np.mean(2 * hits[occurs] / (true + predicted)[occurs])),
        "balanced_accuracy": float(100 * np.mean(hits[occurs] / true[occurs])),
    }


def auroc(histograms: NDArray[Any]) -> Floats:
    """Return the AUROC of each pair of `histograms`, of which the second has a class's own images.

    Two images in one bin count as half a success.
    """
    others, own = histograms[..., 0, :].astype(np.float64), histograms[..., 1, :]
    below = np.cumsum(others, axis=-1) - others / 2
    return np.asarray(100 * (own * below).sum(axis=-1) / (own.sum(axis=-1) * others.sum(axis=-1)))


def paper_metrics(
    task: "Task",
    evaluation: Evaluation,
    sites: Collection[str],
    forgotten: Collection[str],
    central: Confusion | None = None,
    removed_classes: Collection[int] = (),
) -> dict[str, float]:
    """Return the test scores, and the IFF-FCU paper's errors on the test, retain and forget images.

    A score that has no image to be measured on is left out.

    Args:
        task: The run's task.
        evaluation: One model's stats.
        sites: The sites to count, including any leaving ones.
        forgotten: The leaving sites. The other sites' training images are the retain set.
        central: The model's stats on a central test set, which stands for the sites' test images.
        removed_classes: The numbers of the classes that leave. With any, the test score is also given for
            those classes and for the others.
    """
    test = pooled([central] if central else [evaluation[site]["test"] for site in sites])
    matrices: dict[str, list[ArrayLike]] = {
        "error_test": [test],
        "error_retain": [evaluation[site]["train"] for site in sites if site not in forgotten],
        "error_forget": [evaluation[site]["train"] for site in forgotten if site in sites],
    }
    figures = task.scores(test)
    for name, site_matrices in matrices.items():
        if (score := task.overall(pooled(site_matrices))) is not None:
            figures[name] = 100 - score
    if removed_classes and np.any(test):
        retained = [number for number in range(len(test)) if number not in removed_classes]
        for name, classes in (
            ("accuracy_forgotten", sorted(removed_classes)),
            ("accuracy_retained", retained),
        ):
            if (score := task.overall(test, classes)) is not None:
                figures[name] = score
    return figures
