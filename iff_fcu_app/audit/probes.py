"""The probes that a site computes from models' outputs on its own images. docs/audit.md describes each.

The probes of the canaries, the marker and membership take one score for each image, which is higher if the
model is surer of a label. `image_confidence` and `pull` give that score for any task, from the logits of the
task's units, which have the shape (n, units, choices).
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp, rel_entr, softmax

from iff_fcu_app.audit.checks import FALSE_POSITIVE_RATE
from iff_fcu_app.core.arrays import Flags

Floats = NDArray[np.floating[Any]]
Labels = NDArray[np.int64]
MOST_UNITS = 256  # of one image, on which two models are compared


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


def image_confidence(logits: Floats, truth: Labels) -> Floats:
    """Return how sure a model is of each image's `truth`, given the `logits` of its units.

    This is the `confidence` of one unit with the units' mean loss. The background's units together count as
    much as all others, since there are often far more of them.
    """
    odds = _of_units(logits, truth)
    if truth.shape[1] == 1:
        return odds[:, 0]
    is_background = truth == 0
    background = is_background.sum(axis=1, keepdims=True)
    weights = 1 / np.where(is_background, background, truth.shape[1] - background)
    loss = np.average(np.logaddexp(0, -odds), axis=1, weights=weights).clip(np.finfo(float).tiny)
    return np.asarray(-loss - np.log(-np.expm1(-loss)))


def pull(logits: Floats, truth: Labels, wrong: Labels) -> Floats:
    """Return each image's mean `confidence` in the `wrong` choices that differ from the `truth`, or 0."""
    differs = wrong != truth
    odds = np.zeros(truth.shape)
    odds[differs] = confidence(logits[differs], wrong[differs])
    return np.asarray(odds.sum(axis=1) / np.maximum(differs.sum(axis=1), 1))


def fires(logits: Floats, truth: Labels, wrong: Labels) -> Flags:
    """Return whether the model takes most of each image's `wrong` choices that differ from the `truth`."""
    differs = wrong != truth
    return np.asarray((differs & (logits.argmax(axis=2) == wrong)).sum(axis=1) > differs.sum(axis=1) / 2)


