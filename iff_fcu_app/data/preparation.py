"""Fills each site's cache, and reports what was found on the way."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.arrays import Flags
from iff_fcu_app.core.config import DataSettings, SiteSettings
from iff_fcu_app.core.errors import InputError, abridged, printable
from iff_fcu_app.core.sites import DataChanges, SiteRecord, SiteRegistry
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.assignment_table import NONE, PRESENT, SUPPRESSED
from iff_fcu_app.data.cache import DECODER_VERSION, RECORD, CacheEntry, check_room, keys_of
from iff_fcu_app.data.cache_index import index_files
from iff_fcu_app.data.data_warnings import find_warnings
from iff_fcu_app.data.dataset import SPLITS, TRAIN, DataWarning, Integers, Progress
from iff_fcu_app.data.decoding.pixels import Trait
from iff_fcu_app.data.duplicates import Duplicates, find_duplicates
from iff_fcu_app.data.fingerprints import UNKNOWN, content_fingerprints, is_among, target_fingerprints
from iff_fcu_app.data.first_table import first_table
from iff_fcu_app.data.format_1_parts import fingerprints_of
from iff_fcu_app.data.public import decode_public
from iff_fcu_app.data.site_store import SiteStore
from iff_fcu_app.data.sites import VIEW, PreparedSites, site_digest, write_view


@dataclass(frozen=True)
class Preparation:
    """The outcome of decoding all the sites' images.

    Attributes:
        assignment: Which image belongs to which site and split.
        sites: The sites, with their places in the cache.
        rows: The rows of each site's readable images.
        cached: The cache's record of each row of the dataset. It is all zeros for a row that was not decoded.
        copies: The pictures that occur more than once.
        unreadable: The reason why each unreadable image cannot be read, by its row.
        repaired: The number of RSNA slices that were repaired.
    """

    assignment: Assignment
    sites: PreparedSites
    rows: dict[str, Integers]
    cached: NDArray[Any]
    copies: Duplicates
    unreadable: dict[int, str]
    repaired: int

    def notes(self) -> list[str]:
        """Return notes on how the CT slices were decoded, if there are any."""
        notes, data = [], self.assignment.data
        if count := np.count_nonzero(self.cached["traits"] & Trait.CT):
            notes.append(
                f"The CT window has the level {data.window_level:g} and the width {data.window_width:g}, and "
                f"is applied to {count:,} of the images."
            )
        if self.repaired:
            notes.append(f"Repaired, being signed data marked unsigned: {self.repaired:,} of the slices.")
        return notes

    def warnings(self) -> list[DataWarning]:
        """Return what would silently spoil a study of this data."""
        return find_warnings(
            self.assignment, self.rows, self.cached, self.copies, self.sites.records.values()
        )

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
        if site_registry and site_registry.folder:
            SiteStore(site_registry.folder).note_cache()
        preparation = prepare(assignment, progress)
        notes = assignment.notes() + preparation.usable()
        if site_registry:  # a later job would name patients who have been erased
            return preparation.sites, notes
        warnings = preparation.warnings()
        prepared = preparation.sites.model_copy(update={"warnings": [warning.text for warning in warnings]})
        return prepared, notes + [f"Warning: {warning}" for warning in warnings]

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
    dataset, site_registry = assignment.dataset, assignment.site_registry
    cached, faults = _decode(assignment, progress)
    if assignment.table is None:
        _refuse_removed_images(assignment, cached)
        assignment.follow(*first_table(assignment, cached))
    known = _known_contents(assignment)
    # A file that has been deleted is a change in the data, which a request may account for.
    deleted = [row for row in faults if known[row] != UNKNOWN and dataset.is_deleted(row)]
    unreadable = {row: faults[row] for row in faults.keys() - deleted}
    readable = {name: rows[~np.isin(rows, list(faults))] for name, rows in assignment.rows.items()}
    changes = _changes(assignment, readable, cached, deleted)
    for name, change in changes.items():
        is_part = name not in assignment.names
        # What is being removed or audited takes part only if all of its images are there.
        if (change.missing and name in site_registry.audited) or (
            is_part and (change or not len(readable[name]))
        ):
            del readable[name]

    copies = find_duplicates(
        readable, {name: cached["picture"][rows] for name, rows in readable.items()}, assignment.split_of
    )
    records, entries, views = {}, {}, {}
    for name, rows in readable.items():
        skipped = [row for row in assignment.rows[name].tolist() if row in unreadable]
        record = _site_record(assignment, rows, cached[rows], skipped)
        entry = _entry_of(assignment, assignment.host_of(name))
        with entry.locked():
            cases = _cases(assignment, entry, rows, cached)
            records[name] = record.model_copy(update={"copies": copies.by_site.get(name, {}), "cases": cases})
            entries[name], views[name] = entry.name, _write_view(assignment, name, entry, rows, cached)
            index_files(entry, record.digest, cached[rows])
    blank = assignment.decoder.blank
    sites = PreparedSites(
        site_registry=site_registry.model_copy(update={"inline": ""}),
        shape=assignment.data.shape,
        target=None if blank is None else (blank.dtype.str, blank.shape),
        records=records,
        changes=changes,
        entries=entries,
        views=views,
        drawn_splits=dataset.splits is None,
        seed=assignment.sites.seed,
    )
    repaired = sum(record.repaired for record in records.values())
    return Preparation(assignment, sites, readable, cached, copies, unreadable, repaired)


def _decode(assignment: Assignment, progress: Progress) -> tuple[NDArray[Any], dict[int, str]]:
    """Fill the cache, and return its record of each row, and the unreadable rows' faults."""
    dataset, decoder = assignment.dataset, assignment.decoder
    rows_by_site: dict[str, list[int]] = defaultdict(list)
    for name, own_rows in assignment.rows.items():
        rows_by_site[assignment.host_of(name)] += own_rows.tolist()
    entries = {site: _entry_of(assignment, site) for site in rows_by_site}
    keys = {site: keys_of(dataset.samples(rows)) for site, rows in rows_by_site.items()}
    missing = {entry: len(entry.missing(keys[site])) for site, entry in entries.items()}
    check_room(sum(count * (entry.image_bytes + entry.target_bytes) for entry, count in missing.items()))
    advance = _decoding_counter(progress, sum(missing.values()))

    cached = np.zeros(len(dataset.sources), RECORD)
    unreadable: dict[int, str] = {}
    for site, entry in entries.items():
        rows = rows_by_site[site]
        with entry.locked():
            faults = entry.fill(dataset.samples(rows), keys[site], decoder, advance)
            readable_keys = [key for position, key in enumerate(keys[site]) if position not in faults]
            _drop_unused(assignment, site, entry, readable_keys)
            cached[np.delete(rows, list(faults)).astype(np.int64)] = entry.records()[
                entry.slots(np.array(readable_keys, "V16"))
            ]
        unreadable |= {rows[position]: fault for position, fault in faults.items()}
    for set_aside in (assignment.public, assignment.central):
        if len(set_aside):
            entry, faults = decode_public(dataset.samples(set_aside), decoder, advance)
            cached[np.delete(set_aside, list(faults))] = entry.records()
            unreadable |= {int(set_aside[position]): fault for position, fault in faults.items()}
    return cached, unreadable


