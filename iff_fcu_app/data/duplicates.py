"""Finds pictures that are at two sites, or in training and also held out."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.data.dataset import TRAIN, Integers

# The rows that show one picture, each with its site.
Rows = list[tuple[str, int]]


@dataclass(frozen=True)
class Duplicates:
    """The pictures that occur more than once, in places where that matters.

    Attributes:
        across_sites: The rows of each picture that is at several sites.
        across_splits: The rows of each picture that is in training, and also in validation or test.
        by_site: For each site, how many of its images each other site holds too.
    """

    across_sites: list[Rows]
    across_splits: list[Rows]
    by_site: dict[str, dict[str, int]]


def find_duplicates(
    rows: Mapping[str, Integers], pictures: Mapping[str, NDArray[Any]], split_of: Integers
) -> Duplicates:
    """Return the pictures that several sites share, and those that are both trained on and held out.

    Args:
        rows: Each site's rows in the dataset.
        pictures: For each site, the digest of the picture in each of those rows.
        split_of: The split of every row in the dataset.
    """
    across_sites, across_splits = [], []
    by_site: dict[str, Counter[str]] = {}
    for copies in repeated_pictures(rows, pictures):
        holders = Counter(site for site, _ in copies)
        if len(holders) > 1:
            across_sites.append(copies)
            for site, count in holders.items():
                shared = {other: count for other in holders if other != site}
                by_site.setdefault(site, Counter()).update(shared)
        in_training = [split_of[row] == TRAIN for _, row in copies]
        if any(in_training) and not all(in_training):
            across_splits.append(copies)
    return Duplicates(across_sites, across_splits, {site: dict(others) for site, others in by_site.items()})


def repeated_pictures(rows: Mapping[str, Integers], pictures: Mapping[str, NDArray[Any]]) -> list[Rows]:
    """Return the rows of each picture that occurs more than once, unless it is all black."""
    names = list(rows)
    all_rows = np.concatenate(list(rows.values()))
    site_of = np.repeat(range(len(names)), [len(site_rows) for site_rows in rows.values()])
    digests = np.concatenate([pictures[name] for name in names])
    _, picture_of, counts = np.unique(digests, return_inverse=True, return_counts=True)
    # An all-black picture has a digest of zeros. It shows nobody, like the CT slices above a head.
    black = digests == np.zeros(1, digests.dtype)
    repeated: dict[int, Rows] = {}
    for position in np.flatnonzero((counts[picture_of] > 1) & ~black):
        site = names[site_of[position]]
        repeated.setdefault(picture_of[position], []).append((site, int(all_rows[position])))
    return list(repeated.values())
