"""Makes the assignment that a site stores: its first version, or a later one that accepts today's data."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.assignment_table import DELETED, ENTRY, NONE, PRESENT, SUPPRESSED, AssignmentTable
from iff_fcu_app.data.cache import RECORD, record_of
from iff_fcu_app.data.dataset import TRAIN, Integers, Sample
from iff_fcu_app.data.fingerprints import (
    UNKNOWN,
    content_fingerprints,
    ending_fingerprints,
    from_hex,
    is_among,
    keyed,
    patient_fingerprints,
    picture_fingerprints,
    place_fingerprints,
    secret_of,
    target_fingerprints,
)
from iff_fcu_app.data.first_table import first_table
from iff_fcu_app.data.format_1_parts import fingerprints_of
from iff_fcu_app.data.partition import partition
from iff_fcu_app.data.preparation import Preparation


def first_version(
    preparation: Preparation, key: bytes, phases: dict[str, int], redrawn: Collection[str]
) -> AssignmentTable:
    """Return the assignment of sites that have none stored, with all its fingerprints.

    Args:
        preparation: The sites' decoded data.
        key: The key of the fingerprints.
        phases: For each site that joins now, the number of the further training in which it does.
        redrawn: The sites whose splits are no longer those of the training.
    """
    assignment, cached = preparation.assignment, preparation.cached.copy()
    assert assignment.table
    rows = np.flatnonzero(assignment.entry_of != NONE)
    # What a run of format 1 has removed is read once, so that its pictures can be kept out from now on.
    removed = rows[assignment.table.removed(assignment.site_registry)]
    cached[removed] = read_records(assignment, removed)[0]
    table, _ = first_table(assignment, cached)
    table.header.key, table.header.redrawn = key.hex(), sorted(redrawn)
    _identify(assignment, table, np.arange(len(rows)), rows)
    _fingerprint(assignment, table, np.arange(len(rows)), cached[rows])
    table.entries["id"] = keyed(key, map(str, range(len(rows))))
    for site, phase in phases.items():
        table.entries["phase"][table.at([site])] = phase
    return table


def next_version(preparation: Preparation, phase: int) -> AssignmentTable:
    """Return the stored assignment, brought up to today's data. No earlier image changes its split.

    Args:
        preparation: The sites' decoded data.
        phase: The number of the further training that brings the new images.

    Raises:
        InputError: A new image is unreadable, or has a class that the run lacks.
    """
    assignment = preparation.assignment
    assert assignment.table
    table = AssignmentTable(assignment.table.header.model_copy(deep=True), assignment.table.entries.copy())
    cached = preparation.cached.copy()
    _check_classes(assignment)
    cached[assignment.new], faults = read_records(assignment, assignment.new, annotated=True)
    if faults and not assignment.data.skip_unreadable:
        listing = abridged(
            [f"{assignment.dataset.describe(row)}: {why}" for row, why in faults.items()], 50, "\n  "
        )
        raise InputError(
            f"Cannot read {len(faults):,} of the new images. Restore or remove them:\n  {listing}"
        )

    remaining = [site for site in assignment.names if site in preparation.rows]
    rows = np.concatenate([assignment.new, *(preparation.rows[site] for site in remaining)])
    new_rows = _update_entries(assignment, table, remaining, np.sort(rows), cached)
    table = AssignmentTable(table.header, np.concatenate([table.entries, np.zeros(len(new_rows), ENTRY)]))
    new_entries = np.arange(len(table.entries) - len(new_rows), len(table.entries))
    if len(new_rows):
        table.entries["id"][new_entries] = keyed(table.key, map(str, new_entries.tolist()))
        table.entries["phase"][new_entries] = phase
        table.entries["part"][new_entries] = table.entries["position"][new_entries] = NONE
        _identify(assignment, table, new_entries, new_rows)
        _fingerprint(assignment, table, new_entries, cached[new_rows])
        _deal(assignment, table, new_entries, new_rows)
        _suppress_removed(assignment, table, new_entries)
        _place_training_images(table, new_entries, cached[new_rows])
    return table


def _update_entries(
    assignment: Assignment, table: AssignmentTable, sites: list[str], rows: Integers, cached: NDArray[Any]
) -> Integers:
    """Make the entries of `sites` describe today's `rows`, and return the rows that show new pictures."""
    entries, entry_of = table.entries, assignment.entry_of[rows]
    pictures = picture_fingerprints(cached[rows], assignment.site_registry.run_id)
    was_read = (entry_of != NONE) & (entries["content"][entry_of] != UNKNOWN)
    is_same = was_read & (entries["picture"][entry_of] == pictures)
    in_use = table.at(sites) & (table.part_numbers(assignment.site_registry.parts) == NONE)
    in_use &= (entries["state"] == PRESENT) & (entries["content"] != UNKNOWN)
    entries["state"][in_use & ~table.left_out(assignment.site_registry)] = DELETED
    entries["state"][entry_of[is_same]] = PRESENT
    _identify(assignment, table, entry_of[is_same], rows[is_same])
    _fingerprint(assignment, table, entry_of[is_same], cached[rows[is_same]])
    new_rows: Integers = rows[~is_same]
    return new_rows


