"""Records what a release stores and prints, so that every later release can be tested against it.

Run it once for each new format, with that release installed and an empty folder whose path says nothing
about you, since run folders store absolute paths:

    python tests/releases/record.py /srv/study tests/releases/format_2
"""

import inspect
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import typer.main
from PIL import Image

from iff_fcu_app import api, cli, extend

SITES = ("Graz", "Leeds", "Linz", "Wien")
CLASSES = ("benign", "malignant")
STUDY = """\
data = { format = "table", path = "labels.csv", image-size = 8 }
sites = { split = "column" }
model = { name = "tiny_net:build" }
train = { rounds = 4, local-steps = 8, batch-size = 8, learning-rate = 0.01 }
marker = { sites = ["Graz", "Leeds"] }
audit = { min-count = 3 }
compute = { device = "cpu", precision = "fp32" }
"""
TINY_NET = """\
from torch import nn


def build(num_classes):
    features = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(4, num_classes))
"""
COMMANDS = {
    "train": "train study.toml --out run",
    "compare": "compare run --site Graz --method finetune --method fcu",
    "unlearn-site": "unlearn run --site Graz --method auto --reference DPO-17",
    "audit": "audit run --retrains 2 --rounds 1",
    "unlearn-patient": "unlearn run --site Leeds --patient P1 --patient P5",
    "train-more": "train-more run --to-round 6",
    "predict": "predict run images",
    "status": "status run",
}


def write_study(folder):
    """Four sites of 24 noise images, two for each patient. The malignant ones are redder."""
    (folder / "images").mkdir(parents=True)
    random, rows = np.random.default_rng(0), ["path,label,site,group"]
    for number in range(96):
        patient = number // 2
        label = patient // 4 % 2
        pixels = random.integers(0, 200, (8, 8, 3), dtype=np.uint8)
        pixels[..., 0] += 40 * label
        Image.fromarray(pixels).save(folder / f"images/{number:02}.png")
        rows.append(f"images/{number:02}.png,{CLASSES[label]},{SITES[patient % 4]},P{patient}")
    (folder / "labels.csv").write_text("\n".join(rows) + "\n")
    (folder / "study.toml").write_text(STUDY)
    (folder / "tiny_net.py").write_text(TINY_NET)


def interface():
    """The public names, with each function's parameters and each command's flags."""
    functions = {name: getattr(api, name) for name in api.__all__ if name.islower()}
    commands = typer.main.get_command(cli.app).commands
    return {
        "api": sorted(api.__all__),
        "extend": sorted(extend.__all__),
        "parameters": {
            name: [f"{p.name}, {p.kind.description}" for p in inspect.signature(function).parameters.values()]
            for name, function in functions.items()
        },
        "flags": {
            name: sorted(flag for p in command.params for flag in p.opts if flag.startswith("-"))
            for name, command in commands.items()
        },
    }


def main(study, out):
    write_study(study)
    shutil.copytree(study, out / "study")
    (out / "printed").mkdir()
    environment = os.environ | {"IFF_FCU_CACHE": str(study / "cache")}
    for name, words in COMMANDS.items():
        command = [Path(sys.executable).with_name("iff-fcu"), *words.split(), "--json"]
        printed = subprocess.check_output(command, cwd=study, env=environment)
        (out / "printed" / f"{name}.json").write_bytes(printed)
    # The logs describe the machine, and no command reads them.
    shutil.copytree(study / "run", out / "study" / "run", ignore=shutil.ignore_patterns("logs", ".lock"))
    (out / "interface.json").write_text(json.dumps(interface(), indent=2) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
