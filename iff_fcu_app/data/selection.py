"""Finds the forget set that a request names by its patients, images, classes or share, at the site."""

import os
import re
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.config import DataSettings, SiteSettings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.sites import MAX_PART_IMAGES, ForgetSet, ForgetSetQuery, SiteRegistry
from iff_fcu_app.data import fingerprints
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.cache import CacheEntry
from iff_fcu_app.data.dataset import TRAIN, Dataset, Integers, Progress
from iff_fcu_app.data.preparation import prepare


def find_forget_set(
    data: DataSettings,
    sites: SiteSettings,
    site_registry: SiteRegistry,
    query: ForgetSetQuery,
    progress: Progress,
) -> ForgetSet | None:
    """Return the forget set that a request names, or None if all of those images have left already.

    Args:
        data: The settings that say where the data is, and how it is split.
        sites: The settings that say how images are assigned to sites.
        site_registry: The run's classes, sites and earlier forget sets.
        query: The site, and the patients, images and classes that leave it.
        progress: Is told how far the reading and the decoding have come.

    Raises:
        InputError: A name matches nothing or is ambiguous, or too many images would leave.
    """
    site = query.site
    others = [name for name in site_registry.sites if name != site]
    others += [part.name for part in site_registry.parts if part.site != site]
    assignment = Assignment(data, sites, site_registry.without(others), progress)
    preparation = prepare(assignment, progress)
    rows = preparation.rows[site]  # the readable images, in the order of the cache's records
    entry = CacheEntry(preparation.sites.entries[site], data.image_size)
    with entry.locked():
        records = entry.records()
    contents = fingerprints.content_fingerprints(records)

    named = _named_rows(assignment, query)
    # Copies leave too, because the same file under another name would go on teaching the same.
    chosen = np.isin(contents, contents[np.isin(rows, named)])
    if not chosen.any():
        return None
    training = assignment.split_of[rows] == TRAIN
    _check_size(site, chosen, training, site_registry)

    unreadable = np.setdiff1d(np.intersect1d(named, assignment.rows[site]), rows)
    leaving = np.concatenate([rows[chosen], unreadable])
    leaving_contents = np.pad(contents[chosen], (0, len(unreadable)))  # an unreadable file gets zeros
    rest = np.setdiff1d(assignment.rows[site], leaving)
    gap_positions = np.flatnonzero(chosen & training)
    gap_labels = assignment.dataset.labels.codes[rows[gap_positions]]
    depth = fingerprints.distinguishing_depth(
        [assignment.dataset.sources[row] for row in assignment.rows_of(site)]
    )
    return ForgetSet(
        name=query.name,
        site=site,
        images=fingerprints.pack_fingerprints(assignment.fingerprints(leaving, depth), leaving_contents),
        depth=depth,
        unsplit=query.changed,
        gaps=tuple(zip(gap_positions.tolist(), gap_labels.tolist(), strict=True)),
        key=fingerprints.secret_of(records[~chosen], preparation.sites.open(site).secret).hex(),
        **fingerprints.pin_splits(assignment.fingerprints(rest, depth), assignment.split_of[rest]),
    )


def _check_size(
    site: str, chosen: NDArray[np.bool_], training: NDArray[np.bool_], site_registry: SiteRegistry
) -> None:
    """Raise an InputError if the `chosen` images are all of the site's `training` images, or too many."""
    if chosen[training].all():
        raise InputError(
            f"That would leave {site} with no training image. To remove the whole site, give --site alone."
        )
    total = chosen.sum() + sum(part.size for part in site_registry.parts)
    if total > MAX_PART_IMAGES:
        raise InputError(
            f"That makes {total:,} images removed from sites that stay, over the limit of "
            f"{MAX_PART_IMAGES:,}. Remove the whole site, or train a new run without them."
        )


