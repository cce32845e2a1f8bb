"""A site's stored assignment: an entry for every image that the run has ever accepted.

It keeps each image in its split and with its canary, and lets the site answer a request after the files are
gone. It holds no name and no ID, but only keyed fingerprints of them. A simulation has one for all its sites.
"""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.recfunctions import require_fields
from numpy.typing import NDArray
from pydantic import BaseModel

from iff_fcu_app.core.sites import ForgetSet, SiteRegistry
from iff_fcu_app.data.dataset import Integers
from iff_fcu_app.data.fingerprints import UNKNOWN, Fingerprints, from_hex, is_among

Mask = NDArray[np.bool_]
NONE = -1  # in place of a position, a part, an entry or an erased label

# The states of an entry.
PRESENT = 0
DELETED = 1  # the run has accepted that the image is gone, though no request has removed it
SUPPRESSED = 2  # the image was a copy of a removed one when it arrived, and was never trained on

ENTRY = np.dtype(
    [
        ("id", "<u8"),  # by which a forget set names the entry
        ("place", "<u8"),  # the fingerprint of the site and the path
        ("stem", "<u8"),  # of the file's name
        ("ending", "<u8"),  # of that name with its folder's
        ("patient", "<u8"),
        ("content", "<u8"),  # of the file. It is UNKNOWN if the file was unreadable, or was never opened
        ("picture", "<u8"),  # of the pixels, whatever the file's format
        ("target", "<u8"),  # of the file together with its target, if it has an annotation
        ("site", "<i2"),  # a position in `Header.sites`, or one of `partition`'s negative numbers
        ("split", "i1"),
        ("label", "<i2"),
        ("position", "<i4"),  # among the site's training images, which decides the image's canaries
        ("phase", "<i4"),  # the number of the further training that brought the image, or 0
        ("part", "<i4"),  # a position in `Header.parts`
        ("state", "i1"),
    ]
)


class Header(BaseModel):
    """What an assignment holds beside its entries.

    Attributes:
        key: The key of its fingerprints, in hex.
        sites: The names of the sites.
        secrets: Each site's secret, in hex.
        first_labels: Each site's training labels, by position, in its first training. They place its marker.
        parts: The names of the forget sets from format 1.
        redrawn: The sites whose splits were drawn anew after some training.
    """

    key: str
    sites: list[str]
    secrets: dict[str, str] = {}
    first_labels: dict[str, list[int]] = {}
    parts: list[str] = []
    redrawn: list[str] = []


@dataclass(frozen=True)
class AssignmentTable:
    """One version of an assignment. A later version keeps these entries in their order, and appends others.

    Attributes:
        header: The key, the sites and their secrets.
        entries: An array of the type ENTRY.
    """

    header: Header
    entries: NDArray[Any]

    @property
    def key(self) -> bytes:
        """The key of the fingerprints."""
        return bytes.fromhex(self.header.key)

    @property
    def version(self) -> str:
        """The name under which this version is stored."""
        return hashlib.sha256(self.header.model_dump_json().encode() + self.entries.tobytes()).hexdigest()[
            :32
        ]

    def to_bytes(self) -> bytes:
        """Return the content of the assignment's file."""
        file = io.BytesIO()
        np.savez(
            file, header=np.frombuffer(self.header.model_dump_json().encode(), np.uint8), entries=self.entries
        )
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "AssignmentTable":
        """Return the assignment whose file has this `content`."""
        with np.load(io.BytesIO(content)) as arrays:
            return cls(
                Header.model_validate_json(arrays["header"].tobytes()),
                require_fields(arrays["entries"], ENTRY),
            )

    def at(self, sites: Sequence[str]) -> Mask:
        """Return which entries belong to one of the `sites`."""
        numbers = [number for number, name in enumerate(self.header.sites) if name in sites]
        return np.isin(self.entries["site"], numbers)

    def part_numbers(self, parts: Sequence[ForgetSet]) -> Integers:
        """Return for each entry the position in `parts` of the forget set that holds it, or NONE."""
        numbers = np.full(len(self.entries), NONE)
        by_id = np.argsort(self.entries["id"])
        sorted_ids = self.entries["id"][by_id]
        for number, part in enumerate(parts):
            if part.is_format_1 and part.name in self.header.parts:
                numbers[self.entries["part"] == self.header.parts.index(part.name)] = number
            ids = from_hex(part.ids)
            places = np.searchsorted(sorted_ids, ids).clip(max=len(by_id) - 1)
            numbers[by_id[places[sorted_ids[places] == ids]]] = number  # an earlier version lacks some
        return numbers

    def erased_patients(self, parts: Sequence[ForgetSet]) -> Fingerprints:
        """Return the fingerprints of the patients whom `parts` have erased."""
        erased = [from_hex("".join(part.patients for part in parts))]
        if of_format_1 := [part for part in parts if part.whole_patients]:
            erased.append(self.entries["patient"][self.part_numbers(of_format_1) != NONE])
        return np.concatenate(erased)

    def left_out(self, site_registry: SiteRegistry) -> Mask:
        """Return which entries are copies of removed images."""
        left_out: Mask = self.entries["state"] == SUPPRESSED
        for site, pictures in site_registry.left_out.items():
            left_out |= self.at([site]) & is_among(self.entries["picture"], from_hex(pictures))
        return left_out

    def removed(self, site_registry: SiteRegistry) -> Mask:
        """Return which entries have left with a site or a part that is gone, or are copies of such images."""
        gone_parts = [part for part in site_registry.parts if part.name in site_registry.gone]
        in_parts: Mask = self.part_numbers(gone_parts) != NONE
        return self.at(site_registry.gone) | in_parts | self.left_out(site_registry)

    def without_labels(self, removed: Mask, markers: dict[str, int]) -> "AssignmentTable":
        """Return a copy that no longer tells the classes of the `removed` entries.

        A site's marker is drawn among the images that lack its label, so that much must stay known at the
        sites in `markers`, which has each marker's label.
        """
        entries, header = self.entries.copy(), self.header.model_copy(deep=True)
        entries["label"][removed], entries["target"][removed] = NONE, UNKNOWN
        for site, labels in header.first_labels.items():
            kept = set(entries["position"][self.at([site]) & ~removed].tolist())
            header.first_labels[site] = [
                label if position in kept or label == markers.get(site) else NONE
                for position, label in enumerate(labels)
            ]
        return AssignmentTable(header, entries)
