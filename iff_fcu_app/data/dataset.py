"""What every reader returns: one table of image, label or annotation, group, site and split."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core.errors import abridged, printable

SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(len(SPLITS))  # arrays hold a split as its position in SPLITS

Integers = NDArray[np.int64]
# A progress callback takes a task's name, how much of it is done, and its total.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True, slots=True)
class EmbeddedImage:
    """An image that is one row of an array, and has no file of its own.

    Attributes:
        array: The array's name.
        stamp: A text that changes whenever the array does.
        row: The image's position in the array.
        open_array: A function that returns the array, or anything else that gives an image for its row.
    """

    array: str
    stamp: str
    row: int
    open_array: Callable[[], Any]

    def __str__(self) -> str:
        return f"{self.array}[{self.row}]"


Source = Path | EmbeddedImage


@dataclass(frozen=True, slots=True)
class Boxes:
    """The objects in one image.

    Attributes:
        boxes: Each object's class, and its left, top, right and bottom edges in pixels from the image's
            corner.
        size: The width and the height that the annotation gives the image, if it gives any.
    """

    boxes: tuple[tuple[str, float, float, float, float], ...]
    size: tuple[int, int] | None = None


# An image's findings, its mask's file, its boxes, or a table's cell. It is None if the image has one class.
Annotation = tuple[str, ...] | Path | Boxes | str | None


class Sample(NamedTuple):
    """An image, with any annotation from which its target is made."""

    source: Source
    annotation: Annotation = None


def is_deleted(source: Source | Annotation) -> bool:
    """Return whether `source` is a file that does not exist."""
    return isinstance(source, Path) and not os.path.exists(source)  # noqa: PTH110, since that one can raise


@dataclass(frozen=True)
class DataWarning:
    """Something in the data that would silently spoil a study.

    Attributes:
        text: What it is, and the remedy. It names no file and no patient, so a real site may send it.
        examples: The files, folders or IDs concerned, which stay on the machine that has them.
    """

    text: str
    examples: Sequence[object] = ()

    def __str__(self) -> str:
        return printable(f"{self.text} See {abridged(self.examples, 5)}." if self.examples else self.text)


@dataclass(frozen=True)
class NameColumn:
    """A column of names, such as each image's class or site.

    Attributes:
        names: The distinct names.
        codes: For each image, the position of its name in `names`.
    """

    names: tuple[str, ...]
    codes: Integers

    def reordered(self, first: Sequence[str]) -> "NameColumn":
        """Return the same column, with names that begin with those in `first`, even if no image has them."""
        names = tuple(dict.fromkeys([*first, *self.names]))
        positions = {name: position for position, name in enumerate(names)}
        new_codes = np.array([positions[name] for name in self.names])
        return NameColumn(names, new_codes[self.codes])


@dataclass(frozen=True)
class Dataset:
    """A table with one row per image, in an order that depends on the images alone.

    Attributes:
        sources: Where each image is.
        labels: Each image's class. With annotations, it has the classes' names, and each image's stratum.
        annotations: Each image's annotation, unless the task is classification.
        groups: Each image's group, if groups are known. The images of one lesion or patient share a number.
        group_names: The groups' names by number, as `group_key` spells them.
        group_key: A function that turns a patient's ID, as a user gives it, into its group's name.
        sites: Each image's site. It is read only with `sites.split=column`.
        splits: Each image's split as a position in SPLITS, if the data gives splits.
        lines: Each image's line in the table that lists the images, if there is such a table.
        listed_as: Each image's name in that table, if its file had to be looked up.
        notes: What the user should be told about the data.
        warnings: What the reader has found that may spoil a study.
        caught_by_star: A note on the labels that only the pattern * of `data.label-map` has given a class.
        has_unread_sites: Whether the data has a column of sites, which has not been read.
        test_has_no_site: Whether the test images belong to no site, whatever `sites` says of them.
    """

    sources: Sequence[Source]
    labels: NameColumn
    annotations: Sequence[Annotation] = ()
    groups: Integers | None = None
    group_names: Sequence[str] = ()
    group_key: Callable[[str], str] = str.casefold
    sites: NameColumn | None = None
    splits: Integers | None = None
    lines: Integers | None = None
    listed_as: Sequence[str] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[DataWarning, ...] = ()
    caught_by_star: str = ""
    has_unread_sites: bool = False
    test_has_no_site: bool = False

    def samples(self, rows: Iterable[int]) -> list[Sample]:
        """Return the images in these `rows`, with their annotations."""
        return [
            Sample(self.sources[row], self.annotations[row] if self.annotations else None) for row in rows
        ]

    def is_deleted(self, row: int) -> bool:
        """Return whether the image in `row` has been deleted, or its mask has."""
        return any(map(is_deleted, self.samples([row])[0]))

    def with_classes(self, classes: Sequence[str]) -> "Dataset":
        """Return the same images, with `classes` as the first of their classes.

        An annotated image's stratum is the last class that its annotation names, or else the first of all.
        """
        labels = self.labels.reordered(classes)
        if self.annotations:
            numbers = {name: number for number, name in enumerate(labels.names)}
            strata = [max(map(numbers.__getitem__, names_in(each)), default=0) for each in self.annotations]
            labels = NameColumn(labels.names, np.array(strata, np.int64))
        return replace(self, labels=labels)

    def describe(self, row: int) -> str:
        """Return the path of the image in `row`, with its line in the table, for a message."""
        line = "" if self.lines is None else f" (line {self.lines[row]} of the table)"
        return f"{self.sources[row]}{line}"


def names_in(annotation: Annotation) -> tuple[str, ...]:
    """Return the classes that an `annotation` names. A mask shows its own only once it has been decoded."""
    if isinstance(annotation, Boxes):
        return tuple(box[0] for box in annotation.boxes)
    return annotation if isinstance(annotation, tuple) else ()
