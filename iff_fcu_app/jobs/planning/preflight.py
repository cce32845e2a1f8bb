"""Finds bad data or a bad model before Flower starts, and fills the simulated sites' caches on the way."""

from collections.abc import Callable, Iterable, Sequence

from iff_fcu_app.core.config import CLASSIFICATION, ModelSettings, Settings
from iff_fcu_app.core.errors import InputError, abridged, describe_unknown, printable
from iff_fcu_app.core.events import Event, as_progress
from iff_fcu_app.core.sites import SiteRecord, SiteRegistry, in_natural_order, with_joining
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.timeline import Timeline
from iff_fcu_app.data import cache_index
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.preparation import prepare_sites
from iff_fcu_app.data.public import public_images
from iff_fcu_app.data.selection import find_forget_set
from iff_fcu_app.data.sites import PreparedSites
from iff_fcu_app.jobs.planning.auto_method import check_can_do_without
from iff_fcu_app.jobs.planning.data_changes import changed_sites, check_parts_explain
from iff_fcu_app.jobs.planning.forget_set import check_counts_hold, covered_set, is_news
from iff_fcu_app.jobs.planning.plan import FROM_RECORDS, JobName, Plan, settings_of_methods, with_leaving_site
from iff_fcu_app.jobs.planning.requirements import needs_of

UNKNOWN_PAST = (
    "Warning: the data does not give both the sites and the splits that model.checkpoint was trained with, "
    "so some are drawn. If it has seen the test images, its scores are too high, and the audit is unsound."
)


def check(
    job: JobName, job_plan: Plan, run: RunFolder | None, show: Callable[[Event], None]
) -> PreparedSites | None:
    """Check a simulated job's data and model, and decode the sites' images into the cache.

    Args:
        job: The job's name.
        job_plan: Its plan.
        run: Its run folder, or None if that is still to be chosen.
        show: Is called with each note and each step of progress.

    Returns:
        The prepared sites, or None if all the images that a request names have been removed before.

    Raises:
        InputError: The data or the model cannot be used.
    """
    settings = job_plan.settings
    site_registry = job_plan.site_registry
    progress = as_progress(show)

    def before_decoding(assignment: Assignment) -> None:
        if not site_registry:
            with_leaving_site(job, settings, assignment.names)  # raises if the settings name a wrong site
        dataset = assignment.dataset
        if settings.model.checkpoint and (dataset.splits is None or dataset.sites is None):
            show(Event(kind="note", text=UNKNOWN_PAST))
        if job_plan:
            _check_model(job_plan, assignment.classes, run)

    sites, notes = prepare_sites(settings.data, settings.sites, site_registry, progress, before_decoding)
    for note in notes:
        show(Event(kind="note", text=note))
    changed: tuple[str, ...] = ()
    if run:
        changed = changed_sites(run, job_plan, sites.records, sites.changes)
        if unassigned := [site for site in changed if not sites.changes[site].assigned]:
            _refuse_returned_images(run.timeline(settings.leaving), settings.leaving, sites, unassigned)
    if job_plan.selection.classes:
        check_counts_hold(changed)
    # Changed data must be accepted before it can be searched, and only the job does that.
    can_search = job_plan.selection.queries and not changed
    if can_search and run and site_registry and not _check_parts(job_plan, run, site_registry, show):
        return None
    for removal in dict.fromkeys(trial.removal for trial in job_plan.trials):
        if removal.site and removal.query and site_registry:  # which raises if a name matches nothing
            find_forget_set(settings, site_registry, removal.query, progress)
    _check_public_images(job_plan, run, sites.records.values())
    return sites


def _check_parts(
    job_plan: Plan, run: RunFolder, site_registry: SiteRegistry, show: Callable[[Event], None]
) -> bool:
    """Find a request's parts as the sites will, and return whether the request has anything to do."""
    settings, selection, progress = job_plan.settings, job_plan.selection, as_progress(show)
    found = [find_forget_set(settings, site_registry, query, progress) for query in selection.to_ask]
    for each in found:
        if each.look_alikes:
            names = abridged([f"'{name}'" for name in each.look_alikes])
            show(
                Event(
                    kind="note", text=printable(f"Warning: IDs at {each.part.site} that look alike: {names}.")
                )
            )
    if found:
        with_parts = site_registry.with_parts(each.part for each in found)
        sites, _ = prepare_sites(settings.data, settings.sites, with_parts, progress)
        check_parts_explain([each.part.site for each in found], sites.changes)
        if absent := [
            each for each in found if each.record.train_size and each.part.name not in sites.records
        ]:
            check_can_do_without(settings, [each.part.name for each in absent])
    found += [
        covered_set(query, len(site_registry.classes)) for query in selection.queries if query.covered_by
    ]
    return is_news(found, settings, selection, run.timeline(settings.leaving))


