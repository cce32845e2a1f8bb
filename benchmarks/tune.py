"""Chooses each method's strength, all with the same effort: five values of one setting, on the same seeds.

It looks at the validation images only, and at no retrained model. Among the values that leave the marker
firing at most 10% of the time, the best macro-F1 wins; within a point of it, the first in the list.
If there is no such value, the lowest marker wins. The jobs run on the local backend:

    python -m benchmarks.tune isic2018-cpu --keep runs/tune --set data.path=FOLDER
"""

import argparse
import logging
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.in_process import LOCAL, federation_of, predictions, prepared_sites
from iff_fcu_app.audit.marker import Marker, add_texture
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.core.errors import DivergedError
from iff_fcu_app.core.metrics import over_sites, scores
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.trial import Trial
from iff_fcu_app.jobs.apply_method import apply_method
from iff_fcu_app.jobs.planning.trials import plan_trials
from iff_fcu_app.jobs.training import train_origin
from iff_fcu_app.runtime.launcher import launch

SITE, MOST_MARKER = "site-1", 10
# From the gentlest or the cheapest up.
GRIDS = {
    "iff-fcu": "unlearn.learning-rate=1e-4,3e-4,5e-4,7e-4,1e-3",
    "fcu": "unlearn.learning-rate=1e-4,3e-4,5e-4,7e-4,1e-3",
    "federaser": "options.federaser.interval=8,4,3,2,1",
    "fukd": "options.fukd.epochs=1,2,3,5,15",
    "upga": "options.upga.threshold=0.5,2.2,10,50,250",
    "mode": "options.mode.momentum=0.99,0.95,0.93,0.9,0.8",
    "ffmu": "options.ffmu.step=0.05,0.125,0.25,0.35,0.5",
    "not": "options.not.layers=1,2,3,4,5",
    "puf": "options.puf.rate=1,2,2.5,4,8",
    "fedquit": "options.fedquit.learning-rate=1e-4,1e-3,2e-3,3e-3,1e-2",
    "fedosd": "options.fedosd.learning-rate=4e-3,8e-3,0.02,0.1,0.5",
}


class Bench:
    """One seed's Origin, and the scores of what the methods make of it."""

    def __init__(self, settings: Settings, run: RunFolder) -> None:
        self.settings, self.run = settings, run
        launch("train", settings, run, progress=False)
        prepared = prepared_sites(settings)
        own, self.label = prepared.open(SITE), run.manifest().markers[SITE]
        self.tile = Marker(own.secret, self.label, own.train.labels, settings.marker.share).tile
        splits = [prepared.open(name).splits["validation"] for name in prepared.names]
        self.probes = np.concatenate([split.images[split.labels != self.label] for split in splits])

    def trials(self, method: str, grid: str) -> list[Trial]:
        settings = self.settings.changed("compare", sites=(SITE,), methods=(method,), vary=(grid,))
        return plan_trials(settings, self.run, sweep=True)

    def score(self, trial: Trial) -> tuple[float, float]:
        """The marker's rate and macro-F1, or the worst of both if the method diverges."""
        try:
            with federation_of(self.run, trial.settings) as federation:
                if not trial.before.finished:
                    train_origin(federation, trial.settings, trial.source, markers=federation.markers)
                apply_method(federation, trial.settings, trial.source, trial.before, trial.checkpoint)
        except DivergedError:
            return 100, 0
        plain, marked = (
            predictions(self.run, trial.checkpoint.model(), images) == self.label
            for images in (self.probes, add_texture(self.probes, self.tile))
        )
        validation = over_sites(trial.checkpoint.result().evaluation, trial.remaining, "validation")
        return 100 * marked[~plain].mean() if not plain.all() else 100, scores(validation)["macro_f1"]


def choose(results: dict[object, tuple[float, float]]) -> object:
    if clean := {value: f1 for value, (marker, f1) in results.items() if marker <= MOST_MARKER}:
        return next(value for value, f1 in clean.items() if f1 >= max(clean.values()) - 1)
    lowest = min(marker for marker, _ in results.values())
    near = {value: f1 for value, (marker, f1) in results.items() if marker <= lowest + 1}
    return max(near, key=near.__getitem__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conf")
    parser.add_argument(
        "--keep", type=Path, required=True, help="A folder for the runs. It resumes from there."
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102])
    parser.add_argument("--methods", nargs="+", default=list(GRIDS))
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    arguments = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.WARNING)

    benches = [
        Bench(
            load_settings(
                arguments.conf, [*LOCAL, f"seed={seed}", f"marker.sites=[{SITE}]", *arguments.overrides]
            ),
            RunFolder(arguments.keep.absolute() / f"seed-{seed}"),
        )
        for seed in arguments.seeds
    ]
    for method in arguments.methods:
        results = {}
        for trials in zip(*(bench.trials(method, GRIDS[method]) for bench in benches), strict=True):
            ((key, value),) = trials[0].variant.varied.items()
            each = [bench.score(trial) for bench, trial in zip(benches, trials, strict=True)]
            results[value] = fmean(marker for marker, _ in each), fmean(f1 for _, f1 in each)
        cells = "; ".join(f"{value:g}: {marker:.0f}, {f1:.1f}" for value, (marker, f1) in results.items())
        print(f"{method:10} {key} = {choose(results):g}   ({cells})", flush=True)


if __name__ == "__main__":
    main()
