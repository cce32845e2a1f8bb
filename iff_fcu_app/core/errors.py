"""The errors that a user is shown without a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class IffFcuError(Exception):
    """The base class of `InputError` and `JobError`. Catch it to handle every error that iff-fcu expects.

    The commands print its text without a traceback.

    Args:
        text: The message, which names the cause and the remedy. Unprintable characters are escaped.
        redacted: The message that a real site sends the server instead, if `text` can name a patient's files.
            By default it is `text` without any listing, which is whatever follows a colon at the end of a
            line.
    """

    def __init__(self, text: str, redacted: str = "") -> None:
        super().__init__(printable(text))
        summary, _, listing = str(self).partition(":\n")
        if redacted:
            self.redacted = redacted
        elif listing:
            self.redacted = f"{summary}. The site's own log lists them."
        else:
            self.redacted = str(self)


class InputError(IffFcuError):
    """A setting, a file or a folder is wrong, so the job was refused. The commands exit with status 2.

    The message says what to correct. The arguments are those of `IffFcuError`.
    """


class JobError(IffFcuError):
    """A job started and could not finish, or its model collapsed. The commands exit with status 1.

    Finished rounds are kept, so the same command resumes an interrupted job. The arguments are those of
    `IffFcuError`.
    """


class DivergedError(JobError):
    """A model's weights or outputs are NaN or infinite.

    This stops a job, except that a comparison records it as the trial's result and goes on.
    """


def describe_unknown(kind: str, value: object, choices: Iterable[str]) -> str:
    """Return a message which says that a value is unknown, and suggests the nearest valid one.

    Args:
        kind: What the value should have named, such as "site" or "method".
        value: What the user gave.
        choices: The valid values.
    """
    choices = list(choices)
    suggestion = nearest(value, choices)
    hint = f" Did you mean '{suggestion}'?" if suggestion else ""
    return f"Unknown {kind} '{value}'.{hint} Choose from: {abridged(choices, 30)}."


def nearest(value: object, choices: Iterable[str]) -> str | None:
    """Return the one of `choices` that `value` could be a misspelling of, or None if none is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(str(value).lower(), by_lower_case, n=1, cutoff=0.84)
    return by_lower_case[matches[0]] if matches else None


def abridged(items: Sequence[object], most: int = 10, separator: str = ", ") -> str:
    """Return the first `most` of `items`, joined by `separator`, and say how many more there are."""
    shown = separator.join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown}{separator}and {len(items) - most:,} more"


def printable(text: str) -> str:
    """Return `text` with escapes for the characters that a terminal would act on, or JSON cannot hold.

    A file's name can have such characters. Line breaks are kept.
    """
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
