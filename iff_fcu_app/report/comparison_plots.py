"""Draws the plots of a comparison and of a sweep, each as an SVG data URL."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from iff_fcu_app.core.score_names import SCORE_NAMES, headline_key, score_names
from iff_fcu_app.report.comparison import Comparison, MeanRow
from iff_fcu_app.report.export import label, starred_name
from iff_fcu_app.report.plots import BEFORE, CANDIDATE, RETRAIN, data_url, new_figure

# The numbers of colours and of shapes share no factor, so that every method gets a pair of its own.
COLOURS = (CANDIDATE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
SHAPES = "osD^vP<"
MOST_IN_LEGEND = 35
STYLE_OF_ROLE = {"origin": (BEFORE, "X"), "reference": (RETRAIN, "*")}
POINT_LAYER = 3  # the z-order of the points, which tells them from the error bars


def trade_offs(comparison: Comparison) -> str | None:
    """Plot each method's forgetting against its utility and against its cost.

    Returns:
        The plot's data URL, or None if no model of the `comparison` was finished.
    """
    rows = [row for row in comparison.rows if row.runs][:MOST_IN_LEGEND]
    if not rows:
        return None
    y_keys = _measured_keys(rows, ("marker", "deviation")) or ["error_forget"]
    figure = new_figure(0.9 + 2.5 * len(y_keys))
    grid = figure.subplots(len(y_keys), 2, sharex="col", sharey="row", squeeze=False)

    score = headline_key(comparison.score_name)
    method_styles = zip(cycle(COLOURS), cycle(SHAPES))
    for row in rows:
        colour, shape = STYLE_OF_ROLE[row.role] if row.role in STYLE_OF_ROLE else next(method_styles)
        for y_key, (utility_axes, cost_axes) in zip(y_keys, grid, strict=True):
            _draw_point(utility_axes, row, score, y_key, colour, shape)
            _draw_point(cost_axes, row, "seconds", y_key, colour, shape)
    for y_key, (utility_axes, cost_axes) in zip(y_keys, grid, strict=True):
        utility_axes.set_ylabel(SCORE_NAMES[y_key].axis_label)
        _draw_reference_line(utility_axes, comparison, y_key)
        _draw_reference_line(cost_axes, comparison, y_key)

    bottom_left, bottom_right = grid[-1]
    bottom_left.set_xlabel(f"Utility: {score_names(comparison.score_name)[score].axis_label}")
    bottom_right.set(xlabel="Cost: seconds", xscale="log")
    bottom_right.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=StrMethodFormatter("{x:g}"),
        minor_formatter=NullFormatter(),
    )
    # The handles are paired with their labels here, since matplotlib hides a label that starts with "_".
    points = {str(line.get_label()): line for line in bottom_left.lines if line.get_zorder() == POINT_LAYER}
    figure.legend(points.values(), points.keys(), loc="outside lower center", ncols=6)
    return data_url(figure)


def _draw_point(axes: Axes, row: MeanRow, x_key: str, y_key: str, colour: str, shape: str) -> None:
    """Draw two figures of `row` as a point with error bars, unless one is missing or x is 0."""
    x = getattr(row, x_key)
    y = getattr(row, y_key)
    if y is None or not x:
        return
    axes.errorbar(x, y, row.spread.get(y_key), row.spread.get(x_key), color=colour, alpha=0.35, lw=1)
    size = 12 if shape == "*" else 7.5
    axes.plot(
        x, y, shape, color=colour, label=starred_name(row), ms=size, mec="white", mew=0.6, zorder=POINT_LAYER
    )


def ablations(comparison: Comparison) -> str | None:
    """Plot a sweep: a row of panels for each varied setting, with a line for each choice of the others.

    Returns:
        The plot's data URL, or None if no model of the `comparison` with a varied setting was finished.
    """
    rows = [row for row in comparison.rows if row.runs and row.varied]
    if not rows:
        return None
    score = headline_key(comparison.score_name)
    y_keys = _measured_keys(rows, (f"validation_{score}", score, "error_forget", "marker", "seconds"))
    figure = new_figure(0.4 + 2.1 * len(comparison.varied))
    subfigures = figure.subfigures(len(comparison.varied), squeeze=False)
    for setting, subfigure in zip(comparison.varied, subfigures.flat, strict=True):
        # A value keeps its place on the axis even if none of its models was finished.
        tried = [str(row.varied[setting]) for row in comparison.rows if setting in row.varied]
        values = list(dict.fromkeys(tried))
        series = _group_by_other_settings(rows, setting)
        panels = subfigure.subplots(1, len(y_keys), squeeze=False)
        for y_key, axes in zip(y_keys, panels.flat, strict=True):
            _draw_sweep_panel(axes, series, setting, values, y_key)
            axes.set_title(score_names(comparison.score_name)[y_key].axis_label)
            if y_key == "seconds":
                axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
            else:
                _draw_reference_line(axes, comparison, y_key)
        subfigure.suptitle(setting, x=0, ha="left", fontweight="bold", fontsize=10)
        if 1 < len(series) <= MOST_IN_LEGEND:
            handles, labels = subfigure.axes[0].get_legend_handles_labels()
            subfigure.legend(handles, labels, loc="outside lower center", ncols=4)
    return data_url(figure)


def _group_by_other_settings(rows: Sequence[MeanRow], setting: str) -> dict[str, list[MeanRow]]:
    """Group the `rows` that vary `setting` under a label that gives their method and other settings."""
    series = defaultdict(list)
    for row in rows:
        if setting in row.varied:
            others = {key.rpartition(".")[2]: value for key, value in row.varied.items() if key != setting}
            series[label(row.model_copy(update={"varied": others}))].append(row)
    return series


def _draw_sweep_panel(
    axes: Axes, series: Mapping[str, Sequence[MeanRow]], setting: str, values: Sequence[str], y_key: str
) -> None:
    """Draw a line for each of the `series`: the figure `y_key` over the `values` of one `setting`."""
    for (name, rows), colour, shape in zip(series.items(), cycle(COLOURS), cycle(SHAPES)):
        measured = [row for row in rows if getattr(row, y_key) is not None]
        places = [values.index(str(row.varied[setting])) for row in measured]
        heights = [getattr(row, y_key) for row in measured]
        spreads = [row.spread.get(y_key, 0) for row in measured]
        axes.errorbar(places, heights, spreads, marker=shape, ms=4, color=colour, elinewidth=0.7, label=name)
    ticks = [value.removesuffix(".0")[:12] for value in values]
    crowded = len("".join(ticks)) > 14
    axes.set_xticks(range(len(values)), ticks, rotation=90 if crowded else 0)
    axes.set(xlim=(-0.4, len(values) - 0.6))


def _measured_keys(rows: Sequence[MeanRow], keys: Sequence[str]) -> list[str]:
    """Return those `keys` for which at least one of the `rows` has a figure."""
    return [key for key in keys if any(getattr(row, key) is not None for row in rows)]


def _draw_reference_line(axes: Axes, comparison: Comparison, key: str) -> None:
    """Draw a dashed line at the retrains' mean of the figure `key`, if there is one."""
    for row in comparison.rows:
        value = getattr(row, key)
        if row.role == "reference" and value is not None:
            axes.axhline(value, color=RETRAIN, linewidth=0.8, linestyle="--", zorder=0)
