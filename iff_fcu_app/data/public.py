"""The unlabelled images that belong to no site, and that the server may therefore read."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.config import MAX_IMAGES, DataSettings, Settings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.data import cache_index
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.cache import DECODER_VERSION, CacheEntry, check_room, keys_of
from iff_fcu_app.data.dataset import Source
from iff_fcu_app.data.files import FORMATS, walk


def public_images(settings: Settings, site_digests: Collection[str]) -> NDArray[np.uint8]:
    """Those in unlearn.public-path, or else the split that a simulation has set aside."""
    sources: Sequence[Source]
    if folder := settings.unlearn.public_path:
        if not (sources := walk(Path(folder))[0]) or len(sources) > MAX_IMAGES:
            raise InputError(
                f"unlearn.public-path: {folder} holds {len(sources):,} {FORMATS} files. "
                f"Name a folder that has from 1 to {MAX_IMAGES:,}."
            )
    else:
        assignment = Assignment(settings.data, settings.sites, None, lambda *_: None)
        sources = [assignment.dataset.sources[row] for row in assignment.public.tolist()]
    entry, faults = decode_public(sources, settings.data, lambda count: None)
    # Those of the split have been reported with the sites' own.
    if folder and faults and not settings.data.skip_unreadable:
        listing = abridged([f"{sources[n]}: {fault}" for n, fault in faults.items()], 50, "\n  ")
        raise InputError(f"Cannot read these public images. Restore or remove them:\n  {listing}")
    if len(faults) == len(sources):
        raise InputError(
            "There is no public image. Name a folder of some with --set unlearn.public-path=FOLDER or, "
            "for a new run, raise sites.public-share."
        )
    with entry.locked():
        if folder and (count := cache_index.count_shared(entry, site_digests)):
            raise InputError(
                f"unlearn.public-path: {folder} holds {count:,} of the sites' own images, which are not "
                "public. Name a folder without them."
            )
        return entry.images(len(sources) - len(faults))


def decode_public(
    sources: Sequence[Source], data: DataSettings, advance: Callable[[int], None]
) -> tuple[CacheEntry, dict[int, str]]:
    """The cache's entry for the readable images, and the others' faults by position."""
    digest = hashlib.sha256(
        ascii([DECODER_VERSION, data.image_size, data.dicom, *map(str, sources)]).encode()
    )
    entry, keys = CacheEntry(digest.hexdigest()[:32], data.image_size), keys_of(sources)
    check_room(len(entry.missing(keys)) * entry.image_bytes)
    with entry.locked():
        return entry, entry.fill(sources, keys, data.dicom, advance)
