"""Turns the patients, images and classes that a request names into one query for each site."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import InputError, describe_unknown
from iff_fcu_app.core.sites import FILED, MAX_PART_IMAGES, ForgetSetQuery
from iff_fcu_app.core.store.files import now
from iff_fcu_app.core.store.request import Filing
from iff_fcu_app.core.store.run_folder import RunFolder

MAX_LIST_BYTES = 2**26
HEADERS = ("path", "image", "images", "image_id", "file", "filename")
FOLLOW_UP = "a retraining for images that were removed before"
EMPTY_ID = "A patient's ID is empty. Give the ID as it stands in the data."


def named_parts(
    settings: Settings, run: RunFolder, sites: Sequence[str]
) -> tuple[list[ForgetSetQuery], list[Filing]]:
    """Return the queries of the request in `settings`, still without names, and any single requests in it.

    `sites` are those that the request names by --site, in the run's order.
    """
    options = settings.unlearn
    if options.requests:
        if sites or options.patients or options.images or options.classes:
            raise InputError(
                "The requests name their own sites and patients. Drop the other flags that name any."
            )
        return _of_rows(options.requests, settings, run)
    if len(sites) != 1 and (options.images or options.classes):
        if sites:
            raise InputError(
                "Images and classes are removed from one site at a time. Give one --site or, to remove a "
                "class everywhere, none."
            )
        raise InputError("A patient's ID or an image's path holds within one site. Name that with --site.")
    if sites:
        queries = [build_query(settings, run, site) for site in sites]
        return [query.model_copy(update={"together_with": tuple(sites)}) for query in queries], []
    names = run.timeline().site_names()
    queries, _ = _of_rows(
        [(*_site_and_id(text, names), "", "") for text in options.patients or ()], settings, run
    )
    return [query.model_copy(update={"filings": ()}) for query in queries], []


def _site_and_id(text: str, sites: Sequence[str]) -> tuple[str, str]:
    """Return the two halves of a patient who is named as SITE=ID."""
    for site in sorted(sites, key=len, reverse=True):  # either half may have an equals sign of its own
        if text.strip().startswith(f"{site}="):
            return site, text.strip().removeprefix(f"{site}=")
    site, equals, _ = text.partition("=")
    if equals:
        raise InputError(describe_unknown("site", site.strip(), sites))
    raise InputError(
        "A patient's ID or an image's path holds within one site. Name that with --site, or write each "
        "patient as --patient SITE=ID."
    )


def _of_rows(
    rows: Sequence[tuple[str, str, str, str]], settings: Settings, run: RunFolder
) -> tuple[list[ForgetSetQuery], list[Filing]]:
    """Return what `named_parts` does for `rows` as in `unlearn.requests`. One reference makes one request."""
    names = run.timeline().site_names()
    ids = [patient.strip() for _, patient, _, _ in rows]
    patients: dict[tuple[str, str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    received: dict[tuple[str, str], list[datetime]] = defaultdict(list)
    for (site, _, reference, day), patient in zip(rows, ids, strict=True):
        if site not in names:
            raise InputError(describe_unknown("site", site, names))
        if not patient:
            raise InputError(EMPTY_ID)
        # Two sites may have filed unrelated requests under one reference.
        request = (
            reference.strip() or settings.unlearn.reference,
            patient if patient.startswith(FILED) else "",
        )
        patients[request][site].add(patient)
        received[request].append(start_of(day or settings.unlearn.received) or now())

    filings = []
    for request, by_site in sorted(patients.items()):
        reference, ticket = request
        filings.append(
            Filing(
                reference=without_ids(reference, [each for own in by_site.values() for each in own]),
                received=min(received[request]),
                sites=tuple(site for site in names if site in by_site),
                tickets=(ticket.removeprefix(FILED),) if ticket else (),
            )
        )
    references = Counter(filing.reference for filing in filings if not filing.tickets)
    if shared := [reference for reference, count in references.items() if count > 1]:
        raise InputError(
            f"Without the patients' IDs, which no record may hold, several requests have the reference "
            f"'{shared[0]}'. Give each a reference that differs in more than the ID."
        )
    sites = tuple(site for site in names if any(site in filing.sites for filing in filings))
    queries = []
    for site in sites:
        by_filing = tuple(tuple(sorted(by_site.get(site, ()))) for _, by_site in sorted(patients.items()))
        everyone = tuple(sorted({patient for own in by_filing for patient in own}))
        queries.append(
            ForgetSetQuery(name="", site=site, patients=everyone, filings=by_filing, together_with=sites)
        )
    return queries, filings


def start_of(day: str) -> datetime | None:
    """Return the time at which `day` begins in UTC, or None if it is empty."""
    return datetime.fromisoformat(day).replace(tzinfo=UTC) if day else None


def without_ids(reference: str, patients: Sequence[str]) -> str:
    """Return a `reference` in which none of the IDs of `patients` stands, since records outlast a purge.

    A number of up to three digits is left alone. It is likelier to be a part of the reference itself.
    """
    for patient in sorted(patients, key=len, reverse=True):
        if patient.casefold() in reference.casefold() and not re.fullmatch(r"\d{1,3}", patient):
            reference = re.sub(
                rf"(?<![^\W_]){re.escape(patient)}(?![^\W_])", "[patient]", reference, flags=re.I
            )
    return reference


def fingerprint(query: ForgetSetQuery) -> str:
    """Return a hash of what `query` names, by which a repeated request is recognised."""
    # Format 1's records hold this hash, and their queries had no share.
    named = {"site", "patients", "images", "classes"} | ({"share"} if query.share else set())
    return hashlib.sha256(query.model_dump_json(include=named).encode()).hexdigest()


def describe(query: ForgetSetQuery) -> str:
    """Return `query` in words that name no patient and no file, such as "2 patients, the class nevus"."""
    phrases = []
    filed = sum(patient.startswith(FILED) for patient in query.patients)
    counts = {
        "patient": len(query.patients) - filed,
        "patient's filed request": filed,
        "listed image": len(query.images),
    }
    for noun, count in counts.items():
        if count == 1:
            phrases.append(f"1 {noun}")
        elif count > 1:
            phrases.append(f"{count:,} {noun}s")
    phrases += [f"the class {name}" for name in query.classes]
    if query.share:
        phrases.append(f"a random {100 * query.share:g}%")
    return ", ".join(phrases) or FOLLOW_UP


def build_query(settings: Settings, run: RunFolder, site: str) -> ForgetSetQuery:
    """Return the forget set that `settings` name at a `site` of `run`, or at every site. It has no name."""
    options = settings.unlearn
    manifest = run.manifest()
    if not site and (options.patients or options.images):
        raise InputError("A patient's ID or an image's path holds within one site. Name that with --site.")
    patients = {name.strip() for name in options.patients or ()}
    classes = {name.strip() for name in options.classes or ()}
    if "" in patients:
        raise InputError(EMPTY_ID)
    if unknown_classes := classes.difference(manifest.classes):
        raise InputError(describe_unknown("class", min(unknown_classes), manifest.classes))
    return ForgetSetQuery(
        name="",
        site=site,
        patients=tuple(sorted(patients)),
        images=_read_image_list(Path(options.images)) if options.images else (),
        classes=tuple(sorted(classes)),
    )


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