def sampled_units(truth: Labels, random: np.random.Generator) -> Labels:
    """Return the positions of `MOST_UNITS` units of each image, or all if it has no more.

    Half of them are the background's, and half the others', as far as the `truth` has both.
    """
    if truth.shape[1] <= MOST_UNITS:
        return np.tile(np.arange(truth.shape[1]), (len(truth), 1))
    samples = []
    for row in truth:
        kinds = [units for units in (np.flatnonzero(row == 0), np.flatnonzero(row)) if len(units)]
        samples.append(np.concatenate([random.choice(units, MOST_UNITS // len(kinds)) for units in kinds]))
    return np.array(samples)


def _of_units(logits: Floats, choices: Labels) -> Floats:
    return confidence(logits.reshape(choices.size, -1), choices.ravel()).reshape(choices.shape)


def percentiles(values: Floats) -> Floats:
    """Return the rank of each of the `values` as a share, from 0 to 1. Tied values share their mean rank."""
    ranked = np.sort(values)
    ranks: Floats = (np.searchsorted(ranked, values) + np.searchsorted(ranked, values, "right")) / 2
    return ranks / len(values)


def sign_flip_z(terms: Floats) -> float:
    """Return the z score of the sum of `terms`, if by chance a fair coin would give each its sign.

    Given the terms' sizes, the sum then has a mean of 0, and the sum of their squares as its variance. That
    holds however alike the images are, since each image has coins of its own.
    """
    return float(terms.sum() / (np.sqrt(np.sum(terms**2)) or 1))


def noise_z(planted: Floats, mirrored: Floats, chances: Floats) -> float:
    """Return the z score of a model's preference for the noise that was trained on.

    This is a signed-rank test that gives more weight to images that are hard or often drawn, since those
    change a model most. Swapping an image's two scores changes only its term's sign, so the null holds.

    Args:
        planted: Each image's score with its noise.
        mirrored: Its score with the mirror image of that noise.
        chances: How often the training draws each image, on any scale.
    """
    difference = planted - mirrored
    hardness = percentiles(-(planted + mirrored))
    return sign_flip_z(np.sign(difference) * percentiles(np.abs(difference)) * hardness * chances)


def twins_z(scores: Floats, mislabelled: Flags) -> float:
    """Return the z score of a model's preference for the wrong labels that were trained on.

    Args:
        scores: Each twin's score for its wrong label.
        mislabelled: Whether the twin's coin had it trained with that label.
    """
    return sign_flip_z(np.where(mislabelled, 1, -1) * (percentiles(scores) - 0.5))


def texture_margin(planted: Floats, unplanted: Sequence[Floats]) -> tuple[float, float]:
    """Return how much more the marker's texture raises its label's score than others do, and its error.

    All textures are drawn alike, so to a model that never saw the site the marker's is one among the others,
    and the margin over its standard error follows Student's t. A change in a class's bias moves all textures
    together, and so hides nothing. Both values are in units of the scores' spread between images, so that
    they can be compared between models.

    Args:
        planted: Each image's score for the marker's label, with the marker's texture on it.
        unplanted: The same scores with each texture that was never planted.
    """
    others = np.mean(unplanted, axis=1)
    error = others.std(ddof=1) * np.sqrt(1 + 1 / len(others))
    scale = np.std(unplanted, axis=1).mean() or 1
    return float((planted.mean() - others.mean()) / scale), float(error / scale)


class MembershipAttack:
    """Membership inference, which tries to tell training patients (members) from held-out ones by a score.

    A patient's images are not independent, so the patient is the unit. Patients are compared only within
    their class, so that the classes' shares give nothing away. A class that lacks either members or held-out
    patients is left out.

    Args:
        labels: The images' true classes. A patient has the class of their first image.
        is_member: Whether the model was trained on each image.
        groups: A number for each image's patient.

    Attributes:
        members: The number of training images in the classes that are compared.
        held_out: The number of held-out images in those classes.
        patients: The number of their training patients or of their held-out patients, whichever is smaller.
    """

    def __init__(self, labels: Labels, is_member: Flags, groups: Labels) -> None:
        self._labels = labels
        self._is_member = is_member
        _, first_rows, self._patient_of, self._sizes = np.unique(
            2 * groups + is_member, return_index=True, return_inverse=True, return_counts=True
        )
        self._classes = []  # for each class, its member patients and its held-out patients
        for label in np.unique(labels):
            patients = np.flatnonzero(labels[first_rows] == label)
            trained = is_member[first_rows[patients]]
            if trained.any() and not trained.all():
                self._classes.append((patients[trained], patients[~trained]))

        self.members = sum(int(self._sizes[members].sum()) for members, _ in self._classes)
        self.held_out = sum(int(self._sizes[held_out].sum()) for _, held_out in self._classes)
        member_counts = np.array([len(members) for members, _ in self._classes])
        held_out_counts = np.array([len(held_out) for _, held_out in self._classes])
        self._patient_counts = int(member_counts.sum()), int(held_out_counts.sum())
        self.patients = min(self._patient_counts)
        # A class is weighted by the inverse of its AUC's variance when nothing leaks (van Elteren's weights).
        self._precision = 12 * member_counts * held_out_counts / (member_counts + held_out_counts + 1)

    @property
    def error(self) -> float:
        """The AUC's standard error when nothing leaks, in points. It is that of permuting the patients."""
        return float(100 / np.sqrt(self._precision.sum()))

    def auc(self, scores: Floats) -> float:
        """Return the area under the ROC curve (AUC) for the images' `scores`, in percent.

        That is the chance that a member scores higher than a held-out patient of its class. 50 is guessing.
        """
        by_patient = np.bincount(self._patient_of, self._percentiles_in_class(scores)) / self._sizes
        class_aucs = []
        for members, held_out in self._classes:
            ranked = np.sort(by_patient[held_out])
            lower = np.searchsorted(ranked, by_patient[members])
            lower_or_tied = np.searchsorted(ranked, by_patient[members], "right")
            class_aucs.append((lower + lower_or_tied).mean() / 2 / len(held_out))  # a tie counts as half
        return float(100 * np.average(class_aucs, weights=self._precision))

    @property
    def exposed_error(self) -> float:
        """The standard error of `exposed` when nothing leaks, in points."""
        variance = FALSE_POSITIVE_RATE * (100 - FALSE_POSITIVE_RATE)
        return float(np.sqrt(sum(variance / count for count in self._patient_counts)))

    def exposed(self, scores: Floats) -> float:
        """Return the percentage of training images whose `scores` beat nearly all held-out images' scores.

        This is the true positive rate at `FALSE_POSITIVE_RATE`. It shows a few badly exposed images, which
        hardly move the AUC.
        """
        in_class = self._percentiles_in_class(scores)
        threshold = np.percentile(in_class[~self._is_member], 100 - FALSE_POSITIVE_RATE, method="higher")
        return float(100 * np.mean(in_class[self._is_member] > threshold))

    def _percentiles_in_class(self, scores: Floats) -> Floats:
        in_class = np.empty(len(scores))
        for label in np.unique(self._labels):
            rows = self._labels == label
            in_class[rows] = percentiles(scores[rows])
        return in_class


def js_divergence(logits: Floats, other: Floats) -> Floats:
    """Return the Jensen-Shannon divergence between one model's `logits` and the `other` model's.

    There is one value for each image, in percent of the largest possible divergence, which is 1 bit. It is
    the mean over the image's units, if the logits have an axis of those.
    """
    p = softmax(logits.astype(np.float64), axis=-1)
    q = softmax(other.astype(np.float64), axis=-1)
    middle = (p + q) / 2
    divergence = (rel_entr(p, middle) + rel_entr(q, middle)).sum(axis=-1) * 50 / np.log(2)
    return np.asarray(divergence.reshape(len(logits), -1).mean(axis=1))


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
