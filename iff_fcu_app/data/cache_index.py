"""Finds a site's images in the cache by the site's digest alone, even after its own files are gone.

For each site that a cache entry has held, an index file named ENTRY.DIGEST.site lists the fingerprints of
that site's files. The index file stays when the entry is purged.
"""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.data.cache import CacheEntry, cache_folder
from iff_fcu_app.data.fingerprints import Fingerprints, content_fingerprints


def index_files(entry: CacheEntry, digest: str, records: NDArray[Any]) -> None:
    """Record that `entry` holds the site with this `digest`, whose files have these `records`."""
    index_file = entry.folder.with_suffix(f".{digest}.site")
    if not index_file.exists() or index_file.stat().st_size == 0:
        content_fingerprints(records).tofile(index_file)


def patients_file(root: Path) -> Path:
    """Return the file in which the rsna-ich reader keeps the hashed patient IDs of the data in `root`."""
    return cache_folder() / f"patients-{hashlib.sha256(bytes(root)).hexdigest()[:32]}.txt"


def count_shared(entry: CacheEntry, digests: Collection[str]) -> int:
    """Return how many files in `entry` belong to the sites with these `digests`, or did before a purge."""
    return int(np.isin(content_fingerprints(entry.records()), files_of(digests, cache_folder())).sum())


def count_gained(before: str, now: str, digests: Collection[str]) -> int:
    """Return how many of some sites' files another site has gained between two states of its data.

    Args:
        before: The digest of the gaining site's earlier data.
        now: The digest of its present data.
        digests: The digests of the sites whose files to look for.
    """
    cache = cache_folder()
    gained = np.setdiff1d(files_of([now], cache), files_of([before], cache))
    return int(np.isin(gained, files_of(digests, cache)).sum())


def files_of(digests: Collection[str], cache: Path) -> Fingerprints:
    """Return the fingerprints of the files that `cache` has seen of the sites with these `digests`."""
    listed = [np.fromfile(index_file, np.uint64) for index_file in _index_files(digests, cache)]
    return np.concatenate([np.empty(0, np.uint64), *listed])


def entries_of(digests: Collection[str], cache: Path) -> set[str]:
    """Return the names of the entries in `cache` that have held the sites with these `digests`."""
    return {index_file.name.partition(".")[0] for index_file in _index_files(digests, cache)}


def _index_files(digests: Collection[str], cache: Path) -> list[Path]:
    return [file for file in cache.glob("*.*.site") if file.name.split(".")[1] in digests]
