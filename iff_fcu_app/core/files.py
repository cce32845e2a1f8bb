"""Reads and writes the run folder's files. A reader finds the old file or the new one, whole."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import safetensors.numpy
from pydantic import BaseModel
from safetensors import SafetensorError

from iff_fcu_app.core.weights import Weights
from iff_fcu_app.errors import InputError

Record = TypeVar("Record", bound=BaseModel)


def write_bytes(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_record(path: Path, record: BaseModel, *, exclude_unset: bool = False) -> None:
    text = record.model_dump_json(by_alias=True, indent=2, exclude_unset=exclude_unset)
    write_bytes(path, text.encode() + b"\n")


def write_weights(path: Path, weights: Weights, metadata: dict[str, str] | None = None) -> None:
    write_bytes(path, safetensors.numpy.save(weights, metadata))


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
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise InputError(f"No permission to read {path}. Ask its owner for access.") from None
    except (OSError, ValueError, KeyError, TypeError, SafetensorError):
        fault = "damaged" if path.exists() else "missing"
        raise InputError(f"{path} is {fault}. Restore it from a copy of the run folder.") from None


def read_record(path: Path, kind: type[Record]) -> Record:
    with reading(path):
        return kind.model_validate_json(path.read_bytes())


def read_weights(path: Path) -> Weights:
    with reading(path):
        return safetensors.numpy.load(path.read_bytes())