def _named_rows(assignment: Assignment, query: ForgetSetQuery) -> Integers:
    """Return the rows that `query` names.

    All of the site's rows are searched, so that it is no fault to name something that has left already.
    """
    dataset, site = assignment.dataset, query.site
    site_rows = assignment.rows_of(site)
    labels = dataset.labels.codes[site_rows]
    by_class = {name: site_rows[labels == assignment.classes.index(name)] for name in query.classes}
    matches: dict[str, Mapping[str, Integers | list[int]]] = {
        "image of the class": by_class,
        "patient": _rows_by_patient(dataset, site_rows, query.patients),
        "image": _rows_by_image(dataset, site_rows, query.images),
    }
    named = [_random_share(assignment, site, query.share)]
    for kind, by_name in matches.items():
        if missing := [f"'{name}'" for name, rows in by_name.items() if not len(rows)]:
            raise InputError(
                f"{site} has no {kind} {abridged(missing)}. Check the spelling and the site, or leave out "
                "what has been removed and deleted already."
            )
        named += [np.asarray(rows, np.int64) for rows in by_name.values()]
    return np.concatenate(named)


def _random_share(assignment: Assignment, site: str, share: float) -> Integers:
    """Return the rows of a `share` of the groups that `site` trains on. `sites.seed` decides which."""
    rows = assignment.rows[site]
    rows = rows[assignment.split_of[rows] == TRAIN]
    groups = assignment.group_of[rows]
    _, first_rows = np.unique(groups, return_index=True)
    random = np.random.RandomState([assignment.sites.seed, zlib.crc32(site.encode()), 1])
    chosen = random.permutation(groups[np.sort(first_rows)])[: round(share * len(first_rows))]
    return np.compress(np.isin(groups, chosen), rows)


def _rows_by_patient(
    dataset: Dataset, site_rows: Integers, patients: Sequence[str]
) -> Mapping[str, list[int]]:
    """Return the rows of each of the `patients` among `site_rows`."""
    if not patients:
        return {}
    if dataset.groups is None:
        raise InputError("The run knows no patients or lesions. List the images instead, with --images FILE.")
    by_group = defaultdict(list)
    for row in site_rows.tolist():
        by_group[_normalised(dataset.group_names[dataset.groups[row]])].append(row)
    return {patient: by_group[_normalised(dataset.group_key(patient))] for patient in patients}


def _rows_by_image(dataset: Dataset, site_rows: Integers, images: Sequence[str]) -> Mapping[str, list[int]]:
    """Return the rows of each of the `images` among `site_rows`.

    An image is named by any ending of its path that tells it from the others, with or without the suffix.
    """
    if not images:
        return {}
    endings_of = {image: _path_endings(image) for image in images}
    depths = set()
    for endings in endings_of.values():
        depths |= {ending.count("/") + 1 for ending in endings}

    with_suffix, without_suffix = defaultdict(list), defaultdict(list)
    for row in site_rows.tolist():
        steps = _normalised(str(dataset.sources[row])).split("/")
        for ending in {"/".join(steps[-depth:]) for depth in depths}:
            with_suffix[ending].append(row)
            without_suffix[os.path.splitext(ending)[0]].append(row)  # noqa: PTH122

    found = {}
    for image, endings in endings_of.items():
        rows = _first_match(with_suffix, endings) or _first_match(without_suffix, endings)
        files = sorted({str(dataset.sources[row]) for row in rows})
        if len(files) > 1:
            start = f"'{image}' could be any of"
            remedy = "List it with its folders."
            raise InputError(
                f"{start} {abridged(files, 3)}. {remedy}", redacted=f"{start} {len(files)} files. {remedy}"
            )
        found[image] = rows
    return found


def _first_match(rows_by_ending: Mapping[str, list[int]], endings: Sequence[str]) -> list[int]:
    """Return the rows of the first of `endings` that has any."""
    for ending in endings:
        if ending in rows_by_ending:
            return rows_by_ending[ending]
    return []


def _path_endings(image: str) -> list[str]:
    """Return the endings of a path that a user may have meant by `image`, in order of preference."""
    path = os.path.normpath(os.path.expanduser(image.replace("\\", "/")))  # noqa: PTH111
    if path.startswith("/"):  # data.path has its links resolved, so try this path with them resolved too
        folder, name = os.path.split(path)
        return [_normalised(path), _normalised(f"{os.path.realpath(folder)}/{name}")]
    return [_normalised(re.sub(r"^(\.\./)+", "", path))]


def _normalised(name: str) -> str:
    """Return `name` with each accent joined to its letter, so that names that look alike are equal."""
    return unicodedata.normalize("NFC", name)
