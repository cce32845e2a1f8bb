"""What the sites' confusion matrices say about a removal: collapse, error rates, and who is affected."""

from collections.abc import Collection, Sequence
from math import sqrt
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.audit.checks import rate_error
from iff_fcu_app.core.metrics import Evaluation, over_sites, scores, split_to_judge_by
from iff_fcu_app.core.store.audit_record import Effect, Measure

Floats = NDArray[np.float64]
Labels = NDArray[np.int64]
Matrix = NDArray[np.int64]  # a confusion matrix, whose rows are the true classes


def collapse(before: Evaluation, after: Evaluation, remaining: Collection[str]) -> str | None:
    """Return a description of the model's collapse, or None if it has not collapsed.

    A model has collapsed if its balanced accuracy on the validation images has lost more than half of its
    lead over guessing, and also more than three standard errors.
    With no such images, the training images stand in.

    Args:
        before: The confusion matrices of the model from before the request.
        after: Those of the unlearned model.
        remaining: The sites whose validation images count.
    """
    split = split_to_judge_by(before, remaining)
    matrix_before = over_sites(before, remaining, split)
    matrix_after = over_sites(after, remaining, split)
    if not (matrix_before.any() and matrix_after.any()):
        return None

    images = "training" if split == "train" else split
    return collapse_from(scores(matrix_before)["balanced_accuracy"], matrix_after, matrix_before, images)


def collapse_from(
    score_before: float, after: Matrix, before: Matrix | None = None, images: str = "validation"
) -> str | None:
    """Return what `collapse` does, for a model that had the balanced accuracy `score_before`.

    `after` is the confusion matrix on those `images` now, and `before` the earlier one, if it is
    known.
    """
    matrix = after if before is None else before
    occurs = matrix.sum(axis=1) > 0
    if not occurs.any():
        return None
    class_sizes = matrix.sum(axis=1)[occurs]
    hits = class_sizes * score_before / 100 if before is None else np.diag(before)[occurs]
    recall = (hits + 1) / (class_sizes + 2)  # smoothed, so that a perfect class has an error too
    error = 100 * sqrt(np.sum(recall * (1 - recall) / class_sizes)) / len(class_sizes)

    score_after = scores(after)["balanced_accuracy"]
    guessing = 100 / len(class_sizes)
    if score_before - score_after <= max((score_before - guessing) / 2, 3 * error):
        return None
    return (
        f"Balanced accuracy on the remaining sites' {images} images fell "
        f"from {score_before:.1f}% to {score_after:.1f}%. Guessing gives {guessing:.1f}%."
    )


def measures(
    evaluations: Sequence[Evaluation], leaving: str, remaining: Collection[str], min_count: int
) -> dict[str, Measure]:
    """Return the measures of the three error rates and of macro-F1, by the names of their checks.

    Args:
        evaluations: The confusion matrices of the model from before the request, of the unlearned model, and
            then of each retrain.
        leaving: The leaving site. Its error rate is measured only if it has scored the first two models.
        remaining: The remaining sites.
        min_count: A measure that would rest on fewer images is left out.
    """
    test_matrices = [over_sites(evaluation, remaining, "test") for evaluation in evaluations]
    matrices_by_check = {
        "error-test": test_matrices,
        "error-retain": [over_sites(evaluation, remaining, "train") for evaluation in evaluations],
    }
    if all(leaving in evaluation for evaluation in evaluations[:2]):
        matrices_by_check["error-forget"] = [
            over_sites(evaluation, [leaving], "train") for evaluation in evaluations if leaving in evaluation
        ]

    by_name = {}
    for name, matrices in matrices_by_check.items():
        if min(matrix.sum() for matrix in matrices) >= min_count:
            by_name[name] = _measure_error_rate(matrices)
    if "error-test" in by_name:
        by_name["macro-f1"] = _measure_macro_f1(test_matrices)
    return by_name


