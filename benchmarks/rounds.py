"""What Flower and Ray add to a round: `iff-fcu train` against the bare steps in as many plain processes.

    python -m benchmarks.rounds isic2018-cpu --set data.path=FOLDER --set train.rounds=8

The plain processes score the validation images and train. They send, average and store nothing.
Both sides warm up with one round that is not timed.
"""

import argparse
import multiprocessing
import tempfile
import time
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.commands import command
from benchmarks.timing import Figures, alternate, inherited
from clients.train import TrainClient
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.core.messages import CallHeader
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.preparation import prepare_sites
from iff_fcu_app.data.sites import PreparedSites
from iff_fcu_app.ml.models import describe_model, initial_weights
from iff_fcu_app.ml.training import train
from iff_fcu_app.runtime.environment import ALLOCATOR
from iff_fcu_app.runtime.resources import Resources


def settle(settings: Settings, sites: PreparedSites, ready: multiprocessing.Barrier) -> None:
    """In each process, before the clock starts."""
    global clients, model
    spec = describe_model(settings, sites.classes)
    header = CallHeader(client="", settings=settings, spec=spec, site_registry=None)
    clients = [TrainClient(n, sites.names, cache(partial(sites.open, n)), header, {}) for n in sites.names]
    model = clients[0].load(initial_weights(spec, pretrained=False, seed=0))
    for site in range(len(clients)):
        visit(site)
    ready.wait()


def visit(site: int) -> None:
    client, options = clients[site], clients[site].settings.train
    client.stats(model, client.site.splits["validation"])
    batches = islice(client.batches(options.augment, np.random.default_rng()), options.local_steps)
    train(model, batches, client.optimiser(model, options.learning_rate), client.loss)


def plainly(settings: Settings, sites: PreparedSites, resources: Resources, repeat: int) -> Figures:
    spawning = multiprocessing.get_context("spawn")
    ready = spawning.Barrier(resources.workers + 1)
    with (
        inherited(ALLOCATOR | {"OMP_NUM_THREADS": str(resources.threads)}),
        spawning.Pool(resources.workers, settle, (settings, sites, ready)) as pool,
    ):
        ready.wait(timeout=600)
        began = time.monotonic()
        for _ in range(settings.train.rounds):
            pool.map(visit, range(resources.sites), chunksize=1)
        return {"seconds": (time.monotonic() - began) / settings.train.rounds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("conf")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    settings = load_settings(options.conf, options.overrides)
    sites = prepare_sites(settings.data, settings.sites, None, lambda *_: None)[0]
    resources = Resources.of_machine(settings.compute, len(sites.names))

    def through_flower(seed: int) -> Figures:
        with tempfile.TemporaryDirectory() as run:
            command("train", options.conf, "--out", run, overrides=[*options.overrides, f"seed={seed}"])
            first, *later = RunFolder(Path(run)).origin.log()
        return {"seconds": (later[-1]["seconds"] - first["seconds"]) / len(later)}

    sides = {
        "plain": partial(plainly, settings, sites, resources),
        "Flower": through_flower,
    }
    alternate(f"A round of {options.conf}", sides, options.repeats)


if __name__ == "__main__":
    main()
