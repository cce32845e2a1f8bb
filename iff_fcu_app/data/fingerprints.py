"""Fingerprints, by which a site recognises images and patients after their files have been deleted.

A fingerprint is eight bytes of a hash. Run folders and sites store them, so their recipes must never change.
"""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.data.dataset import Dataset, EmbeddedImage, Source
from iff_fcu_app.data.files import without_image_suffix

Fingerprints = NDArray[np.uint64]
FINGERPRINT = np.dtype("<u8")
UNKNOWN = 0  # in place of the fingerprint of a patient, a file or a picture that there is none of


def keyed(key: bytes, texts: Iterable[str]) -> Fingerprints:
    """Return the fingerprint of each of the `texts`. Without the `key`, no guess at a text can be checked."""
    hashes = (
        hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8, key=key).digest()
        if text
        else bytes(8)
        for text in texts
    )
    return np.frombuffer(b"".join(hashes), FINGERPRINT)


def from_hex(text: str) -> Fingerprints:
    """Return the fingerprints that `to_hex` has turned into `text`."""
    return np.frombuffer(bytes.fromhex(text), FINGERPRINT)


def to_hex(fingerprints: Fingerprints) -> str:
    """Return the distinct and known `fingerprints` as text. They are sorted, so their order tells nothing."""
    return np.unique(fingerprints[fingerprints != UNKNOWN]).astype(FINGERPRINT).tobytes().hex()


def is_among(fingerprints: Fingerprints, others: Fingerprints) -> NDArray[np.bool_]:
    """Return which of the `fingerprints` are known, and are among the `others`."""
    among: NDArray[np.bool_] = np.isin(fingerprints, others) & (fingerprints != UNKNOWN)
    return among


def content_fingerprints(records: NDArray[Any]) -> Fingerprints:
    """Return the fingerprint of each file's content, which is the first quarter of its hash in `records`."""
    return np.frombuffer(records["content"].tobytes(), FINGERPRINT)[::4]


def target_fingerprints(records: NDArray[Any]) -> Fingerprints:
    """Return the fingerprint of each file together with its target, which is that hash's last quarter."""
    return np.frombuffer(records["content"].tobytes(), FINGERPRINT)[3::4]


def picture_fingerprints(records: NDArray[Any], run_id: str) -> Fingerprints:
    """Return the fingerprint of each picture in `records`. All sites of a run share the key, its `run_id`."""
    digests = records["picture"].tolist()
    return keyed(run_id.encode(), (digest.hex() if any(digest) else "" for digest in digests))


def place_fingerprints(dataset: Dataset, data: DataSettings, key: bytes) -> Fingerprints:
    """Return the fingerprint of each image's site and path. The data as a whole may move."""
    root = Path(data.path)
    prefix = f"{root.parent if root.is_file() else root}/"
    sites = dataset.sites
    seen: Counter[str] = Counter()  # a table may list one file twice
    places = []
    for row, source in enumerate(dataset.sources):
        if isinstance(source, EmbeddedImage):
            # In a user's Dataset, a deletion renumbers the images, and the stamp is a hash of the pixels.
            name = source.stamp if ":" in data.format else str(source).rpartition("/")[2]
        elif dataset.listed_as:  # a deleted file can no longer be looked up
            name = dataset.listed_as[row]
        elif data.format in ("isic2018", "rsna-ich", "voc"):  # their readers guess a deleted file's suffix
            name = source.stem
        else:
            name = str(source).removeprefix(prefix)
        place = f"{sites.names[sites.codes[row]] if sites else ''}\0{name}"
        seen[place] += 1
        places.append(f"{place}\0{seen[place]}")
    return keyed(key, places)


def patient_fingerprints(dataset: Dataset, key: bytes) -> Fingerprints:
    """Return the fingerprint of each image's patient, or UNKNOWN if the data names none."""
    if dataset.groups is None:
        return np.zeros(len(dataset.sources), FINGERPRINT)
    # A reader gives an image without a patient no name, or one that begins with a null character.
    names = ("" if name.startswith("\0") else normalised(name) for name in dataset.group_names)
    of_images: Fingerprints = keyed(key, names)[dataset.groups]
    return of_images


def ending_fingerprints(sources: Iterable[Source | str], steps: int, key: bytes) -> Fingerprints:
    """Return the fingerprint of the last `steps` of each path, without the suffix."""
    endings = ("/".join(normalised(str(source)).split("/")[-steps:]) for source in sources)
    return keyed(key, map(without_image_suffix, endings))


def normalised(name: str) -> str:
    """Return `name` with each accent joined to its letter, so that names that look alike are equal."""
    return unicodedata.normalize("NFC", name)


def secret_of(records: NDArray[Any], key: bytes = bytes(32)) -> bytes:
    """Return a site's secret, from which its canaries are drawn: a hash of its files, XORed with a key.

    Args:
        records: The cache's records of the site's images.
        key: In format 1, the key of the site's latest forget set, which makes the secret what it was before
            any image left.
    """
    files_hash = hashlib.sha256(b"secret" + records["content"].tobytes()).digest()
    return bytes(a ^ b for a, b in zip(files_hash, key, strict=True))
