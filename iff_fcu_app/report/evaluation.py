"""Holds what `evaluate` finds as one `Evaluation`, and works its scores out from the sites' tallies."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from iff_fcu_app.core.tallies import Floats, Tally

Interval = tuple[float, float]
TAIL = 2.5  # on either side of an interval, in percent
MOST_POINTS = 200  # of a ROC curve
OF_ALL = ("auroc", "accuracy", "sensitivity", "specificity", "ece", "brier")
OF_A_CLASS = ("auroc", "sensitivity", "specificity")


class Figures(BaseModel, frozen=True):
    """The scores of one class, or their means over the classes. All run from 0 to 100.

    A score is None if the images cannot give it, as when none of them has the class.

    Attributes:
        images: The number of images. For a class, it counts that class's own images.
        patients: The number of patients, or other groups, that those images are of.
        auroc: The area under the ROC curve, of a class against all others.
        sensitivity: The share of a class's images that are taken for it.
        specificity: The share of the other images that are not.
        intervals: The 95% interval of each score, by its name, from resampling the patients.
        changes: The 95% interval of each score minus that of the model before the request, if that was
            scored.
    """

    images: int
    patients: int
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

    Example:
        result = api.evaluate("runs/mine", by=["sex"])
        print(result.auroc, result.intervals["auroc"], result.classes["melanoma"].sensitivity)
    """

    table: Path | None = None
    before: ModelFigures | None = None
    request: int | None = None
    warnings: list[str] = []
    page: Path | None = None


def group_figures(tally: Tally, classes: Sequence[str], before: Tally | None) -> GroupFigures:
    """Return the figures in `tally`, with their changes from the tally of the model `before`."""
    now, earlier = _scores(tally), _scores(before) if before else None
    own_images = tally.fine[:, 1].sum(axis=1)
    everyone, with_class = int(tally.patients[0]), tally.patients[1:]

    # For each score, the patients that each class's value rests on.
    others = np.minimum(everyone, with_class.sum() - with_class)
    patients = {"auroc": np.minimum(with_class, others), "sensitivity": with_class, "specificity": others}

    def figures(names: Sequence[str], column: int) -> dict[str, Any]:
        found: dict[str, Any] = {"intervals": {}, "changes": {}}
        for name in names:
            values = now[name][:, column]
            if np.isnan(values[0]):
                continue
            counts = [everyone] if name == "accuracy" else []
            if name in patients:
                counts = (patients[name][with_class > 0] if column < 0 else patients[name][[column]]).tolist()
            found[name], found["intervals"][name] = values[0], _interval_of_score(values, counts)
            if earlier:
                found["changes"][name] = _interval(values - earlier[name][:, column])
        return found

    by_class = {
        name: Figures(images=own_images[number], patients=with_class[number], **figures(OF_A_CLASS, number))
        for number, name in enumerate(classes)
    }
    return GroupFigures(images=tally.images, patients=everyone, classes=by_class, **figures(OF_ALL, -1))


def roc_curves(tally: Tally, classes: Sequence[str]) -> dict[str, list[tuple[float, float]]]:
    """Return points of the ROC curve of each of the `classes` that has one in `tally`."""
    curves = {}
    for name, histograms in zip(classes, tally.fine, strict=True):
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


def _scores(tally: Tally) -> dict[str, Floats]:
    """Return each score by its name, with a row for each resample. The last column is of all classes."""
    with np.errstate(invalid="ignore"):
        others, own = np.moveaxis(tally.coarse.sum(axis=-1), -1, 0)
        auroc = _auroc(tally.coarse)
        auroc += _auroc(tally.fine) - auroc[0]  # the coarse bins give only the spread
        by_class = {
            "auroc": auroc,
            "sensitivity": 100 * tally.answers[..., 1] / own,
            "specificity": 100 - 100 * tally.answers[..., 0] / others,
        }
        found = {}
        for name, values in by_class.items():
            # The means run over the classes that the images have, also in a resample that lacks one.
            filled = np.where(np.isnan(values), values[0], values)
            found[name] = np.column_stack([values, filled[:, own[0] > 0].mean(axis=1)])
        images, right, confidence, squares = np.moveaxis(tally.confidence, -1, 0)
        sums = {"accuracy": right, "ece": abs(right - confidence), "brier": squares / 2}
        return found | {
            name: 100 * each.sum(1, keepdims=True) / images.sum(1, keepdims=True)
            for name, each in sums.items()
        }


def _auroc(histograms: NDArray[np.int32]) -> Floats:
    """Return the AUROC of each pair of `histograms`. Two images in one bin count as half a success."""
    others, own = histograms[..., 0, :].astype(np.float64), histograms[..., 1, :]
    below = np.cumsum(others, axis=-1) - others / 2
    return np.asarray(100 * (own * below).sum(axis=-1) / (own.sum(axis=-1) * others.sum(axis=-1)))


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
