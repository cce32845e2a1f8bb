"""Times a round of one step on a kit's server and three sites: the tests' own, which need root and nginx.

python -m benchmarks.exchange
"""

import tempfile
from itertools import pairwise
from pathlib import Path

from benchmarks.timing import spread
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support.consortium import running


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, running(Path(scratch)) as consortium:
        for model in ("small-resnet", "resnet18"):
            overrides = [
                f"--set={each}" for each in (f"model.name={model}", "train.rounds=4", "train.local-steps=1")
            ]
            consortium.server.run(
                "iff-fcu", "train", "study.toml", "--connection=consortium", "--out", model, *overrides
            )
            run = RunFolder(consortium.server.home / model)
            rounds = [b["seconds"] - a["seconds"] for a, b in pairwise(run.origin.log())]
            print(
                f"{model}, {(run.path / 'model.safetensors').stat().st_size / 1e6:.1f} MB: {spread(rounds)} s"
            )


if __name__ == "__main__":
    main()
