"""What a run knows of its sites. The server, the sites and the run folder share these records."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter

from iff_fcu_app.core.errors import abridged

MAX_PART_IMAGES = 200_000  # the limit over all forget sets, since every call carries their fingerprints
FEWEST_TO_LEARN = 5  # training images of a class
FILED = "filed:"  # before a ticket, which stands for the patients whom a site has named on its own machine

Hex = Annotated[str, Field(pattern=r"^[0-9a-f]*$")]  # which is safe in a file's name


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
        counts: The number of images, by split and then by class. Outside classification, each image counts
            under one class that stands for it, which is its stratum.
        cases: Outside classification, the number of images that have each class, by split.
        skipped: The unreadable files that `data.skip-unreadable` left out.
        repaired: The number of RSNA slices that held signed values but declared them unsigned.
        copies: How many of the site's images each other site also holds.
        added: How many of the training images each further training has brought, by its number from 1.
    """

    digest: str
    counts: dict[str, list[int]]
    cases: dict[str, list[int]] = {}
    skipped: tuple[str, ...] = ()
    repaired: int = 0
    copies: dict[str, int] = {}
    added: dict[int, int] = {}

    @property
    def by_class(self) -> dict[str, list[int]]:
        """The number of images that have each class, by split."""
        return self.cases or self.counts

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

    def without_classes(self) -> "SiteRecord":
        """Return a redacted copy that has each split's total in place of its counts by class."""
        totals = {split: [sum(counts)] for split, counts in self.counts.items()}
        return self.redacted().model_copy(update={"counts": totals, "cases": {}})

    def train_size_in(self, phase: int) -> int:
        """Return how many training images the site had in `phase`, which is 0 for the first training."""
        return self.train_size - sum(count for number, count in self.added.items() if number > phase)


class DataChanges(BaseModel, frozen=True):
    """How a site's data differs from its assignment, which lists the images that the run has accepted.

    Attributes:
        assigned: Whether the site has an assignment. Without one, only its digest can show a change.
        new: The number of images that the assignment lacks. They are not trained on.
        missing: The number of its images whose rows or files are gone.
        altered: The number of its images that have another file or another label.
        left_out: The number of images that are left out, being copies of removed ones or an erased patient's.
        examples: Some of the files that are gone. A real site keeps those names to itself.
    """

    assigned: bool = False
    new: int = 0
    missing: int = 0
    altered: int = 0
    left_out: int = 0
    examples: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.new or self.missing or self.altered)


class Assignments(BaseModel, frozen=True):
    """What the server keeps of the sites' assignments. Two of these are merged with `|`.

    Attributes:
        versions: The name of each site's assignment.
        pictures: For each site and part, the SHA-256 of the file with the fingerprints of its pictures.
        left_out: For each site, the fingerprints of its pictures that have been removed at another place.
    """

    versions: dict[str, Hex] = {}
    pictures: dict[str, Hex] = {}
    left_out: dict[str, Hex] = {}

    def __or__(self, later: "Assignments") -> "Assignments":
        return Assignments(
            versions=self.versions | later.versions,
            pictures=self.pictures | later.pictures,
            left_out=self.left_out | later.left_out,
        )


class ForgetSetQuery(BaseModel, frozen=True):
    """The images that a request wants removed from a site. It goes to that site alone, and is never stored.

    Attributes:
        name: The name that the forget set will have, such as "Graz (part 1)".
        site: The site that holds the images.
        patients: The IDs of the groups whose images leave.
        images: The paths of single images that leave, or the ends of those paths.
        classes: The classes whose images leave.
        share: The share of the site's training patients that leaves, drawn at random.
        filings: If several requests are served together, the patients that each of them names at this site.
        together_with: The other sites at which the request names the same patients.
        covered_by: Removed sites or parts that are known to have held all those images. No site is asked
            then.
    """

    name: str
    site: str
    patients: tuple[str, ...] = ()
    images: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    share: float = 0
    filings: tuple[tuple[str, ...], ...] = ()
    together_with: tuple[str, ...] = ()
    covered_by: tuple[str, ...] = ()


