"""The files in which a cache entry keeps a frozen backbone's features."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

KEY = np.dtype("S16")
FEATURES = "features-*-*.keys"  # the stars stand for a hash of the backbone, and for the number of features


def key_of_pixels(pixels: bytes) -> bytes:
    """Return the key under which the features of an image with these `pixels` are kept."""
    return hashlib.sha256(pixels).digest()[: KEY.itemsize]


def record_type(width: int) -> np.dtype[Any]:
    """Return the type of a record that has a key and `width` features."""
    return np.dtype([("key", KEY), ("features", np.float32, width)])


def copy_features(source: Path, target: Path, keys: Sequence[bytes]) -> None:
    """Copy the features with these `keys` from the entry's folder `source` to the folder `target`."""
    for index in source.glob(FEATURES):
        record = record_type(int(index.stem.rpartition("-")[2]))
        old, new = FeatureFile(index, record), FeatureFile(target / index.name, record)
        for start in range(0, len(keys), 4096):
            chunk = keys[start : start + 4096]
            records = np.zeros(len(chunk), record)
            records["key"] = chunk
            new.append(np.delete(records, old.fill(records, np.arange(len(chunk)))))


class FeatureFile:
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
