"""The errors that a user is shown without a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class IffFcuError(Exception):
    """The base of both kinds. The text names the cause and the remedy."""

    def __init__(self, text: str, redacted: str = "") -> None:
        """Where the text can name a patient's files, `redacted` is what a real site tells the server."""
        super().__init__(printable(text))
        start, _, listing = str(self).partition(":\n")
        self.redacted = redacted or (f"{start}. The site's own log lists them." if listing else str(self))


class InputError(IffFcuError):
    """A setting, file or folder is wrong. Exit status 2."""


class JobError(IffFcuError):
    """A job started and could not finish. Exit status 1."""


class DivergedError(JobError):
    """A model's weights or outputs are NaN or infinite. In a comparison, that is a result."""


def describe_unknown(kind: str, value: object, choices: Iterable[str]) -> str:
    """Say that `value` is none of `choices`, and point to the nearest."""
    choices = list(choices)
    hint = f" Did you mean '{near}'?" if (near := nearest(value, choices)) else ""
    return f"Unknown {kind} '{value}'.{hint} Choose from: {abridged(choices, 30)}."


def nearest(value: object, choices: Iterable[str]) -> str | None:
    """The choice that `value` could be a slip for."""
    lowered = {choice.lower(): choice for choice in choices}
    return next(
        (lowered[n] for n in difflib.get_close_matches(str(value).lower(), lowered, n=1, cutoff=0.84)), None
    )


def abridged(items: Sequence[object], most: int = 10, separator: str = ", ") -> str:
    shown = separator.join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown}{separator}and {len(items) - most:,} more"


def printable(text: str) -> str:
    """With escapes for what a terminal would act on, or JSON cannot hold, as in a file's name."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
