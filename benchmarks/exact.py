"""Measures runs with a frozen backbone. From the project's root:

python -m benchmarks.exact calibration RUN   # how well `predict` knows its own chances on the test images
python -m benchmarks.exact scale             # 50 sites and 100 classes, on generated images
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.special import softmax

from benchmarks.commands import command
from iff_fcu_app import api
from iff_fcu_app.core.store.files import size_of
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.cache import CACHE_VARIABLE
from iff_fcu_app.data.dataset import SPLITS

BINS = 15
IMAGES_PER_SITE = 200
# With the small backbone's 128 features, the head has as many inputs as in the presets for real images.
RANDOM_FEATURES = 1792


def calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """The expected calibration error of the top class, in points."""
    confidence, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    gaps = np.bincount(np.minimum(confidence * BINS, BINS - 1).astype(int), confidence - right)
    return 100 * np.abs(gaps).sum() / len(labels)


def calibration(options: argparse.Namespace) -> None:
    run = RunFolder(options.run)
    timeline = run.timeline()
    settings = timeline.manifest.settings
    assignment = Assignment(settings.data, settings.sites, timeline.site_registry(), lambda *_: None)
    rows = np.concatenate(list(assignment.rows.values()))
    rows = rows[assignment.split_of[rows] == SPLITS.index("test")]
    predictions = api.predict(options.run, [assignment.dataset.sources[row] for row in rows], progress=False)
    served = np.array([list(each.probabilities.values()) for each in predictions])
    labels = assignment.dataset.labels.codes[rows]
    temperature = timeline.latest_model().head_record().temperature
    unscaled = softmax(np.log(served + 1e-300) * temperature, axis=1)
    for name, probabilities in ((f"temperature {temperature:.3f}", served), ("temperature 1", unscaled)):
        loss = -np.log(probabilities[np.arange(len(labels)), labels]).mean()
        print(f"{name}: calibration error {calibration_error(probabilities, labels):.1f}, loss {loss:.3f}")


def write_images(folder: Path, sites: int, classes: int) -> Path:
    """Write noisy copies of one random pattern for each class, and return their table."""
    random = np.random.default_rng(0)
    patterns = random.uniform(0, 255, (classes, 16, 16, 3))
    rows = [["path", "label", "site", "group"]]
    for number in range(sites * IMAGES_PER_SITE):
        label = random.integers(classes)
        pixels = np.clip(patterns[label] + random.normal(0, 20, patterns[0].shape), 0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
        rows.append([f"{number}.png", f"class-{label}", f"site-{number % sites + 1}", f"p{number}"])
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "labels.csv"


def scale(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run, cache = Path(scratch, "run"), {CACHE_VARIABLE: f"{scratch}/cache"}
        table = write_images(Path(scratch), options.sites, options.classes)
        settings = ["data.format=table", f"data.path={table}", "sites.split=column", "model.layers=[]"]
        settings.append(f"model.random-features={RANDOM_FEATURES}")
        jobs = {
            "train": (("train", "digits-exact", "--out", run), settings),
            "a site": (("unlearn", run, "--site", "site-1"), ()),
            "a patient": (("unlearn", run, "--site", "site-2", "--patient", "p1"), ()),
        }
        for name, (words, overrides) in jobs.items():
            figures, row = command(*words, overrides=overrides, **cache)
            figures |= {"of them the model's": row["seconds"], "sums, MB": size_of(run / "sums") / 1e6}
            figures["accuracy"] = row["accuracy"]
            print(name, {key: round(value, 1) for key, value in figures.items()}, flush=True)
        print("verified:", api.verify(run).identical)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    jobs = parser.add_subparsers(required=True)
    of_calibration, of_scale = jobs.add_parser("calibration"), jobs.add_parser("scale")
    of_calibration.add_argument("run", type=Path)
    of_calibration.set_defaults(job=calibration)
    of_scale.add_argument("--sites", type=int, default=50)
    of_scale.add_argument("--classes", type=int, default=100)
    of_scale.set_defaults(job=scale)
    options = parser.parse_args()
    options.job(options)


if __name__ == "__main__":
    main()
