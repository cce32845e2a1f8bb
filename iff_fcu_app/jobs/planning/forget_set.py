"""Works out what a request removes: whole sites, or parts of sites that stay (forget sets)."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from iff_fcu_app.audit import basis
from iff_fcu_app.core import registry
from iff_fcu_app.core.config import SELECTORS, Settings
from iff_fcu_app.core.errors import InputError, abridged, describe_unknown
from iff_fcu_app.core.sites import ForgetSet, ForgetSetQuery, FoundSet, Share, SiteRecord
from iff_fcu_app.core.store.request import Filing, Request, join_names
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.timeline import Timeline
from iff_fcu_app.jobs.planning.queries import FOLLOW_UP, build_query, fingerprint, named_parts, without_ids


@dataclass(frozen=True)
class Selection:
    """What a request removes, beyond the names in its settings.

    Attributes:
        queries: The forget set at each site that stays and loses a part.
        classes: The classes that leave every site, if that is what the request asks for.
        only_held_out: Whether no remaining site trains on those classes.
        filings: The single requests that are served together, still without what the sites find for them.
    """

    queries: Sequence[ForgetSetQuery] = ()
    classes: tuple[str, ...] = ()
    only_held_out: bool = False
    filings: Sequence[Filing] = ()

    @property
    def to_ask(self) -> list[ForgetSetQuery]:
        """The queries that their sites must answer."""
        return [query for query in self.queries if not query.covered_by]


def names_a_part(settings: Settings) -> bool:
    """Return whether `settings` name patients, images, classes or requests, and not whole sites."""
    return any(getattr(settings.unlearn, key) for key in SELECTORS)


def in_run_order(asked: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the `asked` sites in the order of the run's `names`, so that the user's order cannot matter.

    Raises:
        InputError: A site is unknown, or none was asked for.
    """
    for site in asked or [""]:
        if site not in names:
            raise InputError(describe_unknown("site", site, names))
    return [name for name in names if name in asked]


def who_leaves(settings: Settings, run: RunFolder) -> tuple[Settings, Selection]:
    """Work out what the request in `settings` removes from `run`.

    Returns:
        The settings as the request's record holds them, and what they select. In those settings, the leaving
        sites are the ones that have not left yet, and the names of any parts.

    Raises:
        InputError: The request names an unknown site or class, or names a part in a way that is not valid.
    """
    for request in run.requests():
        names = [forget_set.part.name for forget_set in request.record.parts]
        if named := set(settings.leaving).intersection(names + [request.site] * bool(request.record.classes)):
            raise InputError(
                f"{min(named)} is the name of a request, and not of a site. To resume or redo it, repeat "
                "its command, with the same --patient, --images or --class."
            )
    if settings.unlearn.request:
        return _follow_up(settings, run, _request_to_settle(settings, run))
    as_recorded, selection = _first_reading(settings, run)
    earlier = run.timeline().request_for(as_recorded.leaving)
    if not (earlier and run.why_final(earlier) and _is_exact(settings)):
        return as_recorded, selection
    # It is too late to redo that request, but a retraining still makes it exact.
    if basis.needs_retraining(earlier, run.timeline()) or _last_follow_up(run, earlier):
        return _follow_up(as_recorded, run, earlier)
    return as_recorded, selection


def _first_reading(settings: Settings, run: RunFolder) -> tuple[Settings, Selection]:
    """Return what `who_leaves` does, as if every served request could still be redone."""
    options, timeline = settings.unlearn, run.timeline()
    if options.classes and not (settings.leaving or options.patients or options.images or options.requests):
        return _classes_everywhere(settings, run, build_query(settings, run, site="").classes)
    sites = in_run_order(settings.leaving, timeline.site_names()) if settings.leaving else []
    if names_a_part(settings):
        return _parts_of_sites(settings, run, sites)

    removed_by = {name: request for request in timeline.served for name in request.leaving}
    if not_yet_removed := [
        site for site in sites or in_run_order((), timeline.site_names()) if site not in removed_by
    ]:
        return settings.with_leaving(not_yet_removed), Selection()
    # A request that names nothing new stands for the latest request that removed one of its sites.
    latest = removed_by[next(name for name in reversed(removed_by) if name in sites)]
    if latest.record.classes:
        return _classes_everywhere(settings, run, latest.record.classes)
    return settings.with_leaving(latest.leaving), Selection()


