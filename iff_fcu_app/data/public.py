"""The images that belong to no site: unlabelled public ones, and a simulation's central test set."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.config import MAX_IMAGES, Settings
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.sites import SiteRegistry
from iff_fcu_app.data import cache_index
from iff_fcu_app.data.assignment import Assignment
from iff_fcu_app.data.cache import DECODER_VERSION, CacheEntry, check_room, keys_of
from iff_fcu_app.data.dataset import Sample
from iff_fcu_app.data.decoding.decoder import Decoder
from iff_fcu_app.data.files import formats, walk
from iff_fcu_app.data.sites import Split


def public_images(
    settings: Settings, site_digests: Collection[str], site_registry: SiteRegistry | None = None
) -> NDArray[np.uint8]:
    """Return the images in `unlearn.public-path`, or else those that a simulation has set aside as public.

    Args:
        settings: The job's settings.
        site_digests: The digests of the sites' data. A folder that holds any of their files is refused.
        site_registry: The run's sites, or None for a new run.
    """
    folder = settings.unlearn.public_path
    if folder:
        samples, decoder = _images_in(folder, bool(settings.data.volume_size)), Decoder(settings.data)
    else:
        assignment = Assignment(settings.data, settings.sites, site_registry, lambda *_: None)
        samples, decoder = assignment.dataset.samples(assignment.public), assignment.decoder
    entry, faults = decode_public(samples, decoder, lambda count: None)
    # Unreadable images among those that were set aside have been reported with the sites' images.
    if folder and faults and not settings.data.skip_unreadable:
        lines = [f"{samples[position].source}: {fault}" for position, fault in faults.items()]
        listing = abridged(lines, 50, "\n  ")
        raise InputError(f"Cannot read these public images. Restore or remove them:\n  {listing}")
    if len(faults) == len(samples):
        raise InputError(
            "There is no public image. Name a folder of some with --set unlearn.public-path=FOLDER or, "
            "for a new run, raise sites.public-share."
        )
    with entry.locked():
        count = cache_index.count_shared(entry, site_digests) if folder else 0
        if count:
            raise InputError(
                f"unlearn.public-path: {folder} holds {count:,} of the sites' own images, which are not "
                "public. Name a folder without them."
            )
        return entry.images(len(samples) - len(faults))


def central_test_set(settings: Settings, site_registry: SiteRegistry | None) -> Split:
    """Return the readable images of the central test set, for a job's `settings` and its `site_registry`."""
    assignment = Assignment(settings.data, settings.sites, site_registry, lambda *_: None)
    samples = assignment.dataset.samples(assignment.central)
    entry, faults = decode_public(samples, assignment.decoder, lambda count: None)
    rows = np.delete(assignment.central, list(faults))
    with entry.locked():
        labels, targets = assignment.dataset.labels.codes[rows], entry.targets(len(rows))
        return Split(
            entry.images(len(rows)), labels, assignment.group_of[rows], labels if targets is None else targets
        )


def decode_public(
    samples: Sequence[Sample], decoder: Decoder, advance: Callable[[int], None]
) -> tuple[CacheEntry, dict[int, str]]:
    """Decode public images into a cache entry of their own.

    Args:
        samples: The images.
        decoder: Decodes them.
        advance: Is called with the number of images in each batch that has been decoded.

    Returns:
        The entry, which holds the readable images, and the other images' faults by position in `samples`.
    """
    sources = [str(sample.source) for sample in samples]
    digest = hashlib.sha256(ascii([DECODER_VERSION, decoder.recipe, *sources]).encode())
    entry = CacheEntry(digest.hexdigest()[:32], decoder.shape, decoder.blank)
    keys = keys_of(samples)
    check_room(len(entry.missing(keys)) * (entry.image_bytes + entry.target_bytes))
    with entry.locked():
        faults = entry.fill(samples, keys, decoder, advance)
        entry.keep_only([key for position, key in enumerate(keys) if position not in faults])
    return entry, faults


def _images_in(folder: str, volumes: bool) -> list[Sample]:
    images, _ = walk(Path(folder), volumes)
    if not images or len(images) > MAX_IMAGES:
        raise InputError(
            f"unlearn.public-path: {folder} holds {len(images):,} {formats(volumes)} files. "
            f"Name a folder that has from 1 to {MAX_IMAGES:,}."
        )
    return list(map(Sample, images))
