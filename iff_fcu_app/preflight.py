"""Finds bad data or a bad model before Flower starts, and fills the simulated sites' caches on the way."""

from collections.abc import Callable, Sequence

from iff_fcu_app.config import SMALL_RESNET, Settings
from iff_fcu_app.core.events import Event
from iff_fcu_app.core.store import RunFolder, SiteRecord
from iff_fcu_app.data.cache import UnreadableImages
from iff_fcu_app.data.sites import SimulatedSites
from iff_fcu_app.jobs import Plan, check_same_data


def check(settings: Settings, todo: Plan, run: RunFolder | None, show: Callable[[Event], None]) -> None:
    sites = SimulatedSites(settings.data, settings.sites)
    if todo.train or todo.retrain:
        _check_model(settings, sites.dataset.classes)
    for note in sites.dataset.notes:
        show(Event(kind="note", text=note))
    records = _open_all(sites, [name for name in settings.sites.names if name not in todo.gone], show)
    if run:
        check_same_data(run, records)


def _check_model(settings: Settings, classes: Sequence[str]) -> None:
    """Pretrained weights are downloaded here, since Flower's processes run offline."""
    if settings.model.name != SMALL_RESNET or settings.model.pretrained:
        from iff_fcu_app.core.models import describe_model, initial_weights

        initial_weights(describe_model(settings, classes), pretrained=settings.model.pretrained, seed=0)


def _open_all(
    sites: SimulatedSites, names: list[str], show: Callable[[Event], None]
) -> dict[str, SiteRecord]:
    total, done = sum(sites.size(name) for name in names), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        show(Event(kind="progress", text="Decoding images", done=done, total=total))

    records, faults = {}, []
    for name in names:
        before = done
        try:
            site = sites.open(name, advance)
            records[name] = SiteRecord(digest=site.digest, counts=site.class_counts())
        except UnreadableImages as error:
            faults += error.faults
        if done == before:  # it was cached
            total -= sites.size(name)
    if faults:
        raise UnreadableImages(sorted(faults))
    if 0 < done == total:
        advance(0)
    return records
