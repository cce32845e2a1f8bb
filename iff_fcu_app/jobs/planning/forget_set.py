"""Who leaves in a request: some sites, or a part of one that stays."""

import hashlib
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from iff_fcu_app.core.config import SELECTORS, Settings
from iff_fcu_app.core.errors import InputError, describe_unknown
from iff_fcu_app.core.sites import MAX_PART_IMAGES, ForgetSetQuery
from iff_fcu_app.core.store.run_folder import RunFolder

MAX_LIST_BYTES = 2**26
HEADERS = ("path", "image", "images", "image_id", "file", "filename")


def names_a_part(settings: Settings) -> bool:
    return any(getattr(settings.unlearn, key) for key in SELECTORS)


def in_run_order(asked: Sequence[str], names: Sequence[str]) -> list[str]:
    """So that the order in which they were named cannot matter."""
    for site in asked or [""]:
        if site not in names:
            raise InputError(describe_unknown("site", site, names))
    return [name for name in names if name in asked]


def who_leaves(settings: Settings, run: RunFolder) -> tuple[Settings, ForgetSetQuery | None]:
    """The settings as the request's record holds them, and the part that it names, if any."""
    manifest, served = run.manifest(), run.served()
    for record in (request.record for request in run.requests() if request.record.part):
        if record.site in settings.leaving:
            raise InputError(
                f"{record.site} is the name of a request, and not of a site. To resume or redo it, repeat "
                "its command, with the same --patient, --images or --class."
            )
    sites = in_run_order(settings.leaving, list(manifest.sites))
    if names_a_part(settings) and len(sites) > 1:
        raise InputError("Patients, images and classes are removed from one site at a time. Give one --site.")
    removed = {name: request.leaving for request in served for name in request.leaving}
    if names_a_part(settings) and sites[0] not in removed:
        query = _selection(settings, run)
        return settings.with_leaving([query.name]), query
    # A request that names nothing new stands for the one that removed it.
    new = [site for site in sites if site not in removed]
    return settings.with_leaving(new or next(r for n, r in reversed(removed.items()) if n in sites)), None


def covering_request(settings: Settings, run: RunFolder) -> tuple[str, ...]:
    """Who left in the request that has met this one. For images that had gone before, their site's last."""
    settings, query = who_leaves(settings, run)
    parts = [r.site for r in run.served() if (p := r.record.part) and query and p.part.site == query.site]
    return settings.leaving if not parts or settings.leaving[0] in parts else (parts[-1],)


def fingerprint(query: ForgetSetQuery) -> str:
    return hashlib.sha256(query.model_dump_json(exclude={"name", "changed"}).encode()).hexdigest()


def describe(query: ForgetSetQuery) -> str:
    """Without naming a patient or a file."""
    counts = {"patient": len(query.patients), "listed image": len(query.images)}
    words = [f"{n:,} {kind}{'s' * (n > 1)}" for kind, n in counts.items() if n]
    return ", ".join([*words, *(f"the class {name}" for name in query.classes)])


def _selection(settings: Settings, run: RunFolder) -> ForgetSetQuery:
    options, manifest, (site,) = settings.unlearn, run.manifest(), set(settings.leaving)
    patients, classes = (
        {name.strip() for name in names or ()} for names in (options.patients, options.classes)
    )
    if "" in patients:
        raise InputError("A patient's ID is empty. Give the ID as it stands in the data.")
    for name in sorted(classes.difference(manifest.classes)):
        raise InputError(describe_unknown("class", name, manifest.classes))
    query = ForgetSetQuery(
        name="",
        site=site,
        patients=tuple(sorted(patients)),
        images=_listed(Path(options.images)) if options.images else (),
        classes=tuple(sorted(classes)),
    )
    name, taken = "", set(manifest.sites)
    for record in (request.record for request in run.requests()):
        taken.add(record.site)
        if record.part and record.part.selection == fingerprint(query):
            name = record.site
        elif record.served and site in record.changed:  # the same words may name more images by now
            name = ""
    names = (f"{site} (part {number})" for number in count(1))
    return query.model_copy(update={"name": name or next(each for each in names if each not in taken)})


def _listed(file: Path) -> tuple[str, ...]:
    remedy = "Name a text file, saved as UTF-8, with one image's path on each line."
    try:
        if file.stat().st_size > MAX_LIST_BYTES:
            raise InputError(f"{file} is over 64 MiB, the limit for a list of images. {remedy}")
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. {remedy}") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. {remedy}") from None
    # As a spreadsheet saves one column.
    names = [name for line in lines if (name := line.strip(' \t,;"'))]
    names = names[1:] if names and names[0].lower() in HEADERS else names
    if not 0 < len(set(names)) <= MAX_PART_IMAGES:
        raise InputError(f"{file} lists {len(set(names)):,} images. List from 1 to {MAX_PART_IMAGES:,}.")
    return tuple(sorted(set(names)))
