"""A site's prepared data. Opening it reads no table and no image file, so its memory stays flat."""

import hashlib
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from iff_fcu_app.core.errors import JobError
from iff_fcu_app.core.sites import ForgetSet, SiteRecord
from iff_fcu_app.data.cache import CacheEntry
from iff_fcu_app.data.dataset import Integers
from iff_fcu_app.data.fingerprints import as_first_trained, secret_of

# Names a file that holds PreparedSites.
PREPARED_VARIABLE = "IFF_FCU_PREPARED"


@dataclass(frozen=True)
class Split:
    images: NDArray[np.uint8]
    labels: Integers

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Site:
    name: str
    classes: tuple[str, ...]
    splits: dict[str, Split]
    record: SiteRecord
    secret: bytes  # from its files, and not to be had from anything that leaves the site
    # If a part has left: the site's training labels before any did, and where among them these are.
    original_training: tuple[Integers, Integers] | None = None
    host: "Site | None" = None  # if this is such a part, the site that stays
    # Its training images on a GPU, by the label of the marker that they carry.
    kept: dict[int | None, Any] = field(default_factory=dict, compare=False)
    # Of a deployed site:
    share_limit: int | None = None  # the images that it lets a request broker
    files: str = ""  # a hash of them all, whatever their order and their splits

    @property
    def train(self) -> Split:
        return self.splits["train"]


class PreparedSites(BaseModel, frozen=True):
    """The sites of one job that this machine holds, and where in the cache each is."""

    classes: tuple[str, ...]
    image_size: int
    names: tuple[str, ...]
    parts: tuple[ForgetSet, ...]
    records: dict[str, SiteRecord]  # of those that are not gone
    entries: dict[str, str]

    def files(self, name: str) -> str:
        contents = CacheEntry(self.entries[name], self.image_size).records()["content"]
        return hashlib.sha256(b"".join([b"files", *sorted(contents.tolist())])).hexdigest()

    def open(self, name: str) -> Site:
        record, entry = self.records[name], CacheEntry(self.entries[name], self.image_size)
        sizes = [sum(counts) for counts in record.counts.values()]
        with entry.locked():
            labels = np.fromfile(entry.labels, np.int64) if entry.labels.exists() else np.empty(0, np.int64)
            cached = entry.records()
            if site_digest(cached, labels, sizes) != record.digest:
                raise JobError("Its data or its cache changed while the job ran. Repeat the command.")
            images = entry.images(len(labels))
        bounds = pairwise(accumulate(sizes, initial=0))
        splits = {
            split: Split(images[start:end], labels[start:end])
            for split, (start, end) in zip(record.counts, bounds, strict=True)
        }
        host = next((self.open(part.site) for part in self.parts if part.name == name), None)
        if not (parts := [part for part in self.parts if part.site == (host.name if host else name)]):
            return Site(name, self.classes, splits, record, secret_of(cached))
        if host and parts[-1].unsplit:
            return Site(name, self.classes, splits, record, host.secret, host=host)
        first, owners = as_first_trained((host.train if host else splits["train"]).labels, parts)
        # Only the latest part is ever opened.
        original_training = first, np.flatnonzero(owners == (len(parts) if host else 0))
        secret = host.secret if host else secret_of(cached, bytes.fromhex(parts[-1].key))
        return Site(name, self.classes, splits, record, secret, original_training, host)


def site_digest(records: NDArray[Any], labels: Integers, split_sizes: list[int]) -> str:
    """Run folders hold this, so its recipe must never change."""
    files = hashlib.sha256(records["content"].tobytes()).hexdigest()
    return hashlib.sha256(f"{files} {labels.tolist()} {list(accumulate(split_sizes))}".encode()).hexdigest()
