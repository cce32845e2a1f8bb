"""Finds each image of today's data among the entries of a stored assignment."""

from collections import defaultdict

import numpy as np

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.data.assignment_table import NONE, AssignmentTable
from iff_fcu_app.data.dataset import Dataset, Integers, Source
from iff_fcu_app.data.decoding.images import content_digest
from iff_fcu_app.data.decoding.pixels import Unreadable
from iff_fcu_app.data.fingerprints import UNKNOWN, Fingerprints, ending_fingerprints, place_fingerprints


def match_entries(
    dataset: Dataset, data: DataSettings, table: AssignmentTable, patients: Fingerprints, wanted: Integers
) -> Integers:
    """Return the entry of each image in `dataset`, or NONE if the assignment has none for it.

    An image is found by its site and its path or else, as after a renaming, by its file's content.

    Args:
        dataset: Today's data.
        data: Its settings.
        table: The assignment.
        patients: The fingerprint of each image's patient.
        wanted: The rows whose files may be opened.
    """
    entries = table.entries
    # A later entry takes the place of an earlier one.
    by_place = {place: entry for entry, place in enumerate(entries["place"].tolist())}
    places = place_fingerprints(dataset, data, table.key).tolist()
    entry_of = np.array([by_place.get(place, NONE) for place in places], np.int64)

    # A path may have been used again, for another patient's image.
    matched = wanted[entry_of[wanted] != NONE]
    for row in matched[entries["patient"][entry_of[matched]] != patients[matched]].tolist():
        if _content_of(dataset.sources[row]) not in (UNKNOWN, int(entries["content"][entry_of[row]])):
            entry_of[row] = NONE

    unmatched = np.setdiff1d(np.arange(len(entries)), entry_of)
    if len(unmatched):
        _match_moved(dataset, table, entry_of, wanted[entry_of[wanted] == NONE], unmatched)
    return entry_of


def _match_moved(
    dataset: Dataset, table: AssignmentTable, entry_of: Integers, rows: Integers, unmatched: Integers
) -> None:
    """Give those `rows` an entry in `entry_of` that are one of the `unmatched` entries at the same site."""
    waiting: dict[tuple[str, int], list[int]] = defaultdict(list)
    for entry in reversed(unmatched.tolist()):
        number, content, ending = (
            int(table.entries[field][entry]) for field in ("site", "content", "ending")
        )
        site = table.header.sites[number] if dataset.sites and number >= 0 else ""
        waiting[site, content or ending].append(entry)  # a file that was never read has only its name
    endings = ending_fingerprints((dataset.sources[row] for row in rows), 2, table.key)
    for row, ending in zip(rows.tolist(), endings.tolist(), strict=True):
        site = dataset.sites.names[dataset.sites.codes[row]] if dataset.sites else ""
        found = waiting[site, ending] or waiting["", ending]
        found = found or waiting[site, _content_of(dataset.sources[row])]
        if found:
            entry_of[row] = found.pop()


def _content_of(source: Source) -> int:
    """Return the fingerprint of an image's file, or UNKNOWN if that cannot be read."""
    try:
        return int.from_bytes(content_digest(source)[:8], "little")
    except Unreadable:
        return UNKNOWN
