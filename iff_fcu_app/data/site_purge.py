"""Finds and deletes what a site's machine holds of removed images."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from iff_fcu_app.core.store.files import now, size_of
from iff_fcu_app.core.store.purge_record import PurgeOrder, Receipt
from iff_fcu_app.data import cache_index
from iff_fcu_app.data.assignment_table import PRESENT, Mask
from iff_fcu_app.data.cache import CONTACT_SHEET, INDEX, RECORD, CacheEntry
from iff_fcu_app.data.fingerprints import (
    FINGERPRINT,
    Fingerprints,
    content_fingerprints,
    from_hex,
    is_among,
    picture_fingerprints,
)
from iff_fcu_app.data.site_store import SiteStore

PATIENTS = "patients-*.txt"  # the rsna-ich reader's hashes of IDs, which it writes anew when it needs them


@dataclass(frozen=True)
class StaleEntry:
    """A cache entry that holds removed images.

    Attributes:
        folder: The entry's folder.
        removed: Which of its images are removed ones.
        in_use: Whether a remaining site has its other images there.
    """

    folder: Path
    removed: Mask
    in_use: bool


def stale_entries(order: PurgeOrder) -> list[StaleEntry]:
    """Return the entries that hold what `order` has removed, in every cache that the run has used."""
    store = SiteStore(order.site_registry.folder)
    contents, pictures, kept = _fingerprints(store, order)
    found = []
    for cache in store.caches():
        # A file that a remaining site still trains on is that site's to keep.
        in_use = np.concatenate([kept, cache_index.files_of(order.kept, cache)])
        removed = np.concatenate([contents, cache_index.files_of(order.removed, cache)])
        of_remaining, of_removed = (
            cache_index.entries_of(each, cache) for each in (order.kept, order.removed)
        )
        for folder in sorted(index.parent for index in cache.glob(f"*/{INDEX}")):
            records = np.fromfile(folder / INDEX, RECORD)
            is_removed = is_among(content_fingerprints(records), removed)
            if len(pictures):
                is_removed |= is_among(picture_fingerprints(records, order.site_registry.run_id), pictures)
            if folder.name in of_remaining or folder.stem not in of_removed:
                is_removed &= ~is_among(content_fingerprints(records), in_use)
            if is_removed.any():
                found.append(StaleEntry(folder, is_removed, folder.name in of_remaining))
    return found


def purge_site(order: PurgeOrder, site: str) -> Receipt:
    """Delete all that this machine holds of what `order` has removed, and return the receipt of `site`."""
    store = SiteStore(order.site_registry.folder)
    images = freed = 0
    for stale in stale_entries(order):
        size_before = size_of(stale.folder)
        _clean(stale)
        images += int(stale.removed.sum())
        freed += size_before - size_of(stale.folder)
    for cache in store.caches():
        _delete_remnants(cache, cache_index.entries_of(order.removed, cache))

    if set(order.site_registry.sites) <= set(order.site_registry.gone):  # a real site has left the run
        freed += size_of(store.folder)
        shutil.rmtree(store.folder, ignore_errors=True)
    else:
        _erase_labels(store, order)
    return Receipt(site=site, time=now(), images=images, bytes=freed)


def _erase_labels(store: SiteStore, order: PurgeOrder) -> None:
    """Erase the classes of what `order` has removed from every version of the assignment in `store`."""
    for version, table in store.tables():
        removed = table.removed(order.site_registry)
        for part in order.site_registry.parts:  # a discarded version may have further images of a patient
            if part.name in order.site_registry.gone:
                removed |= table.at([part.site]) & is_among(
                    table.entries["picture"], from_hex(part.unaccepted)
                )
        erased = table.without_labels(removed, order.markers)
        if erased.version != table.version:
            store.save(version, erased)


def empty_cache(cache: Path) -> tuple[int, int]:
    """Delete every entry of `cache`, and return the number of their images and their size in bytes."""
    folders = [folder for folder in cache.glob("[0-9a-f]" * 32 + "*") if folder.is_dir()]
    images = sum(size_of(folder / INDEX) // RECORD.itemsize for folder in folders)
    freed = sum(map(size_of, folders))
    for folder in folders:
        with CacheEntry(folder.stem, cache=cache).locked():
            shutil.rmtree(folder)
    _delete_remnants(cache, set())
    return images, freed


def _fingerprints(store: SiteStore, order: PurgeOrder) -> tuple[Fingerprints, Fingerprints, Fingerprints]:
    """Return the fingerprints of the removed files, of the removed pictures, and of the files in use."""
    empty = np.empty(0, FINGERPRINT)
    versions = list(order.site_registry.versions.values())
    table = store.table(versions[0]) if versions else None
    if table is None:
        return empty, empty, empty
    removed = table.removed(order.site_registry)
    entries = table.entries
    gone_parts = [part for part in order.site_registry.parts if part.name in order.site_registry.gone]
    return (
        entries["content"][removed],
        np.concatenate(
            [entries["picture"][removed], from_hex("".join(part.unaccepted for part in gone_parts))]
        ),
        entries["content"][~removed & (entries["state"] == PRESENT)],
    )


def _clean(stale: StaleEntry) -> None:
    """Take the removed images out of an entry that is in use, or else delete the entry."""
    records = np.fromfile(stale.folder / INDEX, RECORD)
    entry = CacheEntry.as_stored(stale.folder)
    with CacheEntry(stale.folder.name, cache=stale.folder.parent).locked():
        # On a full disk, no copy fits.
        has_room = shutil.disk_usage(stale.folder).free > size_of(stale.folder)
        if entry and stale.in_use and has_room and len(entry.records()) == len(records) == len(stale.removed):
            entry.keep_only(records["key"][~stale.removed].tolist())
        else:
            shutil.rmtree(stale.folder)


def _delete_remnants(cache: Path, entries: set[str]) -> None:
    """Delete the hashes of IDs and the contact sheet in `cache`, and the labels and drafts of `entries`."""
    for file in [*cache.glob(PATIENTS), *cache.glob(f"*{CONTACT_SHEET}*")]:
        file.unlink()
    for name in entries:
        with CacheEntry(name, cache=cache).locked():
            shutil.rmtree(cache / f"{name}.partial", ignore_errors=True)
            for file in [*cache.glob(f"{name}/*view-*"), *cache.glob(f"{name}/labels")]:
                file.unlink()
