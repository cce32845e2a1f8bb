"""A site's images, decoded once into a uint8 array that is mapped into memory.

A cache entry has a file of pixels, perhaps one of targets, and an index with one record per image. The files
only grow, the index last, so an interruption loses nothing. A job uses some of those images, which a view
lists, so a request copies none. When images have changed, gone or been purged, the entry is copied without
them and swapped, and a running job keeps the file that it has mapped.
"""

import hashlib
import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from iff_fcu_app.core.arrays import Targets
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.data.dataset import EmbeddedImage, Sample
from iff_fcu_app.data.decoding.decoder import Decoder
from iff_fcu_app.data.decoding.pixels import Decoded
from iff_fcu_app.data.feature_files import FEATURES, copy_features, key_of_pixels
from iff_fcu_app.data.files import stamp

CACHE_VARIABLE = "IFF_FCU_CACHE"
DECODER_VERSION = 2  # raise it when the decoder gives other pixels
LOCK_SECONDS = 6 * 3600
INDEX, PIXELS, TARGETS, SIZES = "index", "images.u8", "targets", "sizes"
CONTACT_SHEET = "contact-sheet.png"  # it lies in the cache, so that a purge finds it
# An image's record in the index: its key from `keys_of`, and the digests and the traits from `Decoded`.
RECORD = np.dtype([("key", "V16"), ("content", "V32"), ("picture", "V16"), ("traits", "u1")])


def record_of(image: Decoded, key: bytes = b"") -> tuple[bytes, bytes, bytes, int]:
    """Return the RECORD of a decoded `image`. It has a `key` only if the image goes into the cache."""
    return key, image.content, image.picture[:16], image.traits


def cache_folder() -> Path:
    """Return the cache's folder, which is ~/.cache/iff-fcu unless the environment names another."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "iff-fcu"
    return Path(os.environ.get(CACHE_VARIABLE) or default).expanduser().absolute()


@contextmanager
def writing() -> Iterator[None]:
    """Create the cache's folder, and turn the block's failure to write there into an InputError."""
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
    """Raise an InputError if the cache's disk has fewer than `needed` bytes free."""
    with writing():
        free = shutil.disk_usage(cache_folder()).free
        if needed > free:
            raise _cannot_write(f"it needs {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")


def _cannot_write(reason: str | None) -> InputError:
    return InputError(
        f"Cannot write the image cache in {cache_folder()}: {reason}. "
        f"Make room there, or name another folder in {CACHE_VARIABLE}."
    )


def keys_of(samples: Sequence[Sample]) -> list[bytes]:
    """Return the cache key of each of the `samples`. It changes with the image's file or annotation."""
    keys = []
    for source, annotation in samples:
        version = f"{source.stamp} {source}".encode() if isinstance(source, EmbeddedImage) else stamp(source)
        if annotation is not None:
            version += stamp(annotation) if isinstance(annotation, Path) else ascii(annotation).encode()
        keys.append(hashlib.sha256(version).digest()[:16])
    return keys


