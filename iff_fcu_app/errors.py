"""The errors that a user is shown without a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class IffFcuError(Exception):
    """The base of both kinds. The text names the cause and the remedy."""


class InputError(IffFcuError):
    """A setting, file or folder is wrong. Exit status 2."""


class JobError(IffFcuError):
    """A job started and could not finish. Exit status 1."""


def unknown(kind: str, value: object, choices: Iterable[str]) -> str:
    """Say that `value` is none of `choices`, and point to the nearest."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(value).lower(), choices, n=1, cutoff=0.84)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return f"Unknown {kind} '{value}'.{hint} Choose from: {abridged(choices, 30)}."


def abridged(items: Sequence[object], most: int = 10, separator: str = ", ") -> str:
    shown = separator.join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown}{separator}and {len(items) - most:,} more"
