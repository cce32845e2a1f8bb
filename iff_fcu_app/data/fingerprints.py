"""Keeps a removed forget set out of its site, whether or not its files and rows have been deleted.

A fingerprint is the first eight bytes of the hash of an image's path, or of its content. Run folders hold
these fingerprints, so their recipes must never change.
"""

import hashlib
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.core.sites import ForgetSet
from iff_fcu_app.data.dataset import Integers, Source

Fingerprints = NDArray[np.uint64]
FINGERPRINT = np.dtype("<u8")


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


def distinguishing_depth(sources: Sequence[Source]) -> int:
    """Return the fewest steps, counted from a path's end, that tell all the paths of `sources` apart."""
    paths = {tuple(str(source).split("/")) for source in sources}
    depth = 1
    while len({path[-depth:] for path in paths}) < len(paths):
        depth += 1
    return depth


def content_fingerprints(records: NDArray[Any]) -> Fingerprints:
    """Return the fingerprint of each file's content, which is the first quarter of its hash in `records`."""
    return np.frombuffer(records["content"].tobytes(), FINGERPRINT)[::4]


def pack_fingerprints(paths: Fingerprints, contents: Fingerprints) -> str:
    """Return the fingerprints of images' `paths` and `contents` as the text for `ForgetSet.images`."""
    return np.stack([paths, contents], axis=1).astype(FINGERPRINT).tobytes().hex()


def fingerprints_of(part: ForgetSet) -> tuple[Fingerprints, Fingerprints]:
    """Return the fingerprints of the paths in the forget set `part`, and then those of the contents."""
    both = np.frombuffer(bytes.fromhex(part.images), FINGERPRINT)
    return both[::2], both[1::2]


def pin_splits(paths: Fingerprints, splits: Integers) -> dict[str, str]:
    """Return the fields of a ForgetSet that keep the site's other images in their splits.

    Args:
        paths: The fingerprints of those images' paths.
        splits: The split of each of them.
    """
    return {"rest": _digest(paths), "splits": zlib.compress(splits.astype(np.uint8).tobytes()).hex()}


def pinned_splits(part: ForgetSet, paths: Fingerprints) -> Integers | None:
    """Return the splits that the forget set `part` has stored for its site's other images.

    `paths` are the fingerprints of those images now. If they are no longer the same ones, return None.
    """
    if _digest(paths) != part.rest:
        return None
    return np.frombuffer(zlib.decompress(bytes.fromhex(part.splits)), np.uint8).astype(np.int64)


def secret_of(records: NDArray[Any], key: bytes = bytes(32)) -> bytes:
    """Return a site's secret, from which its marker is drawn: a hash of its files, XORed with a key.

    Args:
        records: The cache's records of the site's images.
        key: The key of the site's latest forget set, which makes the secret what it was before any image
            left. XOR undoes itself, so passing that secret here returns the key.
    """
    files_hash = hashlib.sha256(b"secret" + records["content"].tobytes()).digest()
    return bytes(a ^ b for a, b in zip(files_hash, key, strict=True))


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


def _digest(paths: Fingerprints) -> str:
    return hashlib.sha256(paths.tobytes()).hexdigest()
