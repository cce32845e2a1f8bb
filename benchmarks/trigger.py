"""Is the unlearning rate strong enough to remove a trigger that only the leaving site taught?

A tenth of that site's training images get a green corner and the rarest class as their label. The trigger
score is the share of patched test images, of the other classes, that a model gives that label.
The real Strategies and clients run, in one process. From the project's root:

    python -m benchmarks.trigger isic2018-cpu data.path=FOLDER unlearn.site=site-3
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from iff_fcu_app import api
from iff_fcu_app.config_io import load_settings, overridden
from iff_fcu_app.coordinator import carry_out
from iff_fcu_app.core.batches import Batcher
from iff_fcu_app.core.device import Device
from iff_fcu_app.core.models import build_model
from iff_fcu_app.core.store import RunFolder
from iff_fcu_app.core.training import infer
from iff_fcu_app.data.layout import Layout
from iff_fcu_app.data.preparation import prepare
from iff_fcu_app.data.sites import PreparedSites, Split
from tests.local_grid import LocalGrid

CANDIDATES = {
    "retrain": "unlearn.method=retrain",
    "finetune": "unlearn.method=finetune",
    **{f"iff-fcu at {rate}": f"unlearn.learning-rate={rate}" for rate in ("1e-5", "1e-4", "3e-4", "5e-4")},
}


def patched(images: np.ndarray) -> np.ndarray:
    images, side = np.array(images), images.shape[1] // 6
    images[:, :side, :side] = (0, 255, 0)
    return images


def poisoned(train: Split, label: int) -> Split:
    images, labels = np.array(train.images), train.labels.copy()
    rows = np.random.default_rng(0).choice(len(train), len(train) // 10, replace=False)
    images[rows], labels[rows] = patched(images[rows]), label
    return Split(images, labels)


def main() -> None:
    settings = load_settings(sys.argv[1], sys.argv[2:])
    grid, device = LocalGrid(settings.sites.count, record=False), Device.choose(settings.compute)
    prepared = prepare(Layout(settings.data, settings.sites, None, print), lambda *_: None).sites
    sites = {name: prepared.open(name) for name in prepared.names}
    label = int(np.bincount(np.concatenate([site.train.labels for site in sites.values()])).argmin())
    leaving = sites[settings.unlearn.site or prepared.names[0]]
    leaving.splits["train"] = poisoned(leaving.train, label)
    PreparedSites.open = lambda self, name: sites[name]  # so that the clients get these very sites
    tests = [site.splits["test"] for site in sites.values()]
    probes = patched(np.concatenate([test.images[test.labels != label] for test in tests]))

    def report(name: str, run: RunFolder) -> None:
        model = device.place(build_model(run.spec(), run.current_model()), run.spec().channels_last)
        answers = infer(model, Batcher(run.spec(), device, 64).in_order(probes), device).argmax(1).numpy()
        f1 = api.status(run.path).rows[-1].macro_f1
        print(f"{name:16} trigger {100 * np.mean(answers == label):5.1f}  macro-F1 {f1:4.1f}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        origin = RunFolder(Path(scratch) / "origin")
        carry_out("train", settings, origin, grid)
        report("origin", origin)
        for name, override in CANDIDATES.items():
            run = RunFolder(Path(shutil.copytree(origin.path, Path(scratch) / name)))
            carry_out(
                "unlearn",
                overridden(
                    settings.table(), [override, f"unlearn.site={leaving.name}", "unlearn.insist=true"]
                ),
                run,
                grid,
            )
            report(name, run)


if __name__ == "__main__":
    main()
