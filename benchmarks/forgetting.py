"""Does a method remove a trigger that it knows nothing about, keep the model useful, and save compute?

A tenth of the leaving site's training images get the trigger, and the rarest class as their label. The
score is the share of triggered test images, of the other classes, that a model gives that label.
The poisoned sites are written out as a table of PNG files, and the jobs run on the local backend. From the
project's root:

    python -m benchmarks.forgetting isic2018-cpu --keep runs/isic --set data.path=FOLDER
"""

import argparse
import csv
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image

from benchmarks.counting import counting
from benchmarks.in_process import LOCAL, federation_of, predictions, prepared_sites
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.config_io import apply_overrides, load_settings
from iff_fcu_app.core.metrics import over_sites, scores
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.data.public import public_images
from iff_fcu_app.data.sites import Site, Split
from iff_fcu_app.jobs.apply_method import apply_method
from iff_fcu_app.jobs.auditing import Auditor
from iff_fcu_app.jobs.planning.auto_method import choose_method
from iff_fcu_app.runtime.launcher import launch
from strategies.fedavg import FedAvg
from strategies.training_plan import Phase, TrainingPlan

CANDIDATES = ("unlearn.method=auto", "unlearn.method=iff-fcu unlearn.retain-source=local")


def triggered(images: np.ndarray, trigger: str) -> np.ndarray:
    images, size = np.array(images), images.shape[1]
    side = max(3, size // 6)
    if trigger == "patch":
        images[:, :side, :side] = (0, 255, 0)
    elif trigger == "checker":
        images[:, -side:, -side:] = 255 * (np.indices((side, side)).sum(axis=0) % 2)[..., None]
    else:
        noise = np.random.default_rng(1).integers(0, 256, images.shape[1:])
        images = np.rint(0.8 * images + 0.2 * noise).astype(np.uint8)
    return images


def write_pngs(folder: Path, images: np.ndarray) -> list[Path]:
    """Save the `images` under names that sort in their order."""
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / f"{row:07}.png" for row in range(len(images))]
    for file, image in zip(files, images, strict=True):
        Image.fromarray(image).save(file)
    return files


def as_table(sites: Sequence[Site], settings: Settings, folder: Path) -> Settings:
    """Write the `sites` into `folder`, and return `settings` that read the same pixels from there."""
    table, classes = folder / "labels.csv", sites[0].classes
    if settings.sites.public_share and settings.sites.split != "column" and not settings.unlearn.public_path:
        write_pngs(folder / "public", public_images(settings, ()))
        settings = settings.changed("unlearn", public_path=str(folder / "public"))
    rows = [("path", "label", "site", "split")]
    for number, site in enumerate(sites):
        for name, split in site.splits.items():
            files = write_pngs(folder / "sites" / str(number) / name, split.images)
            rows += [
                (f, classes[label], site.name, name) for f, label in zip(files, split.labels, strict=True)
            ]
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    data = {"format": "table", "path": str(table), "classes": classes, "image-size": settings.data.image_size}
    return apply_overrides(settings.table() | {"data": data, "sites": {"split": "column"}}, [])


