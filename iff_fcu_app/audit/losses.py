"""Finds who pays for a request: the classes and the sites that have lost sensitivity beyond chance."""

from collections.abc import Collection, Sequence
from math import sqrt
from statistics import NormalDist

import numpy as np

from iff_fcu_app.core.metrics import Evaluation, over_sites
from iff_fcu_app.core.store.audit_record import Effect

FALSE_ALARMS = 0.05  # over all classes and sites together
SMALLEST_LOSS = 2  # in points, since on very many images even a trifle is beyond chance


def losses(
    before: Evaluation,
    after: Evaluation,
    sites: Collection[str],
    classes: Sequence[str],
    removed_classes: Collection[str],
    min_count: int,
) -> list[Effect]:
    """Return each class, site, and class at a site, whose test images fare worse. The worst comes first.

    Args:
        before: The confusion matrices of the model from before the request.
        after: Those of the unlearned model.
        sites: The sites that have scored both models on the same images.
        classes: The names of the classes.
        removed_classes: Those that the model was meant to lose, which count nowhere.
        min_count: The fewest images on which a loss may rest.
    """
    kept = [number for number, name in enumerate(classes) if name not in removed_classes]
    cells: list[tuple[str | None, str | None, float, float, int]] = []
    for site in (None, *sites) if sites else ():
        old, new = (over_sites(each, [site] if site else sites, "test") for each in (before, after))
        rows: dict[str | None, list[int]] = {classes[number]: [number] for number in kept}
        if site:
            rows[None] = kept
        for label, own in rows.items():
            if (images := int(new[own].sum())) >= min_count:
                old_share, new_share = (np.diag(each)[own].sum() / images for each in (old, new))
                cells.append((site, label, old_share, new_share, images))
    # Bonferroni's correction. The two models' errors mostly coincide, so the unpaired test is a cautious one.
    limit = NormalDist().inv_cdf(1 - FALSE_ALARMS / max(1, len(cells)))
    found = []
    for site, label, old_share, new_share, images in cells:
        mean, loss = (old_share + new_share) / 2, old_share - new_share
        if 100 * loss >= SMALLEST_LOSS and loss - 1 / images > limit * sqrt(2 * mean * (1 - mean) / images):
            found.append(
                Effect(
                    site=site, label=label, before=round(100 * old_share, 1), after=round(100 * new_share, 1)
                )
            )
    return sorted(found, key=lambda effect: effect.after - effect.before)


def describe(loss: Effect) -> str:
    """Return a sentence that says what has been lost."""
    figures = f"fell from {loss.before:.0f}% to {loss.after:.0f}%"
    if loss.label is None:
        return f"The accuracy at {loss.site} {figures}."
    place = f" at {loss.site}" if loss.site else ""
    return f"The sensitivity for {loss.label}{place} {figures}."
