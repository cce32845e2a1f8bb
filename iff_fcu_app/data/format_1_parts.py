"""Reads the forget sets of format 1, which date from before the sites kept assignments.

Such a record finds its images by their paths, and holds what keeps the site's other images in their splits.
"""

import hashlib
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.core.sites import ForgetSet
from iff_fcu_app.data.dataset import Integers, Source
from iff_fcu_app.data.fingerprints import FINGERPRINT, Fingerprints, from_hex


def path_fingerprints(sources: Sequence[Source], data: DataSettings, depth: int) -> Fingerprints:
    """Return the fingerprint of each image's path.

    Args:
        sources: The images.
        data: The data's settings. In the formats isic2018 and rsna-ich, only a file's stem counts.
        depth: In the other formats, how many steps of a path count, from its end.
    """
    if data.format in ("isic2018", "rsna-ich"):  # their readers guess a deleted file's suffix
        names = [Path(str(source)).stem for source in sources]
    else:
        names = ["/".join(str(source).split("/")[-depth:]) for source in sources]
    hashes = b"".join(hashlib.sha256(ascii(name).encode()).digest()[:8] for name in names)
    return np.frombuffer(hashes, FINGERPRINT)


def fingerprints_of(part: ForgetSet) -> tuple[Fingerprints, Fingerprints]:
    """Return the fingerprints of the paths in the forget set `part`, and then those of the contents."""
    both = from_hex(part.images)
    return both[::2], both[1::2]


def pinned_splits(part: ForgetSet, paths: Fingerprints) -> Integers | None:
    """Return the splits that the forget set `part` has stored for its site's other images.

    `paths` are the fingerprints of those images now. If they are no longer the same ones, return None.
    """
    if hashlib.sha256(paths.tobytes()).hexdigest() != part.rest:
        return None
    return np.frombuffer(zlib.decompress(bytes.fromhex(part.splits)), np.uint8).astype(np.int64)


def as_first_trained(labels: Integers, parts: Sequence[ForgetSet]) -> tuple[Integers, Integers]:
    """Rebuild a site's training labels as they were before any forget set left.

    Args:
        labels: The labels of the training images that the site still has.
        parts: The site's forget sets, in the order of their removal.

    Returns:
        The original labels and, for each of them, the number of the forget set that took the image. The
        numbers count from 1, and 0 means that the image is still there.
    """
    taken_by = np.zeros_like(labels)
    for number, part in reversed(list(enumerate(parts, 1))):
        positions, removed_labels = np.array(part.gaps, np.int64).reshape(-1, 2).T
        # np.insert counts positions without the images that it inserts. The site may have lost images since.
        insert_at = np.minimum(positions - np.arange(len(positions)), len(labels))
        labels = np.insert(labels, insert_at, removed_labels)
        taken_by = np.insert(taken_by, insert_at, number)
    return labels, taken_by
