"""Finds the user's data, and the image files in it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from iff_fcu_app.core.config import DataSettings
from iff_fcu_app.core.errors import InputError, abridged

FORMATS = "JPEG, PNG, TIFF or DICOM"
DICOM_SUFFIXES = (".dcm", ".dicom")
SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", *DICOM_SUFFIXES)
# What systems and scanners leave beside images.
CLUTTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini", "dicomdir"}


def data_path(settings: DataSettings, kind: str, *inside: str) -> Path:
    """data.path, once it and the entries `inside` it are known to exist."""
    path, remedy = Path(settings.path), f"Set data.path to {kind}."
    if not settings.path:
        raise InputError(f"The {settings.format} format needs data.path. {remedy}")
    for needed in (path, *(path / name for name in inside)):
        if not needed.exists():
            raise InputError(f"data.path: {needed} does not exist. {remedy}")
    if not (path.is_file() if settings.format in ("table", "medmnist") else path.is_dir()):
        raise InputError(f"data.path: {path} does not suit data.format = '{settings.format}'. {remedy}")
    return path


def is_dicom(start: bytes) -> bool:
    return start[128:132] == b"DICM"


def is_image_file(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return True
    if not path.is_file():
        return False
    # Scanners write DICOM files with no suffix, or with a UID for a name.
    try:
        with path.open("rb") as file:
            return is_dicom(file.read(132))
    except OSError:
        return True  # it may be one, so the decoder must report it


def visible(folder: Path) -> list[Path]:
    """A folder's entries, sorted, without hidden ones."""
    try:
        names = os.listdir(folder)  # noqa: PTH208, since sorting text is far quicker than sorting paths
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Ask its owner for access.") from None
    return [folder / name for name in sorted(names) if name[0] != "." and name.lower() not in CLUTTER]


def walk(folder: Path) -> tuple[list[Path], list[Path]]:
    """The visible images at any depth, and the other visible files."""
    images, others = list[Path](), list[Path]()
    for file in _files(folder, set()):
        (images if is_image_file(file) else others).append(file)
    return images, others


def _files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    # Links are followed, each folder once, so a loop ends.
    if (real := folder.resolve()) not in seen:
        seen.add(real)
        for entry in visible(folder):
            yield from _files(entry, seen) if entry.is_dir() else [entry]


def left_out(files: Sequence[object], reason: str) -> list[str]:
    """A note about `files`, if there are any."""
    return [f"Left out, {reason}: {abridged(files, 5)}."] if files else []


def stamp(path: Path) -> bytes:
    """Changes when the file does. The change time catches a copy that kept the old modification time."""
    try:
        stat = path.stat()
    except OSError:
        return os.fsencode(path)
    return os.fsencode(f"{path}\0{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")
