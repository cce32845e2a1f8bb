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

# This environment variable names a file that holds PreparedSites.
PREPARED_VARIABLE = "IFF_FCU_PREPARED"


@dataclass(frozen=True)
class Split:
    """A site's training, validation or test images.

    Attributes:
        images: The pixels, of shape (n, size, size, 3).
        labels: Each image's class, as a position in the site's classes.
        groups: Each image's group, such as its patient, as a number.
    """

    images: NDArray[np.uint8]
    labels: Integers
    groups: Integers

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Site:
    """The data that a client works on: that of one site, or of a forget set that acts as a site.

    Attributes:
        name: The name of the site or the forget set.
        classes: The classes, in the order of the model's outputs.
        splits: The images and labels of each split, by the split's name.
        record: What the server is told about this data.
        secret: What the site's marker and canaries are drawn from. It comes from the site's files, and cannot
            be worked out from anything that leaves the site.
        original_training: If a forget set has left, the site's training labels from before any did, and the
            positions among them of the training images here.
        host: If this is a forget set, the site that it leaves.
        drawn_splits: Whether chance alone decided which of these groups are trained on and which held out.
        cache_entry: The name of the cache's entry that holds the images.
        kept: What a worker keeps between messages, such as the training images on a GPU.
        share_limit: At a deployed site, the most images that it lets a request broker.
        share_labels: Whether it lets their labels go with them.
        files: At a deployed site in a new run, a hash of all its files, whatever their order and splits.
    """

    name: str
    classes: tuple[str, ...]
    splits: dict[str, Split]
    record: SiteRecord
    secret: bytes
    original_training: tuple[Integers, Integers] | None = None
    host: "Site | None" = None
    drawn_splits: bool = False
    cache_entry: str = ""
    kept: dict[object, Any] = field(default_factory=dict, compare=False)
    share_limit: int | None = None
    share_labels: bool = True
    files: str = ""

    @property
    def train(self) -> Split:
        """The training split."""
        return self.splits["train"]


class PreparedSites(BaseModel, frozen=True):
    """The sites of one job that this machine holds, and where in the cache each is.

    Attributes:
        classes: The classes, in the order of the model's outputs.
        image_size: The side of each square image, in pixels.
        names: The names of all these sites, including removed ones.
        parts: The run's forget sets.
        records: The record of each site and forget set that is not gone.
        entries: The name of the cache entry of each of those.
        drawn_splits: Whether the splits were drawn at random, and not given by the data.
        seed: The `sites.seed` of those draws.
    """

    classes: tuple[str, ...]
    image_size: int
    names: tuple[str, ...]
    parts: tuple[ForgetSet, ...]
    records: dict[str, SiteRecord]
    entries: dict[str, str]
    drawn_splits: bool
    seed: int

    def files(self, name: str) -> str:
        """Return a hash of the files of the site `name`, whatever their order and their splits."""
        contents = CacheEntry(self.entries[name], self.image_size).records()["content"]
        return hashlib.sha256(b"".join([b"files", *sorted(contents.tolist())])).hexdigest()

    def open(self, name: str) -> Site:
        """Return the site or forget set `name`, with its images mapped from the cache.

        Raises:
            JobError: The cache no longer holds the data that was prepared.
        """
        record = self.records[name]
        splits, cached = self._read_entry(name)
        host = next((self.open(part.site) for part in self.parts if part.name == name), None)
        if host:
            return self._as_forget_set(name, splits, host)
        parts = [part for part in self.parts if part.site == name]
        secret = secret_of(cached)
        original_training = None
        if parts:
            original_labels, taken_by = as_first_trained(splits["train"].labels, parts)
            original_training = original_labels, np.flatnonzero(taken_by == 0)
            secret = secret_of(cached, bytes.fromhex(parts[-1].key))
        return Site(
            name,
            self.classes,
            splits,
            record,
            secret,
            original_training,
            drawn_splits=self.drawn_splits,
            cache_entry=self.entries[name],
        )

    def _as_forget_set(self, name: str, splits: dict[str, Split], host: Site) -> Site:
        """Return the forget set `name`, which has left `host`, as a site."""
        parts = [part for part in self.parts if part.site == host.name]
        position = [part.name for part in parts].index(name)
        original_training = None
        if not any(part.unsplit for part in parts[position:]):
            original_labels, taken_by = as_first_trained(host.train.labels, parts)
            original_training = original_labels, np.flatnonzero(taken_by == position + 1)
        return Site(
            name,
            self.classes,
            splits,
            self.records[name],
            host.secret,
            original_training,
            host,
            cache_entry=self.entries[name],
        )

    def _read_entry(self, name: str) -> tuple[dict[str, Split], NDArray[Any]]:
        """Return a site's splits and its cache records, once they are known to match the site's digest."""
        record = self.records[name]
        entry = CacheEntry(self.entries[name], self.image_size)
        sizes = [sum(counts) for counts in record.counts.values()]
        with entry.locked():
            labels = np.fromfile(entry.labels, np.int64) if entry.labels.exists() else np.empty(0, np.int64)
            cached = entry.records()
            if site_digest(cached, labels, sizes) != record.digest:
                raise JobError("Its data or its cache changed while the job ran. Repeat the command.")
            images = entry.images(len(labels))
            groups = np.fromfile(entry.groups, np.int64)
        bounds = pairwise(accumulate(sizes, initial=0))
        splits = {
            split: Split(images[start:end], labels[start:end], groups[start:end])
            for split, (start, end) in zip(record.counts, bounds, strict=True)
        }
        return splits, cached


def site_digest(records: NDArray[Any], labels: Integers, split_sizes: list[int]) -> str:
    """Return the digest of a site's data. Run folders hold it, so its recipe must never change.

    Args:
        records: The cache's records of the site's images, ordered by split.
        labels: Those images' labels.
        split_sizes: The number of images in each split.
    """
    files = hashlib.sha256(records["content"].tobytes()).hexdigest()
    return hashlib.sha256(f"{files} {labels.tolist()} {list(accumulate(split_sizes))}".encode()).hexdigest()
