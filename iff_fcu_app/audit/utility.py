"""What the sites' stats say about a removal: collapse, error rates, and who is affected."""

from collections.abc import Collection, Sequence
from math import sqrt
from statistics import fmean

import numpy as np

from iff_fcu_app.audit.checks import rate_error
from iff_fcu_app.core.arrays import Stats
from iff_fcu_app.core.metrics import Evaluation, over_sites, split_to_judge_by
from iff_fcu_app.core.store.audit_record import Effect, Measure
from iff_fcu_app.core.tasks.task import Task


def collapse(task: Task, before: Evaluation, after: Evaluation, remaining: Collection[str]) -> str | None:
    """Return a description of the model's collapse, or None if it has not collapsed.

    A model has collapsed if the mean of its classes' scores on the validation images has lost more than half
    of its lead over guessing, and also more than three standard errors. In classification, that mean is the
    balanced accuracy. With no such images, the training images stand in.

    Args:
        task: The run's task.
        before: The stats of the model from before the request.
        after: Those of the unlearned model.
        remaining: The sites whose validation images count.
    """
    split = split_to_judge_by(before, remaining)
    stats_before, stats_after = over_sites(before, remaining, split), over_sites(after, remaining, split)
    if task.overall(stats_before) is None:
        return None
    images = "training" if split == "train" else split
    return collapse_from(
        task, float(np.nanmean(task.by_class(stats_before))), stats_after, stats_before, images
    )


def collapse_from(
    task: Task, score_before: float, after: Stats, before: Stats | None = None, images: str = "validation"
) -> str | None:
    """Return what `collapse` does, for a model of a `task` whose classes had the mean `score_before`.

    `after` has the stats on those `images` now, and `before` the earlier ones, if they are known.
    """
    if task.overall(after) is None:
        return None
    stats = after if before is None else before
    occurs = ~np.isnan(task.by_class(stats))
    class_sizes = task.cases(stats)[occurs]
    hits = class_sizes * (score_before if before is None else task.by_class(before)[occurs]) / 100
    share = (hits + 1) / (class_sizes + 2)  # smoothed, so that a perfect class has an error too
    error = 100 * sqrt(np.sum(share * (1 - share) / np.maximum(class_sizes, 1))) / len(class_sizes)

    score_after = float(np.nanmean(task.by_class(after)))
    guessing = task.guessing(len(class_sizes))
    if score_before - score_after <= max((score_before - guessing) / 2, 3 * error):
        return None
    return (
        f"{task.score_name or 'Balanced accuracy'} on the remaining sites' {images} images fell "
        f"from {score_before:.1f}% to {score_after:.1f}%. Guessing gives {guessing:.1f}%."
    )


def measures(
    task: Task, evaluations: Sequence[Evaluation], leaving: str, remaining: Collection[str], min_count: int
) -> dict[str, Measure]:
    """Return the measures of the three error rates and of the headline score, by the names of their checks.

    Args:
        task: The run's task.
        evaluations: The stats of the model from before the request, of the unlearned model, and then of each
            retrain.
        leaving: The leaving site. Its error rate is measured only if it has scored the first two models.
        remaining: The remaining sites.
        min_count: A measure that would rest on fewer images is left out.
    """
    on_test = [over_sites(evaluation, remaining, "test") for evaluation in evaluations]
    stats_by_check = {
        "error-test": on_test,
        "error-retain": [over_sites(evaluation, remaining, "train") for evaluation in evaluations],
    }
    if all(leaving in evaluation for evaluation in evaluations[:2]):
        stats_by_check["error-forget"] = [
            over_sites(evaluation, [leaving], "train") for evaluation in evaluations if leaving in evaluation
        ]

    by_name = {}
    for name, by_model in stats_by_check.items():
        errors = [100 - score for stats in by_model if (score := task.overall(stats)) is not None]
        if len(errors) == len(by_model) and min(map(task.images, by_model)) >= min_count:
            images = task.images(by_model[1])
            error = rate_error(fmean(errors[2:] or errors[:1]), images)
            by_name[name] = _measure_of(errors, images, task).model_copy(update={"error": error})
    if "error-test" in by_name:  # this has no error yet, since that needs the patients
        scores = [task.scores(stats)["score"] for stats in on_test]
        by_name["score" if task.score_name else "macro-f1"] = _measure_of(
            scores, task.images(on_test[1]), task
        )
    return by_name


def _measure_of(values: Sequence[float], images: int, task: Task) -> Measure:
    """Return the measure with the models' `values`, which are ordered as in `measures`."""
    before, candidate, *retrains = values
    return Measure(
        before=before, candidate=candidate, retrains=retrains, images=images, score=task.score_name
    )


def effects(
    task: Task, before: Evaluation, after: Evaluation, remaining: Collection[str], min_count: int
) -> list[Effect]:
    """Return the test scores before and after a removal, in total, by site, by class, and by both.

    Args:
        task: The run's task, with its classes.
        before: The stats of the model from before the request.
        after: Those of the unlearned model. Each site that has scored both models gets its own effects.
        remaining: The sites that are pooled for the effects that name no site.
        min_count: An effect that would rest on fewer images is left out.
    """
    pools: dict[str | None, Collection[str]] = {None: remaining} if remaining else {}
    for site in after:
        if site in before:
            pools[site] = [site]

    all_effects = []
    for name, sites in pools.items():
        old, new = over_sites(before, sites, "test"), over_sites(after, sites, "test")
        all_effects += _effects_at_site(task, name, old, new, min_count)
    return all_effects


def _effects_at_site(
    task: Task, site: str | None, before: Stats, after: Stats, min_count: int
) -> list[Effect]:
    """Return the effects at one `site`, or at the pooled sites if it is None: the total, and each class's."""
    class_sizes = np.minimum(task.cases(before), task.cases(after))
    is_shown = class_sizes >= min_count
    if 0 < class_sizes[~is_shown].sum() < min_count <= class_sizes.max():
        # Hide the smallest other class too. Otherwise the total would give the few hidden images away.
        is_shown[np.where(is_shown, class_sizes, np.inf).argmin()] = False

    values: dict[str | None, tuple[float | None, float | None]] = {}
    if min(task.images(before), task.images(after)) >= min_count:
        values[None] = task.overall(before), task.overall(after)
    for name, shown, *scores in zip(
        task.classes, is_shown, task.by_class(before), task.by_class(after), strict=True
    ):
        if shown and not np.isnan(scores).any():
            values[name] = scores[0], scores[1]
    return [
        Effect(site=site, label=label, before=round(old, 1), after=round(new, 1), score=task.score_name)
        for label, (old, new) in values.items()
        if old is not None and new is not None
    ]
