"""Is the audit right? For each seed, it judges models whose true state is known, and the real methods.

The jobs run on the local backend. A seed also draws the sites, and picks the leaving one unless unlearn.site
is given. From the project's root:

    python -m benchmarks.audit digits --seeds 0 1 2 3 4 5 6 7 8 9
"""

import argparse
import json
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.controls import CONTROLS
from benchmarks.in_process import LOCAL
from iff_fcu_app import api


def deciding_values(audit: api.Audit) -> dict[str, list[float]]:
    """Return the candidate's, Origin's and the retrains' values, in each deciding check and in Error^f."""
    values = {}
    for check in audit.checks:
        if check.state == "served" and (check.primary or check.name == "error-forget"):
            values[check.name] = [
                round(value, 1) for value in (check.candidate, check.before, *check.retrains)
            ]
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conf")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    parser.add_argument(
        "--candidates",
        nargs="+",
        default=[*CONTROLS, "retrain", "finetune", "iff-fcu"],
        help="Each is a method, perhaps with one setting: iff-fcu:unlearn.learning-rate=1e-5",
    )
    parser.add_argument("--keep", type=Path, help="A folder for the runs. By default they are deleted.")
    parser.add_argument("--marker-cost", action="store_true", help="Also train each Origin with no marker.")
    arguments = parser.parse_args()

    verdicts = defaultdict(Counter)
    for seed in arguments.seeds:
        drawn = [f"seed={seed}", f"sites.seed={seed}", f"unlearn.site=site-{seed % 5 + 1}"]
        common = [*LOCAL, *drawn, *arguments.overrides]
        with tempfile.TemporaryDirectory() as scratch:
            run = (arguments.keep or Path(scratch)) / f"seed-{seed}"
            for candidate in arguments.candidates:
                method, *more = candidate.split(":")
                request = [f"unlearn.method={CONTROLS.get(method, method)}", "unlearn.insist=true", *more]
                summary = api.run(arguments.conf, out=run, overrides=[*common, *request], progress=False)
                verdicts[candidate][summary.audit.verdict] += 1
                values = json.dumps(deciding_values(summary.audit))
                print(seed, candidate, summary.audit.verdict, values, flush=True)
            if arguments.marker_cost:
                unmarked = [*common, "marker.sites=[]"]
                plain = api.train(
                    arguments.conf, out=Path(scratch, "plain"), overrides=unmarked, progress=False
                )
                for name, row in (("with", summary.rows[0]), ("without", plain.rows[0])):
                    print(f"{seed} Origin {name} marker: accuracy {row.accuracy:.2f}, F1 {row.macro_f1:.2f}")
    for candidate, counts in verdicts.items():
        print(f"{candidate:14}", dict(counts))


if __name__ == "__main__":
    main()
