"""Finds a site's images in the cache by its digest alone, so after its own files are gone too."""

import hashlib
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from iff_fcu_app.data.cache import INDEX, RECORD, Entry, cache_folder, writing


def sign(entry: Entry, digest: str) -> None:
    """Notes that the entry has held the site that has this digest."""
    entry.folder.with_suffix(f".{digest}.site").touch()


def patients_file(root: Path) -> Path:
    """Where the rsna-ich reader keeps the hashes of patients' IDs."""
    return cache_folder() / f"patients-{hashlib.sha256(bytes(root)).hexdigest()[:32]}.txt"


def holding(digests: Collection[str], others: Collection[str]) -> list[Path]:
    """The entries of these sites, after any that other settings made from their files.

    A file that one of the `others` has too is that site's to keep.
    """
    own, theirs = _entries(digests), _entries(others)
    files = _files(own) - _files(theirs)
    rest = {index.parent for index in cache_folder().glob(f"*/{INDEX}")} - own - theirs if files else ()
    return sorted(folder for folder in rest if not files.isdisjoint(_files([folder]))) + sorted(own)


def delete(path: Path) -> None:
    if path.is_dir():
        with Entry(path.stem, 0).held():
            shutil.rmtree(path)
    else:
        with writing():
            path.unlink()


def _entries(digests: Collection[str]) -> set[Path]:
    signs = (file.name.split(".") for file in cache_folder().glob("*.*.site"))
    names = {name for name, digest, _ in signs if digest in digests}
    folders = (cache_folder() / f"{name}{suffix}" for name in names for suffix in ("", ".partial"))
    return {folder for folder in folders if folder.is_dir()}


def _files(folders: Iterable[Path]) -> set[bytes]:
    indexes = (folder / INDEX for folder in folders if (folder / INDEX).exists())
    return {content for index in indexes for content in np.fromfile(index, RECORD)["content"].tolist()}
