"""Holds what `evaluate` finds as one `Evaluation`, and works its scores out from the sites' tallies."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from pydantic import BaseModel

from iff_fcu_app.core.arrays import Flags, Floats
from iff_fcu_app.core.metrics import auroc
from iff_fcu_app.core.resampled import Resampled
from iff_fcu_app.core.score_names import of_one_class
from iff_fcu_app.core.tallies import Sums, Tally
from iff_fcu_app.core.tasks.multilabel import MultiLabel
from iff_fcu_app.core.tasks.task import COUNTS, Task

Interval = tuple[float, float]
TAIL = 2.5  # on either side of an interval, in percent
MOST_POINTS = 200  # of a ROC curve
# The titles of classification's scores, by their keys.
OF_ALL = {
    "auroc": "AUROC",
    "accuracy": "Accuracy",
    "sensitivity": "Mean sensitivity",
    "specificity": "Mean specificity",
    "ece": "Calibration error",
    "brier": "Brier score",
}
OF_A_CLASS = {"auroc": "AUROC", "sensitivity": "Sensitivity", "specificity": "Specificity"}


class Figures(BaseModel, frozen=True, extra="allow"):
    """The scores of one class, or their means over the classes. All run from 0 to 100.

    A score is None if the images cannot give it, as when none of them has the class. Another task's own
    scores, such as `dice`, `iou`, `ap` and `precision`, are further attributes.

    Attributes:
        images: The number of images. For a class, it counts that class's own images.
        patients: The number of patients, or other groups, that those images are of.
        score: Outside classification, the task's headline score.
        auroc: The area under the ROC curve, of a class against all others.
        sensitivity: The share of a class's images that are taken for it.
        specificity: The share of the other images that are not.
        intervals: The 95% interval of each score, by its name, from resampling the patients.
        changes: The 95% interval of each score minus that of the model before the request, if that was
            scored.
    """

    images: int
    patients: int
    score: float | None = None
    auroc: float | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    intervals: dict[str, Interval] = {}
    changes: dict[str, Interval] = {}


class GroupFigures(Figures, frozen=True):
    """The `Figures` of all images, or of a site or a subgroup.

    Attributes:
        accuracy: The share of the images that are classified rightly.
        ece: The expected calibration error: how far the answers' probability is from their accuracy.
        brier: The Brier score, which is half of the squared error of all the classes' probabilities.
        classes: The figures of each class.
    """

    accuracy: float | None = None
    ece: float | None = None
    brier: float | None = None
    classes: dict[str, Figures] = {}


class ModelFigures(GroupFigures, frozen=True):
    """The `GroupFigures` of one model on all images, and on their subsets.

    Attributes:
        model: The SHA-256 of the model.
        sites: The figures of each site.
        subgroups: The figures of each subgroup, by its column and then by its name.
        roc: For each class, points of its ROC curve, as 100 minus the specificity, and the sensitivity.
        reliability: For each tenth of the answers' probability, its mean, the accuracy and the images.
    """

    model: str
    sites: dict[str, GroupFigures] = {}
    subgroups: dict[str, dict[str, GroupFigures]] = {}
    roc: dict[str, list[tuple[float, float]]] = {}
    reliability: list[tuple[float, float, int]] = []


class Evaluation(ModelFigures, frozen=True):
    """The `ModelFigures` of a run's current model, which `api.evaluate` returns and `--json` prints.

    Attributes:
        table: The outside table or folder that was scored, or None for the sites' test images.
        before: The figures of the model before the latest request, on the same images, if it still exists.
        request: The number of that request.
        warnings: What may make the scores misleading.
        page: The HTML page.
        titles: Outside classification, the title of each of the task's scores, by its key.

    Example:
        result = api.evaluate("runs/mine", by=["sex"])
        print(result.auroc, result.intervals["auroc"], result.classes["melanoma"].sensitivity)
    """

    table: Path | None = None
    before: ModelFigures | None = None
    request: int | None = None
    warnings: list[str] = []
    page: Path | None = None
    titles: dict[str, str] = {}

    @property
    def of_all(self) -> dict[str, str]:
        """The titles of the scores over all classes, by their keys."""
        return self.titles or OF_ALL

    @property
    def of_a_class(self) -> dict[str, str]:
        """The titles of the scores of one class, by their keys."""
        return {key: of_one_class(title) for key, title in self.titles.items()} or OF_A_CLASS


def group_figures(task: Task, sums: Sums, before: Sums | None) -> GroupFigures:
    """Return the figures of a `task` in `sums`, with their changes from the sums of the model `before`."""
    assert isinstance(sums, Tally | Resampled)
    now, earlier = _scores(task, sums), _scores(task, before) if before else None
    everyone, with_class = int(sums.patients[0]), sums.patients[1:]

    # For each score that is a share of patients, the numbers that each class's value rests on.
    if isinstance(sums, Tally):
        images, own_images, of_a_class = sums.images, sums.fine[:, 1].sum(axis=1), list(OF_A_CLASS)
        others = np.minimum(everyone, with_class.sum() - with_class)
    else:
        images, own_images, of_a_class = task.images(sums.stats[0]), task.cases(sums.stats[0]), list(now)
        others = np.maximum(everyone - with_class, 1)
    patients = {"auroc": np.minimum(with_class, others), "sensitivity": with_class, "specificity": others}

    def figures(names: Sequence[str], column: int) -> dict[str, Any]:
        found: dict[str, Any] = {"intervals": {}, "changes": {}}
        for name in names:
            values = now[name][:, column]
            found[name] = None if np.isnan(values[0]) else float(values[0])
            if found[name] is None:
                continue
            counts = [everyone] if name == "accuracy" else []
            if name in patients:
                counts = patients[name][
                    ~np.isnan(now[name][0, :-1]) & (with_class > 0) if column < 0 else [column]
                ].tolist()
            found["intervals"][name] = _interval_of_score(values, counts)
            if isinstance(sums, Resampled) and (everyone if column < 0 else with_class[column]) == 1:
                found["intervals"][name] = (0, 100)  # every resample of one patient has that patient's score
            if earlier and not np.isnan(earlier[name][0, column]):
                found["changes"][name] = _interval(values - earlier[name][:, column])
        return found | ({"score": found[names[0]]} if isinstance(sums, Resampled) else {})

    by_class = {
        name: Figures(images=own_images[number], patients=with_class[number], **figures(of_a_class, number))
        for number, name in enumerate(task.classes)
    }
    return GroupFigures(images=images, patients=everyone, classes=by_class, **figures(list(now), -1))


def roc_curves(task: Task, sums: Sums) -> dict[str, list[tuple[float, float]]]:
    """Return points of the ROC curve of each class of a `task` that has one in `sums`."""
    if isinstance(sums, Tally):
        by_class = sums.fine
    elif isinstance(sums, Resampled) and type(task).counts is MultiLabel.counts:
        by_class = sums.stats[0, :, COUNTS].reshape(len(task.classes), 2, -1)
    else:
        return {}
    curves = {}
    for name, histograms in zip(task.classes, by_class, strict=True):
        if histograms.any(axis=1).all():
            counts = np.cumsum(histograms[:, histograms.any(axis=0)][:, ::-1], axis=1)
            points = np.vstack([[0, 0], (100 * counts / counts[:, -1:]).T])
            # Points that lie evenly along the curve keep its steep start.
            along = np.searchsorted(points.sum(axis=1), np.linspace(0, 200, MOST_POINTS)).clip(
                max=len(points) - 1
            )
            curves[name] = [(x, y) for x, y in points[np.unique(along)].round(2).tolist()]
    return curves


def reliability(tally: Tally) -> list[tuple[float, float, int]]:
    """Return the mean probability, the accuracy and the number of the answers in each bin of `tally`."""
    return [
        (100 * confidence / images, 100 * right / images, round(images))
        for images, right, confidence, _ in tally.confidence[0].tolist()
        if images
    ]


def _scores(task: Task, sums: Sums) -> dict[str, Floats]:
    """Return each score by its name, with a row for each resample. The last column is of all classes."""
    if isinstance(sums, Resampled):
        return {
            name: _with_mean(values, ~np.isnan(values[0]))
            for name, values in task.figures(sums.stats).items()
        }
    assert isinstance(sums, Tally)
    with np.errstate(invalid="ignore"):
        others, own = np.moveaxis(sums.coarse.sum(axis=-1), -1, 0)
        areas = auroc(sums.coarse)
        areas += auroc(sums.fine) - areas[0]  # the coarse bins give only the spread
        by_class = {
            "auroc": areas,
            "sensitivity": 100 * sums.answers[..., 1] / own,
            "specificity": 100 - 100 * sums.answers[..., 0] / others,
        }
        images, right, confidence, squares = np.moveaxis(sums.confidence, -1, 0)
        totals = {"accuracy": right, "ece": abs(right - confidence), "brier": squares / 2}
        return {name: _with_mean(values, own[0] > 0) for name, values in by_class.items()} | {
            name: 100 * each.sum(1, keepdims=True) / images.sum(1, keepdims=True)
            for name, each in totals.items()
        }


def _with_mean(values: Floats, counted: Flags) -> Floats:
    """Return the classes' `values` with the mean of the `counted` ones, also in a resample that lacks one."""
    filled = np.where(np.isnan(values), values[0], values)
    return np.column_stack(
        [values, filled[:, counted].mean(axis=1) if counted.any() else np.full(len(values), np.nan)]
    )


def _interval(values: Floats) -> Interval:
    """Return the percentile interval of the resamples in `values`, widened to hold the first value."""
    low, high = np.nanpercentile(values[1:], [TAIL, 100 - TAIL])
    return float(min(low, values[0])), float(max(high, values[0]))


def _interval_of_score(values: Floats, patients: Sequence[int]) -> Interval:
    """Return the interval of a score, which is a mean of shares that each rest on so many `patients`."""
    low, high = np.clip(_interval(values), 0, 100).tolist()
    if patients:
        # No resample of faultless patients has a fault. The binomial bound stands in at either end.
        reach = fmean(100 - 100 * (TAIL / 100) ** (1 / count) for count in patients)
        low, high = min(low, 100 - reach), max(high, reach)
    return low, high
