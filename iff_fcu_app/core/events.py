"""Reports a job's progress and its end, to the launcher if there is one, or else to Flower's log."""

import logging
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, field_validator

from iff_fcu_app.core.errors import IffFcuError, InputError, printable
from iff_fcu_app.core.plugins import where_in_user_code

EVENTS_VARIABLE = "IFF_FCU_EVENTS"  # names the file through which another process gets the events
EVENTS_FILE = "events.jsonl"


class Event(BaseModel, frozen=True):
    """One thing that a running job reports.

    Attributes:
        kind: What happened. A job ends as "done", as "refused" for bad input, or as "failed".
        text: The note, the error's message, or the name of the task that is in progress.
        detail: The latest scores, or a traceback.
        done: The number of the task's steps that are finished.
        total: The number of the task's steps in all.
    """

    kind: Literal["started", "note", "progress", "done", "refused", "failed"]
    text: str = ""
    detail: str = ""
    done: int = 0
    total: int = 0

    @field_validator("text", "detail", mode="before")
    @classmethod
    def _as_text(cls, text: str) -> str:
        return printable(text)  # it may quote a file's name

    def __str__(self) -> str:
        count = f" {self.done:,}/{self.total:,}" if self.kind == "progress" else ""
        return f"{self.text}{count}  {self.detail}".strip()


Show = Callable[[Event], None]
_listener: ContextVar[Show | None] = ContextVar("listener", default=None)


def emit(event: Event) -> None:
    """Send `event` to the launcher, in this process or another, or else to Flower's log."""
    if show := _listener.get():
        show(event)
    elif path := os.environ.get(EVENTS_VARIABLE):
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(event.model_dump_json() + "\n")
    elif event.text:
        logging.getLogger("flwr").info("%s", event)


@contextmanager
def listening(show: Show) -> Iterator[None]:
    """Have `show` called with each event that the block emits."""
    token = _listener.set(show)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def reporting(scratch: str) -> Iterator[None]:
    """Send events to the launcher's `scratch` folder, if there is one, and tell it of the block's error."""
    if scratch:
        os.environ[EVENTS_VARIABLE] = str(Path(scratch, EVENTS_FILE))
    try:
        yield
    except IffFcuError as error:
        emit(Event(kind="refused" if isinstance(error, InputError) else "failed", text=str(error)))
        raise
    except Exception as error:
        emit(Event(kind="failed", text=describe_failure(error), detail=traceback.format_exc()))
        raise


def describe_failure(error: Exception) -> str:
    """Return an unexpected `error` as text, with the line of the user's own code that raised it."""
    text = f"{type(error).__name__}{where_in_user_code(error)}: {error}"
    return "\n".join([text, *getattr(error, "__notes__", ())])


def as_progress(show: Show) -> Callable[[str, int, int], None]:
    """Return a progress callback for the data's readers, which passes each step to `show` as an event."""

    def report(task: str, done: int, total: int) -> None:
        show(Event(kind="progress", text=task, done=done, total=total))

    return report


def note(text: str) -> None:
    """Tell the user `text`, while the job goes on."""
    emit(Event(kind="note", text=text))


def progress(task: str, done: int, total: int, detail: str = "") -> None:
    """Tell the user how far a task has come.

    Args:
        task: The name that the progress display shows.
        done: The number of steps that are finished.
        total: The number of steps in all.
        detail: Text to show beside the count, such as the latest scores.
    """
    emit(Event(kind="progress", text=task, done=done, total=total, detail=detail))