class ForgetSet(BaseModel, frozen=True):
    """Images that have left a site that stays. The manual calls a forget set a "part".

    The site makes this record, and gets it back in every later job. Its fingerprints are keyed, so only the
    site can tell which images and patients they stand for.

    Attributes:
        name: The forget set's name, such as "Graz (part 1)".
        site: The site that held the images.
        ids: The fingerprints of the images' entries in the site's assignment.
        patients: The fingerprints of the erased patients' IDs. No image of theirs is ever trained on again.
        unaccepted: The fingerprints of further pictures of theirs, which the run does not have: new scans,
            altered files, and those of a further training that was discarded.
        unsplit: Whether any of these images may have been trained on, whatever its split is now.
        images: In format 1, eight bytes of the hash of each image's path, and then eight of its content's.
        depth: In format 1, how many steps of a path, counted from its end, go into that hash.
        rest: In format 1, a hash of the paths of the site's other images.
        splits: In format 1, the splits of those other images, compressed.
        gaps: In format 1, each removed training image's position among the site's, and its label.
        key: In format 1, the value that, together with the other images' files, gives the site's secret.
        whole_patients: In format 1, whether the request named patients.
    """

    name: str
    site: str
    ids: Hex = ""
    patients: Hex = ""
    unaccepted: Hex = ""
    unsplit: bool = False
    images: str = ""
    depth: int = 0
    rest: str = ""
    splits: str = ""
    gaps: tuple[tuple[int, int], ...] = ()
    key: str = ""
    whole_patients: bool = False

    @property
    def size(self) -> int:
        """The number of images in the forget set."""
        return len(self.ids) // 16 + len(self.images) // 32

    @property
    def is_format_1(self) -> bool:
        """Whether the forget set was made before the sites kept assignments."""
        return bool(self.images)


class Share(BaseModel, frozen=True):
    """What a site has found for one request.

    Attributes:
        images: The number of images that leave now.
        trained: How many of those may have been trained on.
        covered_by: The sites and parts with which other images of the request have left before.
    """

    images: int = 0
    trained: int = 0
    covered_by: tuple[str, ...] = ()


class FoundSet(BaseModel, frozen=True):
    """A site's answer to a `ForgetSetQuery`.

    Attributes:
        part: The forget set. It is empty if all of the named images have left before.
        record: The counts of its images.
        pictures: The fingerprints of their pictures.
        covered_by: The earlier parts that hold some of the named images.
        look_alikes: The IDs of patients who stay, and that look like the named ones. They are sent blank.
        shares: What was found for each of the query's `filings`.
        unverified: Whether a named patient is unknown, but may have been deleted before the site had an
            assignment.
        discarded: Whether a further training that was discarded has trained on the named patients.
    """

    part: ForgetSet
    record: SiteRecord
    pictures: Hex = ""
    covered_by: tuple[str, ...] = ()
    look_alikes: tuple[str, ...] = ()
    shares: tuple[Share, ...] = ()
    unverified: bool = False
    discarded: bool = False


class Ticket(BaseModel, frozen=True):
    """A request that a site has filed on its own machine. It names no patient.

    Attributes:
        id: The random name under which the site keeps the patients.
        site: The site's name.
        reference: The site's own reference for the request.
        received: The day on which the site received the request, as YYYY-MM-DD.
    """

    id: Hex
    site: str
    reference: str
    received: str


_TICKETS = TypeAdapter(list[Ticket])


def tickets_as_json(tickets: Iterable[Ticket]) -> str:
    """Return `tickets` as the text that a message or a file holds."""
    return _TICKETS.dump_json(list(tickets)).decode()


