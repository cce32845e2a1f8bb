"""Scores, in percent, from confusion matrices. Rows are true classes and columns are predictions."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

Confusion = list[list[int]]
# Site, then split.
Evaluation = Mapping[str, Mapping[str, Confusion]]


def confusion_matrix(labels: NDArray[np.int64], predictions: NDArray[np.int64], classes: int) -> Confusion:
    counts = np.bincount(labels * classes + predictions, minlength=classes**2)
    matrix: Confusion = counts.reshape(classes, classes).tolist()
    return matrix


def pooled(matrices: Iterable[ArrayLike]) -> NDArray[np.int64]:
    total: NDArray[np.int64] = np.sum([np.asarray(matrix) for matrix in matrices], axis=0)
    return total


def over_sites(evaluation: Evaluation, sites: Iterable[str], split: str) -> NDArray[np.int64]:
    return pooled(evaluation[site][split] for site in sites)


def scores(confusion: NDArray[np.int64]) -> dict[str, float]:
    """Empty if there is no image. As in scikit-learn, a class that never occurs does not count."""
    hits, true, predicted = np.diag(confusion), confusion.sum(axis=1), confusion.sum(axis=0)
    if not true.any():
        return {}
    seen = true + predicted > 0
    return {
        "accuracy": float(100 * hits.sum() / true.sum()),
        "macro_f1": float(100 * np.mean(2 * hits[seen] / (true + predicted)[seen])),
        "balanced_accuracy": float(100 * np.mean(hits[true > 0] / true[true > 0])),
    }


def paper_metrics(
    evaluation: Evaluation, sites: Collection[str], forgotten: Collection[str]
) -> dict[str, float]:
    """The test scores over `sites`, and the errors on the test, retained and forgotten images.

    A score that has no image to be measured on is left out.
    """
    matrices = {
        "error_test": [evaluation[site]["test"] for site in sites],
        "error_retain": [evaluation[site]["train"] for site in sites if site not in forgotten],
        "error_forget": [evaluation[site]["train"] for site in forgotten if site in sites],
    }
    errors = {name: 100 - scores(pooled(each))["accuracy"] for name, each in matrices.items() if np.any(each)}
    return scores(pooled(matrices["error_test"])) | errors
