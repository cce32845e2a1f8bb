"""Works out what a request removes: whole sites, or parts of sites that stay (forget sets)."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from iff_fcu_app.core.config import SELECTORS, Settings
from iff_fcu_app.core.errors import InputError, abridged, describe_unknown
from iff_fcu_app.core.sites import MAX_PART_IMAGES, ForgetSetQuery, SiteRecord
from iff_fcu_app.core.store.request import join_names
from iff_fcu_app.core.store.run_folder import RunFolder

MAX_LIST_BYTES = 2**26
HEADERS = ("path", "image", "images", "image_id", "file", "filename")


@dataclass(frozen=True)
class Selection:
    """What a request removes, beyond the names in its settings.

    Attributes:
        queries: The forget set at each site that stays and loses a part.
        classes: The classes that leave every site, if that is what the request asks for.
        only_held_out: Whether no remaining site trains on those classes.
    """

    queries: Sequence[ForgetSetQuery] = ()
    classes: tuple[str, ...] = ()
    only_held_out: bool = False


def names_a_part(settings: Settings) -> bool:
    """Return whether `settings` name patients, images or classes to remove, and not whole sites."""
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
    manifest = run.manifest()
    for request in run.requests():
        names = [forget_set.part.name for forget_set in request.record.parts]
        if named := set(settings.leaving).intersection(names + [request.site] * bool(request.record.classes)):
            raise InputError(
                f"{min(named)} is the name of a request, and not of a site. To resume or redo it, repeat "
                "its command, with the same --patient, --images or --class."
            )
    if names_a_part(settings) and not settings.leaving:
        return _classes_everywhere(settings, run, build_query(settings, run, site="").classes)
    sites = in_run_order(settings.leaving, list(manifest.sites))
    if names_a_part(settings) and len(sites) > 1:
        raise InputError(
            "Patients, images and classes are removed from one site at a time. Give one --site or, to remove "
            "a class everywhere, none."
        )

    removed_by = {name: request for request in run.served() for name in request.leaving}
    if names_a_part(settings) and sites[0] not in removed_by:
        query = build_query(settings, run, sites[0])
        query = query.model_copy(update={"name": _name_of_part(query, run)})
        return settings.with_leaving([query.name]), Selection([query])
    if not_yet_removed := [site for site in sites if site not in removed_by]:
        return settings.with_leaving(not_yet_removed), Selection()
    # A request that names nothing new stands for the latest request that removed one of its sites.
    latest = removed_by[next(name for name in reversed(removed_by) if name in sites)]
    if latest.record.classes:
        return _classes_everywhere(settings, run, latest.record.classes)
    return settings.with_leaving(latest.leaving), Selection()


def _classes_everywhere(
    settings: Settings, run: RunFolder, classes: tuple[str, ...]
) -> tuple[Settings, Selection]:
    """Return what `who_leaves` does, for a request that removes `classes` from every site of `run`."""
    check_counts_hold([name for request in run.served() for name in request.record.changed])
    attempts = [request for request in run.requests() if request.record.classes == classes]
    last = attempts[-1] if attempts else None
    timeline = run.timeline(last.leaving if last else ())
    records = {site: record for site, record in timeline.trained_on().items() if site in timeline.remaining()}
    query = ForgetSetQuery(name="", site="", patients=(), images=(), classes=classes)
    leaving, queries = at_every_site(query, records, timeline.manifest.classes, _names_in_use(run))
    positions = [timeline.manifest.classes.index(name) for name in classes]
    is_trained_on = any(record.counts["train"][each] for record in records.values() for each in positions)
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
            name: [split[classes.index(name)] for split in record.counts.values()] for name in query.classes
        }
        held = tuple(name for name in query.classes if any(counts[name]))
        if sum(record.counts["train"][classes.index(name)] for name in held) == record.train_size:
            leaving.append(site)
        elif held or query.share:
            leaving.append(new_part_name(site, taken))
            queries.append(query.model_copy(update={"name": leaving[-1], "site": site, "classes": held}))
    if not leaving:
        raise InputError(f"No remaining site has an image of the {name_of_classes(query.classes)}.")
    if set(leaving) == sites.keys():
        raise InputError(f"The sites train on nothing but the {name_of_classes(query.classes)}. Name fewer.")
    return leaving, queries


def name_of_classes(classes: Sequence[str]) -> str:
    """Return what a request that removes `classes` everywhere is called, such as "class nevus"."""
    return f"{'classes' if len(classes) > 1 else 'class'} {join_names(classes)}"


def covering_request(settings: Settings, run: RunFolder) -> tuple[str, ...]:
    """Return the leaving sites and parts of the served request in `run` that has met `settings`.

    If all the named images had been removed before, they got no request of their own. The result is then
    that of the latest request that took a part of their site.
    """
    settings, selection = who_leaves(settings, run)
    if run.timeline().request_for(settings.leaving) or not selection.queries:
        return settings.leaving
    for request in reversed(run.served()):
        if any(forget_set.part.site == selection.queries[0].site for forget_set in request.record.parts):
            return request.leaving
    return settings.leaving


def fingerprint(query: ForgetSetQuery) -> str:
    """Return a hash of what `query` names, by which a repeated request is recognised."""
    # Format 1's records hold this hash, and their queries had no share.
    left_out = {"name", "changed"} if query.share else {"name", "changed", "share"}
    return hashlib.sha256(query.model_dump_json(exclude=left_out).encode()).hexdigest()


def describe(query: ForgetSetQuery) -> str:
    """Return `query` in words that name no patient and no file, such as "2 patients, the class nevus"."""
    phrases = []
    for noun, count in (("patient", len(query.patients)), ("listed image", len(query.images))):
        if count == 1:
            phrases.append(f"1 {noun}")
        elif count > 1:
            phrases.append(f"{count:,} {noun}s")
    phrases += [f"the class {name}" for name in query.classes]
    if query.share:
        phrases.append(f"a random {100 * query.share:g}%")
    return ", ".join(phrases)


def build_query(settings: Settings, run: RunFolder, site: str) -> ForgetSetQuery:
    """Return the forget set that `settings` name at a `site` of `run`, or at every site. It has no name."""
    options = settings.unlearn
    manifest = run.manifest()
    if not site and (options.patients or options.images):
        raise InputError("A patient's ID or an image's path holds within one site. Name that with --site.")
    patients = {name.strip() for name in options.patients or ()}
    classes = {name.strip() for name in options.classes or ()}
    if "" in patients:
        raise InputError("A patient's ID is empty. Give the ID as it stands in the data.")
    if unknown_classes := classes.difference(manifest.classes):
        raise InputError(describe_unknown("class", min(unknown_classes), manifest.classes))
    return ForgetSetQuery(
        name="",
        site=site,
        patients=tuple(sorted(patients)),
        images=_read_image_list(Path(options.images)) if options.images else (),
        classes=tuple(sorted(classes)),
    )


def _name_of_part(query: ForgetSetQuery, run: RunFolder) -> str:
    """Return the name that an earlier request gave the same forget set, or else a new one."""
    earlier_name = ""
    for request in run.requests():
        record = request.record
        if record.part and not record.classes and record.part.selection == fingerprint(query):
            earlier_name = record.site
        elif record.served and query.site in record.changed:  # the same query may name more images by now
            earlier_name = ""
    return earlier_name or new_part_name(query.site, _names_in_use(run))


def _names_in_use(run: RunFolder) -> set[str]:
    """Return the names of the sites of `run`, and of the parts that its requests have named."""
    return {*run.manifest().sites, *(name for request in run.requests() for name in request.leaving)}


def new_part_name(site: str, taken: Collection[str]) -> str:
    """Return the first "SITE (part N)" of `site` that is not `taken`."""
    number = 1
    while f"{site} (part {number})" in taken:
        number += 1
    return f"{site} (part {number})"


def _read_image_list(file: Path) -> tuple[str, ...]:
    """Return the paths that `file` lists, sorted and without repeats."""
    remedy = "Name a text file, saved as UTF-8, with one image's path on each line."
    try:
        if file.stat().st_size > MAX_LIST_BYTES:
            raise InputError(f"{file} is over 64 MiB, the limit for a list of images. {remedy}")
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. {remedy}") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. {remedy}") from None
    # A spreadsheet that saves one column may add quotes, separators and a header.
    cells = [line.strip(' \t,;"') for line in lines]
    names = [cell for cell in cells if cell]
    if names and names[0].lower() in HEADERS:
        names = names[1:]
    distinct = set(names)
    if not 0 < len(distinct) <= MAX_PART_IMAGES:
        raise InputError(f"{file} lists {len(distinct):,} images. List from 1 to {MAX_PART_IMAGES:,}.")
    return tuple(sorted(distinct))
