"""The probes that a site computes from models' outputs on its own images. docs/audit.md describes each."""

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
    """Return log p - log(1 - p) for each image, where p is the probability of its true class.

    Unlike p itself, this value does not saturate.

    Args:
        logits: A model's outputs, with one row for each image.
        labels: The images' true classes.
    """
    rows = np.arange(len(labels))
    other_logits = logits.astype(np.float64)  # a copy
    true_logits = other_logits[rows, labels]
    other_logits[rows, labels] = -np.inf
    log_odds: Floats = true_logits - logsumexp(other_logits, axis=1)
    return log_odds


class MembershipAttack:
    """Membership inference, which tries to tell training images (members) from held-out images by a score.

    Images are compared only within their class, so that the classes' shares give nothing away. A class that
    lacks either members or held-out images is left out.

    Args:
        labels: The images' true classes.
        is_member: Whether the model was trained on each image.

    Attributes:
        members: The number of members in the classes that are compared.
        held_out: The number of held-out images in those classes.
    """

    def __init__(self, labels: Labels, is_member: NDArray[np.bool_]) -> None:
        self._classes = []  # for each class, the rows of its members and the rows of its held-out images
        for label in np.unique(labels):
            rows = np.flatnonzero(labels == label)
            members = rows[is_member[rows]]
            held_out = rows[~is_member[rows]]
            if len(members) and len(held_out):
                self._classes.append((members, held_out))

        member_counts = np.array([len(members) for members, _ in self._classes])
        held_out_counts = np.array([len(held_out) for _, held_out in self._classes])
        self.members = int(member_counts.sum())
        self.held_out = int(held_out_counts.sum())
        # A class is weighted by the inverse of its AUC's variance when nothing leaks (van Elteren's weights).
        self._precision = 12 * member_counts * held_out_counts / (member_counts + held_out_counts + 1)

    @property
    def error(self) -> float:
        """The AUC's standard error when nothing leaks, in points."""
        return float(100 / np.sqrt(self._precision.sum()))

    def auc(self, scores: Floats) -> float:
        """Return the area under the ROC curve (AUC) for the images' `scores`, in percent.

        That is the chance that a member scores higher than a held-out image of its class. 50 is guessing.
        """
        class_aucs = []
        for members, held_out in self._classes:
            ranked = np.sort(scores[held_out])
            lower = np.searchsorted(ranked, scores[members])
            lower_or_tied = np.searchsorted(ranked, scores[members], "right")
            class_aucs.append((lower + lower_or_tied).mean() / 2 / len(held_out))  # a tie counts as half
        return float(100 * np.average(class_aucs, weights=self._precision))


def js_divergence(logits: Floats, other: Floats) -> Floats:
    """Return the Jensen-Shannon divergence between one model's `logits` and the `other` model's.

    There is one value for each image, in percent of the largest possible divergence, which is 1 bit.
    """
    p = softmax(logits.astype(np.float64), axis=1)
    q = softmax(other.astype(np.float64), axis=1)
    middle = (p + q) / 2
    divergence: Floats = (rel_entr(p, middle) + rel_entr(q, middle)).sum(axis=1) * 50 / np.log(2)
    return divergence


def cka(features: Floats, other: Floats) -> float:
    """Return how alike one model's `features` and the `other` model's are on the same images, in percent.

    The measure is linear centred kernel alignment (CKA). Constant features resemble nothing, and give 0.
    """
    x = features - features.mean(axis=0, dtype=np.float64)
    y = other - other.mean(axis=0, dtype=np.float64)
    # Both branches give the same value. The one with the smaller matrices is taken.
    if x.shape[1] > len(x):
        gram_x = x @ x.T
        gram_y = y @ y.T
        shared = np.sum(gram_x * gram_y)
    else:
        gram_x = x.T @ x
        gram_y = y.T @ y
        shared = np.sum((y.T @ x) ** 2)
    norms = np.linalg.norm(gram_x) * np.linalg.norm(gram_y)
    return float(100 * shared / (norms or 1))


def pairwise_means(outputs: Sequence[Floats], compare: Callable[[Floats, Floats], float]) -> list[float]:
    """Return each model's mean comparison with the other models, or an empty list for a single model.

    Args:
        outputs: Each model's outputs on the same images.
        compare: Takes two models' outputs. It must be symmetric, since each pair is compared only once.
    """
    if len(outputs) < 2:
        return []
    values_by_model: list[list[float]] = [[] for _ in outputs]
    for first, second in combinations(range(len(outputs)), 2):
        value = compare(outputs[first], outputs[second])
        values_by_model[first].append(value)
        values_by_model[second].append(value)
    return [fmean(values) for values in values_by_model]
