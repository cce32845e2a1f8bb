"""Does a method remove a trigger that it knows nothing about, keep the model useful, and save compute?

A tenth of the leaving site's training images get the trigger, and the rarest class as their label. The
score is the share of triggered test images, of the other classes, that a model gives that label.
The real Strategies and clients run, in one process. From the project's root:

    OMP_NUM_THREADS=1 python -m benchmarks.forgetting isic2018-cpu --keep runs/isic --set data.path=FOLDER
"""

import argparse
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from unittest import mock

import numpy as np
import torch

from clients.site import SiteClient
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.config_io import load_settings, overridden
from iff_fcu_app.core.metrics import over_sites, scores
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.data.preparation import prepare_sites
from iff_fcu_app.data.sites import PreparedSites, Split
from iff_fcu_app.jobs.apply_method import apply_method
from iff_fcu_app.jobs.auditing import Auditor
from iff_fcu_app.jobs.dispatch import run_job
from iff_fcu_app.jobs.planning.auto_method import chosen
from iff_fcu_app.ml.batches import Batcher
from iff_fcu_app.ml.device import Device
from iff_fcu_app.ml.models import build_model
from iff_fcu_app.ml.training import infer
from strategies.fedavg import FedAvg
from strategies.transport.federation import Federation
from tests.support.grid import LocalGrid

CANDIDATES = ("unlearn.method=auto", "unlearn.method=iff-fcu unlearn.retain-source=local")
OPEN_SITE = PreparedSites.open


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


@contextmanager
def counting() -> Iterator[dict[bool, int]]:
    """The images that enter any model, by whether gradients are on. The result's own scoring is left out."""
    passes, load, scored = {True: 0, False: 0}, SiteClient.load, FedAvg.scored

    def count(_: object, inputs: tuple[torch.Tensor]) -> None:
        passes[torch.is_grad_enabled()] += len(inputs[0])

    def watched(*arguments: object) -> torch.nn.Module:
        model = load(*arguments)
        next(m for m in model.modules() if isinstance(m, torch.nn.Conv2d)).register_forward_pre_hook(count)
        return model

    def unwatched(*arguments: object) -> object:
        with mock.patch.object(SiteClient, "load", load):
            return scored(*arguments)

    with mock.patch.object(SiteClient, "load", watched), mock.patch.object(FedAvg, "scored", unwatched):
        yield passes


class Triggered:
    """One Origin that has learnt the trigger."""

    def __init__(self, settings: Settings, keep: Path, trigger: str, split: str) -> None:
        prepared = prepare_sites(settings.data, settings.sites, None, lambda *_: None)[0]
        self.sites = {name: OPEN_SITE(prepared, name) for name in prepared.names}
        self.settings, self.split = settings.with_leaving(settings.leaving or prepared.names[:1]), split
        self.label = np.bincount(np.concatenate([s.train.labels for s in self.sites.values()])).argmin()
        leaving = self.sites[self.settings.leaving[0]]
        images, labels = np.array(leaving.train.images), leaving.train.labels.copy()
        rows = np.random.default_rng(0).choice(len(labels), len(labels) // 10, replace=False)
        images[rows], labels[rows] = triggered(images[rows], trigger), self.label
        leaving.splits["train"] = Split(images, labels)
        held = [site.splits[split] for site in self.sites.values()]
        self.probes = triggered(np.concatenate([h.images[h.labels != self.label] for h in held]), trigger)

        self.run = RunFolder(keep / f"{leaving.name}-{trigger}-{settings.seed}")
        run_job("train", self.settings, self.run, self._grid())
        self.remaining = {n: s.record.digest for n, s in self.sites.items() if s is not leaving}

    def _grid(self) -> LocalGrid:
        PreparedSites.open = lambda _, name: self.sites[name]  # so that the clients get these very sites
        return LocalGrid(len(self.sites), record=False)

    def federation(self, settings: Settings) -> Federation:
        federation = Federation(self._grid(), settings)
        federation.spec = self.run.spec()
        return federation

    def retrains(self, count: int) -> list[CheckpointFolder]:
        self.run.retrains_folder = self.run.path.parent / "retrains"  # they owe nothing to seed or trigger
        settings = self.settings.model_copy(update={"seed": 0})
        return Auditor(self.federation(settings), settings, self.run, self.remaining).retrains(count)

    def fires(self, weights: Weights) -> float:
        spec, device = self.run.spec(), Device.choose(self.settings.compute)
        model = device.place(build_model(spec, weights), spec.channels_last)
        answers = infer(model, Batcher(spec, device, 64).in_order(self.probes), device).argmax(1).numpy()
        return 100 * np.mean(answers == self.label)

    def f1(self, checkpoint: CheckpointFolder, split: str = "") -> float:
        return scores(over_sites(checkpoint.result().evaluation, self.remaining, split or self.split))[
            "macro_f1"
        ]

    def measure(
        self, candidate: str, retrains: Sequence[CheckpointFolder], further: bool = True
    ) -> dict[str, float]:
        settings, train = overridden(self.settings.table(), candidate.split()), self.settings.train
        applied, _ = chosen(settings, self.run, self.sites)
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint, further_training = (
                CheckpointFolder(Path(scratch) / "served"),
                CheckpointFolder(Path(scratch) / "onward"),
            )
            with counting() as passes:
                apply_method(self.federation(applied), applied, self.run, self.run.origin, checkpoint)
            figures = {"trigger": self.fires(checkpoint.model()), "macro-F1": self.f1(checkpoint)}
            if further:
                training = FedAvg(self.federation(settings), settings)
                training.sites, training.past = list(self.remaining), train.rounds
                training.rounds = train.rounds // 2
                figures["trigger later"] = self.fires(training.run(checkpoint.model(), further_training)[0])
            whole = train.rounds * train.local_steps * train.batch_size * len(self.remaining)
            figures |= {"trained": passes[True], "forward only": passes[False]}
            figures["% of Retrain"] = 100 * (passes[True] + passes[False] / 3) / whole
            figures |= {"rounds": checkpoint.result().rounds, "seconds": checkpoint.result().seconds}
            if retrains:
                goal = self.f1(checkpoint, "validation")
                figures["Retrain as good after"] = fmean(first_reaches(each, goal) for each in retrains)
            return figures | checkpoint.result().details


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

    keep, common = arguments.keep.absolute(), ["marker.sites=[]", *arguments.overrides]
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