def _parts_of_sites(settings: Settings, run: RunFolder, sites: list[str]) -> tuple[Settings, Selection]:
    """Return what `who_leaves` does, for a request that names patients, images or classes at `sites`."""
    queries, filings = named_parts(settings, run, sites)
    names = _earlier_names(queries, filings, run)
    taken, gone = _names_in_use(run), run.timeline(list(names.values())).removed()
    named = []
    for query in queries:
        name = names.get(query.site) or new_part_name(query.site, taken)
        covered_by = (query.site,) if query.site in gone else ()
        named.append(query.model_copy(update={"name": name, "covered_by": covered_by}))
    patients = [patient for query in queries for patient in query.patients]
    settings = settings.changed("unlearn", reference=without_ids(settings.unlearn.reference, patients))
    return settings.with_leaving([query.name for query in named]), Selection(named, filings=filings)


def _earlier_names(
    queries: Sequence[ForgetSetQuery], filings: Sequence[Filing], run: RunFolder
) -> dict[str, str]:
    """Return, by site, the names that an earlier attempt at the same request gave its forget sets."""
    wanted = ([fingerprint(query) for query in queries], [filing.reference for filing in filings])
    names: dict[str, str] = {}
    for request in run.requests():
        record = request.record
        found = ([each.selection for each in record.parts], [filing.reference for filing in record.filings])
        if found == wanted and not record.classes:
            names = {each.part.site: each.part.name for each in record.parts}
    # The same words may name more images by now.
    for change in run.timeline().changes_after(list(names.values())):
        if not names.keys().isdisjoint([*change.sites, *getattr(change, "changed", ())]):
            return {}
    return names


def _request_to_settle(settings: Settings, run: RunFolder) -> Request:
    """Return the served request that `unlearn.request` names."""
    options = settings.unlearn
    if settings.leaving or any(getattr(options, key) for key in SELECTORS if key != "request"):
        raise InputError("--request names what leaves by itself. Drop the other flags that name something.")
    if not _is_exact(settings):
        raise InputError("--request makes an earlier removal exact. Add --method retrain.")
    request = run.request(options.request or 0)
    served = run.timeline().request_for(request.leaving)
    if not served:
        raise InputError(f"Request {request.number} has not been served. Repeat its own command.")
    return served


def _follow_up(settings: Settings, run: RunFolder, earlier: Request) -> tuple[Settings, Selection]:
    """Return a request that removes nothing new, and retrains so that the `earlier` one becomes exact."""
    site = earlier.record.part.part.site if earlier.record.part else earlier.leaving[0]
    last = _last_follow_up(run, earlier)
    name = last.site if last else new_part_name(site, _names_in_use(run), "follow-up")
    query = ForgetSetQuery(name=name, site=site, covered_by=earlier.leaving)
    return settings.with_leaving([name]), Selection([query])


def _last_follow_up(run: RunFolder, earlier: Request) -> Request | None:
    for request in reversed(run.requests()):
        if (request.record.described, request.record.covered_by) == (FOLLOW_UP, earlier.leaving):
            return request
    return None


def _is_exact(settings: Settings) -> bool:
    return bool(registry.recorded_method(settings.unlearn.method).exact)


def settles(found: Sequence[FoundSet], settings: Settings, before: Timeline) -> bool:
    """Return whether an exact method must run for images among those `found` that have left approximately."""
    covering = before.covering([name for each in found for name in each.covered_by])
    return _is_exact(settings) and any(basis.needs_retraining(request, before) for request in covering)


def is_news(found: Sequence[FoundSet], settings: Settings, selection: Selection, before: Timeline) -> bool:
    """Return whether a request that has `found` these sets adds anything to the timeline `before` it."""
    if any(each.part.ids or each.part.patients for each in found) or settles(found, settings, before):
        return True
    on_record = {"", *(request.record.reference for request in before.served)}
    for filing in (filing for request in before.served for filing in request.record.filings):
        on_record.update([filing.reference, *filing.tickets])
    given = [settings.unlearn.reference]
    for filing in selection.filings:
        given += [filing.reference, *filing.tickets]
    return not on_record.issuperset(given)


def covered_set(query: ForgetSetQuery, classes: int) -> FoundSet:
    """Return the answer to a `query` whose images have all left, in a run with that many `classes`."""
    counts = {split: [0] * classes for split in ("train", "validation", "test")}
    return FoundSet(
        part=ForgetSet(name=query.name, site=query.site),
        record=SiteRecord(digest="", counts=counts),
        covered_by=query.covered_by,
        shares=tuple(Share(covered_by=query.covered_by if patients else ()) for patients in query.filings),
    )


