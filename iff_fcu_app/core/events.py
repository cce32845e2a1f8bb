"""How a job tells its progress and its end: to the launcher if there is one, or else to Flower's log."""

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

EVENTS_VARIABLE, EVENTS_FILE = "IFF_FCU_EVENTS", "events.jsonl"


class Event(BaseModel, frozen=True):
    kind: Literal["started", "note", "progress", "done", "refused", "failed"]
    text: str = ""
    detail: str = ""  # the latest scores, or a traceback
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
_listener = ContextVar[Show | None]("listener", default=None)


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
    return lambda task, done, total: show(Event(kind="progress", text=task, done=done, total=total))


def note(text: str) -> None:
    emit(Event(kind="note", text=text))


def progress(task: str, done: int, total: int, detail: str = "") -> None:
    emit(Event(kind="progress", text=task, done=done, total=total, detail=detail))
