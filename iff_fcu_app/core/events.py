"""How a job tells its progress and its end: to the launcher if there is one, or else to Flower's log."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, field_validator

from iff_fcu_app.errors import printable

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


def emit(event: Event) -> None:
    if path := os.environ.get(EVENTS_VARIABLE):
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(event.model_dump_json() + "\n")
    elif event.text:
        logging.getLogger("flwr").info("%s", event)


def as_progress(show: Callable[[Event], None]) -> Callable[[str, int, int], None]:
    return lambda task, done, total: show(Event(kind="progress", text=task, done=done, total=total))


def note(text: str) -> None:
    emit(Event(kind="note", text=text))


def progress(task: str, done: int, total: int, detail: str = "") -> None:
    emit(Event(kind="progress", text=task, done=done, total=total, detail=detail))