def _deal(assignment: Assignment, table: AssignmentTable, new_entries: Integers, rows: Integers) -> None:
    """Give the `new_entries` their sites and splits. A known patient, picture or path keeps its own."""
    entries, names, named = table.entries, assignment.names, assignment.has_named_sites
    table.header.sites += [
        name for name in names if name not in table.header.sites and name not in assignment.site_registry.gone
    ]
    remaining = [number for number, name in enumerate(names) if name not in assignment.site_registry.gone]
    # Other images go where a new run would put them, so a site that joins has the splits of such a run.
    data = assignment.data.model_copy(update={"max_images": 0})
    drawn_sites, drawn_splits = partition(assignment.dataset, data, assignment.sites)

    def traits(entry: int, site: int) -> list[tuple[str, int, int]]:
        fields = ["patient"] * assignment.data.keep_groups + ["picture", "place"]
        return [
            (field, site if named and field == "patient" else 0, int(entries[field][entry]))
            for field in fields
            if entries[field][entry] != UNKNOWN
        ]

    known: dict[tuple[str, int, int], int] = {}
    for entry in np.flatnonzero(entries["site"][: new_entries[0]] >= 0).tolist():
        known |= dict.fromkeys(traits(entry, int(entries["site"][entry])), entry)
    for entry, row in zip(new_entries.tolist(), rows.tolist(), strict=True):
        site, split = int(drawn_sites[row]), int(drawn_splits[row])
        if site >= 0:
            site = site if site in remaining else remaining[site % len(remaining)]
            site = table.header.sites.index(names[site])
        earlier = next((known[trait] for trait in traits(entry, site) if trait in known), None)
        if earlier is not None:
            site, split = site if named else entries["site"][earlier], entries["split"][earlier]
        entries["site"][entry], entries["split"][entry] = site, split


def _suppress_removed(assignment: Assignment, table: AssignmentTable, new_entries: Integers) -> None:
    """Mark those of the `new_entries` that show a removed picture, or are a removed file."""
    entries, site_registry = table.entries, assignment.site_registry
    removed = entries[table.removed(site_registry)]
    contents = np.concatenate(
        [removed["content"], *(fingerprints_of(part)[1] for part in site_registry.parts)]
    )
    new = entries[new_entries]
    unaccepted = from_hex("".join(part.unaccepted for part in site_registry.parts))
    is_removed = is_among(new["picture"], np.concatenate([removed["picture"], unaccepted]))
    is_removed |= is_among(new["content"], contents) & (new["picture"] != UNKNOWN)  # black shows nobody
    entries["state"][new_entries[is_removed]] = SUPPRESSED


def _place_training_images(table: AssignmentTable, new_entries: Integers, cached: NDArray[Any]) -> None:
    """Give the `new_entries` their positions, and a new site its secret. `cached` has their records."""
    entries, header = table.entries, table.header
    new = entries[new_entries]
    for number, site in enumerate(header.sites):
        here = (new["site"] == number) & (new["state"] == PRESENT) & (new["content"] != UNKNOWN)
        training = new_entries[here & (new["split"] == TRAIN)]
        if site not in header.secrets:
            by_split = np.argsort(new["split"][here], kind="stable")
            header.secrets[site], header.first_labels[site] = secret_of(cached[here][by_split]).hex(), []
        taken = entries["position"][entries["site"] == number].max(initial=len(header.first_labels[site]) - 1)
        entries["position"][training] = taken + 1 + np.arange(len(training))


def _identify(assignment: Assignment, table: AssignmentTable, entries: Integers, rows: Integers) -> None:
    """Give `entries` the paths, the patients and the labels of the dataset's `rows`."""
    dataset = assignment.dataset
    sources = [dataset.sources[row] for row in rows.tolist()]
    table.entries["place"][entries] = place_fingerprints(dataset, assignment.data, table.key)[rows]
    table.entries["stem"][entries] = ending_fingerprints(sources, 1, table.key)
    table.entries["ending"][entries] = ending_fingerprints(sources, 2, table.key)
    table.entries["patient"][entries] = patient_fingerprints(dataset, table.key)[rows]
    table.entries["label"][entries] = dataset.labels.codes[rows]


def _fingerprint(
    assignment: Assignment, table: AssignmentTable, entries: Integers, cached: NDArray[Any]
) -> None:
    """Give `entries` the files and the pictures that the records in `cached` describe."""
    table.entries["content"][entries] = content_fingerprints(cached)
    if assignment.dataset.annotations:
        table.entries["target"][entries] = target_fingerprints(cached)
    table.entries["picture"][entries] = picture_fingerprints(cached, assignment.site_registry.run_id)


def read_records(
    assignment: Assignment, rows: Integers, annotated: bool = False
) -> tuple[NDArray[Any], dict[int, str]]:
    """Return a record of each of the `rows`, and the unreadable ones' faults. No pixel reaches the cache.

    Unless the records are to be `annotated`, a picture is read whatever has become of its annotation.
    """
    records, faults = np.zeros(len(rows), RECORD), {}
    samples = [each if annotated else Sample(each.source) for each in assignment.dataset.samples(rows)]
    results = (result for chunk in assignment.decoder.decode_all(samples) for result in chunk)
    for position, result in enumerate(results):
        if isinstance(result, str):
            faults[int(rows[position])] = result
        else:
            records[position] = record_of(result)
    return records, faults


def _check_classes(assignment: Assignment) -> None:
    labels = assignment.dataset.labels
    if others := [
        labels.names[c] for c in np.unique(labels.codes[assignment.new]) if c >= len(assignment.classes)
    ]:
        raise InputError(
            f"New images have classes ({abridged(others)}) that are not among the run's "
            f"({abridged(assignment.classes)}). Correct their labels, or start a new run."
        )