class CacheEntry:
    """The decoded images of one site with its forget sets, or the public images.

    Args:
        name: The name of the entry's folder in the cache.
        shape: The shape of one image. A caller that reads no image can leave it out.
        blank: An array like one target, if the entry has targets.
        cache: The cache's folder, if it is not this process's.

    Attributes:
        folder: The entry's folder.
        image_bytes: The size of one image in the cache.
        target_bytes: The size of its target.
    """

    def __init__(
        self,
        name: str,
        shape: Sequence[int] = (),
        blank: NDArray[Any] | None = None,
        cache: Path | None = None,
    ) -> None:
        self.name, self._shape, self._blank = name, tuple(shape), blank
        self.image_bytes = math.prod(shape)
        self.target_bytes = 0 if blank is None else blank.nbytes
        self.folder = (cache or cache_folder()) / name
        self._index, self._images, self._targets = (self.folder / each for each in (INDEX, PIXELS, TARGETS))

    @classmethod
    def as_stored(cls, folder: Path) -> "CacheEntry | None":
        """Return the entry in `folder` as rows of bytes, or None if it does not state their sizes."""
        try:
            image_bytes, target_bytes = map(int, (folder / SIZES).read_text().split(";")[:-1])
        except (OSError, ValueError):
            return None
        return cls(folder.name, [image_bytes], np.empty(target_bytes, np.uint8), folder.parent)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out of the entry during the block, and wait if one is in it."""
        with writing(), FileLock(self.folder.with_suffix(".lock"), timeout=LOCK_SECONDS):
            yield

    def records(self) -> NDArray[Any]:
        """Return the records of the images whose pixels are stored too. A missing entry has none."""
        try:
            indexed = self._index.stat().st_size // RECORD.itemsize
            stored = self._images.stat().st_size // self.image_bytes
            if self.target_bytes:
                stored = min(stored, self._targets.stat().st_size // self.target_bytes)
            return np.fromfile(self._index, RECORD, min(indexed, stored))
        except OSError:
            return np.empty(0, RECORD)

    def images(self, count: int) -> NDArray[np.uint8]:
        """Return the first `count` images as a read-only array that is mapped into memory."""
        return np.memmap(self._images, np.uint8, "r", shape=(count, *self._shape))

    def targets(self, count: int) -> Targets | None:
        """Return the first `count` targets in the same way, or None if the entry has none."""
        if self._blank is None:
            return None
        return np.memmap(self._targets, self._blank.dtype, "r", shape=(count, *self._blank.shape))

    def slots(self, keys: NDArray[Any]) -> NDArray[np.int64] | None:
        """Return the position in the entry of the image with each of the `keys`, or None if it lacks one."""
        held, wanted = (np.frombuffer(each.tobytes(), "S16") for each in (self.records()["key"], keys))
        if not np.isin(wanted, held).all():
            return None
        order = np.argsort(held, kind="stable")
        return order[np.searchsorted(held[order], wanted)]

    def missing(self, keys: Sequence[bytes]) -> list[int]:
        """Return the positions of those `keys` whose images the entry does not hold."""
        held = set(self.records()["key"].tolist())
        return [row for row, key in enumerate(keys) if key not in held]

    def fill(
        self, samples: Sequence[Sample], keys: list[bytes], decoder: Decoder, advance: Callable[[int], None]
    ) -> dict[int, str]:
        """Decode the images that the entry lacks, and append them.

        The caller must hold the entry's lock.

        Args:
            samples: The images.
            keys: Their cache keys.
            decoder: Decodes them.
            advance: Is called with the number of images in each batch that has been decoded.

        Returns:
            The reason why each unreadable image cannot be read, by its position in `samples`.
        """
        self.folder.mkdir(exist_ok=True, mode=0o700)
        (self.folder / SIZES).write_text(f"{self.image_bytes};{self.target_bytes};")
        waiting = self.missing(keys)
        count = len(self.records())
        faults = {}
        rows = iter(waiting)
        with (
            self._index.open("ab") as index,
            self._images.open("ab") as images,
            self._targets.open("ab") as targets,
        ):
            # Drop whatever an interruption has left half written.
            index.truncate(count * RECORD.itemsize)
            images.truncate(count * self.image_bytes)
            targets.truncate(count * self.target_bytes)
            for results in decoder.decode_all([samples[row] for row in waiting]):
                records = []
                for result, row in zip(results, rows, strict=False):
                    if isinstance(result, str):
                        faults[row] = result
                    else:
                        images.write(result.pixels.tobytes())
                        targets.write(b"" if result.target is None else result.target.tobytes())
                        records.append(record_of(result, keys[row]))
                images.flush()
                targets.flush()
                index.write(np.array(records, RECORD).tobytes())
                index.flush()
                advance(len(results))
            os.fsync(images.fileno())
            os.fsync(targets.fileno())
        return faults

    def keep_only(self, keys: Sequence[bytes], with_views: bool = False) -> None:
        """Make the entry hold only the images of `keys`, in that order, by swapping in a copy if needed.

        The caller must hold the entry's lock. The features of other images go. So do the views, which hold
        labels, unless `with_views` keeps them for a job that is running.
        """
        records = self.records()
        draft = self.folder.with_suffix(".partial")
        shutil.rmtree(draft, ignore_errors=True)
        held = records["key"].tolist()
        if held == keys:
            return
        slot_of = {key: slot for slot, key in enumerate(held)}
        slots = [slot_of[key] for key in keys]
        has_features = any(self.folder.glob(FEATURES))
        pixel_keys = []
        draft.mkdir(mode=0o700)
        for file, size in ((self._images, self.image_bytes), (self._targets, self.target_bytes)):
            if not size:
                continue
            with file.open("rb") as old, (draft / file.name).open("wb") as new:
                for slot in slots:
                    content = os.pread(old.fileno(), size, slot * size)
                    new.write(content)
                    if has_features and file is self._images:
                        pixel_keys.append(key_of_pixels(content))
                new.flush()
                os.fsync(new.fileno())
        shutil.copy(self.folder / SIZES, draft)
        records[slots].tofile(draft / self._index.name)
        copy_features(self.folder, draft, pixel_keys)
        for view in self.folder.glob("view-*") if with_views else ():
            shutil.copy(view, draft)
        shutil.rmtree(self.folder)
        draft.rename(self.folder)
