"""Turns the names that people typed for classes, sites, groups and splits into columns."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from iff_fcu_app.core.config import MAX_CLASSES, MAX_SITES
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.sites import in_natural_order
from iff_fcu_app.data.dataset import Integers, NameColumn

MAX_NAME_LENGTH = 200
# The words that can name a split, with that split's position in SPLITS.
SPLIT_WORDS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "test": 2, "testing": 2}

# Takes a row's number, and says where that row came from, for a message.
Where = Callable[[int], str]


def class_column(values: Sequence[str], where: Where) -> NameColumn:
    """Return the images' classes as a column.

    Classes that are all whole numbers are put in numerical order. Other names are sorted as torchvision's
    ImageFolder sorts them.

    Args:
        values: Each image's class, as it was typed.
        where: Says where a row came from, for a message.
    """
    column = _column(values, where, "class", MAX_CLASSES)
    if all(re.fullmatch(r"-?\d+", name) for name in column.names):
        return column.reordered(sorted(column.names, key=lambda name: (int(name), name)))
    return column.reordered(sorted(column.names))


def site_column(values: Sequence[str], where: Where) -> NameColumn:
    """Return the images' sites as a column, with the names in natural order.

    Args:
        values: Each image's site, as it was typed.
        where: Says where a row came from, for a message.
    """
    column = _column(values, where, "site", MAX_SITES)
    return column.reordered(in_natural_order(column.names))


def group_column(values: Sequence[str]) -> tuple[Integers, list[str]]:
    """Return the number of each image's group, and the groups' names. Each empty value is another group."""
    numbers: dict[str | int, int] = {}
    groups = [numbers.setdefault(value or row, len(numbers)) for row, value in enumerate(values)]
    return np.array(groups, np.int64), [name if isinstance(name, str) else "" for name in numbers]


def folders_above(paths: Iterable[str], levels: int) -> list[str]:
    """Return the name of the folder that lies so many `levels` above each of the `paths`, as a group."""
    names = []
    for path in paths:
        steps = path.split("/")
        if len(steps) <= levels:
            raise InputError(f"data.group-folder = {levels}, but {path} lies in fewer folders. Lower it.")
        names.append(steps[-1 - levels].casefold())
    return names


def _column(values: Sequence[str], where: Where, kind: str, most: int) -> NameColumn:
    """Return `values` as a column of tidied names. Refuse too many names, and invalid or confusable ones."""
    typed = list(dict.fromkeys(values))
    if len(typed) > most:
        raise InputError(
            f"The data has {len(typed):,} {kind} names, over the limit of {most:,}: {abridged(typed, 3)}. "
            "Check that the right column or folder is named."
        )
    names: dict[str, int] = {}
    spellings: dict[str, str] = {}  # the first way in which each simplified name was typed
    code_of = {}
    for value in typed:
        # macOS stores an accent apart from its letter.
        name = " ".join(unicodedata.normalize("NFC", value).split())
        if len(name) > MAX_NAME_LENGTH or not name.isprintable() or not name:
            raise InputError(
                f"{where(values.index(value))}: the {kind} name {value!r:.60} must have 1 to "
                f"{MAX_NAME_LENGTH} characters, all of them printable. Rename it."
            )
        other = spellings.setdefault(_simplified(name), value)
        if other != value and name not in names:
            raise InputError(
                f"The {kind} names '{other}' and '{value}' differ only in case or punctuation: see "
                f"{where(values.index(other))} and {where(values.index(value))}. "
                "Spell them alike, or give them distinct names."
            )
        code_of[value] = names.setdefault(name, len(names))
    return NameColumn(tuple(names), np.fromiter(map(code_of.__getitem__, values), np.int64, len(values)))


def _simplified(name: str) -> str:
    """Return `name` without what varies when one name is typed twice, such as case and punctuation.

    Such pairs must be found, because a site under two names would be only half removed.
    """
    # Make all dashes alike.
    name = re.sub("[\u2010-\u2015]", "-", unicodedata.normalize("NFKC", name).casefold())
    # Drop quotation marks, and the points and commas that no digit follows.
    name = re.sub("['\"\u2018-\u201f]|[.,](?!\\d)", "", name)
    # Drop spaces, underscores and hyphens between words, unless they stand between two digits.
    return re.sub(r"(?<=[^\W\d])[ _-]+(?=\w)|(?<=\w)[ _-]+(?=[^\W\d])", "", name)
