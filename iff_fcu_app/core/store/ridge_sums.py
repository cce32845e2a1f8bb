"""What a run with a frozen backbone keeps in order to solve its head again: each site's sums."""

import hashlib
from collections.abc import Collection
from pathlib import Path

import safetensors.numpy
from pydantic import BaseModel

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.store.files import reading, write_bytes
from iff_fcu_app.core.weights import Weights


class ValidationSums(BaseModel, frozen=True, allow_inf_nan=False):
    """Sums of a head's scores over one site's validation images.

    Attributes:
        images: The number of images or, if each is several choices, the number of those.
        true: The sum of the true classes' scores.
        mean: The sum of each image's mean score.
        log_partitions: For each candidate temperature, the sum of the logarithm of softmax's denominator.
    """

    images: int
    true: float
    mean: float
    log_partitions: list[float]


class Contribution(BaseModel, frozen=True):
    """All that one site has given to a solved head.

    Attributes:
        data: The digest of the site's data.
        sums: The SHA-256 of the file of its sums over its training images.
        validation: Its sums for the temperature.
    """

    data: str
    sums: str
    validation: ValidationSums


class HeadRecord(BaseModel, frozen=True):
    """The content of head.json, which says what one model's head was solved from.

    Attributes:
        sites: Each site's contribution, in the order in which they were added.
        temperature: What the head's scores were divided by.
    """

    sites: dict[str, Contribution]
    temperature: float


class RidgeSums:
    """The files of the sites' sums. Each is named after its SHA-256, so that all models can share it.

    Args:
        folder: Where the files lie.
        read_only: Whether `write` only computes the digest, and stores nothing.
    """

    def __init__(self, folder: Path, read_only: bool = False) -> None:
        self.folder = folder
        self._read_only = read_only

    def write(self, sums: Weights) -> str:
        """Store one site's `sums`, and return their digest."""
        content = safetensors.numpy.save(sums)
        digest = hashlib.sha256(content).hexdigest()
        if not self._read_only:
            write_bytes(self._file(digest), content)
        return digest

    def read(self, digest: str, source: bytes) -> Weights:
        """Return the sums with this `digest`, which must bear the stamp `source`.

        Raises:
            InputError: The file is missing or has changed, or it comes from other data or another backbone.
        """
        file = self._file(digest)
        with reading(file, remedy=""):
            content = file.read_bytes()
            if hashlib.sha256(content).hexdigest() != digest:
                raise ValueError  # `reading` reports the file as damaged
            sums = safetensors.numpy.load(content)
            if sums["source"].tobytes() != source:
                raise InputError(f"{file} was computed from other data, or with another backbone.")
        return sums

    def files_except(self, digests: Collection[str]) -> list[Path]:
        """Return all files, half-written ones too, other than those of the sums with these `digests`."""
        return sorted(set(self.folder.glob("*.safetensors*")) - set(map(self._file, digests)))

    def _file(self, digest: str) -> Path:
        return self.folder / f"{digest}.safetensors"
