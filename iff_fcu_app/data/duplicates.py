"""Finds pictures that are at two sites, or in training and also held out."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.data.dataset import Integers

# The rows that show one picture, each with its site.
Rows = list[tuple[str, int]]


@dataclass(frozen=True)
class Duplicates:
    across_sites: list[Rows]
    across_splits: list[Rows]  # in training, and in validation or test
    by_site: dict[str, dict[str, int]]  # how many of a site's images each other site holds


def find_duplicates(
    rows: Mapping[str, Integers], pictures: Mapping[str, NDArray[Any]], split_of: Integers
) -> Duplicates:
    names = list(rows)
    all_rows = np.concatenate(list(rows.values()))
    site_of = np.repeat(range(len(names)), [len(each) for each in rows.values()])
    digests = np.concatenate([pictures[name] for name in names])
    _, picture_of, counts = np.unique(digests, return_inverse=True, return_counts=True)
    black = digests == np.zeros(1, digests.dtype)  # as the slices above a head are: they show nobody
    repeated: dict[int, Rows] = {}
    for position in np.flatnonzero((counts[picture_of] > 1) & ~black):
        repeated.setdefault(picture_of[position], []).append(
            (names[site_of[position]], int(all_rows[position]))
        )

    across_sites, across_splits, by_site = [], [], dict[str, Counter[str]]()
    for same in repeated.values():
        holders = Counter(site for site, _ in same)
        if len(holders) > 1:
            across_sites.append(same)
            for site, count in holders.items():
                by_site.setdefault(site, Counter()).update(
                    {other: count for other in holders if other != site}
                )
        if len({split_of[row] == 0 for _, row in same}) > 1:
            across_splits.append(same)
    return Duplicates(across_sites, across_splits, {site: dict(others) for site, others in by_site.items()})
