"""Shows a job's events on stderr: bars on a terminal, and a few plain lines elsewhere."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from iff_fcu_app.core.events import Event

PLAIN_LINES_PER_TASK = 5


class Display:
    """Shows a job's notes and progress.

    Args:
        bars: The progress bars. If they are disabled, plain lines are printed on their console.
    """

    def __init__(self, bars: Progress) -> None:
        self._bars = bars
        # Both are keyed by an event's text, which names its task.
        self._tasks: dict[str, TaskID] = {}
        self._printed_step: dict[str, int] = {}

    def show(self, event: Event) -> None:
        """Show `event` if it is a note or a step of progress, and ignore it otherwise."""
        if event.kind == "note":
            self._print(event)
        elif event.kind == "progress" and self._bars.disable:
            self._print_progress(event)
        elif event.kind == "progress":
            self._update_bar(event)

    def _print_progress(self, event: Event) -> None:
        """Print `event` only if its task has moved on by a large step, so that a log stays short."""
        step = PLAIN_LINES_PER_TASK * event.done // event.total
        if self._printed_step.get(event.text) != step:
            self._printed_step[event.text] = step
            self._print(event)

    def _update_bar(self, event: Event) -> None:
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
