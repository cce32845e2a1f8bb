"""Applies `data.label-map` and `data.split-map`, which rename what a table or a folder calls things."""

import fnmatch
import re
from collections.abc import Iterable, Mapping

from iff_fcu_app.core.errors import abridged

WHOLE_NUMBER = r"^(-?\d+)[.,]0+$"  # pandas and some spreadsheets write 1 as 1.0


def mapped(values: Iterable[str], names: Mapping[str, str]) -> dict[str, str | None]:
    """Return the new name of each of the `values`, or None if its images are to be left out.

    Args:
        values: What the data says.
        names: The new name for a value, or for a pattern in which * stands for any text. An empty name leaves
            the images out. An equal value goes first, and then the first pattern that fits.
    """
    exact = {_comparable(key): name for key, name in names.items()}
    patterns = [
        (re.sub(r"([\[?])", r"[\1]", _comparable(key)), name) for key, name in names.items() if "*" in key
    ]

    def new_name(value: str) -> str | None:
        text = _comparable(value)
        fitting = (name for pattern, name in patterns if fnmatch.fnmatchcase(text, pattern))
        name = exact[text] if text in exact else next(fitting, None)
        return value if name is None else name or None

    return {value: new_name(value) for value in set(values)}


def caught_by_star(values: Iterable[str], names: Mapping[str, str]) -> str:
    """Return a note with those `values` that only the pattern * gives a name, if there are any."""
    if not names.get("*"):
        return ""
    caught = sorted(value for value, name in mapped(values, {**names, "*": "\0"}).items() if name == "\0")
    listing = abridged([f"'{value:.40}'" for value in caught])
    return (
        f"The pattern * in data.label-map takes these labels for {names['*']}: {listing}." if caught else ""
    )


def _comparable(text: str) -> str:
    return re.sub(WHOLE_NUMBER, r"\1", text.strip()).casefold()
