"""Opens a simulated site: its share of the data set, through the cache."""

import hashlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.config import DataSettings, SiteSettings
from iff_fcu_app.data.cache import cached_images
from iff_fcu_app.data.dataset import Dataset
from iff_fcu_app.data.partition import SPLITS, partition
from iff_fcu_app.errors import InputError


@dataclass(frozen=True)
class Split:
    images: NDArray[np.uint8]
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Site:
    name: str
    classes: tuple[str, ...]
    splits: dict[str, Split]
    digest: str  # of the files, labels and splits; moving the data does not change it

    @property
    def train(self) -> Split:
        return self.splits["train"]

    def class_counts(self) -> dict[str, list[int]]:
        return {
            name: np.bincount(split.labels, minlength=len(self.classes)).tolist()
            for name, split in self.splits.items()
        }


class SimulatedSites:
    """One data set, dealt to sites. Reads the labels at once, and a site's images when it is opened."""

    def __init__(self, data: DataSettings, sites: SiteSettings) -> None:
        # Imported by name, so that a format pays only for its own libraries.
        reader = importlib.import_module(f"iff_fcu_app.data.{data.format.replace('-', '_')}")
        self.dataset: Dataset = reader.read(data)
        self._site_of, self._split_of = partition(self.dataset, data, sites)
        self._names, self._image_size = sites.names, data.image_size
        self._opened: dict[str, Site] = {}
        for position, split in enumerate(SPLITS):
            if position not in self._split_of:
                raise InputError(
                    f"No site gets a {split} image. Use more images, or raise data.{split}-share."
                )

    def size(self, name: str) -> int:
        return len(self._rows(name))

    def open(self, name: str, on_decoded: Callable[[int], None] = lambda count: None) -> Site:
        if name not in self._opened:
            self._opened[name] = self._open(name, on_decoded)
        return self._opened[name]

    def _open(self, name: str, on_decoded: Callable[[int], None]) -> Site:
        rows = self._rows(name)
        sources = [self.dataset.sources[row] for row in rows]
        images, files_digest = cached_images(sources, self._image_size, on_decoded)
        labels = self.dataset.labels[rows]
        ends = np.cumsum(np.bincount(self._split_of[rows], minlength=len(SPLITS))).tolist()
        splits = {
            split: Split(images[start:end], labels[start:end])
            for split, start, end in zip(SPLITS, [0, *ends], ends, strict=False)
        }
        digest = hashlib.sha256(f"{files_digest} {labels.tolist()} {ends}".encode()).hexdigest()
        return Site(name, self.dataset.classes, splits, digest)

    def _rows(self, name: str) -> NDArray[np.int64]:
        """The site's rows, split by split, so that each split is one slice of the cache."""
        rows = np.flatnonzero(self._site_of == self._names.index(name))
        return rows[np.argsort(self._split_of[rows], kind="stable")]
