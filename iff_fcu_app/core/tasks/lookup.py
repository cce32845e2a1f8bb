"""Finds the task that `data.task` names, built-in or a user's."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core import registry
from iff_fcu_app.core.arrays import Floats
from iff_fcu_app.core.config import CLASSIFICATION, short_name
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.tasks.classification import Classification
from iff_fcu_app.core.tasks.detection import Detection
from iff_fcu_app.core.tasks.multilabel import MultiLabel
from iff_fcu_app.core.tasks.segmentation import Segmentation
from iff_fcu_app.core.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    CLASSIFICATION: Classification,
    "multilabel": MultiLabel,
    "segmentation": Segmentation,
    "detection": Detection,
}


def find_task(name: str, classes: Sequence[str] = ()) -> Task:
    """Return the task `name`, for a run with these `classes`.

    Raises:
        InputError: A user's task cannot be imported, or is incomplete.
    """
    if name in TASKS:
        return TASKS[name](classes)
    found = registry.user_object("task", name, "--set data.task=")
    if not (inspect.isclass(found) and issubclass(found, Task)):
        raise InputError(f"{short_name(name)} is no task. Extend iff_fcu_app.extend.Task.")
    if issubclass(found, Classification):
        raise InputError(f"{short_name(name)} extends classification. Extend Task, or write a TrainClient.")
    lacking = [key for key in ("objective", "titles") if not getattr(found, key, None)]
    if lacking := lacking + sorted(found.__abstractmethods__):
        raise InputError(f"{short_name(name)} lacks {', '.join(lacking)}. Add that.")
    task: Task = found(classes)
    return task


def recorded_task(name: str, classes: Sequence[str]) -> Task:
    """Return the task `name` with its `classes`, for reading stored stats.

    A status, a purge and a certificate must not depend on a user's file. If that has gone, there are no
    scores.
    """
    try:
        return find_task(name, classes)
    except InputError:
        return _Lost(classes)


class _Lost(MultiLabel):
    """Stands for a task whose code is gone. It can still count the images and the cases."""

    titles = {"score": "Score"}

    def class_scores(self, counts: NDArray[Any]) -> dict[str, Floats]:
        return {"score": np.full(counts.shape[:-1], np.nan)}
