"""Turns the draw of sites and splits into the first version of an assignment."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.assignment_table import ENTRY, NONE, AssignmentTable, Header
from iff_fcu_app.data.dataset import TRAIN, Integers
from iff_fcu_app.data.fingerprints import UNKNOWN, content_fingerprints, secret_of, target_fingerprints
from iff_fcu_app.data.format_1_parts import as_first_trained


def first_table(assignment: Assignment, cached: NDArray[Any]) -> tuple[AssignmentTable, Integers]:
    """Return the entries that the drawn `assignment` gives, and each row's entry among them.

    `cached` has the cache's record of each row. The entries have no keyed fingerprints, which only a stored
    assignment needs.
    """
    dataset, parts = assignment.dataset, assignment.site_registry.parts
    rows = np.arange(len(dataset.sources))
    if dataset.sites:  # a site that is not in the run may join later
        rows = rows[dataset.sites.codes < len(assignment.names)]
    entry_of = np.full(len(dataset.sources), NONE)
    entry_of[rows] = np.arange(len(rows))

    entries = np.zeros(len(rows), ENTRY)
    entries["id"] = 1 + np.arange(len(rows))
    entries["content"] = content_fingerprints(cached)[rows]
    entries["target"] = target_fingerprints(cached)[rows] if dataset.annotations else UNKNOWN
    entries["site"] = assignment.site_of[rows]
    entries["split"] = assignment.split_of[rows]
    entries["label"] = dataset.labels.codes[rows]
    entries["part"] = assignment.part_of[rows]
    entries["position"] = NONE
    header = Header(
        key="", sites=list(assignment.names), parts=[part.name for part in parts if part.is_format_1]
    )
    table = AssignmentTable(header, entries)
    for site in assignment.names:
        _place_training_images(assignment, site, cached, table, entry_of)
    return table, entry_of


def _place_training_images(
    assignment: Assignment, site: str, cached: NDArray[Any], table: AssignmentTable, entry_of: Integers
) -> None:
    """Enter into `table` the secret of `site`, and the positions that its training images first had."""
    rows = assignment.rows_of(site)
    rows = rows[(content_fingerprints(cached[rows]) != UNKNOWN) & (assignment.part_of[rows] == NONE)]
    rows = rows[np.argsort(assignment.split_of[rows], kind="stable")]
    training = rows[assignment.split_of[rows] == TRAIN]
    all_parts = assignment.site_registry.parts
    parts = [part for part in all_parts if part.site == site and part.is_format_1]
    secret = secret_of(cached[rows], bytes.fromhex(parts[-1].key) if parts else bytes(32))
    labels, taken_by = as_first_trained(assignment.dataset.labels.codes[training], parts)
    table.header.secrets[site], table.header.first_labels[site] = secret.hex(), labels.tolist()
    table.entries["position"][entry_of[training]] = np.flatnonzero(taken_by == 0)
    for number, part in enumerate(parts, 1):
        in_part = np.flatnonzero(
            (assignment.part_of == all_parts.index(part)) & (assignment.split_of == TRAIN)
        )
        positions = np.flatnonzero(taken_by == number)
        # After a new draw of the splits, nothing tells where the images were.
        if len(in_part) == len(positions) and not any(later.unsplit for later in parts[number - 1 :]):
            table.entries["position"][entry_of[in_part]] = positions
