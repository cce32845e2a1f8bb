"""Times a short training through `iff-fcu`, which calls `run_simulation`, and through `flwr run`.

python -m benchmarks.launching
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import tomli_w

from benchmarks.commands import command
from benchmarks.timing import Figures, alternate
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.cache import CACHE_VARIABLE, cache_folder
from iff_fcu_app.runtime.environment import LOOPBACK, free_port, listens, offline
from iff_fcu_app.runtime.processes import service

SHORT = ("train.rounds=20", "train.local-steps=1", "sites.count=5")
ROOT = Path(__file__).parents[1]


def by_command(scratch: Path, repeat: int) -> Figures:
    figures, row = command("train", "--out", scratch / f"command-{repeat}", overrides=SHORT)
    return {"seconds": figures["seconds"], "of them in rounds": row["seconds"]}


def by_flwr_run(scratch: Path, repeat: int) -> Figures:
    """From the start of a private SuperLink, as a command would have to make one, to the finished run."""
    home, port, run = scratch / str(repeat), free_port(), RunFolder(scratch / f"flwr-{repeat}")
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # no probe for cloud metadata
    link = {"address": f"{LOOPBACK}:{port}", "insecure": True}
    (home / "config.toml").write_text(tomli_w.dumps({"superlink": {"own": link}}))
    variables = offline() | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ADDRESS": "local"}
    variables |= {name: str(home) for name in ("HOME", "FLWR_HOME", "RAY_TMPDIR")}
    quiet = {"env": variables | {CACHE_VARIABLE: str(cache_folder())}, "cwd": home}
    quiet |= {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    config = f"job='train' out='{run.path}' set='{' '.join(SHORT)}'"
    nodes = "num-supernodes=5 client-resources-num-cpus=1"

    began = time.monotonic()
    with service(["flower-superlink", "--insecure", "--simulation", f"--port={port}"], **quiet) as superlink:
        while superlink.poll() is None and not listens(port):
            time.sleep(0.05)
        flwr_run = ["flwr", "run", ROOT, "own", "--federation-config", nodes, "--run-config", config]
        subprocess.run(flwr_run, check=True, **quiet)
        while not run.origin.finished:
            if time.monotonic() > began + 600:
                sys.exit("flwr run has not finished the training.")
            time.sleep(0.05)
        return {"seconds": time.monotonic() - began, "of them in rounds": run.origin.result().seconds}


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # the path of Ray's sockets must be short
        sides = {"iff-fcu": partial(by_command, Path(folder)), "flwr run": partial(by_flwr_run, Path(folder))}
        alternate("Twenty rounds of one step, on five sites", sides, 3)


if __name__ == "__main__":
    main()
