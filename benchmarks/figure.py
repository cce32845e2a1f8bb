"""Plots forgetting against compute, from the figures that benchmarks/side_by_side.py has kept.

python -m benchmarks.figure runs/side-by-side --out docs/forgetting.png
"""

import argparse
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.forgetting import Figures
from benchmarks.side_by_side import ORIGIN, RETRAINS, stored

# The numbers of colours and of shapes share no factor, so that every method gets a pair of its own.
COLOURS, SHAPES = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"), "osD^vP<"
PANELS = {
    "patch": "The patch fires, %",
    "own class": "The site's own class, AUC",
    "macro-F1": "Macro-F1 at the remaining sites",
}


def label_of(name: str) -> str:
    """Return a row's `name`, in short if all its own settings are `auto`."""
    method, *own_settings = name.split()
    if own_settings and all(setting.endswith("=auto") for setting in own_settings):
        return method if method == "auto" else f"{method}, automatic"
    return name


def draw(axes: Axes, models: dict[str, list[Figures]], key: str) -> None:
    """Draw each method's mean of `key` at its mean cost, with a line across the range of its seeds."""
    styles = zip(cycle(COLOURS), cycle(SHAPES))
    for name, runs in models.items():
        values = [run[key] for run in runs]
        if name in (ORIGIN, RETRAINS):
            axes.axhline(fmean(values), color="#555", lw=1, ls=":" if name == ORIGIN else "--", label=name)
            if name == RETRAINS:
                axes.axhspan(min(values), max(values), color="#555", alpha=0.1, lw=0)
            continue
        cost, (colour, shape) = fmean(run["cost"] for run in runs), next(styles)
        axes.plot([cost, cost], [min(values), max(values)], color=colour, alpha=0.3, lw=1)
        axes.plot(
            cost, fmean(values), shape, color=colour, markeredgecolor="white", ms=8, label=label_of(name)
        )
    axes.set(title=PANELS[key], xlabel="Cost, % of retraining's compute", xscale="log")
    axes.set_xticks([25, 35, 50, 70, 100], ["25", "35", "50", "70", "100"])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args(words)
    files = sorted(arguments.folder.glob("seed-*.json"))
    if not files:
        parser.error(f"{arguments.folder} has no figures. Name the --keep of benchmarks.side_by_side.")

    models = stored(files)
    figure = Figure((11, 5), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
        draw(axes, models, key)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=7, frameon=False)
    figure.savefig(arguments.out, dpi=100)


if __name__ == "__main__":
    main()
