"""Finds bad data or a bad model before Flower starts, and fills the simulated sites' caches on the way."""

from collections.abc import Callable, Iterable, Sequence

from iff_fcu_app.core.config import SMALL_RESNET, ModelSettings, Settings
from iff_fcu_app.core.errors import InputError, abridged, describe_unknown
from iff_fcu_app.core.events import Event, as_progress
from iff_fcu_app.core.sites import SiteRecord, in_natural_order
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.timeline import Timeline
from iff_fcu_app.data import cache_index
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.preparation import prepare_sites
from iff_fcu_app.data.public import public_images
from iff_fcu_app.data.selection import find_forget_set
from iff_fcu_app.data.sites import PreparedSites
from iff_fcu_app.jobs.planning.data_changes import changed_sites
from iff_fcu_app.jobs.planning.plan import JobName, Plan, settings_of_methods, with_leaving_site
from iff_fcu_app.jobs.planning.requirements import needs_of

UNKNOWN_PAST = (
    "Warning: the data does not give both the sites and the splits that model.checkpoint was trained with, "
    "so some are drawn. If it has seen the test images, its scores are too high, and the audit is unsound."
)


def check(
    job: JobName, todo: Plan, run: RunFolder | None, show: Callable[[Event], None]
) -> PreparedSites | None:
    """None if the images that a request names have all been removed before."""
    settings, progress = todo.settings, as_progress(show)

    def before_decoding(assignment: Assignment) -> None:
        if not todo.site_registry:
            with_leaving_site(job, settings, assignment.names)
        if settings.model.checkpoint and (
            assignment.dataset.splits is None or assignment.dataset.sites is None
        ):
            show(Event(kind="note", text=UNKNOWN_PAST))
        if todo:
            _check_model(settings, assignment.classes, run, fresh=todo.retrains or bool(todo.trials))

    sites, notes = prepare_sites(settings.data, settings.sites, todo.site_registry, progress, before_decoding)
    for note in notes:
        show(Event(kind="note", text=note))
    if changed := changed_sites(run, todo, sites.records) if run else ():
        assert run
        _refuse_returns(run.timeline(settings.leaving), sites, changed)
    if todo.query and todo.site_registry:
        if not (
            part := find_forget_set(
                settings.data, settings.sites, todo.site_registry, todo.query.at(changed), progress
            )
        ):
            return None
        prepare_sites(settings.data, settings.sites, todo.site_registry.with_part(part), progress)
    _check_public(todo, run, sites.records.values())
    return sites


def check_deployment(
    job: JobName, todo: Plan, run: RunFolder | None, nodes: Sequence[str]
) -> tuple[str, ...]:
    """Returns the run's sites. `nodes` are the registered ones. Only the sites can check their data."""
    settings, site_registry = todo.settings, todo.site_registry
    names = (
        site_registry.sites if site_registry else tuple(in_natural_order({*(settings.sites.names or nodes)}))
    )
    if len(names) < 2 or "" in names:
        raise InputError(
            "A run needs two sites or more, each registered under a name, and the connection has "
            f"{abridged([name or 'one without a name' for name in names]) or 'none'}. `iff-fcu server` "
            "registers those in its server.toml, and sites.names chooses among them."
        )
    # A quorum decides for itself, once it knows who is online.
    excused = (
        {*site_registry.gone, *site_registry.audited, *(names if settings.compute.quorum else ())}
        if site_registry
        else ()
    )
    for name in (name for name in names if name not in nodes and name not in excused):
        raise InputError(f"No node of that name is registered. {describe_unknown('site', name, nodes)}")
    if not site_registry:
        with_leaving_site(job, settings, names)
    if settings.data.classes or site_registry or not settings.model.checkpoint:
        classes = site_registry.classes if site_registry else settings.data.classes or ("not yet", "known")
        _check_model(settings, classes, run, fresh=todo.retrains or bool(todo.trials))
    _check_public(todo, run, ())
    return names


def _check_public(todo: Plan, run: RunFolder | None, found: Iterable[SiteRecord]) -> None:
    records = [*found, *(run.manifest().sites.values() if run and run.begun else ())]
    users = (each for each in settings_of_methods(todo) if "public-data" in needs_of(each))
    for each in {each.unlearn.public_path: each for each in users}.values():
        public_images(each, {record.digest for record in records})


def _refuse_returns(past: Timeline, sites: PreparedSites, changed: Sequence[str]) -> None:
    known = past.trained_on()
    removed = {known[name].digest for name in past.removed()}
    for site in changed:
        if count := cache_index.count_gained(known[site].digest, sites.records[site].digest, removed):
            raise InputError(
                f"{site} has gained {count:,} of the images that were removed. Take them out of its data."
            )


def _check_model(settings: Settings, classes: Sequence[str], run: RunFolder | None, fresh: bool) -> None:
    """Pretrained weights are downloaded here, since Flower's processes run offline.

    `fresh` says that the job may make new weights, even if the run has begun.
    """
    needed = not (run and run.origin.finished) or fresh or ":" in settings.model.name
    if not needed or settings.model == ModelSettings(name=SMALL_RESNET):  # which spares PyTorch's import
        return
    from iff_fcu_app.ml.models import build_model, describe_model, initial_weights
    from iff_fcu_app.ml.starting_weights import starting_weights

    spec = describe_model(settings, classes)
    if run and run.origin.progress():
        build_model(spec, run.initial_weights())  # the user's module may have changed since
        if fresh:
            initial_weights(spec, pretrained=settings.model.pretrained, seed=0)
    else:
        starting_weights(spec, settings)
