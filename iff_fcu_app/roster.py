"""What a run knows of its sites. The server, the sites and the run folder share these records."""

from pydantic import BaseModel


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


class Roster(BaseModel, frozen=True):
    """What a begun run has fixed. Its data must fit this, even after a removed site's rows are deleted."""

    classes: tuple[str, ...]
    sites: tuple[str, ...]
    gone: tuple[str, ...] = ()  # removed, so their images are never opened
    audited: str | None = None  # removed too, but asked for evidence while it still has its images
