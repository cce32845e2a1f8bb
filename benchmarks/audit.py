"""Is the audit right? For each seed, it judges models whose true state is known, and the real methods.

The jobs run on the local backend. A seed also draws the sites, and picks the leaving one unless --site names
it. Each verdict is the one that `unlearn` prints by itself, with no retrain. From the project's root:

    python -m benchmarks.audit digits --seeds 0 1 2 3 4 5 6 7 8 9
"""

import argparse
import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.controls import CONTROLS
from benchmarks.in_process import LOCAL
from benchmarks.tables import read_preset, write_study
from iff_fcu_app import api

# "{seed}" makes the muted class another one in each seed. Without it, the marker's class is muted.
CANDIDATES = ("untouched", "muted", "muted options.muted.label={seed}", "finetune", "ledger", "iff-fcu")
PATIENTS, IMAGES_PER_PATIENT = 250, 20
WRONG_LABELS = 0.25
PATIENT = "leaving"


def similar_images(folder: Path, conf: str, overrides: Sequence[str], seed: int) -> Path:
    """Write a study in which each patient has many nearly equal images, and the splits are drawn."""
    images, classes = read_preset(conf, overrides)
    random = np.random.default_rng(seed)
    patients = images[random.permutation(len(images.label))[:PATIENTS]]
    patients.group[:] = [f"p{number}" for number in range(len(patients.group))]
    slices = patients[np.repeat(np.arange(len(patients.group)), IMAGES_PER_PATIENT)]
    slices.pixels[:] = np.clip(slices.pixels + random.normal(0, 4, slices.pixels.shape), 0, 255)
    return write_study(folder, slices, classes, conf, overrides, splits=False)


def noisy_labels(folder: Path, conf: str, overrides: Sequence[str], seed: int, site: str) -> Path:
    """Write a study with given splits, in which only the training images of `site` have wrong labels."""
    images, classes = read_preset(conf, overrides)
    random = np.random.default_rng(seed)
    wrong = (
        (images.site == site) & (images.split == "train") & (random.random(len(images.site)) < WRONG_LABELS)
    )
    images.label[wrong] = (images.label[wrong] + random.integers(1, len(classes), wrong.sum())) % len(classes)
    return write_study(folder, images, classes, conf, overrides, splits=True)


def one_patient(folder: Path, conf: str, overrides: Sequence[str], size: int, site: str) -> Path:
    """Write a study with given splits, in which `size` training images of `site` belong to one patient."""
    images, classes = read_preset(conf, overrides)
    images.group[np.flatnonzero((images.site == site) & (images.split == "train"))[:size]] = PATIENT
    return write_study(folder, images, classes, conf, overrides, splits=True)


def deciding_values(audit: api.Audit) -> dict[str, list[float | str]]:
    """Return Origin's value, the candidate's and the finding, for each deciding check as served."""
    checks = [check for check in audit.checks if check.state == "served" and check.primary]
    return {
        check.name: [round(check.before, 1), round(check.candidate, 1), check.finding] for check in checks
    }


def audit_seed(seed: int, folder: Path, arguments: argparse.Namespace) -> Iterator[tuple[str, api.Audit]]:
    """Train one Origin, and yield each candidate's name and audit. The independent retrain comes last."""
    site = arguments.site or f"site-{seed % 5 + 1}"
    overrides = [*LOCAL, f"seed={seed}", f"sites.seed={seed}", f"marker.sites=[{site}]", *arguments.overrides]
    patients = [PATIENT] if arguments.patient else None
    if patients:
        conf, overrides = one_patient(folder, arguments.conf, overrides, arguments.patient, site), []
    elif arguments.data == "similar":
        conf, overrides = similar_images(folder, arguments.conf, overrides, seed), []
    elif arguments.data == "noisy":
        conf, overrides = noisy_labels(folder, arguments.conf, overrides, seed, site), []
    else:
        conf = arguments.conf
    origin = api.train(conf, out=folder / "run", overrides=overrides, progress=False)
    scores = {"accuracy": origin.rows[0].accuracy, "score": origin.rows[0].score}
    if arguments.cost:
        without = [*overrides, "canary.noise=0", "canary.twins=0"]
        row = api.train(conf, out=folder / "plain", overrides=without, progress=False).rows[0]
        scores |= {"accuracy without canaries": row.accuracy, "score without canaries": row.score}
    print(seed, "origin", json.dumps(scores), flush=True)

    for candidate in [*arguments.candidates, "independent"]:
        method, *more = candidate.format(seed=seed).split()
        method = CONTROLS.get(method, method)
        summary = api.unlearn(
            origin.run,
            site=site,
            patients=patients,
            method=method,
            insist=True,
            overrides=[*LOCAL, *more],
            progress=False,
        )
        yield candidate, summary.audit
    if arguments.retrains:
        summary = api.audit(origin.run, retrains=arguments.retrains, overrides=LOCAL, progress=False)
        yield "independent, with retrains", summary.audit


def main(words: Sequence[str] | None = None) -> dict[str, Counter]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("conf")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--site", help="The leaving site. By default, the first five take turns.")
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--data", choices=["plain", "similar", "noisy"], default="plain")
    data.add_argument("--patient", type=int, metavar="IMAGES", help="Remove one patient with so many images.")
    parser.add_argument(
        "--candidates", nargs="*", default=CANDIDATES, help="Each is a method and its settings."
    )
    parser.add_argument(
        "--retrains", type=int, default=0, help="Audit the independent retrain with these too."
    )
    parser.add_argument("--cost", action="store_true", help="Also train each Origin with no canaries.")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    arguments = parser.parse_args(words)

    verdicts = defaultdict(Counter)
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            for candidate, audit in audit_seed(seed, Path(scratch), arguments):
                verdicts[candidate][audit.verdict] += 1
                print(seed, candidate, audit.verdict, json.dumps(deciding_values(audit)), flush=True)
    for candidate, counts in verdicts.items():
        print(f"{candidate:34}", dict(counts))
    return verdicts


if __name__ == "__main__":
    main()