def tickets_in(text: str) -> list[Ticket]:
    """Return the tickets that `tickets_as_json` has turned into `text`."""
    return _TICKETS.validate_json(text)


class SiteRegistry(BaseModel, frozen=True):
    """The classes, sites and forget sets that a run has fixed.

    The run's data must fit these, even after a removed site's rows have been deleted. While a forget set is
    being removed or audited, it acts as a site of its own.

    Attributes:
        classes: The classes, in the order of the model's outputs.
        sites: The names of all the run's sites, including removed ones.
        parts: The forget sets, in the order of their removal.
        gone: The sites and forget sets that have been removed. Their images are never opened.
        audited: Those that have been removed too, but are asked for evidence if they still have their images.
        run_id: The run's random name.
        versions: The name of each site's assignment.
        left_out: For each site, the fingerprints of its pictures that have been removed at another place.
        folder: Where the assignments lie. A real site puts in its own folder.
        inline: The assignment's file in Base64, on a Ray cluster, whose machines may not see that folder.
    """

    classes: tuple[str, ...]
    sites: tuple[str, ...]
    parts: tuple[ForgetSet, ...] = ()
    gone: tuple[str, ...] = ()
    audited: tuple[str, ...] = ()
    run_id: Hex = ""
    versions: dict[str, Hex] = {}
    left_out: dict[str, Hex] = {}
    folder: str = ""
    inline: str = ""

    def without(self, names: Iterable[str]) -> "SiteRegistry":
        """Return a copy in which the sites or forget sets with these `names` are gone too."""
        return self.model_copy(update={"gone": (*self.gone, *names)})

    def seen_by(self, site: str) -> "SiteRegistry":
        """Return the registry that a deployed `site` gets, which tells it nothing about the other sites."""
        parts = tuple(part for part in self.parts if part.site == site)
        return SiteRegistry(
            classes=self.classes,
            sites=(site,),
            parts=parts,
            gone=tuple(part.name for part in parts if part.name in self.gone),
            audited=tuple(part.name for part in parts if part.name in self.audited),
            run_id=self.run_id,
            versions={name: version for name, version in self.versions.items() if name == site},
            left_out={name: pictures for name, pictures in self.left_out.items() if name == site},
        )

    def with_parts(self, parts: Iterable[ForgetSet]) -> "SiteRegistry":
        """Return a copy that has the forget sets `parts` as its latest ones."""
        return self.model_copy(update={"parts": (*self.parts, *parts)})

    def with_assignments(self, later: Assignments) -> "SiteRegistry":
        """Return a copy in which the `later` assignments hold."""
        return self.model_copy(
            update={"versions": self.versions | later.versions, "left_out": self.left_out | later.left_out}
        )

    def with_joining(self, names: Iterable[str]) -> "SiteRegistry":
        """Return a copy that has the sites with these `names` too."""
        return self.model_copy(update={"sites": with_joining(self.sites, names)})


def with_joining(sites: Iterable[str], names: Iterable[str]) -> tuple[str, ...]:
    """Return `sites` and any new `names`, in the order that a run which began with all of them would have."""
    sites = tuple(sites)
    joining = set(names).difference(sites)
    return tuple(in_natural_order([*sites, *joining])) if joining else sites


def unlearnable_classes(classes: Sequence[str], sites: Iterable[SiteRecord]) -> str | None:
    """Return a warning if the `sites` together have too few training images of some of the `classes`."""
    counts = [sum(by_site) for by_site in zip(*(site.by_class["train"] for site in sites), strict=True)]
    # In a very small study every class is small, and its size says nothing about its label.
    fewest = max(1, min(FEWEST_TO_LEARN, sum(counts) / 20))
    rare = [f"{name} ({count})" for name, count in zip(classes, counts, strict=True) if count < fewest]
    if not rare:
        return None
    return (
        f"These classes have too few training images to be learnt: {abridged(rare)}. Check their spelling, "
        "or join them or leave them out in data.label-map."
    )
