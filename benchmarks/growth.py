"""How a whole run grows in each task, with ten times the images, and then ten times the sites or the classes.

    python -m benchmarks.growth
    python -m benchmarks.growth detection volumes

A run trains briefly on generated images, removes a site with `auto`, audits, and writes its report. Each has
a process of its own, with one thread. The imports are not timed.
"""

import argparse
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks.in_process import LOCAL
from benchmarks.scale import peak_mb
from benchmarks.tables import Images, write_study
from benchmarks.timing import alone
from iff_fcu_app import api
from iff_fcu_app.data.cache import CACHE_VARIABLE

SIZES = ((300, 3, 3), (3000, 3, 3), (3000, 30, 3), (3000, 3, 30))  # images, sites and classes
TASKS = {
    "classification": [],
    "multilabel": ["data.task=multilabel"],
    "segmentation": ["data.task=segmentation"],
    "volumes": ["data.task=segmentation", "data.volume-size=[16,16,16]"],
    "detection": ["data.task=detection", "data.format=coco"],
}
BRIEF = (
    *("data.format=table", "data.path=labels.csv", "data.image-size=32", "marker.sites=[]"),
    *("sites.public-share=0", "train.rounds=2", "train.local-steps=2", "train.batch-size=8"),
    *("train.augment=[]", "unlearn.site=site-1", "unlearn.method=auto", "recover.rounds=1"),
    *("train.insist=true", "unlearn.insist=true", "audit.retrains=0"),
)


def generated(task: str, count: int, sites: int, classes: int) -> Images:
    """Return `count` images of noise, each with one class, in the form of target that `task` has."""
    random, numbers = np.random.default_rng(0), np.arange(count)
    shape = (16, 16, 16) if task == "volumes" else (32, 32, 3)
    labels = random.integers(0, classes, count)
    if task == "multilabel":
        targets = np.eye(classes, dtype=bool)[labels]
    elif task == "detection":
        targets = np.array([[[0.2, 0.2, 0.7, 0.7, label]] for label in labels])
    elif task == "classification":
        targets = labels
    else:
        targets = np.zeros((count, *(shape if task == "volumes" else shape[:2])), np.uint8)
        for mask, label in zip(targets, labels, strict=True):
            mask[4:12, 4:12] = label + 1
    site = [f"site-{number % sites + 1}" for number in numbers]
    pixels = random.integers(0, 256, (count, *shape), np.uint8)
    return Images(pixels, targets, np.array(site), numbers.astype(str), split=np.full(count, ""))


def whole_run(study: Path) -> tuple[float, float]:
    """Return the seconds of CPU time of a run, and its peak memory in MB."""
    for name in ("clients.site", "iff_fcu_app.jobs.dispatch", "monai"):
        import_module(name)
    began = time.process_time()
    api.run(study, out=study.parent / "run", overrides=LOCAL, progress=False)
    return time.process_time() - began, peak_mb()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    for task in parser.parse_args().tasks:
        for count, sites, classes in SIZES:
            images = generated(task, count, sites, classes)
            names = [f"class-{number}" for number in range(classes)]
            with tempfile.TemporaryDirectory() as scratch:
                study = write_study(Path(scratch), images, names, "digits", [*BRIEF, *TASKS[task]], False)
                seconds, peak = alone(whole_run, study, environment={CACHE_VARIABLE: f"{scratch}/cache"})
            size = f"{count:,} images, {sites} sites, {classes} classes"
            print(f"{task}, {size}: {seconds:.1f} s, {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
