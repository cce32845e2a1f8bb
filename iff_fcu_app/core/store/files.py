"""Reads and writes the run folder's files. A reader finds the old file or the new one, never half of one."""

import errno
import hashlib
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import safetensors.numpy
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.weights import Weights

Record = TypeVar("Record", bound=BaseModel)
RESTORE = "Restore it from a copy of the run folder."
CHECKSUM_KEY = "crc32"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or quota, while the block writes to `path`, into a JobError that says so."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise JobError(f"Cannot write {path}: {error.strerror}. Make room, and repeat the command.") from None


def write_bytes(path: Path, content: bytes) -> None:
    """Replace the file at `path` by `content` in one step, and create its folder if necessary."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def now() -> datetime:
    """Return the time in UTC, in whole seconds, as the records hold it."""
    return datetime.now(UTC).replace(microsecond=0)


def as_json(record: BaseModel, *, exclude_unset: bool = False) -> bytes:
    """Return the content of the file of `record`. With `exclude_unset`, no default is filled in."""
    return record.model_dump_json(by_alias=True, indent=2, exclude_unset=exclude_unset).encode() + b"\n"


def write_record(path: Path, record: BaseModel) -> None:
    """Write `record` to `path` as JSON."""
    write_bytes(path, as_json(record))


def write_weights(path: Path, weights: Weights) -> None:
    """Write `weights` to `path` as a plain safetensors file."""
    write_bytes(path, safetensors.numpy.save(weights))


def write_with_checksum(path: Path, weights: Weights, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file with a checksum, since safetensors itself notices only a damaged header.

    A finished model gets no checksum, because the bytes of its file must not change.

    Args:
        path: The file to write.
        weights: The arrays to store.
        metadata: Texts to store in the file's header. The checksum covers them too.
    """
    metadata = metadata or {}
    header = metadata | {CHECKSUM_KEY: _checksum(weights, metadata)}
    write_bytes(path, safetensors.numpy.save(weights, header))


def read_with_checksum(path: Path, remedy: str = RESTORE) -> Weights:
    """Return the arrays at `path`, or raise an InputError that ends in `remedy` if they are damaged."""
    with reading(path, remedy):
        with safe_open(path, "numpy") as file:
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
        checksum = metadata.pop(CHECKSUM_KEY, None)  # older files have none
        if checksum and checksum != _checksum(weights, metadata):
            raise ValueError  # `reading` reports the file as damaged
        return weights


def _checksum(weights: Weights, metadata: dict[str, str]) -> str:
    total = zlib.crc32(ascii([sorted(metadata.items()), sorted(weights)]).encode())
    for _, array in sorted(weights.items()):
        total = zlib.crc32(array.ravel().data, total)
    return f"{total:08x}"


def file_digest(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def size_of(path: Path) -> int:
    """Return the size in bytes of the file at `path`, or of all the files in that folder."""
    paths = [path]
    for folder, _, names in os.walk(path):
        paths += [Path(folder, name) for name in names]
    total = 0
    for file in paths:
        with suppress(FileNotFoundError):  # a running job may delete files meanwhile
            size = file.stat().st_size
            if file.is_file():
                total += size
    return total


@contextmanager
def reading(path: Path, remedy: str = RESTORE) -> Iterator[None]:
    """Turn the block's failure to read `path` into an InputError that names the file.

    If the file is damaged or missing, the message ends in `remedy`.
    """
    try:
        yield
    except PermissionError:
        raise InputError(f"No permission to read {path}. Ask its owner for access.") from None
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        faults = error.errors() if isinstance(error, ValidationError) else []
        if {fault["type"] for fault in faults} == {"extra_forbidden"}:
            raise InputError(
                f"{path} has the setting '{faults[0]['loc'][-1]}', from a newer release. Upgrade iff-fcu."
            ) from None
        state = "damaged" if path.exists() else "missing"
        raise InputError(f"{path} is {state}. {remedy}") from None


def read_record(path: Path, kind: type[Record]) -> Record:
    """Return the JSON file at `path` as a record of the class `kind`."""
    with reading(path):
        return kind.model_validate_json(path.read_bytes())


def read_weights(path: Path) -> Weights:
    """Return the arrays in the safetensors file at `path`."""
    with reading(path):
        return safetensors.numpy.load(path.read_bytes())
