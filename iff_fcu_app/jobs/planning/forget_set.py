"""Works out what a request removes: whole sites, or a part of a site that stays (a forget set)."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from iff_fcu_app.core.config import SELECTORS, Settings
from iff_fcu_app.core.errors import InputError, describe_unknown
from iff_fcu_app.core.sites import MAX_PART_IMAGES, ForgetSetQuery
from iff_fcu_app.core.store.run_folder import RunFolder

MAX_LIST_BYTES = 2**26
HEADERS = ("path", "image", "images", "image_id", "file", "filename")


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


def who_leaves(settings: Settings, run: RunFolder) -> tuple[Settings, ForgetSetQuery | None]:
    """Work out what the request in `settings` removes from `run`.

    Returns:
        The settings as the request's record holds them, and the forget set that they name, if any. In those
        settings, the leaving sites are the ones that have not left yet, or else the name of the part.

    Raises:
        InputError: The request names an unknown site or class, or names a part in a way that is not valid.
    """
    manifest = run.manifest()
    served = run.served()
    for request in run.requests():
        if request.record.part and request.site in settings.leaving:
            raise InputError(
                f"{request.site} is the name of a request, and not of a site. To resume or redo it, repeat "
                "its command, with the same --patient, --images or --class."
            )
    sites = in_run_order(settings.leaving, list(manifest.sites))
    if names_a_part(settings) and len(sites) > 1:
        raise InputError("Patients, images and classes are removed from one site at a time. Give one --site.")
    # For each removed site, this holds all the sites that left in the same request.
    left_with = {name: request.leaving for request in served for name in request.leaving}
    if names_a_part(settings) and sites[0] not in left_with:
        query = _build_query(settings, run)
        return settings.with_leaving([query.name]), query
    if not_yet_removed := [site for site in sites if site not in left_with]:
        return settings.with_leaving(not_yet_removed), None
    # A request that names nothing new stands for the latest request that removed one of its sites.
    last_removed = next(name for name in reversed(left_with) if name in sites)
    return settings.with_leaving(left_with[last_removed]), None


def covering_request(settings: Settings, run: RunFolder) -> tuple[str, ...]:
    """Return the leaving sites, or the part, of the served request in `run` that has met `settings`.

    If all the named images had been removed before, they got no request of their own. The result is then
    the latest part that left their site.
    """
    settings, query = who_leaves(settings, run)
    if not query:
        return settings.leaving
    removed_parts = [
        request.site
        for request in run.served()
        if request.record.part and request.record.part.part.site == query.site
    ]
    if not removed_parts or settings.leaving[0] in removed_parts:
        return settings.leaving
    return (removed_parts[-1],)


def fingerprint(query: ForgetSetQuery) -> str:
    """Return a hash of what `query` names, by which a repeated request is recognised."""
    return hashlib.sha256(query.model_dump_json(exclude={"name", "changed"}).encode()).hexdigest()


def describe(query: ForgetSetQuery) -> str:
    """Return `query` in words that name no patient and no file, such as "2 patients, the class nevus"."""
    phrases = []
    for noun, count in (("patient", len(query.patients)), ("listed image", len(query.images))):
        if count == 1:
            phrases.append(f"1 {noun}")
        elif count > 1:
            phrases.append(f"{count:,} {noun}s")
    phrases += [f"the class {name}" for name in query.classes]
    return ", ".join(phrases)


def _build_query(settings: Settings, run: RunFolder) -> ForgetSetQuery:
    """Return the forget set that `settings` name at their one leaving site."""
    options = settings.unlearn
    manifest = run.manifest()
    (site,) = set(settings.leaving)
    patients = {name.strip() for name in options.patients or ()}
    classes = {name.strip() for name in options.classes or ()}
    if "" in patients:
        raise InputError("A patient's ID is empty. Give the ID as it stands in the data.")
    if unknown_classes := classes.difference(manifest.classes):
        raise InputError(describe_unknown("class", min(unknown_classes), manifest.classes))
    query = ForgetSetQuery(
        name="",
        site=site,
        patients=tuple(sorted(patients)),
        images=_read_image_list(Path(options.images)) if options.images else (),
        classes=tuple(sorted(classes)),
    )
    return query.model_copy(update={"name": _name_of_part(query, run)})


def _name_of_part(query: ForgetSetQuery, run: RunFolder) -> str:
    """Return the name that an earlier request gave the same forget set, or else a new "SITE (part N)"."""
    earlier_name = ""
    taken = set(run.manifest().sites)
    for request in run.requests():
        record = request.record
        taken.add(record.site)
        if record.part and record.part.selection == fingerprint(query):
            earlier_name = record.site
        elif record.served and query.site in record.changed:  # the same query may name more images by now
            earlier_name = ""
    if earlier_name:
        return earlier_name
    number = 1
    while f"{query.site} (part {number})" in taken:
        number += 1
    return f"{query.site} (part {number})"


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
