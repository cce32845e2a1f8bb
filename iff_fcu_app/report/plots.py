"""The report's plots, each as an SVG data URL. Inside an <img>, an SVG can run no script."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from iff_fcu_app.audit import wording
from iff_fcu_app.core.score_names import SCORE_NAMES
from iff_fcu_app.core.store.audit_record import Check, Effect

BEFORE, CANDIDATE, RETRAIN, BAND, MARGIN = "#d55e00", "#0072b2", "#444444", "#e4e4e4", "#b9dfcb"
WIDTH = 8.6
STYLE: Any = {
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "iff-fcu",
    "text.parse_math": False,  # a name may hold dollar signs
    "text.usetex": False,
    "font.size": 9,
    "font.family": "sans-serif",
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
History = Sequence[Mapping[str, float]]


@contextmanager
def style() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # missing from matplotlib's font, which is not used
        yield


def new_figure(height: float) -> Figure:
    return Figure((WIDTH, height), layout=ConstrainedLayoutEngine(wspace=0.07, hspace=0.07))


def data_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def checks(shown: Sequence[Check], before: str) -> str:
    """A panel for each check, with a row for each state of the models."""
    names = list(dict.fromkeys(map(wording.title, shown)))
    states, rows = list(dict.fromkeys(check.state for check in shown)), math.ceil(len(names) / 3)
    figure = new_figure(0.45 + rows * (0.65 + 0.4 * len(states)))
    for position, name in enumerate(names):
        axes, own = figure.add_subplot(rows, 3, position + 1), [c for c in shown if wording.title(c) == name]
        values = [
            v for c in own for v in (c.before, c.candidate, *c.retrains, *(c.band or ())) if 0 < v < 100
        ]
        values += [v for c in own for v in (c.before, c.candidate)]
        pad = max(0.2, 0.12 * (max(values) - min(values)))
        for check in own:
            _check_row(axes, check, states.index(check.state))
        labels = [wording.SHORT_STATES[state] if position % 3 == 0 else "" for state in states]
        axes.set_yticks(range(len(states)), labels)
        axes.set(xlim=(min(values) - pad, max(values) + pad), ylim=(len(states) - 0.5, -0.5))
        axes.set_title(f"{name}\n{wording.verdict_word(own[0])}, as served")
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.tick_params(left=False)
        axes.spines["left"].set_visible(False)
    handles = [
        Line2D([], [], color=BEFORE, marker="X", linestyle="", label=before),
        Line2D([], [], color=CANDIDATE, marker="o", linestyle="", label="Unlearned"),
        *[Line2D([], [], color=RETRAIN, marker="|", linestyle="", label="Retrains")]
        * any(c.retrains for c in shown),
        Patch(color=BAND, label="Band: could be chance"),
        Patch(color=MARGIN, label="Within the margin"),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=5)
    return data_url(figure)


def _check_row(axes: Axes, check: Check, row: int) -> None:
    if check.band and check.margin and check.reference is not None:
        low, high = check.band
        # A band that is open on one side has no margin there.
        start = max(low, check.reference - check.margin) if low > 0 or "member" in check.name else low
        end = min(high, check.reference + check.margin) if high < 100 or "member" in check.name else high
        axes.barh(row, high - low, 0.75, low, color=BAND)
        axes.barh(row, end - start, 0.75, start, color=MARGIN)
    axes.plot(check.retrains, [row] * len(check.retrains), "|", color=RETRAIN, markersize=15)
    axes.plot(check.before, row - 0.13, "X", color=BEFORE, markersize=8)
    axes.plot(check.candidate, row + 0.13, "o", color=CANDIDATE, markersize=7)


def curves(training: History, retrains: Sequence[History], recovery: History, validation: bool) -> str:
    figure = new_figure(2.6)
    runs = [(training, "Training", BEFORE, 0), *((each, "Retrains", "#999999", 0) for each in retrains)]
    runs.append((recovery, "Recovery", CANDIDATE, sum("loss" in each for each in training)))
    # A round scores the model that it starts from.
    panels = {"Training loss": ("loss", 0)}
    if validation:
        panels[f"{SCORE_NAMES['macro_f1'].axis_label} (validation)"] = ("validation_macro_f1_before", -1)
    for position, (title, (key, shift)) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), position)
        for history, label, colour, start in runs:
            if points := [(start + each["round"] + shift, each[key]) for each in history if key in each]:
                layer = 1 if label == "Retrains" else 2
                axes.plot(
                    *zip(*points, strict=True), ".-", color=colour, label=label, markersize=4, zorder=layer
                )
        axes.set(title=title, xlabel="Round")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    lines = {str(line.get_label()): line for line in figure.axes[0].lines}
    figure.axes[0].legend(lines.values(), lines.keys())
    return data_url(figure)


def effects(panels: Mapping[str, Mapping[str, Effect]]) -> str:
    figure = new_figure(0.9 + 0.24 * max(map(len, panels.values())))
    most = max(abs(each.after - each.before) for panel in panels.values() for each in panel.values())
    for position, (title, panel) in enumerate(panels.items(), 1):
        axes, changes = (
            figure.add_subplot(1, len(panels), position),
            [e.after - e.before for e in panel.values()],
        )
        bars = axes.barh(
            range(len(panel)), changes, 0.7, color=[BEFORE if c < 0 else CANDIDATE for c in changes]
        )
        axes.bar_label(bars, fmt="%+.1f", padding=3)
        axes.set_yticks(range(len(panel)), [_short(name) for name in panel])
        axes.axvline(0, color=RETRAIN, linewidth=0.8)
        axes.set(title=title, xlabel="Change in accuracy, points", xlim=(-1.4 * most - 1, 1.4 * most + 1))
        axes.invert_yaxis()
    return data_url(figure)


def cost(seconds: Mapping[str, float], before: str) -> str:
    figure = new_figure(0.6 + 0.3 * len(seconds))
    colours = [
        BEFORE if name == before else RETRAIN if name == "Retraining" else CANDIDATE for name in seconds
    ]
    axes = figure.add_subplot()
    axes.bar_label(
        axes.barh(list(seconds), list(seconds.values()), 0.65, color=colours), fmt="%.1f s", padding=3
    )
    axes.set(xlabel="Seconds", xlim=(0, 1.12 * max(seconds.values()) or 1))
    axes.invert_yaxis()
    return data_url(figure)


def _short(name: str) -> str:
    return "\n".join(textwrap.wrap(name, 28, max_lines=2, placeholder="…"))
