"""Finds the images that a request names within a site, at that site."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from iff_fcu_app.core.config import DataSettings, SiteSettings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.sites import MAX_PART_IMAGES, ForgetSet, ForgetSetQuery, SiteRegistry
from iff_fcu_app.data import fingerprints
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.cache import CacheEntry
from iff_fcu_app.data.dataset import Dataset, Integers, Progress
from iff_fcu_app.data.preparation import prepare


def find_forget_set(
    data: DataSettings,
    sites: SiteSettings,
    site_registry: SiteRegistry,
    query: ForgetSetQuery,
    progress: Progress,
) -> ForgetSet | None:
    """None if all of those images have left already."""
    preparation, site = (
        prepare(assignment := Assignment(data, sites, site_registry, progress), progress),
        query.site,
    )
    rows, entry = preparation.rows[site], CacheEntry(preparation.sites.entries[site], data.image_size)
    with entry.locked():
        records = entry.records()
    contents = fingerprints.content_fingerprints(records)
    # The same file under another name would go on teaching the same.
    chosen = np.isin(contents, contents[np.isin(rows, named := _named_rows(assignment, query))])
    if not chosen.any():
        return None
    training = assignment.split_of[rows] == 0
    if chosen[training].all():
        raise InputError(
            f"That would leave {site} with no training image. To remove the whole site, give --site alone."
        )
    if (total := chosen.sum() + sum(part.size for part in site_registry.parts)) > MAX_PART_IMAGES:
        raise InputError(
            f"That makes {total:,} images removed from sites that stay, over the limit of "
            f"{MAX_PART_IMAGES:,}. Remove the whole site, or train a new run without them."
        )
    unreadable = np.setdiff1d(np.intersect1d(named, assignment.rows[site]), rows)
    leaving, places = np.concatenate([rows[chosen], unreadable]), np.flatnonzero(chosen & training)
    rest = np.setdiff1d(assignment.rows[site], leaving)
    depth = fingerprints.distinguishing_depth(
        [assignment.dataset.sources[row] for row in assignment.rows_of(site)]
    )
    return ForgetSet(
        name=query.name,
        site=site,
        images=fingerprints.pack_fingerprints(
            assignment.fingerprints(leaving, depth), np.pad(contents[chosen], (0, len(unreadable)))
        ),
        depth=depth,
        unsplit=query.changed,
        gaps=tuple(zip(places.tolist(), assignment.dataset.labels.codes[rows[places]].tolist(), strict=True)),
        key=fingerprints.secret_of(records[~chosen], preparation.sites.open(site).secret).hex(),
        **fingerprints.pin_splits(assignment.fingerprints(rest, depth), assignment.split_of[rest]),
    )


def _named_rows(assignment: Assignment, query: ForgetSetQuery) -> Integers:
    """Among all of the site's rows, so that to name what has left already is no fault."""
    dataset, site = assignment.dataset, query.site
    own = assignment.rows_of(site)
    labels = dataset.labels.codes[own]
    kinds = {
        "image of the class": {name: own[labels == assignment.classes.index(name)] for name in query.classes},
        "patient": _of_patients(dataset, own, query.patients),
        "image": _of_images(dataset, own, query.images),
    }
    for kind, found in kinds.items():
        if missing := [f"'{name}'" for name, rows in found.items() if not len(rows)]:
            raise InputError(
                f"{site} has no {kind} {abridged(missing)}. Check the spelling and the site, or leave out "
                "what has been removed and deleted already."
            )
    return np.concatenate([np.asarray(rows, np.int64) for found in kinds.values() for rows in found.values()])


def _of_patients(dataset: Dataset, own: Integers, patients: Sequence[str]) -> Mapping[str, list[int]]:
    if not patients:
        return {}
    if dataset.groups is None:
        raise InputError("The run knows no patients or lesions. List the images instead, with --images FILE.")
    rows = defaultdict(list)
    for row in own.tolist():
        rows[_plain(dataset.group_names[dataset.groups[row]])].append(row)
    return {patient: rows[_plain(dataset.group_key(patient))] for patient in patients}


def _of_images(dataset: Dataset, own: Integers, images: Sequence[str]) -> Mapping[str, list[int]]:
    """An image is named by any end of its path that tells it from the others, with or without the suffix."""
    ends = {image: _ends(image) for image in images}
    depths = {end.count("/") + 1 for each in ends.values() for end in each}
    exact, bare = defaultdict(list), defaultdict(list)
    for row in own.tolist() if images else ():
        steps = _plain(str(dataset.sources[row])).split("/")
        for end in {"/".join(steps[-depth:]) for depth in depths}:
            exact[end].append(row)
            bare[os.path.splitext(end)[0]].append(row)  # noqa: PTH122
    found = {}
    for image, each in ends.items():
        rows = next((index[end] for index in (exact, bare) for end in each if end in index), [])
        if len(files := sorted({str(dataset.sources[row]) for row in rows})) > 1:
            start, remedy = f"'{image}' could be any of", "List it with its folders."
            raise InputError(
                f"{start} {abridged(files, 3)}. {remedy}", f"{start} {len(files)} files. {remedy}"
            )
        found[image] = rows
    return found


def _ends(image: str) -> list[str]:
    path = os.path.normpath(os.path.expanduser(image.replace("\\", "/")))  # noqa: PTH111
    if path.startswith("/"):  # data.path has its links resolved
        folder, name = os.path.split(path)
        return [_plain(path), _plain(f"{os.path.realpath(folder)}/{name}")]
    return [_plain(re.sub(r"^(\.\./)+", "", path))]


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name)
