"""Finds the user's data, and the image files in it."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from stat import S_ISDIR

from iff_fcu_app.core.config import NEWER_SUFFIXES, DataSettings
from iff_fcu_app.core.errors import InputError, abridged

FORMATS = "JPEG, PNG, TIFF, BMP, WebP, PGM or DICOM"
DICOM_SUFFIXES = (".dcm", ".dicom")
NIFTI_SUFFIXES = (".nii", ".nii.gz")
SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", *NEWER_SUFFIXES, *DICOM_SUFFIXES)
# What systems and scanners leave beside images.
CLUTTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini", "dicomdir"}


def data_path(settings: DataSettings, kind: str, *inside: str) -> Path:
    """Return `data.path`, or raise an InputError if it is not what the format needs.

    Args:
        settings: The data's settings.
        kind: What the path should name, in words, for the message.
        *inside: The files and folders that must exist within it.
    """
    path = Path(settings.path)
    remedy = f"Set data.path to {kind}."
    if not settings.path:
        raise InputError(f"The {settings.format} format needs data.path. {remedy}")
    for needed in (path, *(path / name for name in inside)):
        if not needed.exists():
            raise InputError(f"data.path: {needed} does not exist. {remedy}")
    suits_format = path.is_file() if settings.format in ("table", "medmnist", "coco") else path.is_dir()
    if not suits_format:
        raise InputError(f"data.path: {path} does not suit data.format = '{settings.format}'. {remedy}")
    return path


def formats(volumes: bool) -> str:
    """Return the names of the formats that images can have, or `volumes`."""
    return "NIfTI or DICOM" if volumes else FORMATS


def is_dicom(start: bytes) -> bool:
    """Return whether a file that begins with the bytes `start` is DICOM. It takes 132 bytes to tell."""
    return start[128:132] == b"DICM"


def is_nifti(path: Path) -> bool:
    """Return whether `path` has the suffix of a NIfTI file."""
    return path.name.lower().endswith(NIFTI_SUFFIXES)


def without_image_suffix(path: str) -> str:
    """Return `path` without its last suffix, or without both of .nii.gz."""
    return path[:-7] if path.lower().endswith(".nii.gz") else os.path.splitext(path)[0]  # noqa: PTH122


def slices_in(folder: Path) -> list[Path]:
    """Return the DICOM files in `folder` itself."""
    try:
        return list(filter(_is_slice, visible(folder)))
    except InputError:  # the decoder reports a series that has no slice
        return []


def _is_slice(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in DICOM_SUFFIXES or (suffix not in SUFFIXES and is_image_file(path))


def is_image_file(path: Path) -> bool:
    """Return whether `path` has an image's suffix, or else is a file that begins as DICOM does."""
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


def is_visible(name: str) -> bool:
    """Return whether a file or folder called `name` is neither hidden nor a system's clutter."""
    return name[0] != "." and name.lower() not in CLUTTER


def visible(folder: Path) -> list[Path]:
    """Return the entries of `folder`, sorted, without hidden ones and clutter."""
    try:
        names = os.listdir(folder)  # noqa: PTH208, since sorting text is far quicker than sorting paths
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Ask its owner for access.") from None
    return [folder / name for name in sorted(names) if is_visible(name)]


def walk(folder: Path, volumes: bool = False) -> tuple[list[Path], list[Path]]:
    """Return the visible images at any depth in `folder`, and then its other visible files.

    With `volumes`, the images are the NIfTI files, and the folders that hold DICOM files.
    """
    images, others = [], []
    for file in visible_files(folder, set()):
        if is_nifti(file) if volumes else is_image_file(file):
            images.append(file)
        elif volumes and _is_slice(file):
            images.append(file.parent)
        else:
            others.append(file)
    return list(dict.fromkeys(images)), others


def visible_files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield the visible files at any depth. Links are followed, but each folder once, so a loop ends."""
    real_folder = folder.resolve()
    if real_folder in seen:
        return
    seen.add(real_folder)
    for entry in visible(folder):
        if entry.is_dir():
            yield from visible_files(entry, seen)
        else:
            yield entry


def exclusion(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Return a function that tells whether a path ends in one of the `patterns` of `data.exclude`."""
    endings = (fnmatch.translate("*/" + pattern.replace("\\", "/").lstrip("/")) for pattern in patterns)
    matcher = re.compile("|".join(endings), re.IGNORECASE)
    return lambda path: bool(patterns and matcher.match(f"/{path}"))


def left_out(files: Sequence[object], reason: str) -> list[str]:
    """Return a list with a note that `files` were left out for a `reason`. It is empty if none were."""
    return [f"Left out, {reason}: {abridged(files, 5)}."] if files else []


def stamp(path: Path) -> bytes:
    """Return a value that changes when the file at `path` does, without reading that file.

    It includes the change time, which catches a copy that kept the old modification time.
    """
    try:
        stat = path.stat()
    except OSError:
        return os.fsencode(path)
    if S_ISDIR(stat.st_mode):  # a series
        return b"\0".join([os.fsencode(path), *(stamp(file) for file in slices_in(path) if file.is_file())])
    return os.fsencode(f"{path}\0{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")
