"""A trained run on the local backend, for benchmarks that apply a method without serving a request."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.data.preparation import prepare_sites
from iff_fcu_app.data.sites import PreparedSites
from iff_fcu_app.ml.batches import Batcher
from iff_fcu_app.ml.device import Device
from iff_fcu_app.ml.models import build_model
from iff_fcu_app.ml.training import infer
from iff_fcu_app.runtime.local import local_grid
from iff_fcu_app.runtime.resources import Resources
from strategies.transport.federation import Federation

# With this many workers asked for, each site gets one thread on any machine. Threads change a model's bytes.
# A run does not pass its workers on to later jobs, so every call needs these.
LOCAL = ("compute.backend=local", "compute.workers=1000")


def prepared_sites(settings: Settings) -> PreparedSites:
    """Return the sites of `settings`, with their caches filled."""
    return prepare_sites(settings.data, settings.sites, None, lambda *_: None)[0]


@contextmanager
def federation_of(run: RunFolder, settings: Settings) -> Iterator[Federation]:
    """Yield the sites of a trained `run`, for a job with `settings`."""
    sites = prepared_sites(settings)
    with local_grid(sites, Resources.of_machine(settings.compute, len(sites.names))) as grid:
        yield Federation(grid, settings).for_model(run.spec(), run.manifest().markers)


def predictions(run: RunFolder, weights: Weights, images: np.ndarray) -> np.ndarray:
    """Return the class that the model of `run`, with these `weights`, gives each of the `images`."""
    spec, device = run.spec(), Device.choose(run.manifest().settings.compute)
    model = device.place(build_model(spec, weights), spec.channels_last)
    return torch.cat(list(infer(model, Batcher(spec, device, 64).in_order(images), device))).argmax(1).numpy()
