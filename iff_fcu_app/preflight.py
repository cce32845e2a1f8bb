"""Finds bad data or a bad model before Flower starts, and fills the simulated sites' caches on the way."""

from collections.abc import Callable, Sequence

from iff_fcu_app.config import SMALL_RESNET, ModelSettings, Settings
from iff_fcu_app.core.catalogue import find
from iff_fcu_app.core.events import Event, as_progress
from iff_fcu_app.core.store import RunFolder
from iff_fcu_app.data.layout import Layout
from iff_fcu_app.data.preparation import prepare_sites
from iff_fcu_app.data.public import public_images
from iff_fcu_app.data.sites import PreparedSites
from iff_fcu_app.jobs import JobName, Plan, changed_sites, requests_of, with_leaving_site

UNKNOWN_PAST = (
    "Warning: the data does not give both the sites and the splits that model.checkpoint was trained with, "
    "so some are drawn. If it has seen the test images, its scores are too high, and the audit is unsound."
)


def check(
    job: JobName, settings: Settings, todo: Plan, run: RunFolder | None, show: Callable[[Event], None]
) -> PreparedSites:
    def before_decoding(layout: Layout) -> None:
        with_leaving_site(job, settings, layout.names)
        if settings.model.checkpoint and (layout.dataset.splits is None or layout.dataset.sites is None):
            show(Event(kind="note", text=UNKNOWN_PAST))
        if todo:
            _check_model(settings, layout.classes, run, fresh=todo.retrains or bool(todo.trials))

    sites, notes = prepare_sites(
        settings.data, settings.sites, todo.roster, as_progress(show), before_decoding
    )
    for note in notes:
        show(Event(kind="note", text=note))
    if run:
        changed_sites(run, settings, todo, sites.records)
    users = (
        s for s in requests_of(settings, todo) if "public-data" in find("method", s.unlearn.method).needs
    )
    for each in {each.unlearn.public_path: each for each in users}.values():
        records = [*sites.records.values(), *(run.manifest().sites.values() if run and run.begun else ())]
        public_images(each, {record.digest for record in records})
    return sites


def _check_model(settings: Settings, classes: Sequence[str], run: RunFolder | None, fresh: bool) -> None:
    """Pretrained weights are downloaded here, since Flower's processes run offline.

    `fresh` says that the job may make new weights, even if the run has begun.
    """
    needed = not (run and run.origin.finished) or fresh or ":" in settings.model.name
    if not needed or settings.model == ModelSettings(name=SMALL_RESNET):  # which spares PyTorch's import
        return
    from iff_fcu_app.core.models import build_model, describe_model, initial_weights
    from iff_fcu_app.core.starting_weights import starting_weights

    spec = describe_model(settings, classes)
    if run and run.origin.progress():
        build_model(spec, run.initial_weights())  # the user's module may have changed since
        if fresh:
            initial_weights(spec, pretrained=settings.model.pretrained, seed=0)
    else:
        starting_weights(spec, settings)
