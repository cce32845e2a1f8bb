"""What every reader returns: one table of image, label, group, site and split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

SPLITS = ("train", "validation", "test")

Integers = NDArray[np.int64]
# Takes a task's name, how much of it is done, and its total.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True, slots=True)
class EmbeddedImage:
    """An image that has no file of its own."""

    array: str  # its array's name
    stamp: str  # changes when the array does
    row: int
    open_array: Callable[[], NDArray[np.uint8]]

    def __str__(self) -> str:
        return f"{self.array}[{self.row}]"


Source = Path | EmbeddedImage


@dataclass(frozen=True)
class NameColumn:
    """A column of names, such as classes or sites."""

    names: tuple[str, ...]
    codes: Integers  # for each image, a position in `names`

    def reordered(self, first: Sequence[str]) -> "NameColumn":
        """The same column, with `first` at the front of its names."""
        positions = {name: n for n, name in enumerate(dict.fromkeys([*first, *self.names]))}
        return NameColumn(tuple(positions), np.array([positions[name] for name in self.names])[self.codes])


@dataclass(frozen=True)
class Dataset:
    """One row per image, in an order that depends on the images alone."""

    sources: Sequence[Source]
    labels: NameColumn
    groups: Integers | None = None  # images of one lesion or patient share a number
    group_names: Sequence[str] = ()  # by number, as `group_key` spells them
    group_key: Callable[[str], str] = str.casefold
    sites: NameColumn | None = None  # read only for sites.split = column
    splits: Integers | None = None  # positions in SPLITS, where the data gives them
    lines: Integers | None = None  # in the table that lists the images
    notes: tuple[str, ...] = ()  # what the user should be told about the data

    def describe(self, row: int) -> str:
        line = "" if self.lines is None else f" (line {self.lines[row]} of the table)"
        return f"{self.sources[row]}{line}"
