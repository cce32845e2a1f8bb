"""Is the audit right? For each seed, it judges models whose true state is known, and the real methods.

The real Strategies and clients run, in one process. A seed also draws the sites, and picks the leaving one
unless unlearn.site is given. From the project's root:

    OMP_NUM_THREADS=1 python -m benchmarks.audit digits --seeds 0 1 2 3 4 5 6 7 8 9
"""

import argparse
import json
import logging
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from iff_fcu_app import api
from iff_fcu_app.core.config import METHODS, Settings
from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.jobs.dispatch import run_job
from iff_fcu_app.ml.models import initial_weights
from strategies.method import Method, MethodContext
from strategies.retrain import Retrain
from strategies.transport.federation import Federation
from tests.support.grid import LocalGrid


class Untouched(Method):
    """Origin, passed off as unlearned."""

    def length(self, *_: object) -> int:
        return 0

    def forget(self, weights: Weights) -> Weights:
        return weights

    def recalibrate(self, weights: Weights) -> Weights:
        return weights


class Reinitialised(Untouched):
    def forget(self, weights: Weights) -> Weights:
        return initial_weights(self.federation.spec, pretrained=False, seed=self.settings.seed + 1000)


class Independent(Retrain):
    """One more retrain, which shares no seed with Origin or with the references."""

    def __init__(self, federation: Federation, settings: Settings, context: MethodContext) -> None:
        seed = derive_seed(settings.seed, "independent")
        initial = initial_weights(federation.spec, pretrained=settings.model.pretrained, seed=seed)
        super().__init__(federation, settings.model_copy(update={"seed": seed}), MethodContext(initial))


CONTROLS = {
    each.__name__.lower(): f"{__name__}:{each.__name__}" for each in (Untouched, Reinitialised, Independent)
}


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
    logging.getLogger("flwr").setLevel(logging.WARNING)
    METHODS.update(CONTROLS)

    verdicts = defaultdict(Counter)
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            run = RunFolder((arguments.keep or Path(scratch)) / f"seed-{seed}")
            drawn = [f"seed={seed}", f"sites.seed={seed}", f"unlearn.site=site-{seed % 5 + 1}"]
            for candidate in arguments.candidates:
                method, *more = candidate.split(":")
                request = [f"unlearn.method={method}", "unlearn.insist=true", *more]
                settings = load_settings(arguments.conf, [*drawn, *arguments.overrides, *request])
                run_job("run", settings, run, LocalGrid(settings.sites.count, record=False))
                summary = api.status(run.path)
                verdicts[candidate][summary.audit.verdict] += 1
                values = {
                    check.name: [
                        round(value, 1) for value in (check.candidate, check.before, *check.retrains)
                    ]
                    for check in summary.audit.checks
                    if check.state == "served" and (check.primary or check.name == "error-forget")
                }
                print(seed, candidate, summary.audit.verdict, json.dumps(values), flush=True)
            if arguments.marker_cost:
                settings = load_settings(arguments.conf, [*drawn, *arguments.overrides, "marker.sites=[]"])
                plain = RunFolder(Path(scratch) / "plain")
                run_job("train", settings, plain, LocalGrid(settings.sites.count, record=False))
                for name, row in (("with", summary.rows[0]), ("without", api.status(plain.path).rows[0])):
                    print(f"{seed} Origin {name} marker: accuracy {row.accuracy:.2f}, F1 {row.macro_f1:.2f}")
    for candidate, counts in verdicts.items():
        print(f"{candidate:14}", dict(counts))


if __name__ == "__main__":
    main()
