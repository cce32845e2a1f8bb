"""Fills each site's cache, and tells what was found on the way."""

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
    assignment: Assignment
    sites: PreparedSites
    rows: dict[str, Integers]  # each site's readable images
    copies: Duplicates
    unreadable: dict[int, str]  # by row
    repaired: int

    def notes(self) -> list[str]:
        repair = f"Repaired, being signed data marked unsigned: {self.repaired:,} of the slices."
        return [repair] if self.repaired else []

    def usable(self) -> list[str]:
        """Refuse data that cannot be trained on. Otherwise return what the user should be told."""
        faults = [
            f"{self.assignment.dataset.describe(r)}: {why}" for r, why in sorted(self.unreadable.items())
        ]
        listing = abridged(faults, 50, "\n  ")
        if listing and not self.assignment.data.skip_unreadable:
            raise InputError(
                f"Cannot read {len(faults):,} of the images. Restore them or, for a new run, leave them out "
                f"with --set data.skip-unreadable=true:\n  {listing}"
            )
        self.assignment.check_sizes(self.rows)
        return self.notes() + ([f"Skipped, being unreadable:\n  {listing}"] if listing else [])


def prepare_sites(
    data: DataSettings,
    sites: SiteSettings,
    site_registry: SiteRegistry | None,
    progress: Progress,
    check: Callable[[Assignment], None] = lambda assignment: None,
) -> tuple[PreparedSites, list[str]]:
    """A job's sites, and what the user should be told. `check` comes before any decoding."""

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
    # A removed site may have deleted its data. If the fault is another's, it is raised again.
    prepared, absent = attempt(site_registry.without(site_registry.audited)), set(site_registry.audited)
    for name in site_registry.audited if len(absent) > 1 else ():
        with suppress(InputError):
            prepared = attempt(site_registry.without(absent - {name}))
            absent.remove(name)
    return prepared


def prepare(assignment: Assignment, progress: Progress) -> Preparation:
    """Decode what the cache lacks. Unreadable images are left out, and returned."""
    data, dataset = assignment.data, assignment.dataset
    entries = {name: CacheEntry(_entry_name(assignment, name), data.image_size) for name in assignment.rows}
    sources = {name: [dataset.sources[row] for row in rows] for name, rows in assignment.rows.items()}
    keys = {name: keys_of(each) for name, each in sources.items()}
    done, total = 0, sum(len(entry.missing(keys[name])) for name, entry in entries.items())
    check_room(total * 3 * data.image_size**2)

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress("Decoding images", done, max(done, total))

    unreadable, kept, cached, records = dict[int, str](), {}, {}, {}
    for name, entry in entries.items():
        rows = assignment.rows[name]
        with entry.locked():
            faults = entry.fill(sources[name], keys[name], data.dicom, advance)
            kept[name], cached[name] = np.delete(rows, list(faults)), entry.records()
            _refuse_returns(assignment, name, kept[name], cached[name])
            dataset.labels.codes[kept[name]].tofile(entry.labels)
            records[name] = _record(assignment, kept[name], cached[name], rows[list(faults)])
            index_entry(entry, records[name].digest)
        unreadable |= {int(rows[position]): fault for position, fault in faults.items()}

    public = [dataset.sources[row] for row in assignment.public.tolist()]
    faults = decode_public(public, data, advance)[1] if public else {}
    unreadable |= {int(assignment.public[position]): fault for position, fault in faults.items()}

    copies = find_duplicates(
        kept, {name: each["picture"] for name, each in cached.items()}, assignment.split_of
    )
    sites = PreparedSites(
        classes=assignment.classes,
        image_size=data.image_size,
        names=assignment.names,
        parts=assignment.parts,
        records={n: r.model_copy(update={"copies": copies.by_site.get(n, {})}) for n, r in records.items()},
        entries={name: entry.name for name, entry in entries.items()},
    )
    repaired = sum(record.repaired for record in records.values())
    return Preparation(assignment, sites, kept, copies, unreadable, repaired)


def _refuse_returns(assignment: Assignment, site: str, rows: Integers, cached: NDArray[Any]) -> None:
    for part in (part for part in assignment.parts if part.site == site):
        if len(back := rows[np.isin(content_fingerprints(cached), fingerprints_of(part)[1])]):
            listing = abridged([assignment.dataset.describe(row) for row in back], separator="\n  ")
            raise InputError(
                f"Images that were removed as {part.name} are back, under other paths. "
                f"Take them out of the data:\n  {listing}"
            )


def _record(assignment: Assignment, rows: Integers, cached: NDArray[Any], skipped: Integers) -> SiteRecord:
    labels, splits = assignment.dataset.labels.codes[rows], assignment.split_of[rows]
    counts = {
        split: np.bincount(labels[splits == position], minlength=len(assignment.classes)).tolist()
        for position, split in enumerate(SPLITS)
    }
    return SiteRecord(
        digest=site_digest(cached, labels, [sum(each) for each in counts.values()]),
        counts=counts,
        skipped=tuple(printable(str(assignment.dataset.sources[row])) for row in skipped),
        repaired=int(cached["repaired"].sum()),
    )


def _entry_name(assignment: Assignment, site: str) -> str:
    data = assignment.data.model_dump(exclude={"skip_unreadable"})
    # Other runs may share the site's entry, and still use the images that this one has removed.
    parts = [part.images for part in assignment.parts if site in (part.site, part.name)]
    return hashlib.sha256(
        ascii([DECODER_VERSION, data, assignment.sites, site, *parts]).encode()
    ).hexdigest()[:32]
