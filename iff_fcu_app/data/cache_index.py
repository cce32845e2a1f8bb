"""Finds a site's images in the cache by its digest alone, so after its own files are gone too."""

import hashlib
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.data.cache import INDEX, RECORD, CacheEntry, cache_folder, writing
from iff_fcu_app.data.fingerprints import content_fingerprints


def index_entry(entry: CacheEntry, digest: str) -> None:
    """Notes that the entry has held the site that has this digest, and by what its files can be known."""
    if not (file := entry.folder.with_suffix(f".{digest}.site")).exists() or not file.stat().st_size:
        _fingerprints(entry.folder).tofile(file)


def patients_file(root: Path) -> Path:
    """Where the rsna-ich reader keeps the hashes of patients' IDs."""
    return cache_folder() / f"patients-{hashlib.sha256(bytes(root)).hexdigest()[:32]}.txt"


def entries_of_sites(digests: Collection[str], others: Collection[str]) -> list[Path]:
    """The entries of these sites, and any that other settings made from their files.

    A file that one of the `others` has too is that site's to keep.
    """
    own, theirs = _index_files(digests), _index_files(others)
    files = np.setdiff1d(_known(own), _known(theirs))
    rest = {index.parent for index in cache_folder().glob(f"*/{INDEX}")} - _entries(own) - _entries(theirs)
    sharing = [folder for folder in rest if len(files) and np.isin(_fingerprints(folder), files).any()]
    return sorted([*sharing, *_entries(own)])


def count_shared(entry: CacheEntry, digests: Collection[str]) -> int:
    """How many of the entry's files are these sites', or were before a purge."""
    return int(np.isin(_fingerprints(entry.folder), _known(_index_files(digests))).sum())


def count_gained(before: str, now: str, digests: Collection[str]) -> int:
    """How many files of these sites another has gained between two states of its data."""
    gained = np.setdiff1d(_known(_index_files([now])), _known(_index_files([before])))
    return int(np.isin(gained, _known(_index_files(digests))).sum())


def delete(path: Path) -> None:
    if path.is_dir():
        with CacheEntry(path.stem, 0).locked():
            shutil.rmtree(path)
    else:
        with writing():
            path.unlink()


def _index_files(digests: Collection[str]) -> list[Path]:
    return [file for file in cache_folder().glob("*.*.site") if file.name.split(".")[1] in digests]


def _entries(index_files: Iterable[Path]) -> set[Path]:
    names = (
        index_file.name.partition(".")[0] + suffix
        for index_file in index_files
        for suffix in ("", ".partial")
    )
    return {cache_folder() / name for name in names if (cache_folder() / name).is_dir()}


def _known(index_files: Iterable[Path]) -> NDArray[np.uint64]:
    return np.concatenate(
        [np.empty(0, np.uint64), *(np.fromfile(index_file, np.uint64) for index_file in index_files)]
    )


def _fingerprints(folder: Path) -> NDArray[np.uint64]:
    return content_fingerprints(np.fromfile(folder / INDEX, RECORD))
