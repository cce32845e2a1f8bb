"""A site's prepared data. Opening it reads no table and no image file, so its memory stays flat."""

import hashlib
import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from iff_fcu_app.core.arrays import Pixels, Targets
from iff_fcu_app.core.errors import JobError
from iff_fcu_app.core.sites import DataChanges, SiteRecord, SiteRegistry
from iff_fcu_app.core.store.files import write_bytes
from iff_fcu_app.data.assignment_table import NONE
from iff_fcu_app.data.cache import CacheEntry
from iff_fcu_app.data.dataset import Integers

# One image in a view, which lists the images of a site or a forget set in their order.
VIEW = np.dtype([("key", "V16"), ("label", "<i2"), ("group", "<i8"), ("position", "<i4")])
# This environment variable names a file that holds PreparedSites.
PREPARED_VARIABLE = "IFF_FCU_PREPARED"


class SelectedImages:
    """Some of a cache entry's images or targets, which act as one array and are read only when indexed.

    Args:
        images: All of the entry's images.
        slots: The positions of the selected ones, in their order.
    """

    def __init__(self, images: Pixels, slots: Integers) -> None:
        self._images, self._slots = images, slots
        self.shape = (len(slots), *images.shape[1:])
        self.nbytes = len(slots) * images[0].nbytes

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, rows: Any) -> Pixels:
        return np.asarray(self._images[self._slots[rows]])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Pixels:
        return np.asarray(self[:], dtype)


def selected(images: Pixels, slots: Integers) -> Pixels:
    """Return the `images` at `slots` without reading them. A run of neighbours is a plain slice."""
    start = int(slots[0]) if len(slots) else 0
    if np.array_equal(slots, np.arange(start, start + len(slots))):
        return images[start : start + len(slots)]
    return cast(Pixels, SelectedImages(images, slots))