def _drop_unused(assignment: Assignment, site: str, entry: CacheEntry, in_use: list[bytes]) -> None:
    """Take out of a site's `entry` the images whose files have changed or gone, and those that are left out.

    Its other images stay beside those `in_use`, since a redo or another run may need them.
    """
    held = entry.records()["key"].tolist()
    unused = set(held).difference(in_use)
    if unused:
        others = np.setdiff1d(assignment.rows_of(site), [*assignment.rows[site], *assignment.left_out])
        unused.difference_update(keys_of(assignment.dataset.samples(others)))
    if unused:
        entry.keep_only(
            [key for key in dict.fromkeys([*in_use, *held]) if key not in unused], with_views=True
        )


def _known_contents(assignment: Assignment) -> NDArray[np.uint64]:
    """Return the fingerprint that each row's file had when the run accepted it, or UNKNOWN."""
    assert assignment.table
    return np.where(
        assignment.entry_of == NONE, UNKNOWN, assignment.table.entries["content"][assignment.entry_of]
    )


def _changes(
    assignment: Assignment, readable: dict[str, Integers], cached: NDArray[Any], deleted: list[int]
) -> dict[str, DataChanges]:
    """Return how each site and forget set differs from the assignment. `readable` has their decoded rows."""
    table, site_registry, dataset = assignment.table, assignment.site_registry, assignment.dataset
    assert table
    entries = table.entries
    part_numbers = table.part_numbers(site_registry.parts)
    is_found = np.full(len(entries), False)
    is_found[assignment.entry_of[np.concatenate(list(readable.values()))]] = True
    was_readable = entries["content"] != UNKNOWN
    is_missing = was_readable & ~is_found & (entries["state"] == PRESENT) & ~table.left_out(site_registry)
    is_altered = content_fingerprints(cached) != _known_contents(assignment)
    is_altered |= dataset.labels.codes != entries["label"][assignment.entry_of]
    if dataset.annotations:
        is_altered |= target_fingerprints(cached) != entries["target"][assignment.entry_of]

    changes = {}
    for name, rows in readable.items():
        if name in assignment.names:
            number = assignment.names.index(name)
            missing = is_missing & table.at([name]) & (part_numbers == NONE)
            # Nothing tells yet which generated site a new image will go to.
            new = (
                np.sum(assignment.site_of[assignment.new] == number) if dataset.sites else len(assignment.new)
            )
            left_out = np.sum(assignment.site_of[assignment.left_out] == number)
            if name == next(iter(readable)):
                left_out += np.sum(assignment.site_of[assignment.left_out] < 0)
        else:
            number = [part.name for part in site_registry.parts].index(name)
            missing, new, left_out = was_readable & ~is_found & (part_numbers == number), 0, 0
            missing &= entries["state"] != SUPPRESSED
        examples = np.intersect1d(deleted, assignment.rows[name]).astype(np.int64)[:3]
        changes[name] = DataChanges(
            assigned=assignment.is_stored,
            new=int(new),
            missing=int(missing.sum()),
            altered=int(is_altered[rows].sum()),
            left_out=int(left_out),
            examples=tuple(printable(str(dataset.sources[row])) for row in examples),
        )
    return changes