def _measure_error_rate(matrices: Sequence[Matrix]) -> Measure:
    """Return the error rates of the models' `matrices`, which are ordered as in `measures`."""
    before, candidate, *retrains = [100 - scores(matrix)["accuracy"] for matrix in matrices]
    images = int(matrices[1].sum())
    error = rate_error(fmean(retrains or [before]), images)
    return Measure(before=before, candidate=candidate, retrains=retrains, images=images, error=error)


def _measure_macro_f1(matrices: Sequence[Matrix]) -> Measure:
    """Return the macro-F1 scores of the models' `matrices`, with no error, since that needs the patients."""
    before, candidate, *retrains = [scores(matrix)["macro_f1"] for matrix in matrices]
    return Measure(before=before, candidate=candidate, retrains=retrains, images=int(matrices[1].sum()))


def macro_f1_slopes(matrix: Matrix) -> Floats:
    """Return how the macro-F1 of a pooled confusion `matrix` responds to one more image, in points.

    The first row is what a right answer adds in each class. The second is what an image takes away, once for
    its true class and once for its predicted class. With these slopes, a site can work out its patients'
    share of the score's variance (the delta method) without sending anything about a single patient.
    """
    true = matrix.sum(axis=1)
    totals = np.maximum(true + matrix.sum(axis=0), 1)
    per_hit = 100 * (true > 0) / np.sum(true > 0) * 2 / totals
    return np.stack([per_hit, per_hit * np.diag(matrix) / totals])


def influence(slopes: Floats, labels: Labels, predictions: Labels) -> Floats:
    """Return each image's influence on a model's macro-F1. Over all sites' images, the values sum to 0.

    Args:
        slopes: The model's `macro_f1_slopes`.
        labels: The images' true classes.
        predictions: The model's answers.
    """
    per_hit, per_count = slopes
    values: Floats = per_hit[labels] * (labels == predictions) - per_count[labels] - per_count[predictions]
    return values


def effects(
    before: Evaluation, after: Evaluation, remaining: Collection[str], classes: Sequence[str], min_count: int
) -> list[Effect]:
    """Return the test accuracy before and after a removal, in total, by site, by class, and by both.

    Args:
        before: The confusion matrices of the model from before the request.
        after: Those of the unlearned model. Each site that has scored both models gets its own effects.
        remaining: The sites that are pooled for the effects that name no site.
        classes: The names of the classes.
        min_count: An effect that would rest on fewer images is left out.
    """
    pools: dict[str | None, Collection[str]] = {None: remaining} if remaining else {}
    for site in after:
        if site in before:
            pools[site] = [site]

    all_effects = []
    for name, sites in pools.items():
        matrix_before = over_sites(before, sites, "test")
        matrix_after = over_sites(after, sites, "test")
        all_effects += _effects_at_site(name, matrix_before, matrix_after, classes, min_count)
    return all_effects


def _effects_at_site(
    site: str | None, before: Matrix, after: Matrix, classes: Sequence[str], min_count: int
) -> list[Effect]:
    """Return the effects at one `site`, or at the pooled sites if it is None: the total, and each class's."""
    rows_by_label: dict[str | None, slice] = {None: slice(None)}
    for position, name in enumerate(classes):
        rows_by_label[name] = slice(position, position + 1)

    class_sizes = np.minimum(before.sum(axis=1), after.sum(axis=1))
    too_small = class_sizes < min_count
    if 0 < class_sizes[too_small].sum() < min_count <= class_sizes.max():
        # Hide the smallest other class too. Otherwise the total would give the few hidden images away.
        smallest_shown = int(np.where(too_small, np.inf, class_sizes).argmin())
        del rows_by_label[classes[smallest_shown]]

    return [
        Effect(site=site, label=label, before=_accuracy(before, rows), after=_accuracy(after, rows))
        for label, rows in rows_by_label.items()
        if min(before[rows].sum(), after[rows].sum()) >= min_count
    ]


def _accuracy(matrix: Matrix, rows: slice) -> float:
    """Return the accuracy on the classes in those `rows` of `matrix`, in percent and to one decimal."""
    accuracy: float = round(100 * np.diag(matrix)[rows].sum() / matrix[rows].sum(), 1)
    return accuracy