@dataclass(frozen=True)
class Split:
    """A site's training, validation or test images.

    Attributes:
        images: The pixels, with their channels last.
        labels: Each image's class, or its stratum, as a position in the site's classes.
        groups: Each image's group, such as its patient, as a number.
        targets: Each image's target. In classification, these are the labels.
    """

    images: NDArray[np.uint8]
    labels: Integers
    groups: Integers
    targets: Targets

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
        positions: Each training image's position among all that the site has ever had, which decides its
            canaries. It is None if that is not known.
        first_labels: The site's training labels in its first training, by position.
        host: If this is a forget set, the site that it leaves.
        drawn_splits: Whether chance alone decided which of these groups are trained on and which held out.
        cache_entry: The name of the cache's entry that holds the images.
        kept: What a worker keeps between messages, such as the training images on a GPU.
        share_limit: At a deployed site, the most images that it lets a request broker.
        share_labels: Whether it lets their labels go with them.
        changes: How the site's data differs from its assignment.
        files: At a deployed site in a new run, a hash of all its files, whatever their order and splits.
        warnings: At a deployed site in a new run, the warnings about its data.
        share_columns: At a deployed site, the columns by which it lets `evaluate` form subgroups.
    """

    name: str
    classes: tuple[str, ...]
    splits: dict[str, Split]
    record: SiteRecord
    secret: bytes
    positions: Integers | None = None
    first_labels: Integers = field(default_factory=lambda: np.empty(0, np.int64))
    host: "Site | None" = None
    drawn_splits: bool = False
    cache_entry: str = ""
    kept: dict[object, Any] = field(default_factory=dict, compare=False)
    share_limit: int | None = None
    share_labels: bool = True
    changes: DataChanges = field(default_factory=DataChanges)
    files: str = ""
    warnings: Sequence[str] = ()
    share_columns: Collection[str] | None = None

    @property
    def train(self) -> Split:
        """The training split."""
        return self.splits["train"]


class PreparedSites(BaseModel, frozen=True):
    """The sites of one job that this machine holds, and where in the cache each is.

    Attributes:
        site_registry: The run's classes, sites and forget sets, which these were prepared for.
        shape: The shape of one image.
        target: The dtype and the shape of one target, if the images have annotations.
        records: The record of each site and forget set that takes part.
        changes: How each site's data differs from its assignment.
        entries: The name of the cache entry of each site and forget set.
        views: The name of the file in that entry which lists its images.
        drawn_splits: Whether the splits were drawn at random, and not given by the data.
        seed: The `sites.seed` of those draws.
        warnings: In a new run, what may spoil the study. They name no file and no patient.
    """

    site_registry: SiteRegistry
    shape: tuple[int, ...]
    target: tuple[str, tuple[int, ...]] | None
    records: dict[str, SiteRecord]
    changes: dict[str, DataChanges]
    entries: dict[str, str]
    views: dict[str, str]
    drawn_splits: bool
    seed: int
    warnings: list[str] = []

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes, in the order of the model's outputs."""
        return self.site_registry.classes

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all these sites, including removed ones."""
        return self.site_registry.sites

    def serves(self, site_registry: SiteRegistry | None, seed: int) -> bool:
        """Return whether these are the sites that `site_registry` and the `seed` of the draw would give."""
        wanted = site_registry or SiteRegistry(classes=(), sites=())
        same = ("parts", "versions", "left_out")
        return seed == self.seed and all(
            getattr(wanted, key) == getattr(self.site_registry, key) for key in same
        )

    def files(self, name: str) -> str:
        """Return a hash of the files of the site `name`, whatever their order and their splits."""
        contents = self._entry(name).records()["content"].tolist()
        return hashlib.sha256(b"".join([b"files", *sorted(each[:16] for each in contents)])).hexdigest()

    def open(self, name: str, phase: int | None = None) -> Site:
        """Return the site or forget set `name`, with its images mapped from the cache.

        Args:
            name: The name of the site or the forget set.
            phase: If given, the site has only the training images that it had in that phase of the training.

        Raises:
            JobError: The cache no longer holds the data that was prepared.
        """
        record = self.records[name]
        images, targets, slots, arrays = self._read_entry(name)
        view = arrays["view"]
        sizes = [sum(counts) for counts in record.counts.values()]
        bounds = dict(zip(record.counts, pairwise(accumulate(sizes, initial=0)), strict=True))
        if phase is not None:  # the images are in the order in which they came
            bounds["train"] = (0, record.train_size_in(phase))
        splits = {}
        for split, (start, end) in bounds.items():
            labels = view["label"][start:end].astype(np.int64)
            splits[split] = Split(
                selected(images, slots[start:end]),
                labels,
                view["group"][start:end].copy(),
                labels if targets is None else selected(targets, slots[start:end]),
            )
        positions = view["position"][: len(splits["train"])].astype(np.int64)
        site = Site(
            name,
            self.site_registry.classes,
            splits,
            record,
            arrays["secret"].tobytes(),
            None if NONE in positions else positions,
            arrays["first_labels"].astype(np.int64),
            cache_entry=self.entries[name],
        )
        if host := next((part.site for part in self.site_registry.parts if part.name == name), None):
            return replace(site, host=self.open(host))
        return replace(site, drawn_splits=self.drawn_splits, changes=self.changes[name])

    def _entry(self, name: str) -> CacheEntry:
        blank = np.zeros(self.target[1], self.target[0]) if self.target else None
        return CacheEntry(self.entries[name], self.shape, blank)

    def _read_entry(self, name: str) -> tuple[Pixels, Targets | None, Integers, dict[str, NDArray[Any]]]:
        """Return a site's entry's images and targets, the slots of its own ones, and its view's arrays."""
        entry = self._entry(name)
        file = entry.folder / self.views[name]
        with entry.locked():
            if file.exists():
                with np.load(file) as stored:
                    arrays = dict(stored)
                slots = entry.slots(arrays["view"]["key"])
                if slots is not None:
                    count = len(entry.records())
                    return entry.images(count), entry.targets(count), slots, arrays
        raise JobError("Its data or its cache changed while the job ran. Repeat the command.")


def write_view(entry: CacheEntry, view: NDArray[Any], secret: bytes, first_labels: list[int]) -> str:
    """Store in `entry` the `view` of a site, with its `secret` and `first_labels`, and return its name."""
    file = io.BytesIO()
    np.savez(
        file, view=view, secret=np.frombuffer(secret, np.uint8), first_labels=np.array(first_labels, "<i2")
    )
    name = f"view-{hashlib.sha256(file.getvalue()).hexdigest()[:32]}.npz"
    if not (entry.folder / name).exists():
        write_bytes(entry.folder / name, file.getvalue())
    return name


def site_digest(
    records: NDArray[Any], labels: Integers, split_sizes: list[int], added: dict[int, int]
) -> str:
    """Return the digest of a site's data. Run folders hold it, so its recipe must never change.

    Args:
        records: The cache's records of the site's images, ordered by split.
        labels: Those images' labels.
        split_sizes: The number of images in each split.
        added: How many of the training images each further training has brought.
    """
    files = hashlib.sha256(records["content"].tobytes()).hexdigest()
    text = f"{files} {labels.tolist()} {list(accumulate(split_sizes))}"
    return hashlib.sha256(f"{text} {added}".encode() if added else text.encode()).hexdigest()
