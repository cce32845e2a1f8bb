"""What the sites' confusion matrices say about a removal."""

from collections.abc import Collection, Sequence
from math import sqrt
from statistics import fmean, pstdev

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.audit.checks import rate_error
from iff_fcu_app.core.metrics import Evaluation, over_sites, scores
from iff_fcu_app.core.store.audit_record import Effect, Measure

RESAMPLES = 200
Matrix = NDArray[np.int64]


def collapse(before: Evaluation, after: Evaluation, remaining: Collection[str]) -> str | None:
    """Says so if the validation score has lost half of its lead over guessing, by more than chance would."""
    old, new = (over_sites(each, remaining, "validation") for each in (before, after))
    if not (old.any() and new.any()):
        return None
    sizes = old.sum(axis=1)
    hits, sizes = np.diag(old)[sizes > 0], sizes[sizes > 0]
    recall = (hits + 1) / (sizes + 2)
    error = 100 * sqrt(np.sum(recall * (1 - recall) / sizes)) / len(sizes)
    was, now, guess = scores(old)["balanced_accuracy"], scores(new)["balanced_accuracy"], 100 / len(sizes)
    if was - now <= max((was - guess) / 2, 3 * error):
        return None
    return (
        f"Balanced accuracy on the remaining sites' validation images fell from {was:.1f}% to {now:.1f}%. "
        f"Guessing gives {guess:.1f}%."
    )


def measures(
    evaluations: Sequence[Evaluation], leaving: str, remaining: Collection[str], min_count: int
) -> dict[str, Measure]:
    """`evaluations` are of the model from before the request, the candidate, and then the retrains."""
    tests = [over_sites(each, remaining, "test") for each in evaluations]
    errors = {
        "error-test": tests,
        "error-retain": [over_sites(each, remaining, "train") for each in evaluations],
    }
    if all(leaving in each for each in evaluations[:2]):
        errors["error-forget"] = [
            over_sites(each, [leaving], "train") for each in evaluations if leaving in each
        ]
    found = {}
    for name, matrices in errors.items():
        if min(matrix.sum() for matrix in matrices) >= min_count:
            values, size = [100 - scores(matrix)["accuracy"] for matrix in matrices], int(matrices[1].sum())
            found[name] = _measure(values, size, rate_error(fmean(values[2:] or values[:1]), size))
    if "error-test" in found:
        values = [scores(matrix)["macro_f1"] for matrix in tests]
        found["macro-f1"] = _measure(values, int(tests[1].sum()), _f1_error(tests[-1 if tests[2:] else 0]))
    return found


def _measure(values: list[float], images: int, error: float) -> Measure:
    return Measure(before=values[0], candidate=values[1], retrains=values[2:], images=images, error=error)


def _f1_error(matrix: Matrix) -> float:
    """By the bootstrap, over the cells that occur."""
    cells, resampled, values = matrix > 0, np.zeros_like(matrix), []
    random = np.random.default_rng(0)
    for _ in range(RESAMPLES):
        resampled[cells] = random.multinomial(matrix.sum(), matrix[cells] / matrix.sum())
        values.append(scores(resampled)["macro_f1"])
    return pstdev(values)


def effects(
    before: Evaluation, after: Evaluation, remaining: Collection[str], classes: Sequence[str], min_count: int
) -> list[Effect]:
    """Whatever rests on under `min_count` images is left out."""
    scopes = {None: remaining} | {site: [site] for site in after if site in before}
    found = []
    for site, sites in scopes.items():
        old, new = (over_sites(each, sites, "test") for each in (before, after))
        parts = {None: slice(None)} | {label: slice(n, n + 1) for n, label in enumerate(classes)}
        sizes = np.minimum(old.sum(axis=1), new.sum(axis=1))
        if 0 < sizes[sizes < min_count].sum() < min_count <= sizes.max():
            # One more, or the total would give the hidden few away.
            del parts[classes[int(np.where(sizes < min_count, np.inf, sizes).argmin())]]
        for label, part in parts.items():
            if min(old[part].sum(), new[part].sum()) >= min_count:
                was, now = (round(100 * np.diag(m)[part].sum() / m[part].sum(), 1) for m in (old, new))
                found.append(Effect(site=site, label=label, before=was, after=now))
    return found
