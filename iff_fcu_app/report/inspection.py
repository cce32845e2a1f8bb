"""Holds what `inspect` finds in the data as one `Inspection`, and lays it out for the terminal."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel
from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.text import Text

from iff_fcu_app.core.errors import abridged
from iff_fcu_app.data.dataset import SPLITS
from iff_fcu_app.report.terminal import plain_table

MOST_SHOWN = 10  # the items of a list that are printed
WIDTH = 78  # of a table, in characters


class SiteContents(BaseModel, frozen=True):
    """The readable images of one site.

    Attributes:
        name: The site's name.
        train: The number of training images.
        validation: The number of validation images.
        test: The number of test images.
        groups: The number of patients or lesions, or None if the images are not grouped.
        classes: The number of images that have each class, over all splits.
        splits: The number of images by split, and then by class.
    """

    name: str
    train: int
    validation: int
    test: int
    groups: int | None
    classes: dict[str, int]
    splits: dict[str, dict[str, int]] = {}


class ImagePlace(BaseModel, frozen=True):
    """Where one copy of a picture lies.

    Attributes:
        path: The image's file.
        site: The site that holds it.
        split: `train`, `validation` or `test`.
    """

    path: str
    site: str
    split: str


class UnreadableImage(BaseModel, frozen=True):
    """An image that could not be decoded.

    Attributes:
        path: The image's file.
        line: Its line in the label table, or None if the data has no such lines.
        reason: What is wrong with it.
    """

    path: str
    line: int | None
    reason: str


class Inspection(BaseModel, frozen=True):
    """The data as a job would see it, which `api.inspect` returns and `inspect --json` prints.

    Attributes:
        images: The number of readable images at the sites.
        public: The number of readable images that are set aside as public, and belong to no site.
        classes: The names of the classes, in the order of the model's outputs.
        sites: What each site holds.
        copies_across_sites: For each picture that is at more than one site, the places of its copies.
        copies_across_splits: The same for each training picture that is also in validation or test.
        unreadable: The images that could not be decoded.
        repaired: The number of CT slices that were repaired, because their signed data was marked unsigned.
        notes: Further remarks on the data, in sentences.
        warnings: What would silently spoil a study, with the remedies. The list is empty for clean data.
        contact_sheet: A PNG file with some decoded images of each site and class, unless none is readable.
        refusal: Why a job would refuse this data, or None if a job would accept it.
        cache: The folder that holds the decoded images.
        cache_bytes: The space that these images take there.

    Example:
        inspection = api.inspect("digits")
        for site in inspection.sites:
            print(site.name, site.train)
    """

    images: int
    public: int
    classes: list[str]
    sites: list[SiteContents]
    copies_across_sites: list[list[ImagePlace]]
    copies_across_splits: list[list[ImagePlace]]
    unreadable: list[UnreadableImage]
    repaired: int
    notes: list[str]
    warnings: list[str] = []
    contact_sheet: Path | None = None
    refusal: str | None
    cache: Path
    cache_bytes: int


def inspection_page(found: Inspection) -> RenderableType:
    """Return the totals of what was `found`, and tables of the images by site, by split and by class."""
    noun = "classes" if len(found.classes) > 1 else "class"
    heading = f"{found.images:,} images in {len(found.classes):,} {noun}, at {len(found.sites):,} sites."
    if found.public:
        heading += f" {found.public:,} more are public."

    splits = {
        "Train": [site.train for site in found.sites],
        "Validation": [site.validation for site in found.sites],
        "Test": [site.test for site in found.sites],
    }
    groups = [site.groups for site in found.sites if site.groups is not None]
    if len(groups) == len(found.sites):
        splits["Groups"] = groups
    classes = {}
    for name in found.classes:
        classes[name] = [site.classes[name] for site in found.sites]

    names = [site.name for site in found.sites]
    by_split = {
        split.capitalize(): [sum(site.splits[split][name] for site in found.sites) for name in found.classes]
        for split in SPLITS
    }
    if sum(map(sum, classes.values())) != found.images:
        heading += " In the tables by class, an image counts once for each class that it has."
    return Group(
        Text(heading),
        *_count_tables("Site", names, splits),
        *_count_tables("Site", names, classes),
        *_count_tables("Class", found.classes, by_split),
    )


def findings(found: Inspection) -> str:
    """Return the copies, the unreadable files, the notes and the warnings that were `found`.

    The result is plain text, so that no path is wrapped.
    """
    across_sites = [_describe_copies(places) for places in found.copies_across_sites]
    across_splits = [_describe_copies(places) for places in found.copies_across_splits]
    unreadable = [_describe_unreadable(image) for image in found.unreadable]
    return "\n".join(
        [
            _listing("Pictures with copies at more than one site", across_sites),
            _listing("Training pictures with copies in validation or test", across_splits),
            _listing("Unreadable files", unreadable, most=50),
            f"Cache: {decimal(found.cache_bytes)}, in {found.cache}",
            *([f"Contact sheet: {found.contact_sheet}"] if found.contact_sheet else []),
            *found.notes,
            *([f"Warning: {warning}" for warning in found.warnings] or ["Warnings: none"]),
        ]
    )


def _listing(title: str, items: list[str], most: int = MOST_SHOWN) -> str:
    """Return `title` with the number of `items`, and up to `most` of them on the lines below."""
    if not items:
        return f"{title}: none"
    return f"{title}: {len(items):,}\n  " + abridged(items, most, "\n  ")


def _describe_copies(places: list[ImagePlace]) -> str:
    return abridged([f"{place.path} ({place.site}, {place.split})" for place in places], 4, " = ")


def _describe_unreadable(image: UnreadableImage) -> str:
    line = f" (line {image.line} of the table)" if image.line else ""
    return f"{image.path}{line}: {image.reason}"


def _count_tables(kind: str, names: list[str], columns: dict[str, list[int]]) -> Iterator[RenderableType]:
    """Yield tables of `names` by `columns`, with totals. Columns that do not fit go on in another table."""
    name_width = min(30, max(map(cell_len, [*names, kind])))
    for cells_by_title in _split_columns(columns, WIDTH - name_width - 2):
        table = plain_table(kind, *cells_by_title)
        for row, name in enumerate([*names, "All"]):
            row_cells = [cells[row] for cells in cells_by_title.values()]
            table.add_row(Text(name), *row_cells, end_section=row == len(names) - 1)
        yield table


def _split_columns(columns: dict[str, list[int]], width: int) -> list[dict[str, list[str]]]:
    """Format each of the `columns` with its total, and divide them into tables that fit in `width`."""
    tables: list[dict[str, list[str]]] = []
    room = 0
    for title, counts in columns.items():
        cells = [f"{count:,}" for count in (*counts, sum(counts))]
        needed = max(cell_len(title), len(cells[-1])) + 2
        if needed > room:
            tables.append({})
            room = width
        tables[-1][title] = cells
        room -= needed
    return tables
