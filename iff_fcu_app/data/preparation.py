"""Fills each site's cache, and reports what was found on the way."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.config import DataSettings, SiteSettings
from iff_fcu_app.core.errors import InputError, abridged, printable
from iff_fcu_app.core.sites import SiteRecord, SiteRegistry
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.cache import DECODER_VERSION, CacheEntry, check_room, keys_of
from iff_fcu_app.data.cache_index import index_entry
from iff_fcu_app.data.dataset import SPLITS, Integers, Progress
from iff_fcu_app.data.duplicates import Duplicates, find_duplicates
from iff_fcu_app.data.fingerprints import content_fingerprints, fingerprints_of
from iff_fcu_app.data.public import decode_public
from iff_fcu_app.data.sites import PreparedSites, site_digest


@dataclass(frozen=True)
class Preparation:
    """The outcome of decoding all the sites' images.

    Attributes:
        assignment: Which image belongs to which site and split.
        sites: The sites, with their places in the cache.
        rows: The rows of each site's readable images.
        copies: The pictures that occur more than once.
        unreadable: The reason why each unreadable image cannot be read, by its row.
        repaired: The number of RSNA slices that were repaired.
    """

    assignment: Assignment
    sites: PreparedSites
    rows: dict[str, Integers]
    copies: Duplicates
    unreadable: dict[int, str]
    repaired: int

    def notes(self) -> list[str]:
        """Return a note about the repaired slices, if there are any."""
        if not self.repaired:
            return []
        return [f"Repaired, being signed data marked unsigned: {self.repaired:,} of the slices."]

    def usable(self) -> list[str]:
        """Return the notes for the user, or raise an InputError if the data cannot be trained on."""
        dataset = self.assignment.dataset
        faults = [f"{dataset.describe(row)}: {reason}" for row, reason in sorted(self.unreadable.items())]
        listing = abridged(faults, 50, "\n  ")
        if listing and not self.assignment.data.skip_unreadable:
            raise InputError(
                f"Cannot read {len(faults):,} of the images. Restore them or, for a new run, leave them out "
                f"with --set data.skip-unreadable=true:\n  {listing}"
            )
        self.assignment.check_sizes(self.rows)
        notes = self.notes()
        if listing:
            notes.append(f"Skipped, being unreadable:\n  {listing}")
        return notes


def prepare_sites(
    data: DataSettings,
    sites: SiteSettings,
    site_registry: SiteRegistry | None,
    progress: Progress,
    check: Callable[[Assignment], None] = lambda assignment: None,
) -> tuple[PreparedSites, list[str]]:
    """Read, assign and decode the data of a job.

    A removed site that is only being audited is left out if its data can no longer be used.

    Args:
        data: The settings that say where the data is, and how it is split.
        sites: The settings that say how images are assigned to sites.
        site_registry: The classes, sites and forget sets that the run has fixed, or None for a new run.
        progress: Is told how far the reading and the decoding have come.
        check: Is called with the assignment before any image is decoded, and may refuse it.

    Returns:
        The job's sites, and the notes for the user.
    """

    def attempt(site_registry: SiteRegistry | None) -> tuple[PreparedSites, list[str]]:
        assignment = Assignment(data, sites, site_registry, progress)
        check(assignment)
        preparation = prepare(assignment, progress)
        return preparation.sites, assignment.notes() + preparation.usable()

    try:
        return attempt(site_registry)
    except InputError:
        if not (site_registry and site_registry.audited):
            raise
    # A removed site may have deleted its data. If the fault is another site's, this attempt raises it again.
    prepared = attempt(site_registry.without(site_registry.audited))
    absent = set(site_registry.audited)
    if len(absent) > 1:
        # Take back, one by one, the audited sites that still have their data.
        for name in site_registry.audited:
            with suppress(InputError):
                prepared = attempt(site_registry.without(absent - {name}))
                absent.remove(name)
    return prepared


def prepare(assignment: Assignment, progress: Progress) -> Preparation:
    """Decode the images of `assignment` that the cache lacks, and tell `progress` how far that has come.

    An unreadable image is no error here. It is left out, and listed in the result.
    """
    data, dataset = assignment.data, assignment.dataset
    entries = {name: CacheEntry(_entry_name(assignment, name), data.image_size) for name in assignment.rows}
    sources = {name: [dataset.sources[row] for row in rows] for name, rows in assignment.rows.items()}
    keys = {name: keys_of(site_sources) for name, site_sources in sources.items()}
    total = sum(len(entry.missing(keys[name])) for name, entry in entries.items())
    check_room(total * 3 * data.image_size**2)
    advance = _decoding_counter(progress, total)

    unreadable: dict[int, str] = {}
    readable, pictures, records = {}, {}, {}
    for name, entry in entries.items():
        rows = assignment.rows[name]
        with entry.locked():
            faults = entry.fill(sources[name], keys[name], data.dicom, advance)
            readable[name] = np.delete(rows, list(faults))
            cached = entry.records()
            _refuse_removed_images(assignment, name, readable[name], cached)
            dataset.labels.codes[readable[name]].tofile(entry.labels)
            assignment.group_of[readable[name]].astype(np.int64).tofile(entry.groups)
            records[name] = _site_record(assignment, readable[name], cached, rows[list(faults)])
            index_entry(entry, records[name].digest)
        pictures[name] = cached["picture"]
        unreadable |= {int(rows[position]): fault for position, fault in faults.items()}
    for rows in (assignment.public, assignment.central):
        unreadable |= _prepare_set_aside(assignment, rows, advance)

    copies = find_duplicates(readable, pictures, assignment.split_of)
    for name, record in records.items():
        records[name] = record.model_copy(update={"copies": copies.by_site.get(name, {})})
    sites = PreparedSites(
        classes=assignment.classes,
        image_size=data.image_size,
        names=assignment.names,
        parts=assignment.parts,
        records=records,
        entries={name: entry.name for name, entry in entries.items()},
        drawn_splits=dataset.splits is None,
        seed=assignment.sites.seed,
    )
    repaired = sum(record.repaired for record in records.values())
    return Preparation(assignment, sites, readable, copies, unreadable, repaired)


def _decoding_counter(progress: Progress, total: int) -> Callable[[int], None]:
    """Return a function that adds a number of decoded images to a count, and reports it to `progress`."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress("Decoding images", done, max(done, total))  # `total` counts only the sites' images

    return advance


