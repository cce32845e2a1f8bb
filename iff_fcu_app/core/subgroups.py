"""Divides images into subgroups by the values of a column, as `evaluate.by` asks."""

import math
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

from iff_fcu_app.core.config import MISSING, Settings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.tallies import MOST_HISTOGRAMS, MOST_VALUES, MOST_WIDE_HISTOGRAMS
from iff_fcu_app.core.tasks.task import Task

NOT_GIVEN = "not given"


@dataclass(frozen=True)
class Division:
    """One way to divide the images.

    Attributes:
        column: The header of the column.
        cuts: If the column has numbers, the values at which a new band begins.
    """

    column: str
    cuts: tuple[float, ...] = ()

    def subgroups(self, cells: Sequence[str]) -> list[str]:
        """Return the subgroup of each of the column's `cells`, or raise an InputError for too many."""
        names = {cell: self._subgroup(cell) for cell in set(cells)}
        self.check_count(set(names.values()))
        return [names[cell] for cell in cells]

    def check_count(self, names: Collection[str]) -> None:
        """Raise an InputError if the subgroups with these `names` are over the limit."""
        if len(names) > MOST_VALUES:
            raise InputError(
                f"The column '{self.column}' has {len(names):,} values, over the limit of {MOST_VALUES} "
                f"subgroups. Cut numbers into bands, as in --by '{self.column}=40,60'."
            )

    @property
    def bands(self) -> list[str]:
        """The names of the bands, in their order."""
        between = [f"{low:g} to under {high:g}" for low, high in pairwise(self.cuts)]
        return [f"under {self.cuts[0]:g}", *between, f"{self.cuts[-1]:g} or more"] if self.cuts else []

    def _subgroup(self, cell: str) -> str:
        text = " ".join(cell.casefold().split())[:100]
        if not text or text in MISSING:
            return NOT_GIVEN
        number = _number(text.replace(",", "."))
        if number is None:
            if self.cuts:
                fault = f"The column '{self.column}' has text, so it cannot be cut. Give it plain numbers."
                raise InputError(f"{fault} It has {cell!r:.40}.", fault)
            return text
        return self.bands[bisect_right(self.cuts, number)] if self.cuts else f"{number:.12g}"


def divisions(settings: Settings) -> list[Division]:
    """Return the divisions in `evaluate.by`, each of which is written as COLUMN or COLUMN=CUT,CUT.

    Raises:
        InputError: One is not valid, or would tell the server of single patients or files.
    """
    found = {}
    data = settings.data
    for text in settings.evaluate.by:
        column, equals, listing = (part.strip() for part in text.partition("="))
        numbers = [_number(cut) for cut in listing.split(",")] if equals else []
        cuts = sorted({number for number in numbers if number is not None})
        if not column or len(cuts) < len(numbers):
            raise InputError(f"Cannot read --by '{text}'. Write a column's header, or bands as in age=40,60.")
        naming = (data.path_column, data.mask_column, data.group_column, "image_id", "lesion_id")
        if column.lower() in map(str.lower, naming):
            raise InputError(f"The column '{column}' names files or patients. Name one such as sex or age.")
        found[column.lower()] = Division(column, tuple(cuts))
    return list(found.values())


def check_size(subgroups: int, task: Task) -> None:
    """Raise an InputError if so many `subgroups` of the classes of `task` need too many histograms."""
    classes, most = (
        len(task.classes),
        MOST_HISTOGRAMS if task.annotation in ("class", "mask") else MOST_WIDE_HISTOGRAMS,
    )
    if (1 + subgroups) * classes > most:
        raise InputError(
            f"{subgroups:,} subgroups of {classes:,} classes are over the limit of {most:,} "
            "histograms. Name fewer columns at a time, or cut them into fewer bands."
        )


def _number(text: str) -> float | None:
    try:
        return float(text) if math.isfinite(float(text)) else None
    except ValueError:
        return None
