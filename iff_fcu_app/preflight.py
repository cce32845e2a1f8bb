"""Finds bad data or a bad model before Flower starts, and fills the simulated sites' caches on the way."""

from collections.abc import Callable, Sequence

from iff_fcu_app.config import SMALL_RESNET, ModelSettings, Settings
from iff_fcu_app.core.events import Event, as_progress
from iff_fcu_app.core.store import RunFolder
from iff_fcu_app.data.layout import Layout
from iff_fcu_app.data.preparation import prepare
from iff_fcu_app.data.sites import PreparedSites
from iff_fcu_app.jobs import JobName, Plan, changed_sites, with_leaving_site


def check(
    job: JobName, settings: Settings, todo: Plan, run: RunFolder | None, show: Callable[[Event], None]
) -> PreparedSites:
    layout = Layout(settings.data, settings.sites, todo.roster, as_progress(show))
    with_leaving_site(job, settings, layout.names)
    _check_model(settings, layout.classes, todo, run)
    for note in layout.notes():
        show(Event(kind="note", text=note))
    preparation = prepare(layout, as_progress(show))
    for note in preparation.usable():
        show(Event(kind="note", text=note))
    if run:
        changed_sites(run, settings, preparation.sites.records)
    return preparation.sites


def _check_model(settings: Settings, classes: Sequence[str], todo: Plan, run: RunFolder | None) -> None:
    """Pretrained weights are downloaded here, since Flower's processes run offline."""
    needed = todo.train or todo.retrain or (todo.unlearn and ":" in settings.model.name)
    if not needed or settings.model == ModelSettings(name=SMALL_RESNET):  # which spares PyTorch's import
        return
    from iff_fcu_app.core.models import build_model, describe_model, initial_weights
    from iff_fcu_app.core.starting_weights import starting_weights

    spec = describe_model(settings, classes)
    if run and run.origin.progress():
        build_model(spec, run.initial_weights())  # the user's module may have changed since
        if todo.retrain:
            initial_weights(spec, pretrained=settings.model.pretrained, seed=0)
    else:
        starting_weights(spec, settings)
