"""Times a round of one step on a kit's server and three sites, all on this machine. It needs nginx.

python -m benchmarks.exchange
"""

import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np
import tomli_w
from PIL import Image

from benchmarks.commands import command
from benchmarks.timing import inherited, spread
from iff_fcu_app import api
from iff_fcu_app.core.config_io import read_toml
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.runtime.environment import LOOPBACK, free_port, listens
from iff_fcu_app.runtime.processes import service

SITES = ("Graz", "Linz", "Wien")
STUDY = ["data.format=folder", "data.image-size=32", "train.rounds=4", "train.local-steps=1"]
STUDY += ["train.batch-size=16", "compute.device=cpu", "compute.precision=fp32"]


def fill_site(folder: Path, random: np.random.Generator) -> None:
    """Give a kit's site 60 noise images in three classes, and one thread."""
    for number in range(60):
        file = folder / "data" / "abc"[number % 3] / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (32, 32, 3), dtype=np.uint8)).save(file)
    config = folder / "node.toml"
    config.write_text(tomli_w.dumps(read_toml(config) | {"threads": 1}))


def main() -> None:
    program, random, port = Path(sys.executable).with_name("iff-fcu"), np.random.default_rng(0), free_port()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(inherited({"FLWR_HOME": str(scratch / "flwr")}))  # which gets the connection
        log = stack.enter_context((scratch / "services.log").open("w"))
        sites = api.kit(scratch / "kit", host=LOOPBACK, sites=SITES, port=port, control_port=free_port())
        server = stack.enter_context(
            service([program, "server", scratch / "kit" / "server"], stdout=log, stderr=log)
        )
        while not listens(port):
            if server.poll() is not None:
                sys.exit(Path(log.name).read_text())
            time.sleep(0.2)
        for folder in sites.values():
            fill_site(folder, random)
            stack.enter_context(service([program, "site", folder], stdout=log, stderr=log))

        for model in ("small-resnet", "resnet18"):
            run = RunFolder(scratch / model)
            overrides = [*STUDY, f"model.name={model}"]
            command("train", "--connection=consortium", "--out", run.path, overrides=overrides)
            rounds = [b["seconds"] - a["seconds"] for a, b in pairwise(run.origin.log())]
            megabytes = (run.path / "model.safetensors").stat().st_size / 1e6
            print(f"{model}, {megabytes:.1f} MB: {spread(rounds)} s")


if __name__ == "__main__":
    main()
