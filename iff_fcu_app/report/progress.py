"""Shows a job's events on stderr: bars on a terminal, and a few plain lines elsewhere."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from iff_fcu_app.core.events import Event

PLAIN_LINES_PER_TASK = 5


class Display:
    def __init__(self, bars: Progress) -> None:
        self._bars = bars
        self._tasks: dict[str, TaskID] = {}
        self._printed: dict[str, int] = {}

    def show(self, event: Event) -> None:
        if event.kind == "note":
            self._print(event)
        elif event.kind == "progress" and self._bars.disable:
            part = PLAIN_LINES_PER_TASK * event.done // event.total
            if self._printed.get(event.text) != part:
                self._printed[event.text] = part
                self._print(event)
        elif event.kind == "progress":
            if event.text not in self._tasks:
                self._tasks[event.text] = self._bars.add_task(event.text, total=event.total, detail="")
            self._bars.update(
                self._tasks[event.text], total=event.total, completed=event.done, detail=event.detail
            )

    def _print(self, event: Event) -> None:
        self._bars.console.print(str(event), markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def display(shown: bool, bars: bool = True) -> Iterator[Display]:
    """Yield a display on stderr. It is silent unless `shown`, and prints plain lines without `bars`."""
    console = Console(stderr=True, quiet=not shown)
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        console=console,
        disable=not (shown and bars and console.is_interactive),
        redirect_stdout=False,
    )
    with progress:
        yield Display(progress)
