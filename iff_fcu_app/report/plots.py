"""Draws the report's plots, each as an SVG data URL. Inside an <img>, an SVG can run no script."""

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
from iff_fcu_app.audit.checks import Z_SCORES
from iff_fcu_app.core.score_names import headline_key, score_names
from iff_fcu_app.core.store.audit_record import Check, Effect, State
from iff_fcu_app.report.summary import Role

# The colours of the model from before a request, the unlearned model, the retrains, a band and a margin.
BEFORE = "#d55e00"
CANDIDATE = "#0072b2"
RETRAIN = "#444444"
BAND = "#e4e4e4"
MARGIN = "#b9dfcb"

WIDTH = 8.6  # of every figure, in inches
CHECKS_PER_ROW = 3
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
RoundLog = Sequence[Mapping[str, float]]  # one entry for each round, as in rounds.jsonl


@contextmanager
def style() -> Iterator[None]:
    """Apply the report's style to the plots that are drawn inside this context."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        # A glyph may be missing from matplotlib's font, but the browser does not use that font.
        warnings.filterwarnings("ignore", "Glyph")
        yield


def new_figure(height: float) -> Figure:
    """Return an empty figure that is as wide as the page, and `height` inches high."""
    return Figure((WIDTH, height), layout=ConstrainedLayoutEngine(wspace=0.07, hspace=0.07))


def data_url(figure: Figure) -> str:
    """Return `figure` as an SVG data URL. It holds no date, so the same figure gives the same text."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def checks(shown: Sequence[Check], before_label: str) -> str:
    """Plot an audit's checks, with a panel for each check and a row in it for each state of the models.

    Args:
        shown: The checks to plot. Those of the model as served come first.
        before_label: What the legend calls the model from before the request.
    """
    titles = list(dict.fromkeys(map(wording.title, shown)))
    states = list(dict.fromkeys(check.state for check in shown))
    panel_rows = math.ceil(len(titles) / CHECKS_PER_ROW)
    figure = new_figure(0.45 + panel_rows * (0.65 + 0.4 * len(states)))
    for position, title in enumerate(titles):
        axes = figure.add_subplot(panel_rows, CHECKS_PER_ROW, position + 1)
        panel_checks = [check for check in shown if wording.title(check) == title]
        _draw_check_panel(axes, panel_checks, states, label_states=position % CHECKS_PER_ROW == 0)

    handles: list[Line2D | Patch] = [
        Line2D([], [], color=BEFORE, marker="X", linestyle="", label=before_label),
        Line2D([], [], color=CANDIDATE, marker="o", linestyle="", label="Unlearned"),
    ]
    if any(check.retrains for check in shown):
        handles.append(Line2D([], [], color=RETRAIN, marker="|", linestyle="", label="Retrains"))
    handles.append(Patch(color=BAND, label="Band: could be chance"))
    handles.append(Patch(color=MARGIN, label="Within the margin"))
    figure.legend(handles=handles, loc="outside lower center", ncols=5)
    return data_url(figure)


def _draw_check_panel(
    axes: Axes, panel_checks: Sequence[Check], states: Sequence[State], label_states: bool
) -> None:
    """Draw one check's panel, with a row for each of the `states`, which are named if `label_states`."""
    for check in panel_checks:
        _draw_check_row(axes, check, states.index(check.state))
    labels = [wording.SHORT_STATES[state] if label_states else "" for state in states]
    axes.set_yticks(range(len(states)), labels)
    axes.set(xlim=_value_range(panel_checks), ylim=(len(states) - 0.5, -0.5))
    as_served = panel_checks[0]
    axes.set_title(f"{wording.title(as_served)}\n{wording.verdict_word(as_served)}, as served")
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.tick_params(left=False)
    axes.spines["left"].set_visible(False)


def _value_range(panel_checks: Sequence[Check]) -> tuple[float, float]:
    """Return the ends of a panel's axis. A retrain or a band's end at 0 or 100 does not stretch the axis."""
    values = []
    for check in panel_checks:
        values += [check.before, check.candidate]
        others = [*check.retrains, *(check.band or ())]
        values += [value for value in others if value not in (0, 100)]
    pad = max(0.2, 0.12 * (max(values) - min(values)))
    return min(values) - pad, max(values) + pad