def with_new_sites(settings: Settings, run: RunFolder, available: Sequence[str]) -> Settings:
    """Return `settings` whose `sites.names` are the run's sites, and those that are to join.

    All the `available` sites join, unless the job's own `sites.names` choose among them.
    """
    names = run.timeline().site_names()
    chosen = (
        settings.sites.names if settings.sites.names != run.manifest().settings.sites.names else available
    )
    for name in chosen:
        if name not in (*names, *available):
            raise InputError(f"sites.names: {describe_unknown('site', name, available)}")
    return settings.changed("sites", names=with_joining(names, filter(None, chosen)))


def check_deployment(
    job: JobName, job_plan: Plan, run: RunFolder | None, nodes: Sequence[str]
) -> tuple[str, ...]:
    """Check a job for real sites, and return the names of the run's sites.

    Only the sites can check their data, so this checks their names, the model and any public images.

    Args:
        job: The job's name.
        job_plan: Its plan.
        run: Its run folder, or None if that is still to be chosen.
        nodes: The names of the nodes that are registered at the SuperLink.

    Raises:
        InputError: A needed site is not registered, or the model or the public images cannot be used.
    """
    settings = job_plan.settings
    site_registry = job_plan.site_registry
    if site_registry:
        names = site_registry.sites
    else:
        names = tuple(in_natural_order(set(settings.sites.names or nodes)))
    if job in FROM_RECORDS:
        return names
    _check_registered(job_plan, names, nodes)
    if site_registry:
        _check_model(job_plan, site_registry.classes, run)
    else:
        with_leaving_site(job, settings, names)  # raises if the settings name a wrong site
        # Only the sites know the classes. Stand-ins do for a new model, but not for an imported checkpoint.
        if settings.data.classes or not settings.model.checkpoint:
            _check_model(job_plan, settings.data.classes or ("not yet", "known"), run)
    _check_public_images(job_plan, run, ())
    return names


def _check_registered(job_plan: Plan, names: Sequence[str], nodes: Sequence[str]) -> None:
    """Refuse a run with fewer than two named sites, or one that needs a site that is not among `nodes`."""
    if len(names) < 2 or "" in names:
        listing = abridged([name or "one without a name" for name in names]) or "none"
        raise InputError(
            "A run needs two sites or more, each registered under a name, and the connection has "
            f"{listing}. `iff-fcu server` registers those in its server.toml, and sites.names chooses "
            "among them."
        )
    optional: set[str] = set()
    if site_registry := job_plan.site_registry:
        optional.update(site_registry.gone, site_registry.audited)
        if job_plan.settings.compute.quorum:  # a quorum decides for itself, once it knows who is online
            optional.update(names)
    for name in names:
        if name not in nodes and name not in optional:
            raise InputError(f"No node of that name is registered. {describe_unknown('site', name, nodes)}")


def _check_public_images(job_plan: Plan, run: RunFolder | None, found: Iterable[SiteRecord]) -> None:
    """Load each set of public images that the job's methods need, which raises if one cannot be used."""
    site_digests = {record.digest for record in found}
    if run and run.begun:
        site_digests.update(record.digest for record in run.manifest().sites.values())
    settings_by_path = {
        settings.unlearn.public_path: settings
        for settings in settings_of_methods(job_plan)
        if "public-data" in needs_of(settings)
    }
    for settings in settings_by_path.values():
        public_images(settings, site_digests, job_plan.site_registry)


def _refuse_returned_images(
    timeline: Timeline, leaving: Sequence[str], sites: PreparedSites, changed: Sequence[str]
) -> None:
    """Refuse a `changed` site with no assignment, if it has gained removed or `leaving` images."""
    known = timeline.trained_on()
    removed = {known[name].digest for name in (*timeline.removed(), *leaving) if name in known}
    for site in set(changed).difference(leaving):
        if count := cache_index.count_gained(known[site].digest, sites.records[site].digest, removed):
            raise InputError(
                f"{site} has gained {count:,} of the images that were removed. Take them out of its data."
            )


def _check_model(job_plan: Plan, classes: Sequence[str], run: RunFolder | None) -> None:
    """Build the job's model once, which raises if its settings or its weights are wrong.

    Pretrained weights are downloaded here, since Flower's processes run offline.
    """
    settings = job_plan.settings
    # Retrains and trials make new weights even if the run has begun, unless they keep its frozen backbone.
    may_make_weights = (job_plan.retrains or bool(job_plan.trials)) and not settings.model.freeze
    trained = run is not None and run.origin.finished
    is_custom_model = ":" in settings.model.name
    if trained and not may_make_weights and not is_custom_model:
        return
    is_plain = settings.data.task == CLASSIFICATION and not settings.data.volume_size
    if is_plain and settings.model == ModelSettings():  # it needs no check, which spares PyTorch's import
        return
    from iff_fcu_app.ml.models import build_model, describe_model, initial_weights
    from iff_fcu_app.ml.starting_weights import starting_weights

    spec = describe_model(settings, classes)
    if run and run.origin.progress():
        build_model(spec, run.initial_weights())  # the user's module may have changed since
        if may_make_weights:
            initial_weights(spec, pretrained=settings.model.pretrained, seed=0)
    else:
        starting_weights(spec, settings)
