"""What a run knows of its sites. The server, the sites and the run folder share these records."""

import re
from collections.abc import Iterable

from pydantic import BaseModel

MAX_PART_IMAGES = 200_000  # the limit over all forget sets, since every call carries their fingerprints


def in_natural_order(sites: Iterable[str]) -> list[str]:
    """Return `sites` sorted so that site-2 comes before site-10. Sums over sites run in this order."""

    def sort_key(name: str) -> tuple[str, str]:
        with_padded_numbers = re.sub(r"\d+", lambda number: number[0].zfill(20), name)
        return with_padded_numbers, name

    return sorted(sites, key=sort_key)


class SiteRecord(BaseModel, frozen=True):
    """What a site tells the server about its data.

    Attributes:
        digest: A hash of the files' contents, the labels and the splits. Moving the data does not change it.
        counts: The number of images, by split and then by class.
        skipped: The unreadable files that `data.skip-unreadable` left out.
        repaired: The number of RSNA slices that held signed values but declared them unsigned.
        copies: How many of the site's images each other site also holds.
    """

    digest: str
    counts: dict[str, list[int]]
    skipped: tuple[str, ...] = ()
    repaired: int = 0
    copies: dict[str, int] = {}

    @property
    def train_size(self) -> int:
        """The number of the site's training images."""
        return sum(self.counts["train"])

    @property
    def size(self) -> int:
        """The number of the site's images in all splits."""
        return sum(map(sum, self.counts.values()))

    def redacted(self) -> "SiteRecord":
        """Return a copy without the skipped files' names, which can name patients. Their number is kept."""
        return self.model_copy(update={"skipped": ("",) * len(self.skipped)})


class ForgetSetQuery(BaseModel, frozen=True):
    """The images that a request wants removed from a site. It goes to that site alone, and is never stored.

    Attributes:
        name: The name that the forget set will have, such as "Graz (part 1)".
        site: The site that holds the images.
        patients: The IDs of the groups whose images leave.
        images: The paths of single images that leave, or the ends of those paths.
        classes: The classes whose images leave.
        share: The share of the site's training patients that leaves, drawn at random.
        changed: Whether the site's data is no longer that of the training.
    """

    name: str
    site: str
    patients: tuple[str, ...]
    images: tuple[str, ...]
    classes: tuple[str, ...]
    share: float = 0
    changed: bool = False

    def at(self, changed: Iterable[str]) -> "ForgetSetQuery":
        """Return a copy that notes whether its site is among the `changed` sites, whose data has changed."""
        return self.model_copy(update={"changed": self.site in changed})


class ForgetSet(BaseModel, frozen=True):
    """Images that have left a site that stays. The manual calls a forget set a "part".

    The site makes this record, and gets it back in every later job. With it, the site's other images keep
    their splits and their marker after the removed images have been deleted.

    Attributes:
        name: The forget set's name, such as "Graz (part 1)".
        site: The site that held the images.
        images: The images' fingerprints, in hex. Each image has eight bytes of the hash of its path, and then
            eight bytes of the hash of its content.
        depth: How many steps of a path, counted from its end, go into that hash, so that the data may move.
        unsplit: Whether the site's splits had been drawn anew, so that any of these images may have been
            trained on.
        rest: A hash of the paths of the site's other images.
        splits: The splits of those other images, compressed.
        gaps: For each removed training image, its position among the site's training images, and its label.
        key: The value that, together with the other images' files, gives the site's secret.
    """

    name: str
    site: str
    images: str
    depth: int
    unsplit: bool
    rest: str
    splits: str
    gaps: tuple[tuple[int, int], ...]
    key: str

    @property
    def size(self) -> int:
        """The number of images in the forget set."""
        return len(self.images) // 32


class SiteRegistry(BaseModel, frozen=True):
    """The classes, sites and forget sets that a run has fixed.

    The run's data must fit these, even after a removed site's rows have been deleted. While a forget set is
    being removed or audited, it acts as a site of its own.

    Attributes:
        classes: The classes, in the order of the model's outputs.
        sites: The names of all sites that the run began with.
        parts: The forget sets, in the order of their removal.
        gone: The sites and forget sets that have been removed. Their images are never opened.
        audited: Those that have been removed too, but are asked for evidence if they still have their images.
    """

    classes: tuple[str, ...]
    sites: tuple[str, ...]
    parts: tuple[ForgetSet, ...] = ()
    gone: tuple[str, ...] = ()
    audited: tuple[str, ...] = ()

    def without(self, names: Iterable[str]) -> "SiteRegistry":
        """Return a copy in which the sites or forget sets with these `names` are gone too."""
        return self.model_copy(update={"gone": (*self.gone, *names)})

    def seen_by(self, site: str) -> "SiteRegistry":
        """Return the registry that a deployed `site` gets, which tells it nothing about the other sites."""
        parts = tuple(part for part in self.parts if part.site == site)
        gone = tuple(part.name for part in parts if part.name in self.gone)
        audited = tuple(part.name for part in parts if part.name in self.audited)
        return SiteRegistry(classes=self.classes, sites=(site,), parts=parts, gone=gone, audited=audited)

    def with_parts(self, parts: Iterable[ForgetSet]) -> "SiteRegistry":
        """Return a copy that has the forget sets `parts` as its latest ones."""
        return self.model_copy(update={"parts": (*self.parts, *parts)})
