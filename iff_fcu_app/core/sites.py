"""What a run knows of its sites. The server, the sites and the run folder share these records."""

import re
from collections.abc import Iterable

from pydantic import BaseModel

MAX_PART_IMAGES = 200_000  # over all requests; every message carries their fingerprints


def in_natural_order(sites: Iterable[str]) -> list[str]:
    """site-2 comes before site-10. Sums run in this order."""
    return sorted(sites, key=lambda name: (re.sub(r"\d+", lambda m: m[0].zfill(20), name), name))


class SiteRecord(BaseModel, frozen=True):
    digest: str  # of the files' contents, the labels and the splits; moving the data does not change it
    counts: dict[str, list[int]]  # split, then class
    skipped: tuple[str, ...] = ()  # the unreadable files that data.skip-unreadable left out
    repaired: int = 0  # RSNA slices that were signed data marked unsigned
    copies: dict[str, int] = {}  # how many of the site's images each other site also holds

    @property
    def train_size(self) -> int:
        return sum(self.counts["train"])

    @property
    def size(self) -> int:
        return sum(map(sum, self.counts.values()))

    def redacted(self) -> "SiteRecord":
        """A skipped file's name can be a patient's. The count stays."""
        return self.model_copy(update={"skipped": ("",) * len(self.skipped)})


class ForgetSetQuery(BaseModel, frozen=True):
    """A part of a site, as a request names it. It goes to that site alone, and is never stored."""

    name: str  # the part's
    site: str
    patients: tuple[str, ...]
    images: tuple[str, ...]
    classes: tuple[str, ...]
    changed: bool = False  # the site's data is no longer that of the training

    def at(self, changed: Iterable[str]) -> "ForgetSetQuery":
        return self.model_copy(update={"changed": self.site in changed})


class ForgetSet(BaseModel, frozen=True):
    """Images that have left a site that stays. The site makes this, and gets it back in every later job.

    With it, the site's other images keep their splits and their marker after these have been deleted.
    """

    name: str
    site: str
    images: str  # for each, eight bytes of the hash of its path and eight of its content's, in hex
    depth: int  # the steps of a path that count, from its end, so that the data may move
    unsplit: bool  # the site's splits were drawn anew, so any of these may have been trained on
    rest: str  # a hash of the other images' paths
    splits: str  # their splits, compressed
    gaps: tuple[tuple[int, int], ...]  # each training image's place among the site's, and its label
    key: str  # with the other images' files, this gives the site's secret

    @property
    def size(self) -> int:
        return len(self.images) // 32


class SiteRegistry(BaseModel, frozen=True):
    """What a begun run has fixed. Its data must fit this, even after a removed site's rows are deleted.

    While a part is being removed or audited, it acts as a site of its own.
    """

    classes: tuple[str, ...]
    sites: tuple[str, ...]
    parts: tuple[ForgetSet, ...] = ()
    gone: tuple[str, ...] = ()  # removed, so their images are never opened
    audited: tuple[str, ...] = ()  # removed too, but asked for evidence while they still have their images

    def without(self, names: Iterable[str]) -> "SiteRegistry":
        return self.model_copy(update={"gone": (*self.gone, *names)})

    def seen_by(self, site: str) -> "SiteRegistry":
        """A deployed site learns nothing of the others' parts."""
        parts = tuple(part for part in self.parts if part.site == site)
        gone, audited = (
            tuple(part.name for part in parts if part.name in names) for names in (self.gone, self.audited)
        )
        return SiteRegistry(classes=self.classes, sites=(site,), parts=parts, gone=gone, audited=audited)

    def with_part(self, part: ForgetSet) -> "SiteRegistry":
        return self.model_copy(update={"parts": (*self.parts, part)})
