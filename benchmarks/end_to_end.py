"""Times `iff-fcu run` as a user waits for it, from an empty image cache, and samples its memory.

python benchmarks/end_to_end.py isic2018-cpu --set data.path=FOLDER --set seed=1
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def resident_bytes(root: psutil.Process) -> int:
    """An upper bound: a page that several processes share is counted for each."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
    return total


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch) / "run"
        command = [Path(sys.executable).with_name("iff-fcu"), "run", "--json", "--out", run, *sys.argv[1:]]
        began, peak = time.monotonic(), 0
        job = psutil.Popen(
            command, stdout=subprocess.PIPE, env=os.environ | {"IFF_FCU_CACHE": scratch + "/cache"}
        )
        while job.poll() is None:
            peak = max(peak, resident_bytes(job))
            time.sleep(0.5)
        if job.returncode:
            sys.exit(job.returncode)
        measured = {"wall_seconds": time.monotonic() - began, "peak_gb": peak / 1e9}
        details = json.loads((run / "requests/0001/result.json").read_text())["details"]
        print(json.dumps({**measured, "details": details, "rows": json.load(job.stdout)["rows"]}, indent=2))


if __name__ == "__main__":
    main()
