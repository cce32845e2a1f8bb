"""Times the commands as a user waits for them, through Flower and Ray.

python -m benchmarks.commands unlearn isic2018-cpu --set data.path=FOLDER   # auto against retrain
python -m benchmarks.commands scaling digits --set train.local-steps=5      # with sites, and with rounds
python -m benchmarks.commands run digits                                    # from an empty image cache
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import psutil

from benchmarks.timing import Figures, alternate
from iff_fcu_app.data.cache import CACHE_VARIABLE


def command(*arguments: object, overrides: Sequence[str] = (), **variables: str) -> tuple[Figures, dict]:
    """Its seconds and its peak memory, and the last row of its table."""
    words = [Path(sys.executable).with_name("iff-fcu"), *map(str, arguments), "--json"]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        began, peak, environment = time.monotonic(), 0, os.environ | variables
        job = psutil.Popen(
            [*words, *(f"--set={o}" for o in overrides)], stdout=out, stderr=err, env=environment
        )
        while job.poll() is None:
            peak = max(peak, resident_bytes(job))
            with contextlib.suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                job.wait(0.5)
        figures = {"seconds": time.monotonic() - began, "peak MB": peak / 1e6}
        for file in (out, err):
            file.seek(0)
        return figures, sys.exit(err.read()) if job.returncode else json.load(out)["rows"][-1]


def resident_bytes(root: psutil.Process) -> int:
    """An upper bound: a page that several processes share is counted for each."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
    return total


def training(conf: str, overrides: Sequence[str], seed: int) -> tuple[Figures, dict]:
    with tempfile.TemporaryDirectory() as scratch:
        return command("train", conf, "--out", scratch, overrides=[*overrides, f"seed={seed}"])


def unlearn(options: argparse.Namespace, scratch: Path) -> None:
    command(
        "train", options.conf, "--out", origin := options.keep or scratch / "run", overrides=options.overrides
    )

    def request(method: str, repeat: int) -> Figures:
        run = shutil.copytree(origin, tempfile.mkdtemp(dir=scratch), dirs_exist_ok=True)
        figures, row = command("unlearn", run, "--site", "site-1", "--method", method)
        return {**figures, "of them the method's": row["seconds"]}

    sides = {method: partial(request, method) for method in ("auto", "retrain")}
    alternate(f"iff-fcu unlearn on {options.conf}", sides, options.repeats)


def scaling(options: argparse.Namespace, scratch: Path) -> None:
    def of(sites: int, rounds: int, seed: int) -> Figures:
        size = ["sites.split=iid", f"sites.count={sites}", f"train.rounds={rounds}"]
        figures, row = training(options.conf, [*options.overrides, *size], seed)
        return {**figures, "seconds": row["seconds"] / (sites * rounds)}

    sides = {f"{s} sites, {r} rounds": partial(of, s, r) for s, r in ((5, 10), (50, 10), (5, 100))}
    alternate(f"Seconds for each site and round, on {options.conf}", sides, options.repeats)


def run(options: argparse.Namespace, scratch: Path) -> None:
    def whole(seed: int) -> Figures:
        overrides, cache = [*options.overrides, f"seed={seed}"], {CACHE_VARIABLE: f"{scratch}/cache-{seed}"}
        return command("run", options.conf, "--out", scratch / str(seed), overrides=overrides, **cache)[0]

    alternate(f"iff-fcu run {options.conf}", {"run": whole}, options.repeats)


def main() -> None:
    jobs = {job.__name__: job for job in (unlearn, scaling, run)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("conf")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="A folder for the training that `unlearn` starts from.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        jobs[options.job](options, Path(scratch))


if __name__ == "__main__":
    main()