def _draw_check_row(axes: Axes, check: Check, row: int) -> None:
    """Draw the band and the margin of `check` as bars at the height `row`, and the models as points."""
    if check.band and check.margin and check.reference is not None:
        low, high = check.band
        # A band that is open on one side has no margin there. Some bands are never open.
        two_sided = "membership" in check.name or check.name in Z_SCORES
        start = max(low, check.reference - check.margin) if low > 0 or two_sided else low
        end = min(high, check.reference + check.margin) if high < 100 or two_sided else high
        axes.barh(row, high - low, 0.75, low, color=BAND)
        axes.barh(row, end - start, 0.75, start, color=MARGIN)
    axes.plot(check.retrains, [row] * len(check.retrains), "|", color=RETRAIN, markersize=15)
    axes.plot(check.before, row - 0.13, "X", color=BEFORE, markersize=8)
    axes.plot(check.candidate, row + 0.13, "o", color=CANDIDATE, markersize=7)


def curves(training: RoundLog, retrains: Sequence[RoundLog], recovery: RoundLog, headline: str | None) -> str:
    """Plot the training loss in each round, and beside it the task's score on the validation images.

    Args:
        training: The log of the first training.
        retrains: The log of each retrain.
        recovery: The log of the request's rounds, which are drawn after those of the first training.
        headline: The name of that score, which is empty for macro-F1. With None, its panel is left out.
    """
    # Each curve has a log, a label, a colour, and the number of rounds that come before it.
    all_curves = [(training, "Training", BEFORE, 0)]
    all_curves += [(log, "Retrains", "#999999", 0) for log in retrains]
    training_rounds = sum("loss" in entry for entry in training)
    all_curves.append((recovery, "Recovery", CANDIDATE, training_rounds))

    # Each panel has a key in the log, and a shift in rounds: a round scores the model that it starts from.
    panels = {"Training loss": ("loss", 0)}
    if headline is not None:
        score = headline_key(headline)
        panels[f"{score_names(headline)[score].axis_label} (validation)"] = (f"validation_{score}_before", -1)

    figure = new_figure(2.6)
    for position, (title, (key, shift)) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), position)
        for log, label, colour, earlier_rounds in all_curves:
            entries = [entry for entry in log if key in entry]
            if entries:
                rounds = [earlier_rounds + entry["round"] + shift for entry in entries]
                values = [entry[key] for entry in entries]
                layer = 1 if label == "Retrains" else 2
                axes.plot(rounds, values, ".-", color=colour, label=label, markersize=4, zorder=layer)
        axes.set(title=title, xlabel="Round")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    lines = {str(line.get_label()): line for line in figure.axes[0].lines}  # all retrains share one entry
    figure.axes[0].legend(lines.values(), lines.keys())
    return data_url(figure)


def effects(panels: Mapping[str, Mapping[str, Effect]]) -> str:
    """Plot changes in a score as bars. `panels` holds the effects by panel title, and then by bar label."""
    changes_by_title = {}
    for title, panel in panels.items():
        changes_by_title[title] = [effect.after - effect.before for effect in panel.values()]
    largest = max(abs(change) for changes in changes_by_title.values() for change in changes)

    figure = new_figure(0.9 + 0.24 * max(map(len, panels.values())))
    for position, (title, panel) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), position)
        changes = changes_by_title[title]
        colours = [BEFORE if change < 0 else CANDIDATE for change in changes]
        bars = axes.barh(range(len(panel)), changes, 0.7, color=colours)
        axes.bar_label(bars, fmt="%+.1f", padding=3)
        axes.set_yticks(range(len(panel)), [_wrap_label(name) for name in panel])
        axes.axvline(0, color=RETRAIN, linewidth=0.8)
        score = next(iter(panel.values())).score or "accuracy"
        axes.set(
            title=title, xlabel=f"Change in {score}, points", xlim=(-1.4 * largest - 1, 1.4 * largest + 1)
        )
        axes.invert_yaxis()
    return data_url(figure)


def cost(seconds: Mapping[Role, float], method: str) -> str:
    """Plot the `seconds` that each model took to make, by its role. `method` names the candidate's bar."""
    labels = {"origin": "First training", "reference": "Retraining", "candidate": f"Removal by {method}"}
    colours = {"origin": BEFORE, "reference": RETRAIN, "candidate": CANDIDATE}
    figure = new_figure(0.6 + 0.3 * len(seconds))
    axes = figure.add_subplot()
    bars = axes.barh(
        [labels[role] for role in seconds],
        list(seconds.values()),
        0.65,
        color=[colours[role] for role in seconds],
    )
    axes.bar_label(bars, fmt="%.1f s", padding=3)
    axes.set(xlabel="Seconds", xlim=(0, 1.12 * max(seconds.values()) or 1))
    axes.invert_yaxis()
    return data_url(figure)


def _wrap_label(name: str) -> str:
    """Return `name` on at most two short lines, cut off if it needs more."""
    return "\n".join(textwrap.wrap(name, 28, max_lines=2, placeholder="…"))
