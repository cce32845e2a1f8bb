"""The base class of the tasks. No other code knows what a target is, or how an answer is judged."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.arrays import Flags, Floats, Rows, Stats, Targets

# What a reader gives for an image: its class, its findings, its mask, its boxes, or a table's cell as it is.
AnnotationKind = Literal["class", "findings", "mask", "boxes", "text"]
IMAGES, CASES, COUNTS = 0, 1, slice(2, None)  # the columns of a task's stats
Answers = Iterable[tuple[NDArray[Any], Targets]]  # batches of predictions, each with its targets
MILLION = 10**6  # a share is counted in millionths, so that its sums do not depend on their order


class Task(ABC):
    """Says what an image's target is, and how a model's predictions are scored. It needs only NumPy.

    To write your own, define `objective`, `titles` and the abstract methods, or extend a built-in task.
    docs/extending.md describes them.

    Args:
        classes: The run's classes. The methods that only read stats do without them.

    Attributes:
        objective: The `Objective` with which the sites train and predict, as a class or as "module:Class".
        titles: The title of each score, by its key in `class_scores`. The first is the headline.
        chance: The headline score of a model that has learnt nothing.
        annotation: What the readers give to `encode`.
        marks: What the marker teaches, in words that follow "The site taught the model to".
        score_keys: The keys that `scores` gives. The last is the mean of `by_class`.
    """

    objective: ClassVar[str | type]
    titles: ClassVar[Mapping[str, str]]
    chance: ClassVar[float] = 0
    annotation: ClassVar[AnnotationKind] = "text"
    marks: ClassVar[str] = "give a wrong answer"
    score_keys: ClassVar[tuple[str, ...]] = ("score",)

    def __init__(self, classes: Sequence[str] = ()) -> None:
        self.classes = tuple(classes)

    @abstractmethod
    def blank(self, sides: tuple[int, ...]) -> NDArray[Any]:
        """Return an array with the shape and the dtype of one target, for images with these `sides`."""

    @abstractmethod
    def encode(self, annotation: Any) -> NDArray[Any]:
        """Return the target for one image's `annotation`, or raise a ValueError that says what is wrong."""

    @abstractmethod
    def classes_in(self, targets: Targets) -> Flags:
        """Return which classes each of the `targets` has, in the shape (n, classes)."""

    @abstractmethod
    def mark(self, targets: Targets, labels: Rows) -> Targets:
        """Return a wrong copy of each of the `targets`, for the class in `labels`. Canaries teach these."""

    @abstractmethod
    def counts(self, predicted: NDArray[Any], targets: Targets) -> Stats:
        """Return a row of whole numbers for each class, which add up over images, given their `targets`."""

    @abstractmethod
    def class_scores(self, counts: NDArray[Any]) -> dict[str, Floats]:
        """Return each class's scores from 0 to 100, by their keys in `titles`, or NaN where there is none.

        `counts` has the shape (..., classes, columns), and each score the shape (..., classes).
        """

    def describe(self, predicted: NDArray[Any]) -> tuple[str, Floats]:
        """Return what `predict` prints for one image: its answer in words, and each class's probability."""
        found = [name for name, chance in zip(self.classes, predicted, strict=True) if chance >= 0.5]
        return "|".join(found), predicted

    @property
    def headline(self) -> str:
        """The title of the score that decides recovery, and the verdict on utility."""
        return next(iter(self.titles.values()))

    @property
    def score_name(self) -> str:
        """What a record calls the score that `overall` gives. It is empty for the accuracy."""
        return self.headline

    def stats(self, predicted: NDArray[Any], targets: Targets) -> Stats:
        """Return the `counts` of what was `predicted`, behind the numbers of images and of cases."""
        cases = self.classes_in(targets).sum(axis=0)
        sizes = np.stack([np.full_like(cases, len(targets)), cases], axis=1)
        return np.hstack([sizes, self.counts(predicted, targets)]).astype(np.int64)

    def images(self, stats: Stats) -> int:
        """Return the number of images behind `stats`."""
        return int(stats[0, IMAGES]) if np.any(stats) else 0

    def cases(self, stats: Stats) -> Rows:
        """Return for each class the number of images behind `stats` that have it."""
        return stats[:, CASES]

    def figures(self, stats: NDArray[Any]) -> dict[str, Floats]:
        """Return the `class_scores` of `stats`, in the order of `titles`."""
        with np.errstate(invalid="ignore", divide="ignore"):
            found = self.class_scores(stats[..., COUNTS].astype(np.float64))
        return {key: found[key] for key in self.titles}

    def by_class(self, stats: Stats) -> Floats:
        """Return each class's score in `stats`, or NaN if it has none."""
        return next(iter(self.figures(stats).values()))

    def overall(self, stats: Stats, classes: Sequence[int] | None = None) -> float | None:
        """Return the score of all `classes` or of some, if they have one. The error is 100 minus this."""
        if not np.any(stats):
            return None
        scores = self.by_class(stats)[slice(None) if classes is None else list(classes)]
        return None if np.isnan(scores).all() else float(np.nanmean(scores))

    def scores(self, stats: Stats) -> dict[str, float]:
        """Return the scores in `stats` by their keys in a row. The headline is `score`, if there is one."""
        score = self.overall(stats)
        return {} if score is None else {"score": score}

    def guessing(self, classes: int) -> float:
        """Return the mean of `by_class` that a model gets by guessing among so many `classes`."""
        return self.chance

    def slopes(self, stats: Stats) -> NDArray[Any]:
        """Return what `influence` must know of the pooled `stats` of all sites."""
        return stats

    def influence(self, slopes: NDArray[Any], answers: Answers, patient_of: Rows) -> Floats:
        """Return how much each patient adds to the pooled headline score. By default, that is the jackknife.

        Args:
            slopes: What `slopes` has returned.
            answers: A model's answers for one site's images.
            patient_of: Each image's patient, counted from 0.
        """
        with_all, own = self.by_class(slopes), by_patient(self.stats_by_image(answers), patient_of)
        without = (
            self.by_class(slopes - own[[row]].toarray().reshape(slopes.shape)) for row in range(own.shape[0])
        )
        return np.array([np.nansum(with_all - each) for each in without]) / max(
            1, np.sum(~np.isnan(with_all))
        )

    def stats_by_image(self, answers: Answers) -> Any:
        """Return a sparse matrix with the stats of each image in `answers` as one row."""
        from scipy import sparse

        batches = []
        for predicted, targets in answers:
            rows = (
                self.stats(predicted[row : row + 1], targets[row : row + 1]).ravel()
                for row in range(len(targets))
            )
            batches.append(sparse.csr_array(np.array(list(rows))))
        return sparse.vstack(batches, "csr")


def by_patient(by_image: Any, patient_of: Rows) -> Any:
    """Return the sums of the sparse rows `by_image` for each patient. `patient_of` counts those from 0."""
    from scipy import sparse

    images = np.arange(len(patient_of))
    return sparse.csr_array((np.ones_like(images), (patient_of, images))) @ by_image
