"""Reads a MedMNIST .npz file, which gives its own splits."""

import math
import shutil
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from iff_fcu_app.core.config import MAX_CLASSES, MAX_IMAGES, DataSettings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.tasks.lookup import find_task
from iff_fcu_app.data.cache import cache_folder, writing
from iff_fcu_app.data.dataset import Dataset, EmbeddedImage, NameColumn, Progress
from iff_fcu_app.data.decoding.pixels import MAX_PIXELS
from iff_fcu_app.data.files import data_path, stamp
from iff_fcu_app.data.readers.annotations import unlabelled

SPLIT_PREFIXES = ("train", "val", "test")  # how the arrays' names begin, in the order of SPLITS
MAX_ARRAY_BYTES = 2**36


def read(settings: DataSettings, with_sites: bool, progress: Progress) -> Dataset:
    """List the file's images with their labels and splits. The classes are named 0, 1 and so on.

    Args:
        settings: The data's settings, whose path names the file.
        with_sites: Is ignored, since the file names no sites.
        progress: Is not called.
    """
    path = data_path(settings, "a MedMNIST file, such as breastmnist.npz")
    version = repr(stamp(path))
    several = find_task(settings.task).annotation == "findings"
    sources, labels = [], []
    for prefix in SPLIT_PREFIXES:
        array = _ImageArray(path, f"{prefix}_images", bool(settings.volume_size))
        sources += [EmbeddedImage(array.name, version, row, array) for row in range(array.shape[0])]
        labels.append(_read_labels(path, f"{prefix}_labels", array.shape[0], several))
    splits = np.repeat(range(len(SPLIT_PREFIXES)), [len(split_labels) for split_labels in labels])
    if len({each.shape[1] for each in labels}) > 1:
        raise InputError(f"{path} has other labels in each split. Use an official MedMNIST file.")
    values = np.concatenate(labels)
    classes = tuple(map(str, range(values.shape[1] if several else values.max(initial=0) + 1)))
    if not several:
        return Dataset(sources=sources, labels=NameColumn(classes, values[:, 0]), splits=splits)
    findings = [tuple(compress(classes, marks)) for marks in values.tolist()]
    return Dataset(
        sources=sources, labels=unlabelled(classes, len(values)), annotations=findings, splits=splits
    )


class _ImageArray:
    """The array of images or `volumes` `name` in the .npz file at `path`. Calling this object returns it.

    The first call unpacks the array to a nameless file, because the larger sets do not fit in memory.
    """

    def __init__(self, path: Path, name: str, volumes: bool) -> None:
        self._path, self.name = path, name
        self._lock = threading.Lock()
        self._array: NDArray[np.uint8] | None = None
        with _member(path, name) as member:
            self.shape, _, dtype = _header(member)
        is_volume = len(self.shape) == 4 and self.shape[3] != 3
        if dtype != np.uint8 or len(self.shape) not in (3, 4):
            raise InputError(
                f"{path}: {name} is {dtype}{self.shape}, not 8-bit pictures or volumes. Use an official "
                "MedMNIST file."
            )
        if is_volume != volumes:
            remedy = (
                f"Set data.volume-size, as in {list(self.shape[1:])}."
                if is_volume
                else "Drop data.volume-size."
            )
            raise InputError(f"{path} holds {'3D volumes' if is_volume else '2D pictures'}. {remedy}")
        count = self.shape[0]
        pixels = math.prod(self.shape[1 : 4 if volumes else 3])
        if count > MAX_IMAGES or not 0 < pixels <= MAX_PIXELS or 3 * count * pixels > MAX_ARRAY_BYTES:
            raise InputError(
                f"{path}: {name}, of shape {self.shape}, is over the limit of {MAX_IMAGES:,} images, "
                f"{MAX_PIXELS:,} pixels each and 64 GiB. Use a smaller version of the set."
            )

    def __call__(self) -> NDArray[np.uint8]:
        with self._lock:
            if self._array is None:
                self._array = self._unpack()
            return self._array

    def _unpack(self) -> NDArray[np.uint8]:
        with (
            _member(self._path, self.name) as member,
            writing(),
            tempfile.TemporaryFile(dir=cache_folder()) as file,
        ):
            shape, fortran, _ = _header(member)
            shutil.copyfileobj(member, file)
            file.flush()
            return np.memmap(file, np.uint8, "r", shape=shape, order="F" if fortran else "C")


def _read_labels(path: Path, name: str, count: int, several: bool) -> NDArray[np.int64]:
    """Return the array `name`, with a row for each of `count` images: its class, or `several` of 0 and 1."""
    with _member(path, name) as member:
        shape, fortran, dtype = _header(member)
        columns = math.prod(shape[1:])
        if shape[:1] != (count,) or len(shape) > 2 or dtype.kind not in "iu" or columns > MAX_CLASSES:
            raise InputError(
                f"{path}: {name} is {dtype}{shape}, not whole numbers for each of {count:,} images. "
                "Use an official MedMNIST file."
            )
        if (columns > 1) != several:
            task = "multilabel" if columns > 1 else "classification"
            raise InputError(f"{path}: {name} has the shape {shape}. Set data.task={task}.")
        labels = np.frombuffer(member.read(count * columns * dtype.itemsize + 1), dtype).astype(np.int64)
        labels = labels.reshape(count, columns, order="F" if fortran else "C")
    if ((labels < 0) | (labels >= MAX_CLASSES)).any():
        raise InputError(f"{path}: {name} must lie between 0 and {MAX_CLASSES - 1}. Number the classes so.")
    return labels


@contextmanager
def _member(path: Path, name: str) -> Iterator[IO[bytes]]:
    """Open the array `name` in an .npz file, and turn the block's failure to read it into an InputError."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
            yield member
    except KeyError:
        raise InputError(f"{path} has no array '{name}'. Use an official MedMNIST file.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError):
        raise InputError(f"{path} is damaged, or is not an .npz file. Download it again.") from None


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read an array's header, and return its shape, whether it is in Fortran order, and its dtype."""
    if npy.read_magic(member) == (1, 0):
        return npy.read_array_header_1_0(member)
    return npy.read_array_header_2_0(member)