def _prepare_set_aside(
    assignment: Assignment, rows: Integers, advance: Callable[[int], None]
) -> dict[int, str]:
    """Decode the images at `rows`, which belong to no site, and return the unreadable ones' faults by row."""
    sources = [assignment.dataset.sources[row] for row in rows.tolist()]
    if not sources:
        return {}
    _, faults = decode_public(sources, assignment.data, advance)
    return {int(rows[position]): fault for position, fault in faults.items()}


def _refuse_removed_images(assignment: Assignment, site: str, rows: Integers, cached: NDArray[Any]) -> None:
    """Raise an InputError if a file of one of the site's forget sets has come back under another path."""
    for part in assignment.parts:
        if part.site != site:
            continue
        _, removed_contents = fingerprints_of(part)
        returned = rows[np.isin(content_fingerprints(cached), removed_contents)]
        if len(returned):
            listing = abridged([assignment.dataset.describe(row) for row in returned], separator="\n  ")
            raise InputError(
                f"Images that were removed as {part.name} are back, under other paths. "
                f"Take them out of the data:\n  {listing}"
            )


def _site_record(
    assignment: Assignment, rows: Integers, cached: NDArray[Any], skipped: Integers
) -> SiteRecord:
    """Return the record of a site whose readable images are `rows`, with the cache records `cached`."""
    labels, splits = assignment.dataset.labels.codes[rows], assignment.split_of[rows]
    counts = {
        split: np.bincount(labels[splits == position], minlength=len(assignment.classes)).tolist()
        for position, split in enumerate(SPLITS)
    }
    return SiteRecord(
        digest=site_digest(cached, labels, [sum(by_class) for by_class in counts.values()]),
        counts=counts,
        skipped=tuple(printable(str(assignment.dataset.sources[row])) for row in skipped),
        repaired=int(cached["repaired"].sum()),
    )


def _entry_name(assignment: Assignment, site: str) -> str:
    """Return the name of a site's cache entry, which is a hash of the settings that decide its content."""
    data = assignment.data.model_dump(exclude={"skip_unreadable"})
    # Other runs may share the site's entry, and still use the images that this one has removed.
    parts = [part.images for part in assignment.parts if site in (part.site, part.name)]
    description = ascii([DECODER_VERSION, data, assignment.sites, site, *parts])
    return hashlib.sha256(description.encode()).hexdigest()[:32]
