"""A frozen backbone's features, which are kept beside a site's cached images and are purged with them.

Features are found by a hash of the pixels. So a site that has lost some images, and therefore has a new cache
entry, takes the others' features over from its old entry.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.arrays import Pixels
from iff_fcu_app.data.cache import CacheEntry, cache_folder

KEY = np.dtype("S16")
Features = NDArray[np.float32]


class FeatureCache:
    """The features that one backbone has given the images of one cache entry.

    Args:
        entry: The cache entry of the site or the part.
        backbone: A hash of all that decides the features, apart from the pixels.
        width: The number of features of an image.
    """

    def __init__(self, entry: CacheEntry, backbone: str, width: int) -> None:
        self._entry = entry
        self._record = np.dtype([("key", KEY), ("features", np.float32, width)])
        self._name = f"features-{backbone}.keys"
        self._own = _FeatureFile(entry.folder / self._name, self._record)

    def __len__(self) -> int:
        return len(self._own)

    def get(self, images: Pixels, compute: Callable[[Pixels], Features]) -> Features:
        """Return the features of `images`. Those that no entry holds are made by `compute`, and stored."""
        records = np.zeros(len(images), self._record)
        records["key"] = [hashlib.sha256(image.tobytes()).digest()[: KEY.itemsize] for image in images]
        new = missing = self._own.fill(records, np.arange(len(images)))
        if len(new):
            for other in self._other_files:
                missing = other.fill(records, missing)
            if len(missing):
                records["features"][missing] = compute(images[missing])
            with self._entry.locked():
                self._own.append(records[new])
        return np.ascontiguousarray(records["features"])

    @cached_property
    def _other_files(self) -> list["_FeatureFile"]:
        files = sorted(cache_folder().glob(f"*/{self._name}"))
        return [_FeatureFile(file, self._record) for file in files if file.parent != self._entry.folder]


class _FeatureFile:
    """A file of records that only grows, and an index of their keys, which is read once.

    Each record repeats its key. So a file that was cut short, or replaced meanwhile, gives no wrong features.
    """

    def __init__(self, index: Path, record: np.dtype[Any]) -> None:
        self._index, self._records, self._record = index, index.with_suffix(".f32"), record
        keys = np.empty(0, KEY)
        with suppress(FileNotFoundError):
            keys = np.fromfile(index, KEY)
        self._positions = np.argsort(keys, kind="stable")
        self._sorted_keys = keys[self._positions]

    def __len__(self) -> int:
        return len(self._positions)

    def fill(self, records: NDArray[Any], rows: NDArray[np.intp]) -> NDArray[np.intp]:
        """Copy the features of the keys at these `rows` into `records`, and return the rows that it lacks."""
        if not len(self):
            return rows
        keys = records["key"][rows]
        slots = np.searchsorted(self._sorted_keys, keys, side="right") - 1  # the latest record of each key
        listed = self._sorted_keys[slots] == keys
        found = []
        with suppress(FileNotFoundError), self._records.open("rb") as file:
            for row, position in zip(rows[listed], self._positions[slots[listed]], strict=True):
                file.seek(position * self._record.itemsize)
                content = file.read(self._record.itemsize)
                if len(content) == self._record.itemsize and content.startswith(records["key"][row]):
                    records[row] = np.frombuffer(content, self._record)[0]
                    found.append(row)
        return np.setdiff1d(rows, found)

    def append(self, records: NDArray[Any]) -> None:
        """Add `records`. The caller must hold the entry's lock."""
        with self._records.open("ab") as file, self._index.open("ab") as index:
            # Drop whatever an interruption has left half written.
            count = min(file.tell() // self._record.itemsize, index.tell() // KEY.itemsize)
            file.truncate(count * self._record.itemsize)
            index.truncate(count * KEY.itemsize)
            file.write(records.tobytes())
            index.write(records["key"].tobytes())
