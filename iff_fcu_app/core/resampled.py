"""A task's stats for many resamples of the patients, from which `evaluate` works outside classification.

The resamples are drawn as in `tallies.py`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.arrays import Rows
from iff_fcu_app.core.tallies import RESAMPLES, Sums, poisson_sums, subgroup_rows
from iff_fcu_app.core.tasks.task import CASES, Task, by_patient


@dataclass(frozen=True)
class Resampled(Sums):
    """What one model has answered for some images.

    Attributes:
        patients: The number of patients, and then the numbers of those with an image that has each class.
        stats: The task's stats for the patients as they are, and then for each resample.
    """

    patients: Rows
    stats: NDArray[Any]


def resampled(
    task: Task, by_image: Any, groups: Rows, subgroups: Mapping[str, Sequence[str]], seed: list[int]
) -> Iterator[tuple[tuple[str, str], Resampled]]:
    """Yield the resampled stats of all images and of each subgroup, under the keys of `subgroup_rows`.

    Args:
        task: The run's task, with its classes.
        by_image: A sparse matrix with each image's stats in one row.
        groups: Each image's patient, as a number.
        subgroups: Each image's subgroup, by column.
        seed: Draws the resamples. Two models with the same seed are paired on each patient.
    """
    classes = len(task.classes)
    columns = by_image.shape[1] // classes
    for key, rows in subgroup_rows(subgroups, len(groups)):
        _, patient_of = np.unique(groups[rows], return_inverse=True)
        own = by_patient(by_image[rows], patient_of)
        with_class = (own[:, CASES + columns * np.arange(classes)].toarray() > 0).sum(axis=0)
        (sums,) = poisson_sums([own], seed)
        # Wide stats are histograms, whose counts are small.
        stats = sums.reshape(1 + RESAMPLES, classes, columns).astype(np.int32 if columns > 100 else np.int64)
        yield key, Resampled(np.array([own.shape[0], *with_class]), stats)
