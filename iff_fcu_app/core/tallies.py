"""The histograms and counts from which `evaluate` works out its scores. They add up over sites.

Each is made once for the patients as they are, and once for each of many resamples. In a resample, every
patient counts a Poisson-distributed number of times, which is a bootstrap that each site can draw by itself.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.arrays import Floats, Rows

RESAMPLES = 400
FINE_BINS, COARSE_BINS, CONFIDENCE_BINS = 4096, 64, 10
# The inner edges of the fine bins, in standard deviations of a class's log-odds. They reach out to 10.
EDGES = 0.6 * np.sinh(np.linspace(-3.5, 3.5, FINE_BINS - 1))
PATIENTS_AT_ONCE = 4096
EVERYONE = ("", "")  # in place of a column and a subgroup
MOST_VALUES = 30  # of a column that forms subgroups
MOST_HISTOGRAMS = 1000  # classes times subgroups, each of which takes 240 kB for each model
MOST_WIDE_HISTOGRAMS = 250  # the same outside classification, where each can take 1.6 MB


@dataclass(frozen=True)
class Sums:
    """Arrays that a site sends, and that add up over sites."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))

    def to_bytes(self) -> bytes:
        """Return the arrays as they are sent."""
        file = io.BytesIO()
        np.savez_compressed(file, **vars(self))
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Return the arrays that were sent as `content`."""
        with np.load(io.BytesIO(content)) as arrays:
            return cls(**arrays)


@dataclass(frozen=True)
class Tally(Sums):
    """What one model has answered for some images.

    In the last three arrays, the first row is for the patients as they are, and the others are the resamples.

    Attributes:
        patients: The number of patients, and then the numbers of those with an image of each class.
        fine: By class, a histogram of the log-odds of the other classes' images, and one of its own images.
        coarse: The same with fewer bins.
        answers: By class, the numbers of the other classes' images, and of its own, that are taken for it.
        confidence: By the probability of the answer, the sums of the images, of the right answers, of that
            probability, and of the squared error of all probabilities.
    """

    patients: Rows
    fine: NDArray[np.int32]
    coarse: NDArray[np.int32]
    answers: NDArray[np.int32]
    confidence: Floats

    @property
    def images(self) -> int:
        """The number of images."""
        return int(self.fine[0].sum())


def log_probabilities(logits: NDArray[Any]) -> Floats:
    """Return the logarithm of the softmax of `logits`, in float64."""
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.logaddexp.reduce(shifted, axis=1, keepdims=True))


def log_odds(logits: NDArray[Any]) -> Floats:
    """Return the log-odds of each class against all others. They order images as its probability does."""
    logs = log_probabilities(logits)
    is_top = np.arange(logs.shape[1]) == logs.argmax(axis=1)[:, None]
    others = np.where(is_top, -np.inf, logs)
    # One minus the top probability would round to 0.
    rest = np.where(is_top, np.logaddexp.reduce(others, axis=1, keepdims=True), np.log1p(-np.exp(others)))
    return np.asarray(logs - rest)


def moments(logits: NDArray[Any]) -> Floats:
    """Return for each class the number, the sum and the sum of squares of the log-odds of `logits`."""
    odds = log_odds(logits)
    return np.stack([np.full(odds.shape[1], len(odds)), odds.sum(axis=0), (odds**2).sum(axis=0)])


def scale_of(summed_moments: Floats) -> Floats:
    """Return the mean and the standard deviation of each class's log-odds, from all sites' `moments`."""
    count, total, squares = summed_moments
    mean = total / count
    return np.stack([mean, np.sqrt(np.maximum(squares / count - mean**2, 1e-12))])


def tally(logits: NDArray[Any], labels: Rows, groups: Rows, scale: Floats, seed: list[int]) -> Tally:
    """Return the tally of a model's answers.

    Args:
        logits: The model's outputs for some images.
        labels: Their true classes.
        groups: Their patients, as numbers.
        scale: What `scale_of` gives, so that all sites have the same bins.
        seed: Draws the resamples. Two models with the same seed are paired on each patient.
    """
    from scipy import sparse

    classes = logits.shape[1]
    probabilities = np.exp(log_probabilities(logits))
    is_own = np.arange(classes) == labels[:, None]
    bins = np.searchsorted(EDGES, (log_odds(logits) - scale[0]) / scale[1])
    histogram_of = 2 * np.arange(classes) + is_own
    fine = np.bincount((histogram_of * FINE_BINS + bins).ravel(), minlength=2 * classes * FINE_BINS)

    _, patient_of = np.unique(groups, return_inverse=True)
    patients = patient_of.max() + 1
    answer, confidence = logits.argmax(axis=1), probabilities.max(axis=1)
    confidence_bin = np.minimum((confidence * CONFIDENCE_BINS).astype(np.int64), CONFIDENCE_BINS - 1)

    def by_patient(columns: Rows, values: NDArray[Any] | int, width: int) -> Any:
        rows = np.broadcast_to(patient_of[:, None], columns.shape)
        entries = np.broadcast_to(values, columns.shape).astype(np.float64).ravel()
        return sparse.csr_array((entries, (rows.ravel(), columns.ravel())), (patients, width))

    sums = np.stack(
        [np.ones(len(labels)), answer == labels, confidence, ((probabilities - is_own) ** 2).sum(1)], 1
    )
    tables = [
        by_patient(
            histogram_of * COARSE_BINS + bins * COARSE_BINS // FINE_BINS, 1, 2 * classes * COARSE_BINS
        ),
        by_patient((2 * answer + (answer == labels))[:, None], 1, 2 * classes),
        by_patient(4 * confidence_bin[:, None] + np.arange(4), sums, 4 * CONFIDENCE_BINS),
    ]
    totals = poisson_sums(tables, seed)

    with_class = np.bincount(np.unique(patient_of * classes + labels) % classes, minlength=classes)
    return Tally(
        patients=np.array([patients, *with_class]),
        fine=fine.reshape(classes, 2, FINE_BINS).astype(np.int32),
        coarse=totals[0].reshape(-1, classes, 2, COARSE_BINS).astype(np.int32),
        answers=totals[1].reshape(-1, classes, 2).astype(np.int32),
        confidence=totals[2].reshape(-1, CONFIDENCE_BINS, 4),
    )


def of_subgroups(
    logits: NDArray[Any],
    labels: Rows,
    groups: Rows,
    subgroups: Mapping[str, Sequence[str]],
    scale: Floats,
    seed: list[int],
) -> Iterator[tuple[tuple[str, str], Tally]]:
    """Yield the `tally` of all images under EVERYONE, and then each subgroup's under its column and name.

    `subgroups` has each image's subgroup, by column. The other arguments are those of `tally`.
    """
    for key, rows in subgroup_rows(subgroups, len(labels)):
        yield key, tally(logits[rows], labels[rows], groups[rows], scale, seed)


def subgroup_rows(
    subgroups: Mapping[str, Sequence[str]], images: int
) -> Iterator[tuple[tuple[str, str], Rows]]:
    """Yield the rows of all `images` under EVERYONE, and those of the `subgroups` by column and name."""
    yield EVERYONE, np.arange(images)
    for column, names in subgroups.items():
        for name in sorted(set(names)):
            yield (column, name), np.flatnonzero([each == name for each in names])


def poisson_sums(tables: Sequence[Any], seed: list[int]) -> list[Floats]:
    """Return the sum of each of the sparse `tables`, which have a row for each patient, in each resample.

    The first row of a result is for the patients as they are. The `seed` draws the others.
    """
    patients = tables[0].shape[0]
    totals = [np.zeros((1 + RESAMPLES, table.shape[1])) for table in tables]
    random = np.random.default_rng(seed)
    for start in range(0, patients, PATIENTS_AT_ONCE):
        weights = random.poisson(size=(1 + RESAMPLES, min(PATIENTS_AT_ONCE, patients - start)))
        weights[0] = 1
        for total, table in zip(totals, tables, strict=True):
            total += weights @ table[start : start + PATIENTS_AT_ONCE]
    return totals
