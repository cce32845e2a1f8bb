"""Draws the ROC curves and the reliability plot of an `Evaluation`."""

import math

from iff_fcu_app.report.evaluation import Evaluation, ModelFigures
from iff_fcu_app.report.plots import BAND, BEFORE, CANDIDATE, data_url, new_figure

MOST_PANELS, ACROSS = 24, 4


def _models(result: Evaluation) -> list[tuple[ModelFigures, str, str, str]]:
    """Return each model in `result`, with its label, its colour and its style of line."""
    current = (result, "Current model", CANDIDATE, "-")
    return (
        [(result.before, f"Before request {result.request}", BEFORE, "--"), current]
        if result.before
        else [current]
    )


def roc(result: Evaluation, min_count: int) -> str | None:
    """Plot a panel for each of the largest classes in `result` that has `min_count` images, if any has."""
    sizes = {name: result.classes[name].images for name in result.roc}
    large = [name for name, size in sizes.items() if min(size, result.images - size) >= min_count]
    largest = sorted(large, key=lambda name: -sizes[name])[:MOST_PANELS]
    names = [name for name in large if name in largest]
    if not names:
        return None
    across = min(len(names), ACROSS)
    down = math.ceil(len(names) / across)
    figure = new_figure(0.6 + down * (2.2 if across > 2 else 3.4))
    panels = figure.subplots(down, across, squeeze=False).ravel()
    for axes, name in zip(panels, names, strict=False):
        axes.plot([0, 100], [0, 100], color=BAND)
        for model, label, colour, line in _models(result):
            axes.plot(*zip(*model.roc[name], strict=True), line, color=colour, label=label, clip_on=False)
            figures = model.classes[name]
            axes.plot(
                100 - (figures.specificity or 0), figures.sensitivity or 0, "o", color=colour, clip_on=False
            )
        short = name if len(name) <= 18 else f"{name[:17]}…"
        title = f"{short}: {result.classes[name].auroc:.1f}"
        axes.set(title=title, xlim=(0, 100), ylim=(0, 100), aspect="equal")
    for axes in panels[len(names) :]:
        axes.remove()
    figure.supxlabel("100 minus specificity, %", fontsize=9)
    figure.supylabel("Sensitivity, %", fontsize=9)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return data_url(figure)


def reliability(result: Evaluation, min_count: int) -> str | None:
    """Plot the accuracy against the answers' probability, for the bins that have `min_count` images."""
    if all(images < min_count for _, _, images in result.reliability):
        return None
    figure = new_figure(3.2)
    accuracy, counts = figure.subplots(1, 2)
    accuracy.plot([0, 100], [0, 100], color=BAND)
    for model, label, colour, line in _models(result):
        if points := [point for point in model.reliability if point[2] >= min_count]:
            confidence, right, images = zip(*points, strict=True)
            accuracy.plot(confidence, right, f"o{line}", color=colour, label=label, clip_on=False)
            counts.plot(confidence, images, f"o{line}", color=colour, clip_on=False)
    accuracy.set(title="Right answers, %", ylim=(0, 100))
    counts.set(title="Images", ylim=(0, None))
    for axes in (accuracy, counts):
        axes.set(xlabel="Probability of the model's answer, %", xlim=(0, 100))
    accuracy.legend(loc="upper left")
    return data_url(figure)
