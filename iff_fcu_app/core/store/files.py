"""Reads and writes the run folder's files. A reader finds the old file or the new one, whole."""

import errno
import hashlib
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise JobError(f"Cannot write {path}: {error.strerror}. Make room, and repeat the command.") from None


def write_bytes(path: Path, content: bytes) -> None:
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


def write_record(path: Path, record: BaseModel, *, exclude_unset: bool = False) -> None:
    text = record.model_dump_json(by_alias=True, indent=2, exclude_unset=exclude_unset)
    write_bytes(path, text.encode() + b"\n")


def write_weights(path: Path, weights: Weights) -> None:
    write_bytes(path, safetensors.numpy.save(weights))


def write_with_checksum(path: Path, weights: Weights, metadata: dict[str, str] | None = None) -> None:
    """With a checksum, since safetensors sees only a damaged header. A model's own bytes must not change."""
    metadata = metadata or {}
    write_bytes(
        path, safetensors.numpy.save(weights, metadata | {CHECKSUM_KEY: _checksum(weights, metadata)})
    )


def read_with_checksum(path: Path, remedy: str = RESTORE) -> Weights:
    with reading(path, remedy):
        with safe_open(path, "numpy") as file:
            weights, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
        if (seal := metadata.pop(CHECKSUM_KEY, None)) and seal != _checksum(
            weights, metadata
        ):  # older ones have none
            raise ValueError
        return weights


def _checksum(weights: Weights, metadata: dict[str, str]) -> str:
    total = zlib.crc32(ascii([sorted(metadata.items()), sorted(weights)]).encode())
    for _, array in sorted(weights.items()):
        total = zlib.crc32(array.ravel().data, total)
    return f"{total:08x}"


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def size_of(path: Path) -> int:
    """Of a file or a folder. A running job may delete some of it meanwhile."""
    total = 0
    for file in [path, *(Path(top, name) for top, _, names in os.walk(path) for name in names)]:
        with suppress(FileNotFoundError):
            total += file.stat().st_size * file.is_file()
    return total


@contextmanager
def reading(path: Path, remedy: str = RESTORE) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise InputError(f"No permission to read {path}. Ask its owner for access.") from None
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        if isinstance(error, ValidationError) and {e["type"] for e in error.errors()} == {"extra_forbidden"}:
            raise InputError(
                f"{path} has the setting '{error.errors()[0]['loc'][-1]}', from a newer release. "
                "Upgrade iff-fcu."
            ) from None
        raise InputError(f"{path} is {'damaged' if path.exists() else 'missing'}. {remedy}") from None


def read_record(path: Path, kind: type[Record]) -> Record:
    with reading(path):
        return kind.model_validate_json(path.read_bytes())


def read_weights(path: Path) -> Weights:
    with reading(path):
        return safetensors.numpy.load(path.read_bytes())
