"""A site's images, decoded once into a uint8 array that is mapped into memory.

An entry has two files with one record per image. Both only grow, pixels first, so an interruption loses
nothing. When images have changed or gone, the entry is copied without them and swapped, and a running job
keeps the file that it has mapped.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from iff_fcu_app.core.config import DicomRules
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.data.dataset import EmbeddedImage, Source
from iff_fcu_app.data.decoding.images import decode_all
from iff_fcu_app.data.files import stamp

CACHE_VARIABLE = "IFF_FCU_CACHE"
DECODER_VERSION = 1  # raise it when the decoder gives other pixels
LOCK_SECONDS = 6 * 3600
INDEX = "index"
RECORD = np.dtype([("key", "V16"), ("content", "V32"), ("picture", "V16"), ("repaired", "?")])


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "iff-fcu"
    return Path(os.environ.get(CACHE_VARIABLE) or default).expanduser().absolute()


@contextmanager
def writing() -> Iterator[None]:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        yield
    except Timeout:
        raise InputError(
            f"Another job has held the image cache in {cache_folder()} for hours. Stop it."
        ) from None
    except OSError as error:
        raise _cannot_write(error.strerror) from None


def check_room(needed: int) -> None:
    with writing():
        if needed > (free := shutil.disk_usage(cache_folder()).free):
            raise _cannot_write(f"it needs {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")


def _cannot_write(reason: str | None) -> InputError:
    return InputError(
        f"Cannot write the image cache in {cache_folder()}: {reason}. "
        f"Make room there, or name another folder in {CACHE_VARIABLE}."
    )


def keys_of(sources: Sequence[Source]) -> list[bytes]:
    stamps = (f"{s.stamp} {s}".encode() if isinstance(s, EmbeddedImage) else stamp(s) for s in sources)
    return [hashlib.sha256(each).digest()[:16] for each in stamps]


class CacheEntry:
    def __init__(self, name: str, size: int) -> None:
        self.name, self.size, self.image_bytes = name, size, 3 * size**2
        self.folder = cache_folder() / name
        self._index, self._images = self.folder / INDEX, self.folder / "images.u8"
        self.labels = self.folder / "labels"

    @contextmanager
    def locked(self) -> Iterator[None]:
        with writing(), FileLock(self.folder.with_suffix(".lock"), timeout=LOCK_SECONDS):
            yield

    def records(self) -> NDArray[Any]:
        """Those whose pixels are there too."""
        try:
            count = min(
                self._index.stat().st_size // RECORD.itemsize, self._images.stat().st_size // self.image_bytes
            )
            return np.fromfile(self._index, RECORD, count)
        except OSError:
            return np.empty(0, RECORD)

    def images(self, count: int) -> NDArray[np.uint8]:
        return np.memmap(self._images, np.uint8, "r", shape=(count, self.size, self.size, 3))

    def missing(self, keys: Sequence[bytes]) -> list[int]:
        held = set(self.records()["key"].tolist())
        return [row for row, key in enumerate(keys) if key not in held]

    def fill(
        self, sources: Sequence[Source], keys: list[bytes], rules: DicomRules, advance: Callable[[int], None]
    ) -> dict[int, str]:
        """Make the entry hold the readable `sources`, in order. Return the others' faults, by position."""
        self.folder.mkdir(exist_ok=True, mode=0o700)
        waiting, faults, count = self.missing(keys), {}, len(self.records())
        rows = iter(waiting)
        with self._index.open("ab") as index, self._images.open("ab") as images:
            index.truncate(count * RECORD.itemsize)
            images.truncate(count * self.image_bytes)
            for results in decode_all([sources[row] for row in waiting], self.size, rules):
                records = []
                for result, row in zip(results, rows, strict=False):
                    if isinstance(result, str):
                        faults[row] = result
                    else:
                        images.write(result.pixels.tobytes())
                        records.append((keys[row], result.content, result.picture[:16], result.repaired))
                images.flush()
                index.write(np.array(records, RECORD).tobytes())
                index.flush()
                advance(len(results))
            os.fsync(images.fileno())
        self._arrange([key for row, key in enumerate(keys) if row not in faults])
        return faults

    def _arrange(self, keys: list[bytes]) -> None:
        records, draft = self.records(), self.folder.with_suffix(".partial")
        shutil.rmtree(draft, ignore_errors=True)
        if (held := records["key"].tolist()) == keys:
            return
        slot_of = {key: slot for slot, key in enumerate(held)}
        slots = [slot_of[key] for key in keys]
        draft.mkdir(mode=0o700)
        with self._images.open("rb") as old, (draft / self._images.name).open("wb") as new:
            for slot in slots:
                new.write(os.pread(old.fileno(), self.image_bytes, slot * self.image_bytes))
            new.flush()
            os.fsync(new.fileno())
        records[slots].tofile(draft / self._index.name)
        shutil.rmtree(self.folder)
        draft.rename(self.folder)
