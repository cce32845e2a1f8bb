"""Runs one method from one model, for a request or for a trial."""

from functools import partial

from iff_fcu_app.config import Settings
from iff_fcu_app.core import catalogue
from iff_fcu_app.core.stage import Stage
from iff_fcu_app.core.store import RunFolder
from iff_fcu_app.data.public import public_images
from strategies.federation import Federation
from strategies.method import Supplies


def apply_method(
    federation: Federation, settings: Settings, run: RunFolder, before: Stage, stage: Stage
) -> None:
    if not stage.finished:
        digests = {site.digest for site in (*run.manifest().sites.values(), *federation.sites.values())}
        public = partial(public_images, settings, digests)
        supplies = Supplies(run.initial_weights(), run.history, public, digests, run.timeline().further())
        method = catalogue.find("method", settings.unlearn.method)(federation, settings, supplies)
        stage.finish(*method.run(before.model(), stage))
