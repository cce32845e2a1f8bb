"""Finds a site's images in the cache by the site's digest alone, even after its own files are gone.

For each site that a cache entry has held, an index file named ENTRY.DIGEST.site lists the fingerprints of
that site's files. The index file stays when the entry is purged.
"""

import hashlib
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.data.cache import INDEX, RECORD, CacheEntry, cache_folder, writing
from iff_fcu_app.data.fingerprints import content_fingerprints


def index_entry(entry: CacheEntry, digest: str) -> None:
    """Record that `entry` holds the site with this `digest`, and store the fingerprints of its files."""
    index_file = entry.folder.with_suffix(f".{digest}.site")
    if not index_file.exists() or index_file.stat().st_size == 0:
        _cached_fingerprints(entry.folder).tofile(index_file)


def patients_file(root: Path) -> Path:
    """Return the file in which the rsna-ich reader keeps the hashed patient IDs of the data in `root`."""
    return cache_folder() / f"patients-{hashlib.sha256(bytes(root)).hexdigest()[:32]}.txt"


def entries_of_sites(digests: Collection[str], others: Collection[str]) -> list[Path]:
    """Return the cache entries of some sites, and any that other settings have made from their files.

    Args:
        digests: The digests of those sites' data.
        others: The digests of the sites that stay. A file that one of them has too is that site's to keep.
    """
    index_files, other_index_files = _index_files(digests), _index_files(others)
    entries = _entries(index_files)
    exclusive = np.setdiff1d(_indexed_fingerprints(index_files), _indexed_fingerprints(other_index_files))
    all_entries = {index.parent for index in cache_folder().glob(f"*/{INDEX}")}
    found = list(entries)
    for folder in all_entries - entries - _entries(other_index_files):
        if len(exclusive) and np.isin(_cached_fingerprints(folder), exclusive).any():
            found.append(folder)
    return sorted(found)


def count_shared(entry: CacheEntry, digests: Collection[str]) -> int:
    """Return how many files in `entry` belong to the sites with these `digests`, or did before a purge."""
    return int(np.isin(_cached_fingerprints(entry.folder), _site_fingerprints(digests)).sum())


def count_gained(before: str, now: str, digests: Collection[str]) -> int:
    """Return how many of some sites' files another site has gained between two states of its data.

    Args:
        before: The digest of the gaining site's earlier data.
        now: The digest of its present data.
        digests: The digests of the sites whose files to look for.
    """
    gained = np.setdiff1d(_site_fingerprints([now]), _site_fingerprints([before]))
    return int(np.isin(gained, _site_fingerprints(digests)).sum())


def delete(path: Path) -> None:
    """Delete the cache's entry or file at `path`. For an entry, wait until no other job holds its lock."""
    if path.is_dir():
        with CacheEntry(path.stem, 0).locked():
            shutil.rmtree(path)
    else:
        with writing():
            path.unlink()


def _index_files(digests: Collection[str]) -> list[Path]:
    """Return the index files of the sites with these `digests`."""
    return [file for file in cache_folder().glob("*.*.site") if file.name.split(".")[1] in digests]


def _entries(index_files: Iterable[Path]) -> set[Path]:
    """Return the existing folders of the entries that `index_files` name, half-written copies included."""
    folders = set()
    for index_file in index_files:
        name = index_file.name.partition(".")[0]
        folders |= {cache_folder() / name, cache_folder() / f"{name}.partial"}
    return {folder for folder in folders if folder.is_dir()}


def _site_fingerprints(digests: Collection[str]) -> NDArray[np.uint64]:
    """Return the fingerprints of the files of the sites with these `digests`."""
    return _indexed_fingerprints(_index_files(digests))


def _indexed_fingerprints(index_files: Iterable[Path]) -> NDArray[np.uint64]:
    """Return all the fingerprints that `index_files` list."""
    listed = [np.fromfile(index_file, np.uint64) for index_file in index_files]
    return np.concatenate([np.empty(0, np.uint64), *listed])


def _cached_fingerprints(folder: Path) -> NDArray[np.uint64]:
    """Return the fingerprints of the files whose images the entry in `folder` holds."""
    return content_fingerprints(np.fromfile(folder / INDEX, RECORD))
