"""Finds who pays for a request: the classes and the sites whose scores have fallen beyond chance."""

from collections.abc import Collection
from math import sqrt
from statistics import NormalDist
from typing import Any

import numpy as np

from iff_fcu_app.core.metrics import Evaluation, over_sites
from iff_fcu_app.core.score_names import of_one_class
from iff_fcu_app.core.store.audit_record import Effect
from iff_fcu_app.core.tasks.task import Task

FALSE_ALARMS = 0.05  # over all classes and sites together
SMALLEST_LOSS = 2  # in points, since on very many images even a trifle is beyond chance


def losses(
    task: Task,
    before: Evaluation,
    after: Evaluation,
    sites: Collection[str],
    removed_classes: Collection[str],
    min_count: int,
) -> list[Effect]:
    """Return each class, site, and class at a site, whose test images fare worse. The worst comes first.

    Args:
        task: The run's task, with its classes.
        before: The stats of the model from before the request.
        after: Those of the unlearned model.
        sites: The sites that have scored both models on the same images.
        removed_classes: Those that the model was meant to lose, which count nowhere.
        min_count: The fewest images on which a loss may rest.
    """
    kept = [number for number, name in enumerate(task.classes) if name not in removed_classes]
    cells: list[tuple[str | None, str | None, float, float, int]] = []
    for site in (None, *sites) if sites else ():
        old, new = (over_sites(each, [site] if site else sites, "test") for each in (before, after))
        cases, old_scores, new_scores = task.cases(new), task.by_class(old), task.by_class(new)
        scored: list[tuple[str | None, Any, Any, int]] = [
            (task.classes[each], old_scores[each], new_scores[each], cases[each]) for each in kept
        ]
        if site:
            images = min(task.images(new), cases[kept].sum())
            scored.append((None, task.overall(old, kept), task.overall(new, kept), images))
        for label, old_score, new_score, images in scored:
            if images >= min_count and not np.isnan(np.array([old_score, new_score], float)).any():
                cells.append((site, label, old_score / 100, new_score / 100, int(images)))
    # Bonferroni's correction. The two models' errors mostly coincide, so the unpaired test is a cautious one.
    limit = NormalDist().inv_cdf(1 - FALSE_ALARMS / max(1, len(cells)))
    found = []
    for site, label, old_share, new_share, images in cells:
        mean, loss = (old_share + new_share) / 2, old_share - new_share
        if 100 * loss >= SMALLEST_LOSS and loss - 1 / images > limit * sqrt(2 * mean * (1 - mean) / images):
            old_score, new_score = round(100 * old_share, 1), round(100 * new_share, 1)
            found.append(
                Effect(site=site, label=label, before=old_score, after=new_score, score=task.score_name)
            )
    return sorted(found, key=lambda effect: effect.after - effect.before)


def describe(loss: Effect) -> str:
    """Return a sentence that says what has been lost."""
    figures = f"fell from {loss.before:.0f}% to {loss.after:.0f}%"
    if loss.label is None:
        return f"The {loss.score or 'accuracy'} at {loss.site} {figures}."
    place = f" at {loss.site}" if loss.site else ""
    return f"The {of_one_class(loss.score) or 'sensitivity'} for {loss.label}{place} {figures}."
