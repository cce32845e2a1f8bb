"""The plots of a comparison and of a sweep."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from iff_fcu_app.core.score_names import SCORE_NAMES
from iff_fcu_app.report.comparison import Comparison, MeanRow
from iff_fcu_app.report.export import label
from iff_fcu_app.report.plots import BEFORE, CANDIDATE, RETRAIN, data_url, new_figure

# Their numbers share no factor, so that every method has a pair of its own.
COLOURS, SHAPES = (CANDIDATE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9"), "osD^vP<"
MOST_IN_LEGEND = 35


def trade_offs(comparison: Comparison) -> str | None:
    """Forgetting against utility and against cost."""
    if not (rows := [row for row in comparison.rows if row.runs][:MOST_IN_LEGEND]):
        return None
    measures = [key for key in ("marker", "deviation") if _has(rows, key)] or ["error_forget"]
    figure = new_figure(0.9 + 2.5 * len(measures))
    grid = figure.subplots(len(measures), 2, sharex="col", sharey="row", squeeze=False)
    styles = zip(cycle(COLOURS), cycle(SHAPES))
    for row in rows:
        colour, shape = {"origin": (BEFORE, "X"), "reference": (RETRAIN, "*")}.get(row.role) or next(styles)
        for y, pair in zip(measures, grid, strict=True):
            for x, axes in zip(("macro_f1", "seconds"), pair, strict=True):
                if getattr(row, y) is not None and getattr(row, x):
                    name = row.model + "*" * (row.role == "reference")
                    point = getattr(row, x), getattr(row, y)
                    axes.errorbar(
                        *point, row.spread.get(y), row.spread.get(x), color=colour, alpha=0.35, lw=1
                    )
                    size = 12 if shape == "*" else 7.5
                    axes.plot(
                        *point, shape, color=colour, label=name, ms=size, mec="white", mew=0.6, zorder=3
                    )
    for y, pair in zip(measures, grid, strict=True):
        pair[0].set_ylabel(SCORE_NAMES[y].axis_label)
        for axes in pair:
            _reference(axes, comparison, y)
    grid[-1, 0].set_xlabel(f"Utility: {SCORE_NAMES['macro_f1'].axis_label}")
    grid[-1, 1].set(xlabel="Cost: seconds", xscale="log")
    grid[-1, 1].xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=StrMethodFormatter("{x:g}"),
        minor_formatter=NullFormatter(),
    )
    # The handles are paired with their labels here, since matplotlib hides a label that starts with "_".
    lines = {str(line.get_label()): line for line in grid[-1, 0].lines if line.get_zorder() == 3}
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=6)
    return data_url(figure)


def ablations(comparison: Comparison) -> str | None:
    """A row of panels for each varied setting, with a line for each choice of the others."""
    if not (rows := [row for row in comparison.rows if row.runs and row.varied]):
        return None
    measures = [
        key for key in ("accuracy", "macro_f1", "error_forget", "marker", "seconds") if _has(rows, key)
    ]
    figure = new_figure(0.4 + 2.1 * len(comparison.varied))
    for key, part in zip(
        comparison.varied, figure.subfigures(len(comparison.varied), squeeze=False).flat, strict=True
    ):
        values = list(dict.fromkeys(str(row.varied[key]) for row in comparison.rows if key in row.varied))
        series = defaultdict(list)
        for row in (row for row in rows if key in row.varied):
            others = {k.rpartition(".")[2]: value for k, value in row.varied.items() if k != key}
            series[label(row.model_copy(update={"varied": others}))].append(row)
        for y, axes in zip(measures, part.subplots(1, len(measures), squeeze=False).flat, strict=True):
            for (name, each), colour, shape in zip(series.items(), cycle(COLOURS), cycle(SHAPES)):
                each = [row for row in each if getattr(row, y) is not None]
                places, heights = (
                    [values.index(str(r.varied[key])) for r in each],
                    [getattr(r, y) for r in each],
                )
                spreads = [row.spread.get(y, 0) for row in each]
                axes.errorbar(
                    places, heights, spreads, marker=shape, ms=4, color=colour, elinewidth=0.7, label=name
                )
            ticks = [value.removesuffix(".0")[:12] for value in values]
            axes.set_xticks(range(len(values)), ticks, rotation=90 if len("".join(ticks)) > 14 else 0)
            axes.set(title=SCORE_NAMES[y].axis_label, xlim=(-0.4, len(values) - 0.6))
            if y == "seconds":
                axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
            else:
                _reference(axes, comparison, y)
        part.suptitle(key, x=0, ha="left", fontweight="bold", fontsize=10)
        if 1 < len(series) <= MOST_IN_LEGEND:
            part.legend(*part.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return data_url(figure)


def _has(rows: Sequence[MeanRow], key: str) -> bool:
    return any(getattr(row, key) is not None for row in rows)


def _reference(axes: Axes, comparison: Comparison, key: str) -> None:
    for row in comparison.rows:
        if row.role == "reference" and (value := getattr(row, key)) is not None:
            axes.axhline(value, color=RETRAIN, linewidth=0.8, linestyle="--", zorder=0)