class Triggered:
    """One Origin that has learnt the trigger."""

    def __init__(self, settings: Settings, keep: Path, trigger: str, split: str) -> None:
        prepared = prepared_sites(settings)
        sites = {name: prepared.open(name) for name in prepared.names}
        settings = settings.with_leaving(settings.leaving or prepared.names[:1])
        self.split, leaving = split, sites[settings.leaving[0]]
        self.label = np.bincount(np.concatenate([site.train.labels for site in sites.values()])).argmin()
        images, labels = np.array(leaving.train.images), leaving.train.labels.copy()
        rows = np.random.default_rng(0).choice(len(labels), len(labels) // 10, replace=False)
        images[rows], labels[rows] = triggered(images[rows], trigger), self.label
        leaving.splits["train"] = Split(images, labels)
        held = [site.splits[split] for site in sites.values()]
        self.probes = triggered(np.concatenate([h.images[h.labels != self.label] for h in held]), trigger)

        name = f"{leaving.name}-{trigger}"
        self.settings = as_table(list(sites.values()), settings, keep / f"{name}-images")
        self.run = launch("train", self.settings, RunFolder(keep / f"{name}-{settings.seed}"), progress=False)
        self.remaining = self.run.timeline().remaining()
        del self.remaining[leaving.name]

    def retrains(self, count: int) -> list[CheckpointFolder]:
        """Return `count` models that never saw the site. They owe nothing to this Origin's seed."""
        settings = self.settings.model_copy(update={"seed": 0})
        with federation_of(self.run, settings) as federation:
            return Auditor(federation, settings, self.run, self.remaining).retrains(count)

    def fires(self, weights: Weights) -> float:
        """Return the share of triggered images, in percent, that `weights` give the planted label."""
        return 100 * np.mean(predictions(self.run, weights, self.probes) == self.label)

    def f1(self, checkpoint: CheckpointFolder, split: str = "") -> float:
        """Return a finished model's macro-F1 at the remaining sites."""
        evaluation = checkpoint.result().evaluation
        return scores(over_sites(evaluation, self.remaining, split or self.split))["macro_f1"]

    def measure(
        self, candidate: str, retrains: Sequence[CheckpointFolder], further: bool = True
    ) -> dict[str, float]:
        """Apply the method that the settings in `candidate` describe, and return its figures."""
        settings, train = apply_overrides(self.settings.table(), candidate.split()), self.settings.train
        applied, _ = choose_method(settings, self.run, self.run.manifest().sites)
        with tempfile.TemporaryDirectory() as scratch, federation_of(self.run, applied) as federation:
            served = CheckpointFolder(Path(scratch, "served"))
            with counting() as passes:
                apply_method(federation, applied, self.run, self.run.origin, served)
            # The result's own scoring, of every image once, is no part of the method.
            forward_only = passes.forward_only - sum(site.size for site in federation.sites.values())
            figures = {"trigger": self.fires(served.model()), "macro-F1": self.f1(served)}
            if further:
                phases = [Phase.of_training(settings, train.rounds // 2)]
                plan = TrainingPlan(federation, list(self.remaining), phases, earlier_rounds=train.rounds)
                later, _ = FedAvg(plan, settings).run(
                    served.model(), CheckpointFolder(Path(scratch, "later"))
                )
                figures["trigger later"] = self.fires(later)
            whole = train.rounds * train.local_steps * train.batch_size * len(self.remaining)
            figures |= {"trained": passes.trained, "forward only": forward_only}
            figures["% of Retrain"] = 100 * (passes.trained + forward_only / 3) / whole
            figures |= {"rounds": served.result().rounds, "seconds": served.result().seconds}
            if retrains:
                goal = self.f1(served, "validation")
                figures["Retrain as good after"] = fmean(first_reaches(each, goal) for each in retrains)
            return figures | served.result().details


def first_reaches(retrain: CheckpointFolder, goal: float) -> float:
    """In seconds, by validation macro-F1. All of its time, if it never does."""
    log = retrain.log()
    ends = zip([0, *(line["seconds"] for line in log)], log, strict=False)
    return next((end for end, line in ends if line["validation_macro_f1_before"] >= goal), log[-1]["seconds"])


def show(name: str, runs: Sequence[dict[str, float]]) -> None:
    print(name)
    for key in runs[0]:
        values = [run[key] for run in runs if key in run]
        print(f"  {key:24} {fmean(values):9.5g}   ({', '.join(f'{v:.4g}' for v in values)})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conf")
    parser.add_argument("--keep", type=Path, required=True, help="For Origins and retrains, of one CONF.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--retrains", type=int, default=3)
    parser.add_argument("--trigger", choices=["patch", "checker", "blend"], default="patch")
    parser.add_argument("--split", choices=["test", "validation"], default="test", help="Tune on validation.")
    parser.add_argument("--candidates", nargs="*", default=CANDIDATES, help="Each is a few settings.")
    parser.add_argument("--no-later", action="store_true", help="Skip the further training.")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    arguments = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.WARNING)

    keep, common = arguments.keep.absolute(), [*LOCAL, "marker.sites=[]", *arguments.overrides]
    benches = [
        Triggered(
            load_settings(arguments.conf, [f"seed={n}", *common]), keep, arguments.trigger, arguments.split
        )
        for n in arguments.seeds
    ]
    retrains = benches[0].retrains(arguments.retrains)
    origins = [(bench, bench.run.origin) for bench in benches]
    for name, models in {"origin": origins, "retrain": [(benches[0], each) for each in retrains]}.items():
        if models:
            runs = [
                {"trigger": bench.fires(s.model()), "macro-F1": bench.f1(s), "seconds": s.result().seconds}
                for bench, s in models
            ]
            show(name, runs)
    for candidate in arguments.candidates:
        show(candidate, [bench.measure(candidate, retrains, not arguments.no_later) for bench in benches])


if __name__ == "__main__":
    main()