def _decoding_counter(progress: Progress, total: int) -> Callable[[int], None]:
    """Return a function that adds a number of decoded images to a count, and reports it to `progress`."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress("Decoding images", done, max(done, total))  # `total` counts only the sites' images

    return advance


def _refuse_removed_images(assignment: Assignment, cached: NDArray[Any]) -> None:
    """Raise an InputError if a file of a forget set has come back, at a site that has no assignment yet."""
    for part in assignment.site_registry.parts:
        if part.site not in assignment.rows:
            continue
        rows = assignment.rows[part.site]
        returned = rows[is_among(content_fingerprints(cached[rows]), fingerprints_of(part)[1])]
        if len(returned):
            listing = abridged([assignment.dataset.describe(row) for row in returned], separator="\n  ")
            raise InputError(
                f"Images that were removed as {part.name} are back, under other paths. "
                f"Take them out of the data:\n  {listing}"
            )


def _site_record(
    assignment: Assignment, rows: Integers, cached: NDArray[Any], skipped: list[int]
) -> SiteRecord:
    """Return the record of a site whose readable images are `rows`, with the cache records `cached`."""
    assert assignment.table
    labels, splits = assignment.dataset.labels.codes[rows], assignment.split_of[rows]
    counts = {
        split: np.bincount(labels[splits == position], minlength=len(assignment.classes)).tolist()
        for position, split in enumerate(SPLITS)
    }
    phases = assignment.table.entries["phase"][assignment.entry_of[rows[splits == TRAIN]]]
    added = {phase: count for phase, count in enumerate(np.bincount(phases).tolist()) if phase and count}
    return SiteRecord(
        digest=site_digest(cached, labels, [sum(by_class) for by_class in counts.values()], added),
        counts=counts,
        skipped=tuple(printable(str(assignment.dataset.sources[row])) for row in skipped),
        repaired=int(np.count_nonzero(cached["traits"] & Trait.REPAIRED)),
        added=added,
    )


def _cases(
    assignment: Assignment, entry: CacheEntry, rows: Integers, cached: NDArray[Any]
) -> dict[str, list[int]]:
    """Return how many of the `rows` have each class, by split, if they have targets in the locked `entry`."""
    if not assignment.dataset.annotations:
        return {}
    has_class = _classes_in(assignment, entry, cached[rows])
    splits = assignment.split_of[rows]
    return {
        split: has_class[splits == position].sum(axis=0).tolist() for position, split in enumerate(SPLITS)
    }


def _classes_in(assignment: Assignment, entry: CacheEntry, records: NDArray[Any]) -> Flags:
    """Return which classes the targets have, of the images with these `records` in the locked `entry`."""
    found = np.full((len(records), len(assignment.classes)), False)
    if len(records):
        targets, slots = entry.targets(len(entry.records())), entry.slots(records["key"])
        assert targets is not None and slots is not None
        step = 1 + 2**22 // entry.target_bytes
        for start in range(0, len(slots), step):
            found[start : start + step] = assignment.task.classes_in(targets[slots[start : start + step]])
    return found


def _write_view(
    assignment: Assignment, name: str, entry: CacheEntry, rows: Integers, cached: NDArray[Any]
) -> str:
    """Store in `entry` which images the site or forget set `name` has, and return the name of that file."""
    assert assignment.table
    view = np.zeros(len(rows), VIEW)
    view["key"] = cached["key"][rows]
    view["label"] = assignment.dataset.labels.codes[rows]
    view["group"] = assignment.group_of[rows]
    view["position"] = assignment.table.entries["position"][assignment.entry_of[rows]]
    header, host = assignment.table.header, assignment.host_of(name)
    return write_view(entry, view, bytes.fromhex(header.secrets[host]), header.first_labels[host])


def _entry_of(assignment: Assignment, site: str) -> CacheEntry:
    """Return a site's cache entry, which is named by a hash of the settings that decide its content."""
    data = assignment.data.model_dump(exclude={"skip_unreadable"})
    decoder = assignment.decoder
    description = ascii([DECODER_VERSION, data, decoder.recipe, assignment.sites, site])
    return CacheEntry(hashlib.sha256(description.encode()).hexdigest()[:32], decoder.shape, decoder.blank)
