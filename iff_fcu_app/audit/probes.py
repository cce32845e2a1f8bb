"""What a site computes from models' outputs on its own images. docs/audit.md gives the formulas."""

from collections.abc import Callable, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp, rel_entr, softmax

Floats = NDArray[np.floating[Any]]
Labels = NDArray[np.int64]


def confidence(logits: Floats, labels: Labels) -> Floats:
    """Log p - log(1 - p) for the true class. Unlike p itself, it does not saturate."""
    rows, others = np.arange(len(labels)), logits.astype(np.float64)
    true = others[rows, labels]
    others[rows, labels] = -np.inf
    phi: Floats = true - logsumexp(others, axis=1)
    return phi


class MembershipAttack:
    """Tells members from held-out images by a score, within each class, so that class shares give nothing."""

    def __init__(self, labels: Labels, is_member: NDArray[np.bool_]) -> None:
        rows = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        pairs = [(each[is_member[each]], each[~is_member[each]]) for each in rows]
        self._classes = [(members, others) for members, others in pairs if len(members) and len(others)]
        self._n, self._m = np.reshape([list(map(len, pair)) for pair in self._classes], (-1, 2)).T
        self.members, self.held_out = int(self._n.sum()), int(self._m.sum())
        # Each class by the inverse of its variance when nothing leaks (van Elteren's weights).
        self._precision = 12 * self._n * self._m / (self._n + self._m + 1)

    @property
    def error(self) -> float:
        """The AUC's standard error when nothing leaks."""
        return float(100 / np.sqrt(self._precision.sum()))

    def auc(self, scores: Floats) -> float:
        shares = []
        for members, others in self._classes:
            ranked = np.sort(scores[others])
            below = np.searchsorted(ranked, scores[members]) + np.searchsorted(
                ranked, scores[members], "right"
            )
            shares.append(below.mean() / 2 / len(others))
        return float(100 * np.average(shares, weights=self._precision))


def js_divergence(logits: Floats, other: Floats) -> Floats:
    """For each image, in percent of its largest possible value."""
    p, q = (softmax(each.astype(np.float64), axis=1) for each in (logits, other))
    middle = (p + q) / 2
    divergence: Floats = (rel_entr(p, middle) + rel_entr(q, middle)).sum(axis=1) * 50 / np.log(2)
    return divergence


def cka(features: Floats, other: Floats) -> float:
    """Linear centred kernel alignment, in percent. Constant features resemble nothing."""
    x, y = (each - each.mean(axis=0, dtype=np.float64) for each in (features, other))
    if x.shape[1] > len(x):  # the same value, from the smaller matrices
        gram_x, gram_y = x @ x.T, y @ y.T
        shared = np.sum(gram_x * gram_y)
    else:
        gram_x, gram_y, shared = x.T @ x, y.T @ y, np.sum((y.T @ x) ** 2)
    return float(100 * shared / (np.linalg.norm(gram_x) * np.linalg.norm(gram_y) or 1))


def pairwise_means(outputs: Sequence[Floats], compare: Callable[[Floats, Floats], float]) -> list[float]:
    """Each model's mean comparison with the others. Empty for a single model."""
    count = len(outputs)
    pairs = {(i, j): compare(outputs[i], outputs[j]) for i, j in combinations(range(count), 2)}
    return [fmean(value for pair, value in pairs.items() if i in pair) for i in range(count) if pairs]
