"""Keeps the parts that have left a site out of it, whether or not their files and rows have been deleted.

Run folders hold these fingerprints, so their recipes must never change.
"""

import hashlib
import zlib
from collections.abc import Sequence
from itertools import count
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
    if data.format in ("isic2018", "rsna-ich"):  # their readers guess a deleted file's suffix
        names = [Path(str(source)).stem for source in sources]
    else:
        names = ["/".join(str(source).split("/")[-depth:]) for source in sources]
    return np.frombuffer(
        b"".join(hashlib.sha256(ascii(name).encode()).digest()[:8] for name in names), FINGERPRINT
    )


def distinguishing_depth(sources: Sequence[Source]) -> int:
    """The fewest steps that tell all these paths apart."""
    paths = {tuple(str(source).split("/")) for source in sources}
    return next(depth for depth in count(1) if len({path[-depth:] for path in paths}) == len(paths))


def content_fingerprints(records: NDArray[Any]) -> Fingerprints:
    """The first eight bytes of each file's hash."""
    return np.frombuffer(records["content"].tobytes(), FINGERPRINT)[::4]


def pack_fingerprints(paths: Fingerprints, contents: Fingerprints) -> str:
    return np.stack([paths, contents], axis=1).astype(FINGERPRINT).tobytes().hex()


def fingerprints_of(part: ForgetSet) -> tuple[Fingerprints, Fingerprints]:
    """Of its images' paths, and of their contents."""
    both = np.frombuffer(bytes.fromhex(part.images), FINGERPRINT)
    return both[::2], both[1::2]


def pin_splits(paths: Fingerprints, splits: Integers) -> dict[str, str]:
    """The fields of a Part that keep the other images in their splits."""
    return {"rest": _digest(paths), "splits": zlib.compress(splits.astype(np.uint8).tobytes()).hex()}


def pinned_splits(part: ForgetSet, paths: Fingerprints) -> Integers | None:
    """None if the site's other images are no longer the same ones."""
    if _digest(paths) != part.rest:
        return None
    return np.frombuffer(zlib.decompress(bytes.fromhex(part.splits)), np.uint8).astype(np.int64)


def secret_of(records: NDArray[Any], key: bytes = bytes(32)) -> bytes:
    """From a site's files. A Part's key makes it what it was before that part left."""
    own = hashlib.sha256(b"secret" + records["content"].tobytes()).digest()
    return bytes(a ^ b for a, b in zip(own, key, strict=True))


def as_first_trained(labels: Integers, parts: Sequence[ForgetSet]) -> tuple[Integers, Integers]:
    """A site's training labels before any part left, and the number of the part that took each, or 0."""
    owners = np.zeros_like(labels)
    for number, part in reversed(list(enumerate(parts, 1))):
        places, own = np.array(part.gaps, np.int64).reshape(-1, 2).T
        at = np.minimum(places - np.arange(len(places)), len(labels))  # the site may have lost images since
        labels, owners = np.insert(labels, at, own), np.insert(owners, at, number)
    return labels, owners


def _digest(paths: Fingerprints) -> str:
    return hashlib.sha256(paths.tobytes()).hexdigest()