def _classes_everywhere(
    settings: Settings, run: RunFolder, classes: tuple[str, ...]
) -> tuple[Settings, Selection]:
    """Return what `who_leaves` does, for a request that removes `classes` from every site of `run`."""
    attempts = [request for request in run.requests() if request.record.classes == classes]
    last = attempts[-1] if attempts else None
    if last and (served := run.timeline().request_for(last.leaving)) and run.why_final(served):
        now = run.timeline()
        positions = [now.manifest.classes.index(name) for name in classes]
        counts = [split for site in now.remaining() for split in now.trained_on()[site].by_class.values()]
        known = [split for split in counts if len(split) == len(now.manifest.classes)]  # a purge erases some
        if not any(split[each] for split in known for each in positions):
            return settings.with_leaving(last.leaving), Selection(classes=classes)
        last = None  # new data has brought the classes back
    check_counts_hold([name for request in run.served() for name in request.record.changed])
    timeline = run.timeline(last.leaving if last else ())
    records = {site: record for site, record in timeline.trained_on().items() if site in timeline.remaining()}
    query = ForgetSetQuery(name="", site="", classes=classes)
    leaving, queries = at_every_site(query, records, timeline.manifest.classes, _names_in_use(run))
    positions = [timeline.manifest.classes.index(name) for name in classes]
    is_trained_on = any(record.by_class["train"][each] for record in records.values() for each in positions)
    if last:  # its parts keep their names
        names = {forget_set.part.site: forget_set.part.name for forget_set in last.record.parts}
        leaving = list(last.leaving)
        queries = [each.model_copy(update={"name": names[each.site]}) for each in queries]
    return settings.with_leaving(leaving), Selection(queries, classes, only_held_out=not is_trained_on)


def check_counts_hold(changed: Sequence[str]) -> None:
    """Refuse to remove a class everywhere if some sites' data has `changed`, since the counts tell where."""
    if changed:
        raise InputError(
            f"The data of {abridged(sorted(set(changed)))} has changed since the training, so the run cannot "
            "tell which sites have the class. Remove it from one --site at a time."
        )


def at_every_site(
    query: ForgetSetQuery, sites: Mapping[str, SiteRecord], classes: Sequence[str], taken: Collection[str]
) -> tuple[list[str], list[ForgetSetQuery]]:
    """Spread a `query` for some classes, or for a share, over the `sites`.

    A site that trains on nothing but those classes leaves whole, and one that has none of them is left alone.

    Args:
        query: What is to leave. Its name and its site are ignored.
        sites: The record of each remaining site.
        classes: The run's classes, in the order of those records' counts.
        taken: The names that no new part may have.

    Returns:
        The names of the sites and parts that leave, and the query for each of those parts.
    """
    leaving, queries = [], []
    for site, record in sites.items():
        counts = {
            name: [split[classes.index(name)] for split in record.by_class.values()] for name in query.classes
        }
        held = tuple(name for name in query.classes if any(counts[name]))
        # An image that can have several classes must not be counted twice.
        in_training = [0, *(record.by_class["train"][classes.index(name)] for name in held)]
        in_all = [0, *map(sum, counts.values())]
        trained, total = (max(each) if record.cases else sum(each) for each in (in_training, in_all))
        if 0 < record.train_size == trained or total == record.size:
            leaving.append(site)
        elif held or query.share:
            leaving.append(new_part_name(site, taken))
            queries.append(query.model_copy(update={"name": leaving[-1], "site": site, "classes": held}))
    if not leaving:
        raise InputError(f"No remaining site has an image of the {name_of_classes(query.classes)}.")
    if not any(record.train_size for site, record in sites.items() if site not in leaving):
        raise InputError(f"The sites train on nothing but the {name_of_classes(query.classes)}. Name fewer.")
    return leaving, queries


def name_of_classes(classes: Sequence[str]) -> str:
    """Return what a request that removes `classes` everywhere is called, such as "class nevus"."""
    return f"{'classes' if len(classes) > 1 else 'class'} {join_names(classes)}"


def covering_request(settings: Settings, run: RunFolder) -> tuple[str, ...]:
    """Return the leaving sites and parts of the served request in `run` that has met `settings`.

    If all the named images had been removed before, they got no request of their own. The result is then
    that of the latest request that took their site, or a part of it.
    """
    settings, selection = who_leaves(settings, run)
    if run.timeline().request_for(settings.leaving) or not selection.queries:
        return settings.leaving
    query = selection.queries[0]
    for request in reversed(run.served()):
        hosts = [] if query.covered_by else [forget_set.part.site for forget_set in request.record.parts]
        if query.site in hosts or not set(query.covered_by).isdisjoint(request.leaving):
            return request.leaving
    return settings.leaving


def _names_in_use(run: RunFolder) -> set[str]:
    """Return the names of the sites of `run`, and of the parts that its requests have named."""
    return {*run.timeline().site_names(), *(name for request in run.requests() for name in request.leaving)}


def new_part_name(site: str, taken: Collection[str], kind: str = "part") -> str:
    """Return the first "SITE (part N)" of `site` that is not `taken`, or the same with another `kind`."""
    number = 1
    while f"{site} ({kind} {number})" in taken:
        number += 1
    return f"{site} ({kind} {number})"
