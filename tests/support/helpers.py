import csv
import re
import shlex
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.core.errors import JobError
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.preparation import prepare
from iff_fcu_app.data.readers.isic2018 import CLASSES, IMAGES, TRUTH
from iff_fcu_app.jobs.dispatch import run_job
from tests.support.grid import WatchedGrid

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared" / "data"
ISIC = SHARED / "isic2018"
needs_isic = pytest.mark.skipif(not ISIC.is_dir(), reason="needs ISIC2018 in ../shared/data/isic2018")
CLINICS, CLINIC_CLASSES = ("Graz", "St. Mary's <ward 2>", "Zürich"), ("benign", "malignant")

TINY = (
    "data.max-images=300",
    "data.image-size=16",
    "sites.count=3",
    "sites.public-share=0",
    "train.rounds=2",
    "train.local-steps=2",
    "train.batch-size=16",
    "train.learning-rate=1e-3",
    "marker.sites=[]",
    "canary.noise=0",
    "unlearn.site=site-1",
    "unlearn.steps=3",
    "unlearn.fgmp-every=2",
    "unlearn.pool-size=20",
    "audit.retrains=0",
    "compute.device=cpu",
    "compute.precision=fp32",
    "compute.retries=0",
)
# The paper's form, with a fixed rate and a fixed recovery. Without these, tests run the defaults.
FIXED = ("unlearn.learning-rate=3e-4", "recover.rounds=1")
LOCAL = "compute.backend=local"
HEAD = "from iff_fcu_app.extend import *\n"  # of a user's file
# What every method needs, and few rounds for each.
EQUIPPED = (
    "sites.public-share=0.1",
    "train.rounds=4",
    "unlearn.site=site-2",
    "unlearn.insist=true",
    "options.fedosd.rounds=2",
    "options.fukd.epochs=1",
    "options.mode.degradation-rounds=1",
    "options.mode.guidance-rounds=2",
    "options.upga.epochs=0.5",
)


def tiny(*overrides):
    return load_settings("digits", [*TINY, *overrides])


def flags(*overrides):
    return [f"--set={override}" for override in overrides]


def do(job, folder, *overrides, tamper=None, nodes=None, report=False):
    """Run the server's side of a job with the tiny settings, as `flwr run` would. Returns the grid."""
    settings = tiny(*overrides)
    grid = WatchedGrid(nodes or settings.sites.count, tamper)
    # The report takes a second.
    with nullcontext() if report else mock.patch("iff_fcu_app.jobs.dispatch.refresh_report"):
        run_job(job, settings, RunFolder(folder), grid)
    return grid


def here(call, *arguments, tamper=None, overrides=(), **keywords):
    """Call a function of the API on the local backend. Returns its result, and the grid."""
    grids = [WatchedGrid(0)]  # for a job that has nothing to do

    def watched(nodes, answer):
        grids.append(WatchedGrid(len(nodes), tamper, answer))
        return grids[-1]

    with mock.patch("iff_fcu_app.runtime.local.LocalGrid", watched):
        result = call(*arguments, overrides=[LOCAL, *overrides], **{"progress": False} | keywords)
    return result, grids[-1]


@contextmanager
def connected_to(grid):
    """Every Flower connection leads to this grid of real sites."""

    def run_on_grid(start, job, settings, run, show):
        run_job(job, settings, run, grid)

    with (
        mock.patch("iff_fcu_app.runtime.launcher.run_on_flower", run_on_grid),
        mock.patch("iff_fcu_app.runtime.deployment.connection.Connection") as connection,
    ):
        connection().sites.return_value = list(grid.names.values())
        yield grid


def rounds_of(exchanges):
    """The calls of each round of training, in the order of the rounds."""
    rounds = []
    for exchange in (each for each in exchanges if "validate" in each.config):
        if not rounds or rounds[-1][0].config["server-round"] != exchange.config["server-round"]:
            rounds.append([])
        rounds[-1].append(exchange)
    return rounds


def interrupt(job, folder, *overrides, at):
    """Have a job fail at the first exchange for which `at` holds."""
    with pytest.raises(JobError, match="No reply"):
        do(job, folder, *overrides, tamper=lambda e: None if at(e) else e.reply)


def in_round(number):
    return lambda exchange: exchange.config.get("server-round") == number


def quiet(task, done, total):
    pass


def assign(settings):
    return Assignment(settings.data, settings.sites, None, quiet)


def open_sites(settings):
    sites = prepare(assign(settings), quiet).sites
    return [sites.open(name) for name in sites.names]


def model_bytes(folder):
    return (folder / "model.safetensors").read_bytes()


def snapshot(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def manual_code(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)


def commands_in(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text().replace("\\\n", ""), re.DOTALL)
    lines = [line for block in blocks for line in block.splitlines() if line.startswith("iff-fcu ")]
    return [shlex.split(line.partition(" > ")[0], comments=True)[1:] for line in lines]


def noise(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (12, 16, 3), dtype=np.uint8)).save(path)
    return path


def write_clinic(root):
    """A table of 90 images. Images 2k and 2k+1 show one patient, of class k mod 2, at site k mod 3."""
    rows = ["path,label,site,group"]
    for number in range(90):
        noise(root / "images" / f"{number:02}.png", number)
        patient = number // 2
        rows.append(f"images/{number:02}.png,{CLINIC_CLASSES[patient % 2]},{CLINICS[patient % 3]},p{patient}")
    (root / "labels.csv").write_text("\n".join(rows) + "\n", encoding="utf-8")
    return root / "labels.csv"


def of_clinic(table):
    return ("data.format=table", f"data.path={table}", "sites.split=column", f"unlearn.site={CLINICS[0]}")


def edit(file, change):
    file.write_bytes(change(file.read_text(encoding="utf-8")).encode())


def with_rows(change):
    return lambda text: "\n".join([text.splitlines()[0], *change(text.splitlines()[1:])])


SAVED_AS = {
    "clean": lambda text: text,
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".0", ",0"),
    "tabs": lambda text: text.replace(",", "\t"),
    "integers": lambda text: text.replace(".0", ""),
    "title": lambda text: 'Ground truth, 5" prints\n\n' + text,
    "header case": lambda text: text[: text.index("\n")].title() + text[text.index("\n") :],
    "spaces": lambda text: text.replace(",", " , "),
    "empty rows": lambda text: text.replace("\n", "\n\n,\n", 3),
    "sorted otherwise": with_rows(reversed),
    "repeated rows": with_rows(lambda rows: rows + rows[:3]),
    "joined twice": lambda text: text + text,
    "columns reversed": lambda text: "\n".join(",".join(line.split(",")[::-1]) for line in text.splitlines()),
    "backslashes": lambda text: text.replace("/", "\\"),
}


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


def pretrained_weights(name):
    import timm

    try:
        return timm.create_model(name, pretrained=True).state_dict()
    except OSError:
        pytest.skip(f"needs {name} from the Hugging Face Hub")
