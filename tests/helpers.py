import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from iff_fcu_app.config_io import load_settings
from iff_fcu_app.coordinator import carry_out
from iff_fcu_app.core.store import RunFolder
from iff_fcu_app.data.isic2018 import CLASSES, IMAGES, TRUTH
from iff_fcu_app.data.preparation import Layout
from tests.local_grid import LocalGrid

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared" / "data"
ISIC = SHARED / "isic2018"
needs_isic = pytest.mark.skipif(not ISIC.is_dir(), reason="needs ISIC2018 in ../shared/data/isic2018")

TINY = (
    "data.max-images=300",
    "data.image-size=16",
    "sites.count=3",
    "train.rounds=2",
    "train.local-steps=2",
    "train.batch-size=16",
    "train.learning-rate=1e-3",
    "unlearn.steps=3",
    "unlearn.fgmp-every=2",
    "unlearn.pool-size=20",
    "recover.rounds=1",
    "audit.retrains=0",
    "compute.device=cpu",
    "compute.precision=fp32",
)


def tiny(*overrides):
    return load_settings("digits", [*TINY, *overrides])


def flags(*overrides):
    return [f"--set={override}" for override in overrides]


def do(job, folder, *overrides, tamper=None, nodes=None):
    """Carry out a job with the tiny settings, in this process. Returns the grid, for its record."""
    settings = tiny(*overrides)
    grid = LocalGrid(nodes or settings.sites.count, tamper)
    carry_out(job, settings, RunFolder(folder), grid)
    return grid


def quiet(task, done, total):
    pass


def lay_out(settings):
    return Layout(settings.data, settings.sites, None, quiet)


def open_sites(settings):
    sites = lay_out(settings).prepare(quiet).sites
    return [sites.open(name) for name in sites.names]


def model_bytes(folder):
    return (folder / "model.safetensors").read_bytes()


def snapshot(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def write_isic(root, count=90):
    """Noise images in the official layout. Images 2k and 2k+1 show one lesion, of class k mod 7."""
    random = np.random.default_rng(0)
    (root / IMAGES).mkdir(parents=True)
    (root / TRUTH).mkdir()
    truth, lesions = [["image", *CLASSES]], [["lesion_id", "image_id"]]
    for number in range(count):
        name = f"ISIC_{number:07}"
        Image.fromarray(random.integers(0, 256, (12, 16, 3), dtype=np.uint8)).save(
            root / IMAGES / f"{name}.jpg"
        )
        truth.append([name, *(float(number // 2 % 7 == label) for label in range(7))])
        lesions.append([f"HAM_{number // 2:07}", name])
    for path, rows in ((root / TRUTH / f"{TRUTH}.csv", truth), (root / "HAM10000_metadata.csv", lesions)):
        with path.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)
    return root
