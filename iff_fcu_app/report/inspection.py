"""What `inspect` finds, as one value and as a page for the terminal."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel
from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.text import Text

from iff_fcu_app.core.errors import abridged
from iff_fcu_app.report.terminal import plain_table

MOST_SHOWN = 10
WIDTH = 78


class SiteContents(BaseModel, frozen=True):
    name: str
    train: int
    validation: int
    test: int
    groups: int | None  # patients or lesions; None where images are not grouped
    classes: dict[str, int]  # images, over all splits


class ImagePlace(BaseModel, frozen=True):
    path: str
    site: str
    split: str


class UnreadableImage(BaseModel, frozen=True):
    path: str
    line: int | None  # in the label table
    reason: str


class Inspection(BaseModel, frozen=True):
    images: int  # the readable ones at the sites
    public: int  # and those that are set aside
    classes: list[str]
    sites: list[SiteContents]
    copies_across_sites: list[list[ImagePlace]]  # each inner list shows one picture
    copies_across_splits: list[list[ImagePlace]]
    unreadable: list[UnreadableImage]
    repaired: int
    notes: list[str]
    refusal: str | None  # why a job would refuse this data
    cache: Path
    cache_bytes: int


def inspection_page(found: Inspection) -> RenderableType:
    heading = f"{found.images:,} images in {len(found.classes):,} classes, at {len(found.sites):,} sites."
    heading += f" {found.public:,} more are public." * bool(found.public)
    splits = {
        title: [getattr(site, title.lower()) for site in found.sites]
        for title in ("Train", "Validation", "Test", "Groups")
    }
    classes = {name: [site.classes[name] for site in found.sites] for name in found.classes}
    names = [site.name for site in found.sites]
    return Group(Text(heading), *_tables(names, splits), *_tables(names, classes))


def findings(found: Inspection) -> str:
    """Plain lines, so that no path is wrapped."""

    def listing(title: str, items: list[str], most: int = MOST_SHOWN) -> str:
        return f"{title}: {len(items):,}\n  " + abridged(items, most, "\n  ") if items else f"{title}: none"

    def pictures(copies: list[list[ImagePlace]]) -> list[str]:
        return [abridged([f"{p.path} ({p.site}, {p.split})" for p in same], 4, " = ") for same in copies]

    unreadable = [
        f"{image.path}{f' (line {image.line} of the table)' if image.line else ''}: {image.reason}"
        for image in found.unreadable
    ]
    return "\n".join(
        [
            listing("Pictures with copies at more than one site", pictures(found.copies_across_sites)),
            listing(
                "Training pictures with copies in validation or test", pictures(found.copies_across_splits)
            ),
            listing("Unreadable files", unreadable, 50),
            f"Cache: {decimal(found.cache_bytes)}, in {found.cache}",
            *found.notes,
        ]
    )


def _tables(sites: list[str], columns: dict[str, list[int]]) -> Iterator[RenderableType]:
    """Sites by `columns`, with totals, in as many tables as the width needs."""
    first = min(30, max(map(cell_len, [*sites, "Site"])))
    pages: list[dict[str, list[str]]] = []
    room = 0
    for title, counts in columns.items():
        if None not in counts:
            cells = [f"{count:,}" for count in (*counts, sum(counts))]
            needed = max(cell_len(title), len(cells[-1])) + 2
            if needed > room:
                pages.append({})
                room = WIDTH - first - 2
            pages[-1][title], room = cells, room - needed
    for page in pages:
        table = plain_table("Site", *page)
        for row, name in enumerate([*sites, "All"]):
            table.add_row(
                Text(name), *(cells[row] for cells in page.values()), end_section=row == len(sites) - 1
            )
        yield table
